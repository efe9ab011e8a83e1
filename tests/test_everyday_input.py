"""Folders, label files and images as people really have them."""

import csv
import json
import shutil
import socket
import struct
import time
import zlib
from pathlib import Path
from xml.etree import ElementTree

import huggingface_hub.constants
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from hcsoinn import load
from hcsoinn.models.engine import embedding
from hcsoinn.utils.data.catalogue import load_dataset
from hcsoinn.utils.data.images import open_image
from hcsoinn.utils.data.labelled import read_labelled
from tests.helpers import SMALL, as_options, contents, copy_classes, write_config, write_pictures

ODD_NAMES = ["crème brûlée", 'a, "b"', "りんご", "=1+1", "a_b&c%", "$x$"]


@pytest.fixture
def photos(pictures, tmp_path):
    return copy_classes(pictures, tmp_path / "photos", range(3))


@pytest.fixture
def experiment(small, tmp_path):
    """The start of a command line that runs on a data set."""
    config = write_config(tmp_path / "c.json", small | {"model_name": "simplecil", "init_cls": 2, "increment": 2})
    return lambda dataset: ("--config", config, "--output=out", f"--set=dataset={dataset}")


def test_clutter_empty_classes_and_sub_folders_change_nothing(learn, photos, queries):
    learn("clean", photos)
    for folder in (photos, photos / "class-001"):
        for name in (".ipynb_checkpoints/0-checkpoint.png", "__MACOSX/0.png"):
            (folder / name).parent.mkdir()
            shutil.copy(queries[0], folder / name)
        for name in (".DS_Store", "._photo.jpg", "Thumbs.db", "notes.txt"):
            (folder / name).write_text("clutter")
    (photos / "class-000-empty").mkdir()
    (photos / "class-002/2024/may").mkdir(parents=True)
    (photos / "class-002/5.png").rename(photos / "class-002/2024/may/5.png")
    (photos / "class-002/2024/loop").symlink_to(photos / "class-002")
    shutil.copy(queries[0], photos / "loose.png")
    output = learn("cluttered", photos)
    assert "class-000-empty holds no images" in output
    assert "loose.png" in output
    assert load("cluttered").classes == load("clean").classes
    assert_array_equal(load("cluttered").scores(queries), load("clean").scores(queries))


@pytest.mark.parametrize("test_name", ["test", "val", "Validation"])
def test_splits_match_by_name(test_name, cli, refusal, experiment, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    test = (data / "test").rename(data / test_name)
    shutil.rmtree(test / "class-001")
    assert cli(*experiment(data))[0] == 0
    results = json.loads((tmp_path / "out/seed_1993/results.json").read_text())
    assert (results["data"]["test_images"], results["heads"]["NCM"]["last"]) == (15, 100)
    (test / "class-002").rename(test / "stranger")
    assert "'stranger'" in refusal(*experiment(data))
    assert "count as unknown: 'stranger'" in cli("evaluate", "out/seed_1993/model", data)[1]


def test_an_unsplit_folder_is_split_by_class_and_always_alike(tmp_path):
    folder = write_pictures(tmp_path, classes=3, train=10, test=0, size=4) / "train"
    for name, keep in (("class-001", "[01]"), ("class-002", "0")):
        for path in {*(folder / name).iterdir()} - {*(folder / name).glob(f"{keep}.png")}:
            path.unlink()
    data = load_dataset(str(folder), Path())
    assert (np.bincount(data.train.labels).tolist(), np.bincount(data.test.labels).tolist()) == ([8, 1, 1], [2, 1])
    assert sorted([*data.train.items, *data.test.items]) == sorted(map(str, folder.glob("*/*")))
    shutil.rmtree(tmp_path / "test")
    assert load_dataset(str(tmp_path), Path()).test.items.tolist() == data.test.items.tolist()


def test_a_class_may_be_called_train(photos):
    (photos / "class-000").rename(photos / "train")
    assert list(read_labelled(photos)[0]) == ["class-001", "class-002", "train"]


def test_numbered_classes_keep_their_names(learn, tmp_path):
    write_pictures(tmp_path, classes=10, train=3, test=1, size=32)
    for label in range(10):
        (tmp_path / f"train/class-{label:03}").rename(tmp_path / f"train/{label + 1}")
    learn("m", "train")
    assert load("m").predict(sorted(tmp_path.glob("test/*/0.png"))) == [str(number) for number in range(1, 11)]


def test_names_stay_text_everywhere(learn, cli, pictures, tmp_path):
    for label, name in enumerate(ODD_NAMES):
        shutil.copytree(pictures / f"train/class-{label:03}", tmp_path / "p" / name)
    shutil.copy(pictures / "test/class-003/0.png", "=2+2.png")
    learn("m", "p")
    assert load("m").classes == sorted(ODD_NAMES)

    cli("predict", "m", "=2+2.png", "--top-k=6", "--csv=out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig")))
    assert (rows[0]["path"], rows[0]["label"]) == ("'=2+2.png", "'=1+1")
    assert {row["label"] for row in rows[1:]} == {*ODD_NAMES} - {"=1+1"}
    for status, output, error in (cli("predict", "m", "p"), cli("evaluate", "m", "p")):
        assert (status, error) == (0, "")
        assert all(f"{name} " in output for name in ODD_NAMES)
    cli("evaluate", "m", "p", "--plot=plot.svg")
    assert {*ODD_NAMES} <= {element.text for element in ElementTree.parse("plot.svg").iter()}


def test_an_accent_is_one_class_however_it_is_spelled(learn, pictures, tmp_path):
    for split, name in (("train", "cafe\u0301"), ("test", "caf\u00e9")):
        shutil.copytree(pictures / split / "class-000", tmp_path / split / name)
        learn("m", split)
    assert load("m").classes == ["café"]


def test_classes_of_any_size_and_top_five_of_three(learn, cli, tmp_path):
    rng = np.random.default_rng(0)
    for name, colour, count, noise in (("few", 0, 2, 40), ("many", 1, 5000, 40), ("same", 2, 4, 1)):
        (tmp_path / "p" / name).mkdir(parents=True)
        for index in range(count):
            pixels = 200 * np.eye(3)[colour] + rng.integers(0, noise, (2, 2, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"p/{name}/{index}.bmp")
    assert "Images: 5006" in learn("m", "p")
    assert load("m").predict([f"p/{name}/1.bmp" for name in ("few", "many", "same")]) == ["few", "many", "same"]
    assert len(cli("predict", "m", "p/few/0.bmp", "--top-k=5")[1].splitlines()) == 1 + 3
    shutil.rmtree("p/many")
    assert "(top-3: 100.00)" in cli("evaluate", "m", "p")[1]


def test_images_with_no_class_folders_are_refused(refusal, photos, tmp_path):
    assert str(Path("<class>/<image>.jpg")) in refusal("learn", "m", photos / "class-000")
    assert "<class>/<image>.jpg, or a CSV" in refusal("learn", "m", photos / "class-000/0.png")
    assert "does not exist" in refusal("learn", "m", "absent")
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nclass-000/0.png,007\nclass-001/0.png,é b\nclass-000/1.png,007\n",
        "\ufeffPath;Label\r\nclass-000\\0.png;007\r\nclass-001\\0.png;é\xa0b\r\n;\r\nclass-000\\1.png;007",
        'sep=\t\nid\t"label"\tpath\t\n1\t007 \t"class-000/0.png"\n\n2\té b\tclass-001/0.png\n3\t007\tclass-000/1.png\n',
        'My labels,\n,\npath, label\nclass-000/0.png, 007\nclass-001/0.png, "é b"\n' + "class-000/1.png, 007\n" * 2,
    ],
    ids=["clean", "windows", "tabs", "typed"],
)
def test_a_label_file_as_spreadsheets_save_it(text, photos):
    (photos / "labels.csv").write_text(text, "utf-8", newline="")
    first, second = ([str(photos / f"class-00{label}/{index}.png") for index in (0, 1)] for label in (0, 1))
    assert read_labelled(photos / "labels.csv") == ({"007": first, "é b": second[:1]}, None)


def test_a_label_file_serves_learn_evaluate_and_runs(learn, cli, experiment, pictures, queries, tmp_path):
    rows = [f"{path},{path.parent.name},{path.parents[1].name}" for path in sorted(pictures.glob("*/*/*.png"))]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    learn("listed", "labels.csv")
    learn("found", pictures)
    assert_array_equal(load("listed").scores(queries), load("found").scores(queries))
    assert "on 18 images" in cli("evaluate", "listed", "labels.csv")[1]
    listed, found = (load_dataset(str(source), Path()) for source in (tmp_path / "labels.csv", pictures))
    assert listed.digest(read_files=True) == found.digest(read_files=True)
    assert cli(*experiment("labels.csv"))[0] == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"class-000/0.png,a\n", "expected path,label"),
        (b"path,label\n", "lists no images"),
        (b"path,label\nclass-000/0.png,\n", "line 2: the label is empty"),
        (b"path,label\n\nclass-000/9.png,a\n", "line 3: there is no file"),
        (b"path,label\nclass-000/0.png,a,b\n", "line 2: more cells than columns"),
        (b'path,label\nclass-000/0.png,"a\nclass-000/1.png,b\n', "line 3: the class name"),
        (b"path,label\nclass-000/0.png,a\n./class-000/0.png,b\n", "0.png is also listed as a"),
        (b"path,label,split\nclass-000/0.png,a,dev\n", "the split is 'dev'"),
        ("path,label\nclass-000/0.png,é\n".encode("cp1252"), "CSV UTF-8"),
        ("path,label\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_a_bad_label_file_is_refused(content, words, refusal, photos):
    (photos / "labels.csv").write_bytes(content)
    line = refusal("learn", "m", photos / "labels.csv")
    assert "labels.csv" in line
    assert words in line


def test_a_rotated_photo_is_seen_upright_except_in_a_named_set(learn, photos, tmp_path):
    learn("m", photos)
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 40, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.ROTATE_90).save("phone.png", exif=exif)
    scores = load("m").scores([upright, "phone.png", Image.open("phone.png"), upright.transpose(Image.ROTATE_90)])
    assert_allclose(scores[1:3], scores[[0, 0]], atol=1e-4)
    assert np.abs(scores[3] - scores[0]).max() > 0.01

    shutil.copy("phone.png", write_pictures(tmp_path / "cub", classes=1) / "test/class-000/0.png")
    for name, size in (("cub", (60, 40)), (str(tmp_path / "cub"), (40, 60))):
        test = load_dataset(name, tmp_path).test
        assert test.open(test.items[0]).size == size


@pytest.mark.parametrize(
    ("mode", "value", "name", "colour"),
    [
        ("L", 90, "grey.png", (90, 90, 90)),
        ("P", (200, 30, 60), "palette.gif", (200, 30, 60)),
        ("CMYK", (255, 0, 255, 0), "print.jpg", (0, 255, 0)),
        ("RGBA", (9, 9, 9, 0), "clear.png", (255, 255, 255)),
        ("LA", (0, 128), "half.png", (127, 127, 127)),
        ("I;16", 0x4000, "deep.png", (64, 64, 64)),
        ("I;16B", 0x4000, "deep.tif", (64, 64, 64)),
        ("F", 0.5, "float.tif", (128, 128, 128)),
    ],
)
def test_a_picture_is_read_as_a_viewer_shows_it(mode, value, name, colour, tmp_path):
    Image.new(mode, (8, 8), value).save(tmp_path / name)
    assert_allclose(open_image(tmp_path / name).getpixel((3, 3)), colour, atol=2)


def test_every_common_format_is_read_and_no_other_is_skipped_in_silence(learn, cli, refusal, small, photos):
    image = Image.open(photos / "class-000/0.png")
    for name in ("a.JPG", "b.jpeg", "c.webp", "d.tif", "e.bmp"):
        image.save(photos / "class-000" / name)
    image.rotate(90).save(photos / "class-000/really-png.jpg", format="PNG")
    (photos / "class-000/drawing.svg").write_text("<svg/>")
    output = learn("m", photos)
    assert "Images: 24" in output
    assert "drawing.svg" in output
    assert "drawing.svg" in cli("predict", "m", photos)[1]
    (photos / "class-000/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert "phone.HEIC: cannot be read" in refusal("learn", "m", photos)


def test_broken_files_are_all_named_and_change_nothing(learn, cli, refusal, experiment, small, photos, tmp_path):
    learn("m", photos)
    before = contents(tmp_path / "m")
    (photos / "class-000/cut.png").write_bytes((photos / "class-000/0.png").read_bytes()[:2000])
    (photos / "class-002/empty.jpg").touch()
    (photos / "class-002/gone.jpg").symlink_to("nowhere")
    commands = [("learn", "m", photos), ("learn", "new", photos, *as_options(small)), ("evaluate", "m", photos)]
    for command in (*commands, experiment(photos)):
        line = refusal(*command)
        assert all(name in line for name in ("cut.png", "empty.jpg", "gone.jpg"))
    assert contents(tmp_path / "m") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.json", "m", "photos"]

    status, output, error = cli("predict", "m", photos, "absent.png")
    assert (status, len(output.splitlines()), len(error.splitlines())) == (2, 1 + 18, 4)
    assert all(name in error for name in ("cut.png", "empty.jpg", "gone.jpg", "absent.png"))


def test_a_huge_image_is_refused_from_its_header_and_a_strip_is_cut(refusal, small, photos):
    png = (photos / "class-000/0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    (photos / "class-000/huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    line = refusal("learn", "m", photos, *as_options(small))
    assert "huge.png" in line
    assert "limit of 178956970 pixels" in line
    Image.new("RGB", (60_000, 2)).save("strip.png")
    assert open_image("strip.png").size == (64, 2)


def test_scores_do_not_depend_on_batches_or_order(learn, photos, queries, monkeypatch):
    learn("m", photos, "--config=dualprompt_hcsoinn", "--set=max_epochs=1")
    model, order = load("m", device="cpu"), np.random.default_rng(0).permutation(len(queries))
    monkeypatch.setitem(embedding.BATCH_SIZE, "cpu", 128)
    together = model.scores(queries)
    assert_allclose(model.scores([queries[index] for index in order]), together[order], atol=1e-4)
    monkeypatch.setitem(embedding.BATCH_SIZE, "cpu", 1)
    assert_allclose(model.scores(queries), together, atol=1e-4)


def test_weights_in_the_cache_need_no_network(learn, small, photos, queries, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise socket.gaierror("no network")

    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, offline)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, revision = tmp_path / f"hub/models--timm--{SMALL}", "0" * 40
    for folder in ("refs", f"snapshots/{revision}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    shutil.copy(small["backbone_weights"], repository / f"snapshots/{revision}/model.safetensors")
    learn("cached", photos, "--set=backbone_weights=null")
    learn("local", photos)
    assert_array_equal(load("cached").scores(queries), load("local").scores(queries))


def test_half_precision_features_are_summed_in_full(cli, tmp_path):
    features, labels = np.tile(np.float16([[60_000, 1], [1, 60_000]]), (50, 1)), np.tile([0, 1], 50)
    np.savez("f.npz", train_features=features, train_labels=labels, test_features=features, test_labels=labels)
    assert cli("--config=simplecil_hcsoinn", "--set=dataset=f.npz", "--set=init_cls=1", "--output=out")[0] == 0
    heads = json.loads((tmp_path / "out/seed_1993/results.json").read_text())["heads"]
    assert {head["last"] for head in heads.values()} == {100}


def test_a_first_task_larger_than_the_data_gives_both_numbers(refusal, experiment, pictures):
    assert "takes 10 classes, but there are only 6" in refusal(*experiment(pictures), "--set=init_cls=10")
