"""From a file to an RGB image."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageOps

from hcsoinn.utils.errors import UserError, first_line

UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)  # what Pillow raises on a bad file


def as_viewed(image: Image.Image) -> Image.Image:
    """The picture that a viewer shows: upright, 16 bits scaled to 8, and white behind what is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(path: str, as_pilot: bool = False) -> Image.Image:
    """`as_pilot` takes the stored pixels as they are, as the published figures did."""
    try:
        with Image.open(path) as image:
            return image.convert("RGB") if as_pilot else as_viewed(image)
    except UNREADABLE as error:
        raise UserError(f"{path}: cannot be read as an image ({first_line(error)})") from None


def check_images(paths: Iterable[str]) -> None:
    """Name every file that cannot be decoded, now and not hours into a run."""
    faults = []
    for path in paths:
        try:
            open_image(path)
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError("; ".join(faults))
