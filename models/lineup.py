"""The heads that a config asks for, under the names that they have in the results."""

from hcsoinn.models.base import Learner
from hcsoinn.models.heads import FeatureHead, Head, OwnHead
from hcsoinn.models.plugin import plugin_heads
from hcsoinn.utils.ncm import NCM


def make_heads(learner: Learner) -> dict[str, Head]:
    settings = learner.settings
    heads: dict[str, Head] = {}
    if settings.own_head:
        heads[settings.own_head] = OwnHead(learner)
    if settings.use_ncm:
        heads["NCM"] = FeatureHead(learner, NCM)
    if settings.use_hc_soinn:
        heads |= plugin_heads(learner)
    return heads
