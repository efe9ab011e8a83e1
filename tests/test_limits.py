"""Every size in a method's recipe has a limit, and the largest values that pass stay affordable."""

import pytest
import torch
from torch.testing import assert_close

from hcsoinn.backbone.coda import ComponentPool
from hcsoinn.models.engine.registry import make_settings, method_names
from hcsoinn.models.engine.settings import Settings
from hcsoinn.utils.errors import UserError
from tests.helpers import Stream

HUGE = 10**9


def huge_values(schema):
    """Values of a JSON schema's type in which a whole number, or the length of a list of them, is far too large."""
    for option in schema.get("anyOf", [schema]):
        if option.get("type") == "integer":
            yield HUGE
        elif option.get("items", {}).get("type") == "integer":
            yield from ([HUGE], [1] * 10_000)


@pytest.mark.parametrize("method", method_names())
def test_every_size_of_a_recipe_has_a_limit(method):
    settings, _ = make_settings({"model_name": method})
    for key, schema in settings.model_json_schema()["properties"].items():
        for value in huge_values(schema) if key not in Settings.model_fields else ():
            with pytest.raises(UserError, match=rf"^{key}\b.{{,200}}$"):
                make_settings({"model_name": method, key: value})


@pytest.mark.parametrize("value", [[HUGE, 8, 0], [100, HUGE, 0], [1e300, 8, 0], [2000, 256, 0], [500, 34, 0]])
def test_a_pool_is_limited_in_each_size_and_in_their_product(value):
    with pytest.raises(UserError, match=r"^prompt_param"):
        make_settings({"model_name": "coda_prompt", "prompt_param": value})


def test_a_rate_that_would_overflow_is_refused():
    with pytest.raises(UserError, match=r"^lrate_decay"):
        make_settings({"model_name": "der", "lrate_decay": 1e200, "milestones": [1, 2]})


def test_a_rank_above_the_width_is_refused(tiny):
    with pytest.raises(UserError, match=r"ffn_num: .* width, 192"):
        Stream(tiny, "cllora", ffn_num=193).learn()


def test_a_pool_weighs_its_components_by_the_papers_cosine():
    torch.manual_seed(0)
    pool, query = ComponentPool(width=8, length=2), torch.randn(3, 8)
    for matrix in pool.children():
        matrix.grow(5)
        matrix.parts[0].data.normal_()
    weights = torch.cosine_similarity(query[:, None] * pool.attention(), pool.keys(), dim=2)
    assert_close(torch.cat(pool(query), dim=1).flatten(1), weights @ pool.components())
