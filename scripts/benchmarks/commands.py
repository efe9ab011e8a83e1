"""Each command as a user runs it, start-up included, against a plain script that embeds the images with stock timm."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from hcsoinn import load
from hcsoinn.utils.report.tables import Number, Table

from .timing import Bench

MAIN = Path(__file__).resolve().parents[2] / "main.py"
CLASSES = 4
STOCK = """
import sys, timm, torch, torchvision
name, weights, folder, device = sys.argv[1:]
overlay = {"file": weights, "custom_load": False} if weights else {}
model = timm.create_model(name, True, num_classes=0, pretrained_cfg_overlay=overlay).eval().to(device)
view = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torchvision.datasets.ImageFolder(folder, view)
with torch.no_grad():
    torch.cat([model(batch.to(device)) for batch, _ in torch.utils.data.DataLoader(images, 16)]).cpu()
"""


def python(*argv: object, status: int = 0) -> None:
    done = subprocess.run([sys.executable, *map(str, argv)], capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(done.stderr)


def startup(bench: Bench) -> Table:
    cases = {
        "python -c pass": partial(python, "-c", "pass"),
        "--help": partial(python, MAIN, "--help"),
        "A config that is missing or not JSON": partial(python, MAIN, "--config", MAIN, status=2),
        "A mistyped key": partial(python, MAIN, "--config", "coda_hcsoinn", "--set", "tuned_epocs=1", status=2),
        "--dry-run": partial(python, MAIN, "--config", "coda_hcsoinn", "--dry-run"),
    }
    times = bench.best(*cases.values())
    return Table(["Start-up", "Seconds"], [[name, Number(each)] for name, each in zip(cases, times, strict=True)])


def commands(bench: Bench) -> Table:
    sizes = bench.sizes(20, 200)
    columns = [_time_commands(bench, size) for size in sizes]
    rows: list[list[str | Number]] = [
        [name, *(Number(column[name], style=".1f") for column in columns)] for name in columns[0]
    ]
    return Table(["Command", *(f"{size} photos (s)" for size in sizes)], rows)


def _time_commands(bench: Bench, size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        photos, model, out = (Path(scratch, name) for name in ("photos", "model", "out"))
        files = write_photos(photos, size)
        device = str(bench.machine.device)
        keys = ["--set", f"backbone_type={bench.backbone}", "--set", f"backbone_weights={json.dumps(bench.weights)}"]

        def command(*argv: object) -> None:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            python(MAIN, *argv, "--device", device)

        command("learn", model, photos, *keys)
        loaded = load(model, device=device)
        stream = ["--set", f"dataset={photos}", "--set", "init_cls=2", "--set", "increment=2"]
        cases: dict[str, Callable[[], object]] = {
            "Stock timm, features alone": partial(
                python, "-c", STOCK, bench.backbone, bench.weights or "", photos, device
            ),
            "embed": partial(command, "embed", photos, out / "features.npz", *keys),
            "learn": partial(command, "learn", out, photos, *keys),
            "predict": partial(command, "predict", model, photos),
            "evaluate": partial(command, "evaluate", model, photos, "--plot", out / "confusion.png"),
            "A run of simplecil_hcsoinn": partial(
                command, "--config", "simplecil_hcsoinn", *stream, *keys, "--output", out
            ),
            "Model.predict, once loaded": partial(loaded.predict, files),
        }
        return dict(zip(cases, bench.best(*cases.values()), strict=True))


def write_photos(folder: Path, size: int, shape: tuple[int, int] = (640, 480)) -> list[Path]:
    """Smooth JPEGs, in class folders."""
    rng, files = np.random.default_rng(0), [folder / f"{index % CLASSES}/{index}.jpg" for index in range(size)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize(shape).save(file)
    return files
