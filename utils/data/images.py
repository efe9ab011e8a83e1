"""From a file, or an image in memory, to an RGB picture. Importing this module sets Pillow up, and needs no torch."""

import hashlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING, Any, TypeIs

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from hcsoinn.utils.data.depth import has_deep_colour, read_deep_colour, to_8_bits
from hcsoinn.utils.errors import UserError, first_few, first_line, one_line
from hcsoinn.utils.report.log import progress

if TYPE_CHECKING:
    from torch import Tensor

type InMemory = Image.Image | np.ndarray | Tensor
type Encoded = str | os.PathLike | bytes | bytearray | memoryview | IO[bytes]
type ImageSource = Encoded | InMemory

FINGERPRINT_BYTES = 16
MAX_ASPECT = 32  # of a longer strip only the middle is read: enlarged to the network's height, it would fill the memory
THREADS = min(8, os.cpu_count() or 1)  # Pillow decodes without holding the interpreter's lock
RAW_SUFFIXES = (".dng", ".nef", ".nrw", ".cr2", ".cr3", ".arw", ".sr2", ".orf", ".raf", ".rw2", ".pef", ".srw", ".3fr")
UNREADABLE = ": cannot be read as an image"
RAW_ADVICE = "it is camera raw; export it as JPEG or TIFF"
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", module=r"PIL\.")  # large photographs and odd EXIF, which it reads all the same
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # 64 MiB: a photo editor's XMP passes the usual 1 MiB
if HAS_HEIC := find_spec("pi_heif") is not None:
    import_module("pi_heif").register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def open_image(source: ImageSource, as_pilot: bool = False, min_side: int | None = None) -> Image.Image:
    """The RGB picture in a path, encoded bytes, an open binary file, a PIL image, or an 8-bit array or tensor.

    With `min_side`, a large JPEG is decoded at a half, a quarter or an eighth of its size, with no side below that.
    `as_pilot` takes the stored pixels as they are, as the published figures did. The source is never changed.
    """
    try:
        if isinstance(source, Image.Image) or _is_array(source):
            image = source if isinstance(source, Image.Image) else _from_array(source)
            return image.convert("RGB") if as_pilot else as_viewed(image)
        with _as_file(source) as file:
            if as_pilot:
                return Image.open(file).convert("RGB")
            if image_name(source).lower().endswith(RAW_SUFFIXES):
                raise ValueError(RAW_ADVICE)
            return _decode(file, min_side)
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise _unreadable(source, error) from None


def fingerprint(source: ImageSource) -> bytes:
    """The start of the SHA-256 of a file's bytes, however they are given, or of the pixels of an image in memory."""
    if isinstance(source, Image.Image) or _is_array(source):
        image = open_image(source)
        return hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()[:FINGERPRINT_BYTES]
    try:
        with _as_file(source) as file:
            return hashlib.file_digest(file, "sha256").digest()[:FINGERPRINT_BYTES]
    except (OSError, TypeError, ValueError) as error:
        raise _unreadable(source, error) from None


def reusable(source: ImageSource) -> ImageSource:
    """The image as it is now, in a form that can be read twice and by several threads.

    What is in memory is copied, as a camera loop refills one buffer and a file of many frames moves one image.
    """
    try:
        if isinstance(source, Image.Image):
            return source.copy()
        if _is_array(source):
            return source.copy() if isinstance(source, np.ndarray) else source.detach().clone()
        if isinstance(source, bytearray | memoryview):
            return bytes(source)
        return _read(source) if hasattr(source, "read") else source
    except Exception as error:
        raise _unreadable(source, error) from None


def is_one_image(value: object) -> bool:
    """Whether this is one image and not a collection of them. An array of four dimensions is a batch."""
    if _is_array(value):
        return value.ndim in (2, 3)
    is_file = hasattr(value, "read")
    return is_file or isinstance(value, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)


def image_name(source: object) -> str:
    """What a message calls an image: its path if it has one, and never its content."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return f"<{len(source):,} bytes>"
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else f"<{type(source).__name__}>"


def as_viewed(image: Image.Image) -> Image.Image:
    """The picture that a viewer shows: upright, in 8 bits, and white behind what is transparent."""
    image.load()  # which already turns a TIFF upright
    if (turn := _turn(image)) is not None:
        image = image.transpose(turn)
    if not min(image.size):
        raise ValueError("it has no pixels")
    if max(image.size) > (limit := MAX_ASPECT * min(image.size)):
        left, top = (max(0, side - limit) // 2 for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")  # a copy
    image.info = {}  # with its EXIF, the picture would be turned again by the next reader
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the EXIF back, which fails on any tag of an unexpected type."""
    with suppress(Exception):  # garbage for EXIF leaves the pixels as good as ever
        orientation = image.getexif()[ExifTags.Base.Orientation]
        is_byte = isinstance(orientation, bytes) and not orientation.isdigit()
        return UPRIGHT[orientation[0] if is_byte else int(orientation)]
    return None


def _decode(file: IO[bytes], min_side: int | None) -> Image.Image:
    if not HAS_HEIC and file.read(12)[4:] in HEIC_BRANDS:
        raise ValueError("HEIC needs the library pi-heif, which is not installed")
    image = Image.open(file)
    if _is_raw(image):
        raise ValueError(RAW_ADVICE)
    if has_deep_colour(image):
        colour = read_deep_colour(image, file)
        colour.info = {"exif": image.info.get("exif", b"")}
        return as_viewed(colour)
    if min_side and image.format in ("JPEG", "MPO"):  # a phone's JPEG with a depth or gain map opens as MPO
        image.draft(None, (min_side, min_side))
    return as_viewed(image)


def _is_raw(image: Image.Image) -> bool:
    """Raw files are TIFFs whose first picture, the one that Pillow reads, is a thumbnail of one further in."""
    tags = getattr(image, "tag_v2", {})
    is_thumbnail = tags.get(ExifTags.Base.NewSubfileType) == 1 and ExifTags.Base.SubIFDs in tags
    return is_thumbnail or ExifTags.Base.DNGVersion in tags


def _as_file(source: Any) -> io.BufferedReader | io.BytesIO:
    if isinstance(source, str | os.PathLike):
        return open(source, "rb")
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if hasattr(source, "read"):
        return io.BytesIO(_read(source))
    raise TypeError("expected a path, a PIL image, bytes, a binary file, or an 8-bit array or tensor")


def _read(file: Any) -> bytes:
    """All of an open file, from its start if it can go back there, as Pillow reads one."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open as text; open it with 'rb'")
    with suppress(AttributeError, OSError):
        file.seek(0)
    return file.read()


def _is_array(value: object) -> TypeIs[np.ndarray | Tensor]:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _from_array(array: np.ndarray | Tensor) -> Image.Image:
    """Where both ends could be the channels, they are an array's last dimension and a tensor's first."""
    if str(array.dtype).removeprefix("torch.") != "uint8":
        raise TypeError(f"expected uint8 pixels from 0 to 255, got {array.dtype}")
    pixels = array if isinstance(array, np.ndarray) else array.numpy(force=True)
    if pixels.ndim == 2:
        return Image.fromarray(pixels)
    for axis in (2, 0) if isinstance(array, np.ndarray) else (0, 2):
        if pixels.ndim == 3 and pixels.shape[axis] in (1, 3, 4):
            pixels = np.moveaxis(pixels, axis, 2)
            return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    raise ValueError(f"expected [height, width] and perhaps 1, 3 or 4 channels, got {list(pixels.shape)}")


def _unreadable(source: object, error: Exception) -> UserError:
    if isinstance(error, Image.UnidentifiedImageError):
        cause = "it is empty, damaged, or in an unknown format"
    else:
        cause = getattr(error, "strerror", None) or first_line(error)
    return UserError(f"{image_name(source)}{UNREADABLE} ({cause})")


def in_threads[A, B](work: Callable[[A], B], items: Sequence[A]) -> Iterator[B]:
    """`map`, a few hundred items at a time."""
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), 256):
            yield from pool.map(work, items[start : start + 256])


def check_images(sources: Iterable[ImageSource]) -> None:
    """Find every image that cannot be decoded, now and not hours into a run."""
    sources = list(sources)
    if faults := [*filter(None, progress(in_threads(_fault, sources), "checking images", len(sources)))]:
        raise unreadable_images(faults)


def unreadable_images(faults: Sequence[UserError | str]) -> UserError:
    """One error for those of many images: the first few, and the count."""
    if len(faults) == 1:
        return UserError(str(faults[0]))
    # A long path and a long cause are each cut by themselves, so that the end of the path always shows.
    parts = (str(fault).rpartition(UNREADABLE) for fault in faults)
    return UserError(
        first_few((one_line(name, 85) + words + one_line(cause, 65) for name, words, cause in parts), 3, "; ")
    )


def _fault(source: ImageSource) -> str | None:
    try:
        open_image(source, min_side=1)  # every byte of a JPEG is still read, at an eighth of its size
    except UserError as error:
        return str(error)
    return None
