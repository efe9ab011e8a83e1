"""Inputs that would give a wrong figure or a broken model without a word."""

import shutil

import pytest
import timm
import torch

from hcsoinn.convs.extractor import Extractor
from hcsoinn.trainer import Experiment
from hcsoinn.utils.classifiers.ranpac import RanPAC
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.machine import Machine
from hcsoinn.utils.storage.run_folder import read_results
from tests.helpers import as_options, contents, copy_classes, write_config


def test_copies_in_an_unsplit_folder_change_nothing(pictures, tmp_path):
    clean = load_dataset(str(folder := copy_classes(pictures, tmp_path, range(3))), tmp_path)
    for image in [*folder.glob("*/*.png")]:
        shutil.copy(image, image.with_stem(f"{image.stem}_copy"))
    doubled = load_dataset(str(folder), tmp_path)
    assert (doubled.train.items.tolist(), doubled.test.items.tolist()) == ([*clean.train.items], [*clean.test.items])


def test_a_copy_of_a_training_image_is_not_tested_on(pictures, tmp_path):
    shutil.copytree(pictures, folder := tmp_path / "photos")
    shutil.copy(folder / "train/class-000/0.png", folder / "test/class-000/copy.png")
    assert len(load_dataset(str(folder), tmp_path).test) == 18
    shutil.rmtree(folder / "test")
    shutil.copytree(folder / "train", folder / "test")
    with pytest.raises(UserError, match="every test image is a copy"):
        load_dataset(str(folder), tmp_path)


def test_a_split_under_an_unknown_name_is_not_taken_for_a_class(refusal, small, pictures, tmp_path):
    shutil.copytree(pictures, folder := tmp_path / "photos")
    (folder / "test").rename(folder / "eval")
    assert "eval may be a class or a split" in refusal("learn", "model", folder, *as_options(small))


def test_one_image_in_two_classes_is_named(learn, pictures, tmp_path):
    folder = copy_classes(pictures, tmp_path / "photos", range(2))
    shutil.copy(folder / "class-000/0.png", folder / "class-001/stray.png")
    assert "stray.png is a copy of" in learn("model", folder)


def test_a_last_step_that_diverges_saves_nothing(refusal, small, pictures, tmp_path):
    keys = small | {"model_name": "aper_finetune", "init_lr": 1e30, "tuned_epoch": 1}
    assert "lower the learning rate" in refusal("learn", "model", pictures, *as_options(keys))
    assert not contents(tmp_path / "model")


def test_a_memory_too_small_for_the_last_task_is_refused_before_the_first(refusal, tiny, small, tmp_path):
    config = write_config(tmp_path / "c.json", tiny | small | {"model_name": "icarl", "memory_size": 5})
    assert "memory_size" in refusal("--config", config, "--output", "run")
    assert not (tmp_path / "run").exists()


def test_a_full_gpu_is_one_line(refusal, tiny, monkeypatch, tmp_path):
    def fill(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Experiment, "run", fill)
    assert "lower batch_size" in refusal("--config", write_config(tmp_path / "c", tiny | {"model_name": "simplecil"}))


@pytest.mark.parametrize(("in_hardware", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_the_default_precision_is_the_hardwares(cli, tiny, small, monkeypatch, tmp_path, in_hardware, expected):
    if in_hardware and not Machine.choose(["cpu"]).has_bfloat16():
        pytest.skip("this CPU has no bfloat16")
    monkeypatch.setattr(Machine, "has_bfloat16", lambda _: in_hardware)
    keys = {key: value for key, value in (tiny | small).items() if key != "precision"}
    assert cli("--config", write_config(tmp_path / "c", keys | {"model_name": "coda_hcsoinn"}), "--output", "r")[0] == 0
    results = read_results(tmp_path / "r/seed_1/results.json")
    assert results.environment.precision == expected
    assert results.heads["HC-SOINN-W"].last > 80


def test_a_feature_does_not_hold_the_tokens_it_was_cut_from():
    model = timm.create_model("xcit_nano_12_p16_224", num_classes=0, depth=1).eval()
    features = Extractor(model, model.num_features)(torch.rand(2, 3, 32, 32))
    assert features.untyped_storage().nbytes() == features.nbytes


def test_one_more_image_does_not_choose_ranpacs_ridge():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(10).repeat(20)
    features = torch.randn(10, 16, generator=generator)[labels] + 2 * torch.randn(200, 16, generator=generator)
    head = RanPAC(300)
    head.partial_fit(features[1:], labels[1:])
    ridge = head.ridge.item()
    head.partial_fit(features[:1], labels[:1])
    assert head.ridge.item() == ridge > 100
