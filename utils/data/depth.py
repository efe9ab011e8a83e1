"""Images with more than 8 bits a sample. A file does not say how many of its bits the sensor used."""

import math
import re
import sys
from typing import IO

import numpy as np
from PIL import Image, ImageFile

OUTLIERS = 0.001  # the share of values at each end, such as dead and hot pixels, that has no say in the range
MIN_SPAN = {"integer": 1 / 8, "float": 1 / 2}  # a picture that fills less of its nominal range is stretched
DEEP_COLOUR = re.compile(r"(RGB[AX]?|[RGBA]);16[BLN]")  # Pillow's names for the layouts of 16-bit colour
OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Samples [height, width] or [height, width, 3] of any depth, from black to white. NaN is black."""
    black, white = _black_and_white(values)
    scaled = (values.astype(np.float64) - black) * (256 / (white - black))
    return np.nan_to_num(scaled, copy=False).clip(0, 255).astype(np.uint8)


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """The nominal range is the smallest of 0 to 1 (for floats), 8, 10, 12 … bits that holds the picture."""
    kind = "float" if values.dtype.kind == "f" else "integer"
    values = values[np.isfinite(values)]
    if not values.size:
        return 0, 1
    outliers = math.ceil(OUTLIERS * values.size) if values.size >= 100 else 0
    ranks = [outliers, values.size - 1 - outliers]
    low, high = np.partition(values, ranks)[ranks].tolist()
    if low == high:  # on a flat background, the few other values are the picture
        low, high = values.min().item(), values.max().item()
    bits = max(8, int(high).bit_length())
    top = 1 if kind == "float" and high <= 1 else 2 ** (bits + bits % 2)
    if low < high and (low < 0 or high - low < MIN_SPAN[kind] * top):
        return low, high
    return 0, top


def has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether a file that is not yet decoded has 16 bits for each colour."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    return all(DEEP_COLOUR.fullmatch(_arguments(tile)[0]) for tile in image.tile)


def read_deep_colour(image: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one."""
    pixels = np.array(image)  # [height, width, 3 or 4]
    again = Image.open(file)
    for index, tile in enumerate(again.tile):
        layout, *rest = _arguments(tile)
        again.tile[index] = tile._replace(args=(layout[:-1] + OTHER_ORDER[layout[-1]], *rest))
    pixels[..., :3] = to_8_bits(pixels[..., :3].astype(np.uint16) << 8 | np.asarray(again)[..., :3])
    return Image.fromarray(pixels)


def _arguments(tile: ImageFile._Tile) -> tuple:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)
