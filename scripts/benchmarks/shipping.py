"""An exported file against its model's folder, and against a plain loop on stock timm. Each runs in a new process."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hcsoinn.utils.report.tables import Number, Table

from .commands import MAIN, write_photos
from .timing import Bench

PHONE = (4000, 3000)
# What one would write without hcsoinn. It prints the seconds of its loop, as the next program does.
PLAIN_LOOP = """
import sys, time, timm, torch
from pathlib import Path
from PIL import Image
name, weights, folder = sys.argv[1:]
overlay = {"file": weights, "custom_load": False} if weights else {}
model = timm.create_model(name, True, num_classes=0, pretrained_cfg_overlay=overlay).eval()
view = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
means = torch.nn.functional.normalize(torch.randn(4, model.num_features))
start = time.perf_counter()
with torch.no_grad():
    for path in sorted(Path(folder).iterdir()):
        (model(view(Image.open(path).convert("RGB"))[None]) @ means.T).argmax().item()
print(time.perf_counter() - start)
"""
OUR_LOOP = """
import sys, time, hcsoinn
from pathlib import Path
model = hcsoinn.load(sys.argv[1])
start = time.perf_counter()
model.predict(sorted(Path(sys.argv[2]).iterdir()))
print(time.perf_counter() - start)
"""
# A child's peak memory starts from its parent's, so a small process stands between this one and the one measured.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(time.perf_counter() - start)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # at the peak
    printed: list[str]


def shipping(bench: Bench) -> Table:
    header = ["An exported file, on the CPU", "Against", "Theirs", "Ours", "Ratio"]
    if find_spec("onnxruntime") is None:
        return Table(header, [["Not run: ONNX Runtime is not installed", "", "", "", ""]])
    with tempfile.TemporaryDirectory() as scratch:
        small, phone, model, file = (Path(scratch, name) for name in ("small", "phone", "model", "model.onnx"))
        photo = write_photos(small, 20)[0]
        count = bench.sizes(4, 40)[-1]
        write_phone_photos(phone, count)
        keys = ["--set", f"backbone_type={bench.backbone}", "--set", f"backbone_weights={json.dumps(bench.weights)}"]
        run(MAIN, "learn", model, small, *keys, "--device", "cpu")
        run(MAIN, "export", model, file, "--int8")
        programs = [
            (MAIN, "predict", model, photo, "--device", "cpu"),
            (MAIN, "predict", file, photo),
            ("-c", PLAIN_LOOP, bench.backbone, bench.weights or "", phone),
            ("-c", OUR_LOOP, file, phone),
        ]
        rounds = [[run(*argv) for argv in programs] for _ in range(bench.repeats)]
    folder, cold, plain, ours = (min(usages) for usages in zip(*rounds, strict=True))
    loops = (1000 * float(each.printed[-1]) / count for each in (plain, ours))
    stock = "A plain loop on stock timm"
    rows = [
        _row("A cold predict of one photo from the int8 file (s)", "The model's folder", folder.seconds, cold.seconds),
        _row("Its peak memory (MB)", "The model's folder", folder.megabytes, cold.megabytes),
        _row(f"A folder of {count} 12-megapixel photos, with start-up (s)", stock, plain.seconds, ours.seconds),
        _row("Each of those photos, once loaded (ms)", stock, *loops),
    ]
    return Table(header, rows)


def run(*argv: object) -> Usage:
    environment = os.environ | {"PYTHONPATH": str(MAIN.parent)}
    done = subprocess.run(
        [sys.executable, "-S", "-c", MEASURE, *map(str, argv)], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    *printed, seconds, peak = done.stdout.splitlines()
    return Usage(float(seconds), int(peak) / 1e6, printed)


def write_phone_photos(folder: Path, count: int) -> None:
    """Copies of one JPEG with enough grain to take about 3 MB, as a phone's does."""
    rng = np.random.default_rng(0)
    smooth = np.asarray(Image.fromarray(rng.integers(8, 240, (24, 32, 3), dtype=np.uint8)).resize(PHONE))
    grain = rng.integers(0, 16, (*smooth.shape[:2], 1), dtype=np.uint8)
    folder.mkdir()
    Image.fromarray(np.minimum(smooth, 240) + grain).save(first := folder / "0.jpg", quality=88)
    for index in range(1, count):
        first.copy(folder / f"{index}.jpg")


def _row(work: str, against: str, theirs: float, ours: float) -> list[str | Number]:
    figures = (Number(each, style=",.2f" if each < 100 else ",.0f") for each in (theirs, ours))
    return [work, against, *figures, Number(theirs / ours, style=".1f")]
