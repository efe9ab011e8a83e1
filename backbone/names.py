"""What `backbone_type` can name: one of PILOT's backbones, or a timm checkpoint."""

import re
from functools import cache

from hcsoinn.utils.errors import UserError, suggest

# Always with the tag: under timm 1.x the bare `vit_base_patch16_224` is `augreg2`, not the paper's weights.
IN1K = "vit_base_patch16_224.augreg_in21k_ft_in1k"
IN21K = "vit_base_patch16_224.augreg_in21k"
TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
IMAGE_SIZES = range(32, 1025)
PILOT_NAME = re.compile(
    r"(pretrained_vit_b16_224|vit_base_patch16_224)(?P<in21k>_in21k)?"
    r"(_(adapter|ssf|vpt|ease|coda_prompt|dualprompt|cllora|memo))?"
)


def nearest_size(name: str, size: int) -> int:
    """The multiple of a backbone's patch that is nearest to `size`, as far as its name tells the patch."""
    patch = int(found[1]) if (found := re.search(r"patch([1-9]\d?)(?!\d)", name)) else 1
    return patch * round(size / patch)


@cache
def resolve_checkpoint(name: str) -> str:
    """The tagged timm name that `backbone_type` means."""
    if pilot := PILOT_NAME.fullmatch(name.lower()):
        return IN21K if pilot["in21k"] else IN1K
    if name in (IN1K, IN21K, TINY):
        return name
    import timm

    known = timm.list_pretrained()
    if name in known:
        return name
    if tagged := [candidate for candidate in known if candidate.startswith(f"{name}.")]:
        raise UserError(f"name the weights with their tag: {', '.join(tagged[:4])}")
    raise UserError(f"{name!r} is neither a PILOT name nor a timm checkpoint{suggest(name, known)}")
