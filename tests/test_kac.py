"""The two heads that involve the learner's own classifier: KAC, which replaces it, and the fusion with it."""

import math
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from hcsoinn.convs.kac import KAC
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.models.engine.source import Queries
from hcsoinn.models.heads.base import Shared
from hcsoinn.models.heads.fusion import FusionHead
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream
from tests.inspection import assert_restores, watch_task


@torch.no_grad()
def test_kac_matches_a_plain_loop(monkeypatch):
    monkeypatch.setattr("hcsoinn.convs.kac.CHUNK", 2)
    torch.manual_seed(0)
    kac, features = KAC(width=4, grid_min=-1.0, grid_max=3.0, num_grids=3), torch.randn(3, 4)
    kac.grow(2)
    for parameter in kac.parameters():
        parameter.normal_()
    expected = torch.zeros(3, 2)
    for n, f in enumerate(features):
        z = (f - f.mean()) / (f.var(correction=0) + 1e-5).sqrt() * kac.norm.weight + kac.norm.bias
        for c, i, (j, centre) in product(range(2), range(4), enumerate([-1, 1, 3])):
            expected[n, c] += kac.weight[c, 3 * i + j] * math.exp(-(((z[i] - centre) / 2) ** 2))
    assert_close(kac(features), expected)


@pytest.mark.parametrize(("name", "grids", "std"), [("dualprompt", 12, 0.02), ("coda_prompt", 16, 0), ("sema", 16, 0)])
def test_kac_trains_in_place_of_the_linear_layer(tiny, name, grids, std):
    stream = Stream(tiny, name, use_kac=True, weight_decay=0, batch_size=6)
    assert list(stream.pipeline.heads) == ["KAC", "NCM"]
    first, second = watch_task(stream), watch_task(stream)
    assert first.start["fc.weight"].shape == (3, 192 * grids)
    assert first.start["fc.weight"].std() == pytest.approx(std, rel=0.05)
    for seen in (first, second):
        assert {key for key in seen.moved if key.startswith("fc.")} == {"fc.weight", "fc.norm.weight", "fc.norm.bias"}
    assert torch.equal(second.end["fc.weight"][:3], first.end["fc.weight"])
    scores = stream.scores(stream.embed(range(9, 15)))["KAC"]
    assert scores[:, 3:].argmax(1).tolist() == [0, 0, 0, 1, 1, 1]


def test_a_restored_learner_with_kac_goes_on_identically(tiny):
    assert_restores(tiny, "dualprompt", use_kac=True)


@pytest.mark.parametrize("config", [{"num_grids": 1}, {"grid_min": 2.0}, {"grids": 8}])
def test_a_bad_grid_is_refused(config):
    with pytest.raises(UserError, match="kac_config"):
        make_settings({"model_name": "coda_prompt", "use_kac": True, "kac_config": config})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [0.7 * 0.9 + 0.3 * 0.2, 0.7 * 0.1 + 0.3 * 0.8]),
        ({"hc_soinn_fc_fusion_a": 2.0, "hc_soinn_fc_fusion_b": 0.5}, [1.9, 0.6]),
        ({"hc_soinn_hc_calib_temp": 2.0}, [0.7 * 0.75 + 0.3 * 0.2, 0.7 * 0.25 + 0.3 * 0.8]),
        ({"hc_soinn_fc_calib_temp": 2.0}, [0.7 * 0.9 + 0.1, 0.7 * 0.1 + 0.2]),
    ],
)
def test_fusion_by_hand(keys, expected):
    settings, _ = make_settings({"model_name": "coda_hcsoinn", "use_hc_soinn_fc_fusion": True, **keys})
    (spec,) = (each for each in settings.head_specs() if each.name == "Fusion")
    topology = SimpleNamespace(has_state=True, scores=lambda queries: torch.tensor([[9.0, 1.0]]).log())
    head = FusionHead(SimpleNamespace(own_heads=["FC"]), spec, Shared({"HC-SOINN": topology}))
    queries = Queries(torch.zeros(1, 1, 2), {"FC": torch.tensor([[1.0, 4.0]]).log()}.get)
    assert_close(head.scores(queries), torch.tensor([expected]))
