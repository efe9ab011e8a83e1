"""`learn`, `predict`, `evaluate` and `load`."""

import csv
import json
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from safetensors.torch import save_file

from hcsoinn import HCSOINN, load
from hcsoinn.models import simplecil
from hcsoinn.utils.errors import UserError
from tests.helpers import SMALL, as_options, contents, copy_classes, needs_cuda, stock_timm, write_config

NAMES = [f"class-{label:03}" for label in range(6)]
CODA = ("--config", "coda_hcsoinn", "--set=max_epochs=1")


@torch.no_grad()
def stock_features(model, paths, size):
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": size}, model=model))
    return model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])).numpy()


def test_the_default_is_the_whitened_head_on_timms_features(learn, small, pictures, queries, tmp_path):
    assert "Classes: 6 (6 new). Images: 36 (36 new). It predicts with HC-SOINN-W." in learn("m", pictures / "train")
    stock, paths = stock_timm(SMALL, small["backbone_weights"], 32), sorted(pictures.glob("train/*/*.png"))
    head = HCSOINN(whiten=True).fit(stock_features(stock, paths, 32), [path.parent.name for path in paths])
    model = load("m")
    assert_allclose(model.scores(queries), head.class_scores(stock_features(stock, queries, 32)), atol=1e-3)
    assert model.predict(queries) == [path.parent.name for path in queries]
    assert not list(tmp_path.glob("m/images*"))


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_convnext.r160_in1k", "test_vit3.r160_in1k"])
def test_any_timm_model_is_an_extractor(name, learn, pictures, queries, tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model(name).state_dict(), tmp_path / "w.safetensors")
    keys = {"backbone_type": name, "backbone_weights": "w.safetensors", "image_size": None, "use_ncm": True}
    learn("m", copy_classes(pictures, tmp_path / "two", [0, 1]), *as_options(keys))
    stock = stock_timm(name, str(tmp_path / "w.safetensors"), None)
    means = stock_features(stock, sorted(tmp_path.glob("two/*/*.png")), 160).reshape(2, 6, -1).mean(1)
    means_of = load("m")._state.pipeline.heads["NCM"].classifiers[range(1)].means
    assert_allclose(means_of.cpu(), means, atol=2e-3, rtol=1e-2)
    assert load("m").predict(queries[:6]) == [NAMES[0]] * 3 + [NAMES[1]] * 3


def test_a_size_that_the_backbone_lacks_is_refused(refusal, pictures):
    save_file(timm.create_model("levit_128s").state_dict(), "w.safetensors")
    keys = {"backbone_type": "levit_128s.fb_dist_in1k", "backbone_weights": "w.safetensors", "image_size": 96}
    assert "does not take 96 pixels" in refusal("learn", "m", pictures, *as_options(keys))


def test_a_growing_folder_ends_as_one_call_does(learn, pictures, queries, tmp_path):
    learn("whole", pictures / "train")
    folder = copy_classes(pictures, tmp_path / "photos", [4, 1], "[01].png")
    learn("grown", folder)
    assert "Classes: 3 (1 new). Images: 12 (8 new)" in learn(
        "grown", copy_classes(pictures, folder, [4, 0, 1], "[0-3]*")
    )
    learn("grown", copy_classes(pictures, folder, range(6)))
    grown = load("grown")
    assert grown.classes == [NAMES[label] for label in (1, 4, 0, 2, 3, 5)]
    assert_allclose(grown.scores(queries)[:, np.argsort(grown.classes)], load("whole").scores(queries), atol=2e-3)


def test_a_model_can_begin_with_one_image(learn, pictures, queries, tmp_path):
    for label, expected in ((0, [0, 0]), (1, [0, 1])):
        learn("m", copy_classes(pictures, tmp_path / "p", [label], "0.png"))
        assert load("m").predict(queries[2:4]) == [NAMES[each] for each in expected]


def test_learned_images_are_known_by_content(learn, pictures, tmp_path):
    folder = copy_classes(pictures, tmp_path / "photos", [0, 1])
    learn("m", folder)
    before = contents(tmp_path / "m")
    shutil.copy(folder / "class-000/0.png", folder / "class-000/copy.png")
    assert "Nothing to learn" in learn("m", folder)
    assert contents(tmp_path / "m") == before
    (folder / "class-000/0.png").unlink()
    assert "Images: 12 (0 new)" in learn("m", folder)
    assert load("m").explain(pictures / "train/class-000/0.png")[0][0].path == str(folder / "class-000/copy.png")

    shutil.copy(pictures / "test/class-000/0.png", folder / "class-000/1.png")
    shutil.copytree(pictures / "train/class-002", folder / "z")
    assert "Classes: 3 (1 new). Images: 19 (7 new)" in learn("m", folder)
    assert load("m").predict(pictures / "test/class-002/0.png") == ["z"]


def test_calls_that_train_give_the_model_of_a_run_without_the_old_folders(learn, cli, small, pictures, queries):
    keys = small | {"extends": "coda_hcsoinn", "dataset": str(pictures), "init_cls": 3, "increment": 3}
    keys |= {"max_epochs": 2, "init_lr": 0.05, "prompt_param": [20, 8, 0]}  # ten components a task, as in `learn`
    config = write_config(pictures.with_name("coda.json"), keys)
    assert cli("--config", config, "--output", "run")[0] == 0
    for labels in ([0, 1, 2], [3, 4, 5]):
        folder = copy_classes(pictures, pictures.with_name("lesson"), labels)
        output = learn("m", folder, "--config", config, "--set=prompt_param=[100,8,0]", "--keep-images")
        shutil.rmtree(folder)
    assert re.search(r"The model contains \d+ of its training images", output)
    assert load("m").head == "HC-SOINN-W+STAR"
    for head in load("m").heads:
        assert_allclose(load("m", head).scores(queries), load("run/seed_0/model", head).scores(queries), atol=2e-3)
    assert "Images: 36 (0 new)" in learn("run/seed_0/model", pictures)


def test_a_pool_of_prompts_grows_past_its_recipe(learn, pictures, tmp_path):
    for label in range(12):
        shutil.copytree(copy_classes(pictures, tmp_path / str(label), [label % 6], f"{label // 6}*"), tmp_path / "x")
        (tmp_path / "x" / NAMES[label % 6]).rename(tmp_path / "x" / str(label))
        assert "this call has only one" in learn("m", "x", "--config=coda_prompt", "--set=max_epochs=1")
        shutil.rmtree(tmp_path / "x")
    assert load("m").scores(pictures / "test/class-000/0.png").shape == (1, 12)


def test_more_images_train_nothing_and_a_head_that_misses_them_is_named(learn, pictures, queries, tmp_path):
    learn("m", copy_classes(pictures, tmp_path / "p", [0, 1], "[01]*"), "--config=coda_prompt", "--set=max_epochs=1")
    before = {head: load("m", head).scores(queries) for head in ("FC", "NCM")}
    output = learn("m", copy_classes(pictures, tmp_path / "p", [0]))
    assert "FC learns only by training" in output
    assert "Epoch" not in output
    assert_array_equal(load("m").scores(queries), before["FC"])
    assert (load("m", "NCM").scores(queries) != before["NCM"]).any(0).tolist() == [True, False]


def test_a_learners_own_stored_images_are_saved(learn, refusal, small, pictures, tmp_path, monkeypatch):
    def fit(self, task):
        if task.index:
            rehearsed.append(np.array(task.loader.split.open(task.loader.split.items[7])))
        return []

    rehearsed = []
    monkeypatch.setattr(simplecil.Learner, "stored_images", lambda self: {7})
    monkeypatch.setattr(simplecil.Learner, "fit", fit)
    photos = copy_classes(pictures, tmp_path / "a", [0, 1])
    assert "--keep-images" in refusal("learn", "m", photos, *as_options(small))
    assert "contains 1 of its training images" in learn("m", photos, "--keep-images")
    shutil.rmtree(tmp_path / "a")
    learn("m", copy_classes(pictures, tmp_path / "b", [2]))
    side = load("m").network().preprocessing.resize(Image.new("RGB", (40, 40))).size
    assert_array_equal(rehearsed, [Image.open(pictures / "train/class-001/1.png").resize(side, Image.BICUBIC)])


def test_a_model_keeps_its_settings(learn, refusal, pictures, tmp_path):
    learn("m", copy_classes(pictures, tmp_path / "p", [0, 1]), *CODA)
    assert load("m")._state.learner.settings.preprocessing == "backbone"
    assert "differ in init_lr" in refusal("learn", "m", pictures, *CODA, "--set=init_lr=0.5")
    assert "differ in model_name" in refusal("learn", "m", pictures, "--config=ease")
    assert "differ in image_size" in refusal("predict", "m", pictures, "--set=image_size=64")
    assert "it has FC, NCM" in refusal("predict", "m", pictures, "--head=KAC")


def test_learn_writes_into_no_other_folder(refusal, pictures, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/thesis.tex").write_text("mine")
    assert "holds thesis.tex" in refusal("learn", "docs", pictures)
    assert "is a file" in refusal("learn", "docs/thesis.tex", pictures)
    (tmp_path / "docs/model.json").write_text('{"format": "layers-model"}')
    assert "not a model of hcsoinn" in refusal("learn", "docs", pictures)
    assert sorted(path.name for path in (tmp_path / "docs").iterdir()) == ["model.json", "thesis.tex"]


def test_predict_prints_and_writes_the_best_classes(learn, cli, refusal, pictures, queries, tmp_path):
    learn("m", pictures)
    model = load("m")
    answers = zip(queries, model.scores(queries), model.predict_proba(queries), model.is_known(queries), strict=True)
    expected = [
        [str(path), str(rank), NAMES[label], f"{scores[label]:.4f}", f"{shares[label]:.4f}", "yes" if known else "no"]
        for path, scores, shares, known in answers
        for rank, label in enumerate(np.argsort(-scores)[:2], start=1)
    ]
    assert cli("predict", "m", "--top-k", "2", queries[0], *queries[1:], "--csv", "out.csv")[0] == 0
    header, *rows = csv.reader((tmp_path / "out.csv").open(encoding="utf-8-sig"))
    assert (header, rows) == (["path", "rank", "label", "score", "probability", "known"], expected)
    lines = cli("predict", "m", pictures / "test", "--top-k=2")[1].splitlines()
    assert [line.split() for line in lines[1:]] == [[rank, *rest, label, path] for path, rank, label, *rest in expected]

    assert "must end in .csv" in refusal("predict", "m", "--csv", *queries[:2])
    assert "--top-k" in refusal("predict", "m", queries[0], "--top-k=0")
    assert "no/out.csv" in refusal("predict", "m", queries[0], "--csv=no/out.csv")
    assert "no images in m" in refusal("predict", "m", "m")
    assert "not a saved model" in refusal("predict", pictures, "m")


def test_a_command_replaces_only_its_own_kind_of_file_and_only_with_a_result(learn, cli, refusal, pictures, queries):
    learn("m", pictures)
    Path("labels.csv").write_text("path,label\na.png,pear\n")
    shutil.copy(queries[0], "photo.png")
    Path("released.csv").write_bytes(b"path,rank,label,score\r\na.png,1,pear,0.5\r\n")
    for _ in range(2):
        assert cli("predict", "m", queries[0], "--csv=released.csv")[0] == 0
        assert cli("evaluate", "m", pictures)[0] == 0
    assert NAMES[0] in Path("released.csv").read_text()
    before = contents(Path())
    assert "labels.csv: predict did not write" in refusal("predict", "m", queries[0], "--csv=labels.csv")
    assert "photo.png: that is no confusion matrix" in refusal("evaluate", "m", pictures, "--plot=photo.png")
    assert cli("predict", "m", "absent.png", "--csv=released.csv")[0] == 2
    assert contents(Path()) == before


def test_learn_names_its_classes_and_excel_reads_their_accents(learn, cli, refusal, pictures, queries, tmp_path):
    (copy_classes(pictures, tmp_path / "p", [0, 1]) / NAMES[0]).rename("p/Crème")
    assert "Classes in p: Crème, class-001" in learn("m", "p")
    cli("predict", "m", queries[0], "--csv=out.csv")
    assert re.fullmatch("\ufeffpath,.*,Crème,.*", Path("out.csv").read_text(encoding="utf-8"), re.DOTALL)
    Path("p/Crème").rename("p/crème")
    assert re.search("'crème'.*'Crème'|'Crème'.*'crème'", refusal("learn", "m", "p"))


def test_predict_holds_two_batches_at_a_time(learn, pictures, queries):
    learn("m", pictures)
    network, taken, peaks = load("m").network(), [], []
    next(network.answers(taken.append(path) or path for path in queries * 100))
    assert len(taken) == 2 * network.batch_size
    for count in (48, 480):
        tracemalloc.start()
        assert sum(map(len, network.answers(queries[0] for _ in range(count)))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000  # the 432 further images have 2 MB of pixels


def test_evaluate_counts_by_name(learn, cli, refusal, pictures, tmp_path):
    learn("m", pictures)
    shutil.copytree(pictures / "test/class-004", tmp_path / "e/class-004")
    shutil.copytree(pictures / "test/class-002", tmp_path / "e/class-002")
    shutil.copy(pictures / "train/class-005/0.png", tmp_path / "e/class-002/mislabelled.png")
    status, output, _ = cli("evaluate", "m", "e")
    assert status == 0
    rows = [line.split() for line in output.splitlines()[1:3]]
    assert rows == [["class-002", "4", "75.00", "class-005", "(1)"], ["class-004", "3", "100.00"]]
    assert "on 7 images: 85.71" in output
    assert "has learned 1 of these very images" in output
    assert Image.open(tmp_path / "confusion.png").format == "PNG"
    assert "on 18 images: 100.00" in cli("evaluate", "m", pictures, "--plot=all.svg")[1]
    assert "--plot" in refusal("evaluate", "m", "e", "--plot=e/class-002/0.jpg")


def test_load_takes_paths_and_images_and_leaves_the_random_state(learn, pictures, queries):
    learn("m", pictures)
    state = torch.manual_seed(5).get_state()
    model = load("m")
    assert torch.equal(torch.get_rng_state(), state)
    opened = Image.open(queries[17])
    assert model.predict(iter([str(queries[0]), queries[3], opened, opened])) == [NAMES[i] for i in (0, 1, 5, 5)]
    assert (model.predict(opened), model.predict([]), model.scores([]).shape) == ([NAMES[5]], [], (0, 6))
    with pytest.raises(UserError, match=r"absent\.png"):
        model.predict(["absent.png"])


def test_weights_may_move_but_not_change(learn, cli, refusal, small, pictures, queries, tmp_path):
    shutil.copy(small["backbone_weights"], "w.safetensors")
    learn("m", pictures, "--set=backbone_weights=w.safetensors")
    (tmp_path / "w.safetensors").rename("moved.safetensors")
    assert "w.safetensors is not a file" in refusal("predict", "m", queries[0])
    assert NAMES[0] in cli("predict", "m", queries[0], "--set=backbone_weights=moved.safetensors")[1]
    save_file(timm.create_model(SMALL).state_dict(), "w.safetensors")
    assert "other weights" in refusal("predict", "m", queries[0])


@needs_cuda
def test_a_model_moves_between_devices(learn, pictures, queries, tmp_path):
    for device, labels in (("cuda", [0, 1]), ("cpu", [2, 3]), ("cuda", range(6))):
        learn("m", copy_classes(pictures, tmp_path / "p", labels, "[0-2]*"), *CODA, f"--device={device}")
    learn("m", pictures, "--device=cuda")
    assert json.loads((tmp_path / "m/model.json").read_text())["config"]["device"] is None
    for head in load("m").heads:
        assert_allclose(load("m", head, "cuda").scores(queries), load("m", head, "cpu").scores(queries), atol=0.05)
