"""PILOT's class order, tasks and transforms; named data sets; feature files; the loader."""

import pickle
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision import datasets, transforms

from hcsoinn.backbone.names import TINY
from hcsoinn.models.engine.factory import make_preprocessing
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.data.dataset import Dataset, Split
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.names import PILOT_SETS
from hcsoinn.utils.data.sample_index import image_shard
from hcsoinn.utils.data.tasks import arrange, class_order, split_classes
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from tests.helpers import Stream, write_pictures

CPU = Machine(torch.device("cpu"), workers=0)


@pytest.mark.parametrize(
    ("seed", "n_classes", "first"),
    [
        (1993, 100, [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]),
        (1993, 200, [168, 136, 51, 9, 183, 101, 171, 99, 42, 159]),
        (0, 200, [18, 170, 107, 98, 177, 182, 5, 146, 12, 152]),
    ],
)
def test_class_orders_are_pilots(seed, n_classes, first):
    assert class_order(n_classes, seed, shuffle=True)[:10].tolist() == first
    assert class_order(n_classes, seed, shuffle=False).tolist() == list(range(n_classes))


def test_a_remainder_is_a_task_of_its_own():
    assert split_classes(100, 50, 20) == [range(50), range(50, 70), range(70, 90), range(90, 100)]
    assert split_classes(100, 100, 7) == [range(100)]
    with pytest.raises(UserError, match=r"101 classes.*only 100"):
        split_classes(100, 101, 10)


def test_samples_come_class_by_class_in_source_order():
    split = Split(np.arange(8), np.array([2, 0, 2, 1, 2, 0, 2, 1]), int)
    data = arrange(Dataset(split, split, ["a", "b", "c"]), np.array([2, 0]), test_per_class=2)
    assert data.class_names == ["c", "a"]
    assert (data.train.items.tolist(), data.train.labels.tolist()) == ([0, 2, 4, 6, 1, 5], [0, 0, 0, 0, 1, 1])
    assert (data.test.items.tolist(), data.test.labels.tolist()) == ([0, 4, 1, 5], [0, 0, 1, 1])


@pytest.fixture
def photo():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), dtype=np.uint8))


def seen(preprocessing, image, augment=False):
    return preprocessing.scaler(CPU.device)(preprocessing.view(augment)(image))


@pytest.mark.parametrize(
    ("method", "dataset", "side", "resampling", "area"),
    [
        ("simplecil", "cifar224", 256, Image.BICUBIC, 0.05),
        ("coda_prompt", "cub", 256, Image.BICUBIC, 0.05),
        ("coda_prompt", "cifar224", 224, Image.BILINEAR, 0.08),
        ("coda_prompt", "imagenetr", 256, Image.BILINEAR, 0.08),
    ],
)
def test_pilots_transforms(method, dataset, side, resampling, area, tiny, photo):
    learner = Stream(tiny, method).learner
    learner.settings = learner.settings.model_copy(
        update={"dataset": dataset, "preprocessing": "pilot", "image_size": None}
    )
    preprocessing, margin = make_preprocessing(learner), (side - 224) // 2
    expected = np.array(photo.resize((side, side), resampling))[margin : margin + 224, margin : margin + 224]
    assert_close(seen(preprocessing, photo), torch.from_numpy(expected).permute(2, 0, 1) / 255, atol=0, rtol=0)

    published = [transforms.RandomResizedCrop(224, (area, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    for seed in range(4):
        torch.manual_seed(seed)
        expected = transforms.Compose(published)(photo)
        torch.manual_seed(seed)
        assert torch.equal(seen(preprocessing, photo, augment=True), expected)


@pytest.mark.parametrize("name", [TINY, "resnet50.a1_in1k"])
def test_a_backbones_preprocessing_is_timms(name, photo):
    config, photo = timm.get_pretrained_cfg(name).to_dict(), photo.crop((0, 0, 300, 217))
    expected = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))(photo)
    assert_close(seen(Preprocessing.of_backbone(config), photo), expected)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_each_crop_mode_is_timms_and_a_stored_image_keeps_its_view(mode, photo):
    config, photo = timm.get_pretrained_cfg(TINY).to_dict() | {"crop_mode": mode}, photo.resize((411, 300))
    preprocessing = Preprocessing.of_backbone(config)
    expected = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))(photo)
    assert_close(seen(preprocessing, photo), expected)
    (stored,) = image_shard(Split(np.array(photo)[None], np.zeros(1), Image.fromarray), [0], preprocessing).values()
    assert stored.size < np.array(photo).size
    assert_close(seen(preprocessing, Image.fromarray(stored)), expected)


def test_a_folder_is_listed_as_torchvision_lists_it(pictures):
    data, expected = load_dataset(str(pictures), Path()), datasets.ImageFolder(pictures / "train")
    assert data.class_names == expected.classes
    assert list(zip(data.train.items, data.train.labels, strict=True)) == expected.samples


def test_workers_change_no_training_view_and_test_views_draw_no_random_number(pictures):
    split, batches = load_dataset(str(pictures), Path()).train, np.arange(16).reshape(4, 4)

    def views(workers, augment):
        torch.manual_seed(0)
        loader = Loader(split, Preprocessing(size=32), Machine(CPU.device, workers))
        return torch.cat([images for images, _ in loader(batches, augment)]), torch.rand(1)

    assert_close(views(0, True), views(2, True), atol=0, rtol=0)
    assert views(0, False)[1] == torch.rand(1, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unreadable_image_is_named_in_one_line(workers, tmp_path):
    write_pictures(tmp_path / "cub", classes=1)
    (tmp_path / "cub/train/class-000/3.png").write_bytes(b"")
    loader = Loader(load_dataset("cub", tmp_path).train, Preprocessing(size=32), Machine(CPU.device, workers))
    with pytest.raises(UserError, match=r"^[^\n]*3\.png: cannot be read[^\n]*$"):
        list(loader(np.arange(6)[:, None]))


@pytest.mark.parametrize("name", PILOT_SETS)
def test_a_named_set_reads_class_folders_under_the_root(name, tmp_path):
    write_pictures(tmp_path / PILOT_SETS[name].folders[0], classes=2, train=2, test=1, size=8)
    data = load_dataset(name, tmp_path)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 0, 1, 1], [0, 1])


def test_a_missing_set_says_where_to_get_it_and_where_to_put_it(refusal, tmp_path):
    line = refusal("--config", "simplecil", "--set", "dataset=imagenetr", "--data-root", "here")
    assert "LAMDA-PILOT" in line
    assert str(Path("here/imagenet-r")) in line
    assert "does not exist" in refusal("--config", "simplecil", "--set", "dataset=no/such/folder")
    assert list(tmp_path.iterdir()) == []


def test_cifar_comes_through_torchvision(monkeypatch, tmp_path, refusal):
    def offline(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setattr(datasets.CIFAR100, "download", offline)
    assert "cifar-100-python.tar.gz" in refusal("--config", "simplecil")

    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), dtype=np.uint8)

    def download(archive):
        folder = tmp_path / "cifar-100-python"
        folder.mkdir(exist_ok=True)
        for name in ("train", "test"):
            (folder / name).write_bytes(pickle.dumps({"data": pixels.reshape(2, -1), "fine_labels": [1, 0]}))
        (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bee"]}))

    monkeypatch.setattr(datasets.CIFAR100, "download", download)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *args: True)
    data = load_dataset("cifar224", tmp_path)
    assert (data.class_names, data.train.labels.tolist()) == (["apple", "bee"], [1, 0])
    assert np.array_equal(data.test.open(data.test.items[1]), pixels[1].transpose(1, 2, 0))


def test_no_digit_is_in_both_splits():
    data = load_dataset("digits", Path())
    assert (len(data.train), len(data.test)) == (1348, 449)
    assert not {item.tobytes() for item in data.train.items} & {item.tobytes() for item in data.test.items}


def feature_file(folder, **changes):
    arrays = {"train_features": np.eye(3, dtype=np.float16), "train_labels": ["7", "007", "x"]}
    arrays |= {"test_features": np.eye(3)[:2], "test_labels": ["x", "7"]} | changes
    np.savez(folder / "f.npz", **{key: value for key, value in arrays.items() if value is not None})
    return str(folder / "f.npz")


def test_labels_of_a_feature_file_match_by_value(tmp_path):
    data = load_dataset(feature_file(tmp_path), Path())
    assert data.class_names == ["007", "7", "x"]
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([1, 0, 2], [2, 1])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"test_labels": None}, "lacks test_labels"),
        ({"test_labels": ["x", "y"]}, "'y', which is no class"),
        ({"test_labels": ["x"]}, "test_labels [n]"),
        ({"test_features": np.ones((2, 4))}, "3 wide, test_features 4"),
        ({"train_features": np.diag([1, np.nan, 1])}, "row 1 of train_features"),
        ({"train_features": np.diag([1, 1, 0])}, "row 2 of train_features"),
        ({"train_labels": np.array([{}, {}, {}])}, "plain arrays"),
        ({"class_names": ["a"]}, "positions"),
        ({"class_names": "a"}, "positions"),
        ({"train_features": np.diag([1, 1e300, 1])}, "row 1 of train_features"),
        ({"test_labels": [7, 7]}, "train_labels are <U3"),
        ({"train_labels": ["7", "x", "a\nb"]}, "control character"),
    ],
)
def test_a_bad_feature_file_is_refused(changes, words, refusal, tmp_path):
    line = refusal("--config", "simplecil", "--set", f"dataset={feature_file(tmp_path, **changes)}")
    assert "f.npz" in line
    assert words in line
