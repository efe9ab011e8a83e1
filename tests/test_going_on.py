"""What a saved model needs of a learner: to go on from a state, and past the tasks that were planned."""

from unittest.mock import patch

import pytest
from torch.testing import assert_close

from hcsoinn.models.engine import factory
from tests.helpers import Stream
from tests.inspection import assert_restores


@pytest.mark.parametrize("name", ["aper_adapter", "aper_ssf", "aper_vpt", "aper_finetune", "ease", "cllora"])
def test_a_restored_learner_goes_on_identically(tiny, name):
    assert_restores(tiny, name)


def test_eases_frozen_subspace_is_restored_too(tiny):
    assert_restores(tiny, "ease", use_init_ptm=True, beta=0.3, recalc_sim=False)


@pytest.mark.parametrize("name", ["aper_adapter", "ease", "cllora", "dualprompt", "sema"])
def test_a_learner_made_for_one_task_learns_three_as_if_they_were_planned(tiny, name):
    planned, make = Stream(tiny, name).learn(3), factory.make_learner
    with patch.object(factory, "make_learner", lambda settings, vit, _, seed: make(settings, vit, 1, seed)):
        unplanned = Stream(tiny, name).learn(3)
    assert (unplanned.learner.n_tasks, len(unplanned.learner.tasks)) == (1, 3)
    assert_close(*(each.scores(each.embed()) for each in (unplanned, planned)), atol=0, rtol=0)
