"""Decoding: every kind of source, deep and oddly tagged files, and the test view without PyTorch."""

import hashlib
import io
import itertools
import os
import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps, PngImagePlugin
from timm.data import create_transform

from hcsoinn.utils.data import images
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.data.images import check_images, fingerprint, is_one_image, open_image, reusable
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError
from tests.helpers import ROOT, write_pictures

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
HEIC = ROOT / "tests/phone.heic"  # 96 × 64 when upright, red above blue, and stored on its side


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_every_kind_of_source_gives_the_same_picture(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := encoded(PIXELS))
    tensor = torch.from_numpy(PIXELS)
    with path.open("rb") as file:
        files = [path, str(path), data, bytearray(data), io.BytesIO(data), file]
        in_memory = [Image.open(path), PIXELS, np.asfortranarray(PIXELS), tensor, tensor.permute(2, 0, 1)]
        for source in files + in_memory:
            assert is_one_image(source)
            assert_array_equal(open_image(source), PIXELS)
        assert {*map(fingerprint, files)} == {hashlib.sha256(data).digest()[:16]}
    assert len({*map(fingerprint, in_memory)}) == 1
    assert fingerprint(PIXELS) != fingerprint(PIXELS.reshape(60, 40, 3))
    for grey in (GREY, GREY[..., None], torch.from_numpy(GREY)[None]):
        assert_array_equal(open_image(grey), np.dstack([GREY] * 3))
    assert not any(map(is_one_image, ([path], PIXELS[None], np.array(["a.png"]))))


def test_a_stream_that_cannot_go_back_is_made_reusable():
    reading, writing = os.pipe()
    os.write(writing, encoded(PIXELS[:4]))
    os.close(writing)
    with open(reading, "rb") as pipe:
        source = reusable(pipe)
    assert fingerprint(source) == fingerprint(encoded(PIXELS[:4]))
    assert_array_equal(open_image(source), PIXELS[:4])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (encoded(PIXELS)[:3000], "<3,000 bytes>: cannot be read"),
        (PIXELS / 255, "expected uint8 pixels from 0 to 255, got float64"),
        (torch.zeros(3, 8, 8, dtype=torch.bfloat16), "got torch.bfloat16"),
        (PIXELS[None], "got [1, 40, 60, 3]"),
        (PIXELS[:0], "<ndarray>"),
        (io.StringIO("text"), "open it with 'rb'"),
        (None, "expected a path"),
        (3, "expected a path"),
        ("absent\n.png", "absent\\n.png: cannot be read as an image (No such file"),
    ],
    ids=range(9),
)
def test_a_bad_source_is_one_short_line(source, words):
    with pytest.raises(UserError) as raised:
        open_image(source)
    assert words in str(raised.value)
    assert len(str(raised.value)) < 150


@pytest.mark.parametrize(
    ("dtype", "factor", "offset"),
    [
        *[("u2", factor, 0) for factor in (1, 4, 16, 64, 257)],
        *[("i4", factor, 0) for factor in (1, 16, 65536)],
        *[("f4", factor, 0) for factor in (1e-9, 0.001, 1 / 255, 0.1, 1, 16, 1e20)],
        ("u2", 2, 30_000),
        ("i4", 8, -1000),
        ("f4", 1 / 128, -1),
        ("f4", 0.05, 290),
    ],
)
def test_a_deep_image_reads_as_its_8_bit_copy(dtype, factor, offset):
    deep = (GREY.astype(float) * factor + offset).astype(dtype)
    deep[0, :2] = (np.nan, np.inf) if dtype == "f4" else np.iinfo(dtype).max  # faulty pixels
    assert_allclose(np.array(open_image(encoded(deep, "TIFF")))[1:, :, 0], GREY[1:], atol=1)


def test_a_dim_picture_keeps_its_brightness_and_a_blank_one_is_read():
    assert_array_equal(np.array(open_image(encoded((GREY // 2).astype("u2") * 16)))[..., 0], GREY // 2)
    assert not np.any(open_image(np.zeros((4, 4), "u1")))
    assert not np.any(open_image(encoded(np.full((4, 4), np.nan, "f4"), "TIFF")))


def deep_png(samples):
    header = struct.pack(">IIBBBBB", 60, 40, 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def directory(*entries):
    """A TIFF header and one directory, from (tag, type, count, at most four bytes)."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4)


def deep_tiff(samples, compression):
    strip = samples.astype("<u2").tobytes()
    strip = zlib.compress(strip) if compression == 8 else strip
    tags = {256: 60, 257: 40, 258: 16, 259: compression, 262: 2, 273: 200, 277: 3, 278: 40, 279: len(strip)}
    return directory(*((tag, 4, 1, struct.pack("<I", value)) for tag, value in tags.items())).ljust(200) + strip


@pytest.mark.parametrize("factor", [1, 4, 16, 257])
def test_deep_colour_reads_as_its_8_bit_copy(factor):
    samples = PIXELS.astype("u2") * factor
    for file in (deep_png(samples), deep_tiff(samples, 1), deep_tiff(samples, 8)):
        assert_array_equal(open_image(file), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_each_orientation_is_pillows_and_is_applied_once(kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        file = encoded(PIXELS, kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert_array_equal(open_image(open_image(file)), expected)
        assert_array_equal(open_image(Image.open(io.BytesIO(file))), expected)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")  # pytest resets the filter that the module set
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_odd_exif_does_not_stop_a_photo(kind):
    def size(block):
        return open_image(encoded(PIXELS, kind, exif=b"Exif\0\0" + block)).size

    for tag, odd_type in itertools.product((271, 282, 296, 34665, 34853), range(1, 13)):
        assert size(directory((274, 3, 1, b"\6"), (tag, odd_type, 1, b"\x08"))) == (40, 60)
    for orientation in ((274, 2, 2, b"6"), (274, 1, 1, b"\6"), (274, 4, 1, b"\6")):
        assert size(directory(orientation)) == (40, 60)
    for garbage in (b"nonsense" * 9, b"II*\0\xff\xff\xff\x7f", directory((274, 3, 1, b"\x63"))):
        assert size(garbage) == (60, 40)


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "JPEG", "GIF"])
def test_a_damaged_file_is_read_or_refused(kind):
    whole, refused = encoded(PIXELS, kind), 0
    for start in range(0, 600, 12):
        try:
            open_image(whole[:start] + bytes(12) + whole[start + 12 :])
        except UserError:
            refused += 1
    assert refused


@pytest.mark.skipif(not images.HAS_HEIC, reason="pi-heif is not installed")
def test_heic_is_read_upright():
    pixels = np.array(open_image(HEIC))
    assert pixels.shape == (64, 96, 3)
    assert_allclose(pixels[[8, 56], 48], [(200, 40, 40), (40, 40, 200)], atol=6)


def test_heic_names_the_library_that_it_lacks(monkeypatch):
    monkeypatch.setattr(images, "HAS_HEIC", False)
    with pytest.raises(UserError, match=r"phone\.heic.*needs the library pi-heif"):
        open_image(HEIC)
    assert_array_equal(open_image(encoded(PIXELS)), PIXELS)


def test_camera_raw_is_not_taken_for_its_thumbnail(tmp_path):
    (tmp_path / "a.NEF").write_bytes(encoded(PIXELS, "TIFF"))
    renamed = [encoded(PIXELS, "TIFF", tiffinfo=tags) for tags in ({50706: b"\1\4\0\0"}, {254: 1, 330: 8})]
    for source in (tmp_path / "a.NEF", *renamed):
        with pytest.raises(UserError, match="camera raw"):
            open_image(source)


def test_thousands_of_unreadable_files_are_counted():
    with pytest.raises(UserError, match=r"^0\.jpg: .*; 1\.jpg: .*; 2\.jpg: [^;]* and 1,997 more$"):
        check_images(f"{index}.jpg" for index in range(2000))


def test_a_fresh_process_has_our_settings_and_needs_no_torch(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<x/>" * 2_000_000, zip=True)
    (tmp_path / "xmp.png").write_bytes(encoded(PIXELS, pnginfo=text))
    (tmp_path / "exif.jpg").write_bytes(encoded(PIXELS, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff"))
    program = """
import sys
sys.modules["torch"] = None
from hcsoinn.utils.data import folders, images, labelled, transforms
from hcsoinn.utils.report import log, tables
images.check_images(sys.argv[1:])
print(transforms.Preprocessing().pixels(images.open_image(sys.argv[1])).shape)
"""
    command = [sys.executable, "-c", program, tmp_path / "xmp.png", tmp_path / "exif.jpg"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(3, 224, 224)\n", "")


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest", "lanczos"])
def test_the_test_view_has_exactly_timms_pixels(mode, interpolation):
    rng, mean = np.random.default_rng(0), (0.485, 0.456, 0.406)
    for size, fraction in itertools.product((32, 37), (0.875, 0.9, 1.0, 1.15)):
        options = {"interpolation": interpolation, "mean": mean, "crop_mode": mode}
        ours = pickle.loads(pickle.dumps(Preprocessing(size, fraction, **options).view(augment=False)))
        timms = create_transform(size, crop_pct=fraction, normalize=False, **options)
        for height, width in [(size, size), *rng.integers(8, 130, (12, 2))]:
            image = Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))
            assert torch.equal(ours(image), timms(image))


def test_a_large_jpeg_is_decoded_smaller_except_in_a_named_set(tmp_path):
    path = write_pictures(tmp_path / "cub", classes=1) / "test/class-000/0.png"
    Image.fromarray(PIXELS).resize((1500, 1000), Image.BICUBIC).save(path, "JPEG", quality=95)
    preprocessing = Preprocessing(size=64)
    own, named = (load_dataset(name, tmp_path).test for name in (str(tmp_path / "cub"), "cub"))
    small, whole = (split.read(str(path), preprocessing.min_side()) for split in (own, named))
    assert (small.size, whole.size) == ((375, 250), (1500, 1000))
    assert np.abs(preprocessing.pixels(small).astype(int) - preprocessing.pixels(whole)).mean() < 1
    assert own.read(str(path), preprocessing.min_side(augment=True)).size == (750, 500)

    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(UserError, match="truncated"):
        check_images([path])
