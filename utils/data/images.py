"""From a file to an RGB image."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps

from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.report.log import progress

UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)  # what Pillow raises on a bad file
MAX_ASPECT = 32  # of a longer strip only the middle is read: enlarged to the network's height, it would fill the memory
THREADS = min(8, os.cpu_count() or 1)  # Pillow decodes without holding the interpreter's lock


def as_viewed(image: Image.Image) -> Image.Image:
    """The picture that a viewer shows: upright, 16 bits scaled to 8, and white behind what is transparent."""
    image = ImageOps.exif_transpose(image)
    if max(image.size) > (limit := MAX_ASPECT * min(image.size)):
        left, top = (max(0, side - limit) // 2 for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F" and np.asarray(image).max() <= 1:
        image = image.point(lambda value: 255 * value)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(path: str | os.PathLike, as_pilot: bool = False) -> Image.Image:
    """`as_pilot` takes the stored pixels as they are, as the published figures did."""
    try:
        with Image.open(path) as image:
            return image.convert("RGB") if as_pilot else as_viewed(image)
    except UNREADABLE as error:
        known = not isinstance(error, Image.UnidentifiedImageError)
        cause = first_line(error) if known else "it is empty, damaged, or in a format that Pillow lacks"
        raise UserError(f"{path}: cannot be read as an image ({cause})") from None


def in_threads[A, B](work: Callable[[A], B], items: Sequence[A]) -> Iterator[B]:
    """`map`, a few hundred items at a time."""
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), 256):
            yield from pool.map(work, items[start : start + 256])


def check_images(paths: Iterable[str]) -> None:
    """Name every file that cannot be decoded, now and not hours into a run."""
    paths = list(paths)
    if faults := [*filter(None, progress(in_threads(_fault, paths), "checking images", len(paths)))]:
        raise UserError("; ".join(faults))


def _fault(path: str) -> str | None:
    try:
        open_image(path)
    except UserError as error:
        return str(error)
    return None
