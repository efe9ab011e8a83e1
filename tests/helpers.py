"""What several test files share."""

import json
import re
import shlex
import shutil
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from hcsoinn.models.engine.registry import make_settings
from hcsoinn.models.engine.trial import Trial
from hcsoinn.utils.data.catalogue import load_dataset

ROOT = Path(__file__).resolve().parents[1]
SMALL = "test_vit.r160_in1k"  # timm's own toy: 64 wide, 6 deep
ALL_HEADS = {"use_hc_soinn": True, "use_feature_alignment": True, "use_hc_soinn_fc_fusion": True}
ON_SIX_BLOCKS = {
    "sema": {"adapt_start_layer": 4, "adapt_end_layer": 5, "exp_threshold": 0},  # grows in every task
    "cllora": {"general_pos": [0, 1, 2], "specific_pos": [3, 4, 5]},
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def write_pictures(folder, classes, train=6, test=3, size=40):
    """An image folder in which each class is a colour of its own, under noise."""
    rng = np.random.default_rng(0)
    for label in range(classes):
        colour = rng.uniform(40, 215, 3)
        for split, count in (("train", train), ("test", test)):
            (folder / split / f"class-{label:03}").mkdir(parents=True)
            for index in range(count):
                pixels = (colour + rng.normal(0, 25, (size, size, 3))).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / split / f"class-{label:03}" / f"{index}.png")
    return folder


def write_small_weights(path):
    """Weights that no release of PyTorch or timm changes, since the saved model in tests/format-1 was made on them."""
    state = {}
    for name, tensor in timm.create_model(SMALL, num_classes=0).state_dict().items():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.05, tensor.shape)
        state[name] = torch.from_numpy(values + (tensor.ndim == 1 and name.endswith("weight"))).float()
    save_file(state, path)
    return path


def copy_classes(pictures, target, labels, pattern="*"):
    """Some of the training images that `write_pictures` made."""
    for label in labels:
        (target / f"class-{label:03}").mkdir(parents=True, exist_ok=True)
        for image in (pictures / "train" / f"class-{label:03}").glob(pattern):
            shutil.copy(image, target / f"class-{label:03}")
    return target


def contents(folder):
    """Every file of a folder but its locks."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def as_options(keys):
    return [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]


def write_config(path, keys):
    path.write_text(json.dumps(keys))
    return path


@cache
def stock_timm(name, weights, image_size):
    """The checkpoint, loaded and run by timm alone."""
    overlay = {"file": weights, "custom_load": False}
    return timm.create_model(name, True, num_classes=0, img_size=image_size, pretrained_cfg_overlay=overlay).eval()


class Stream(Trial):
    """A trial on the data set of its keys, open to inspection between tasks."""

    def __init__(self, keys, model_name, **changes):
        keys = {**keys, "model_name": model_name, **changes}
        super().__init__(keys, load_dataset(make_settings(keys)[0].dataset, Path("data")))
        self.train, self.test = self.source.train, self.source.test

    @torch.no_grad()
    def stock_features(self, ids=range(8)):
        settings = self.settings
        return stock_timm(settings.backbone_type, settings.backbone_weights, settings.image_size)(
            self.batch(ids).images
        )

    def learned(self):
        """A copy of all state but the backbone's."""
        state = self.learner.state_dict()
        return {name: tensor.clone() for name, tensor in state.items() if not name.startswith("backbone.")}


def outcome(folder):
    results = json.loads(Path(folder, "seed_1/results.json").read_text())
    return {key: value for key, value in results.items() if key != "seconds"}


def is_tidy(folder):
    return contents(folder).keys() == {"model.json", *json.loads((folder / "model.json").read_text())["parts"].values()}


def page(name):
    """The blocks of Python on a page of the manual, and the words of its commands."""
    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    commands = re.findall(r"^python main\.py (.*)$", text, re.MULTILINE)
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL), [*map(shlex.split, commands)]
