"""Downloaded folders. An image's name says its true class and split, so that every reading can be checked."""

import json
import re
from pathlib import Path

import pytest

from hcsoinn.utils.data.class_names import match_names
from hcsoinn.utils.data.labelled import read_labelled
from hcsoinn.utils.errors import UserError

FRUIT = ("fig", "lime", "plum")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text=""):
    (path := Path("d", path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def build(train, test=None, other=None, lists=None, classes=FRUIT):
    """Folders are patterns with {c} for the class. A list is a header, the pattern of a row, and the splits in it."""
    for split, pattern in (("a", train), ("b", test), ("x", other)):
        for name in classes if pattern else ():
            for n in range(2):
                write(Path(pattern.format(c=name, n=n), f"{split}-{name}-{n}.jpg"))
    for path, (header, row, splits) in (lists or {}).items():
        rows = []
        for split in splits:
            for label, name in enumerate(classes):
                words = {"c": name, "i": label, "s": {"a": "train"}.get(split, "test")}
                words["hot"] = ", ".join(str(int(name == other)) for other in classes)
                rows += [row.format(f=f"{split}-{name}-{n}", **words) for n in range(2)]
        write(path, "\n".join([header, *rows]))


def names_in(classes):
    return classes and {name: sorted(Path(path).stem for path in images) for name, images in classes.items()}


def truth(split, classes=FRUIT):
    return {name: [f"{split}-{name}-{n}" for n in range(2)] for name in classes}


def json_row(**cells):
    return "{" + json.dumps(cells) + "}"


LAYOUTS = {
    "wrapper over splits": ("fruit/train/{c}", "fruit/test/{c}"),
    "three wrappers": ("archive/v2/fruit/Training/{c}", "archive/v2/fruit/Validation/{c}"),
    "doubled wrapper": ("fruit/fruit/{c}",),
    "doubled splits": ("training_set/training_set/{c}", "test_set/test_set/{c}"),
    "prefixed splits": ("seg_train/seg_train/{c}", "seg_test/seg_test/{c}", "seg_pred/seg_pred"),
    "camel case": ("FruitTrain/{c}", "FruitTest/{c}"),
    "glued": ("trainset/{c}", "testset/{c}"),
    "years": ("train2017/{c}", "val2017/{c}"),
    "unlike names": ("Training Fruit/{c}", "Test Pictures/{c}"),
    "wrappers in splits": ("train/fruit/{c}", "test/fruit/{c}"),
    "stores in splits": ("train/images/{c}", "val/images/{c}"),
    "only a store": ("images/{c}",),
    "unlabelled test": ("train/{c}", "valid/{c}", "test"),
    "unlabelled and doubled": ("train/train/{c}", None, "test/test"),
    "test in a dummy class": ("train/{c}", None, "test/unknown"),
    "images in each class": ("train/{c}/images", None, "val/images"),
    "another folder": ("train/{c}", "test/{c}", "extra/{c}"),
    "test before val": ("train/{c}", "test/{c}", "val/{c}"),
    "test beside the classes": ("{c}", "test/{c}"),
    "splits within classes": ("{c}/train", "{c}/test"),
    "days within classes": ("{c}/day{n}",),
    "a folder with its table": ("pics", None, None, {"labels.csv": ("file_name,class", "pics/{f}.jpg,{c}", "a")}),
    "a wrapped table": ("w/images", None, None, {"w/x.csv": ("Image;Category", "{f}.jpg;{c}", "a")}),
    "images and their table": (".", None, None, {"metadata.csv": ("file_name,label", "{f}.jpg,{c}", "a")}),
    "a split column": ("{c}", "{c}", None, {"all.csv": ("filepaths,labels,data set", "{c}/{f}.jpg,{c},{s}", "ab")}),
    "one table for two splits": ("train", "test", None, {"all.csv": ("filename,label", "{f}.jpg,{c}", "ab")}),
    "and for prefixed ones": ("my_train", "my_test", None, {"all.csv": ("filename,label", "{f}.jpg,{c}", "ab")}),
    "paths that go up": ("{c}", "{c}", None, {"meta/a.csv": ("path,label,split", "../{c}/{f}.jpg,{c},{s}", "ab")}),
    "a competition": (
        *("train_images", None, "test_images"),
        {
            "train.csv": ("image_id,label", "{f},{c}", "a"),
            "test.csv": ("image_id", "{f}", "x"),
            "sample_submission.csv": ("image_id,label", "{f},fig", "x"),
        },
    ),
    "Hugging Face": (
        *("data/train", "data/test", None),
        {
            "data/train/metadata.csv": ("file_name,label", "{f}.jpg,{c}", "a"),
            "data/test/metadata.jsonl": ("", json_row(file_name="{f}.jpg", label="{c}"), "b"),
        },
    ),
    "Roboflow": (
        *("train", "valid", None),
        {
            "train/_classes.csv": ("filename, fig, lime, plum", "{f}.jpg, {hot}", "a"),
            "valid/_classes.csv": ("filename, fig, lime, plum", "{f}.jpg, {hot}", "b"),
        },
    ),
    "Food-101": (
        *("food/images/{c}", "food/images/{c}", None),
        {"food/meta/train.txt": ("", "{c}/{f}", "a"), "food/meta/test.txt": ("", "{c}/{f}", "b")},
    ),
    "Grocery Store": (
        *("dataset/train/Fruit/{c}", "dataset/test/Fruit/Soft/{c}", "dataset/iconic/Fruit/{c}"),
        {
            "dataset/train.txt": ("", "train/Fruit/{c}/{f}.jpg, {i}, 0", "a"),
            "dataset/test.txt": ("", "test/Fruit/Soft/{c}/{f}.jpg, {i}, 0", "b"),
        },
    ),
    "classes beside captions": ("{c}", None, None, {"captions.csv": ("file,text", "{f}.jpg,a photo", "a")}),
    "classes beside answers": ("{c}", None, None, {"out.csv": ("path,rank,label,score", "{c}/{f}.jpg,1,fig,0", "a")}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_download_gives_its_real_classes_and_splits(name, capsys):
    train, test, other, lists = (*LAYOUTS[name], None, None, None)[:4]
    build(train, test, other, lists)
    assert [*map(names_in, read_labelled(Path("d")))] == [truth("a"), truth("b") if test else None]
    if other:  # nothing is dropped in silence
        assert str(Path("d", Path(other).parts[0])) in capsys.readouterr().out


REFUSED = {
    "a wrapper, or one class": (["fruit/{c}"], "give d/fruit "),
    "a wrapper beside a test folder": (["fruit/{c}", None, "test"], "give d/fruit"),
    "splits in another language": (["lernen/{c}", "pruefen/{c}"], "as d/lernen"),
    "versions": (["color/{c}", None, "segmented/{c}"], "as d/color"),
    "folds": (["fold{n}/{c}"], "as d/fold0"),
    "train beside a stranger": (["train/{c}", None, "to_predict"], "give d/train"),
    "a prefixed train beside a stranger": (["seg_train/seg_train/{c}", None, "seg_pred/seg_pred"], "give d/seg_train"),
    "splits beside a stranger": (["fruit/train/{c}", "fruit/test/{c}", "samples"], "give d/fruit"),
    "only test images": ([None, "test/{c}"], "give d/test"),
    "two training sets": (["train1/{c}", "test/{c}", "train2/{c}"], "as d/train1"),
    "unlabelled splits": (["train", "test"], "d/train: no class folders"),
    "unlabelled prefixed splits": (["cars_train/cars_train", "cars_test/cars_test"], "no class folders"),
    "unlabelled images": (["jpg"], "no class folders"),
    "images and masks": (["images", None, "masks"], "images is not a class"),
    "detection": (["train/images", "valid/images"], "no class folders"),
    "CUB": (["images/{c}", "images/{c}", None, {"images.txt": ("", "{i} {c}/{f}.jpg", "ab")}], "images.txt"),
    "parts": (["part_{n}", None, None, {"meta.csv": ("image_id,dx", "{f},{c}", "a")}], "meta.csv: its columns"),
    "parts and labels": (["part_{n}", None, None, {"meta.csv": ("id,label", "{f},{c}", "a")}], "meta.csv and the"),
    "captions": (["pics", None, None, {"metadata.csv": ("file_name,text", "{f}.jpg,nice", "a")}], "metadata.csv"),
    "a table of splits": (["{c}", "{c}", None, {"parts.csv": ("file,part", "{f}.jpg,{s}", "ab")}], "parts.csv"),
    "two tables": (["pics", None, None, dict.fromkeys(("a.csv", "b.csv"), ("id,label", "{f},{c}", "a"))], "give one"),
    "labels and bare lists": (
        ["pics", "pics", None, {"all.csv": ("id,label", "{f},{c}", "ab"), "train.txt": ("", "{f}", "a")}],
        "train.txt: lists images without their classes",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_ambiguous_download_says_what_to_give(name):
    layout, words = REFUSED[name]
    build(*layout)
    with pytest.raises(UserError) as raised:
        read_labelled(Path("d"))
    assert words in str(raised.value).replace("\\", "/")


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "train"),
        ("control", "test"),
        ("invalid", "valid"),
        ("bus", "car", "ship", "test", "train"),
        ("bullet_train", "test tube"),
        ("drawings", "photos"),
        ("A", "a"),
        ("lime",),
    ],
)
@pytest.mark.parametrize("splits", [("{c}",), ("train/{c}", "test/{c}")])
def test_a_class_may_have_any_name(classes, splits):
    build(*splits, classes=classes)
    if len(list(Path("d", splits[0].format(c=classes[0])).parent.iterdir())) < len(classes):
        pytest.skip("this file system ignores case")
    train, test = map(names_in, read_labelled(Path("d")))
    assert (train, test) == (truth("a", classes), truth("b", classes) if splits[1:] else None)


def test_a_model_tells_one_class_with_sub_folders_from_a_wrapper():
    build("fruit/{c}")
    assert list(read_labelled(Path("d"), ["fruit", "bread"])[0]) == ["fruit"]
    assert names_in(read_labelled(Path("d"), ["lime", "bread"])[0]) == truth("a")
    write("fruit/preview.jpg")
    with pytest.raises(UserError, match="may be one class"):
        read_labelled(Path("d"))
    write("fruit/another.jpg")
    assert list(read_labelled(Path("d"))[0]) == ["fruit"]


def test_a_wrapper_beside_a_preview_is_not_a_class():
    build("fruit/{c}")
    write("docs/preview.jpg")
    with pytest.raises(UserError, match="fruit may be a class, or hold the classes fig, lime, plum"):
        read_labelled(Path("d"))


def test_a_known_class_called_train_takes_more_images():
    build("{c}", classes=["train"])
    assert list(read_labelled(Path("d"), ["bus", "train"])[0]) == ["train"]


def test_classes_with_the_same_sub_folders_are_meant_under_train():
    build("train/indoor/{c}", None, "train/outdoor/{c}")
    assert list(read_labelled(Path("d"))[0]) == ["indoor", "outdoor"]


def test_a_table_keeps_the_class_in_a_folder_called_valid():
    build("{c}", classes=["invalid", "valid"], lists={"a.csv": ("path,label", "{c}/{f}.jpg,{i}", "a")})
    train, test = read_labelled(Path("d/a.csv"))
    assert (list(train), test) == (["0", "1"], None)


def test_a_flag_that_may_mark_test_images_is_not_ignored():
    build("pics", classes=["fig"])
    write("a.csv", "id,label,is_valid\na-fig-0,fig,True\na-fig-1,fig,False")
    with pytest.raises(UserError, match="is_valid may set test images apart"):
        read_labelled(Path("d/a.csv"))


def test_a_table_finds_files_whose_accents_a_mac_spelled():
    write("cafe\u0301/the\u0301-é.jpg")
    write("cafe\u0301/pa\u0302te.jpg")
    write("a.csv", "path,label\ncafé/thé-é.jpg,a\ncafé/pâte.jpg,b")
    assert [Path(images[0]).is_file() for images in read_labelled(Path("d/a.csv"))[0].values()] == [True, True]


def test_names_that_look_the_same_are_one_class_and_near_ones_are_refused():
    known = ["Lemon", "Red-Pepper", "old name "]
    given = ["Lemon ", "\xa0Lemon", "old name", "Lime", "Lime ", "-1", "1"]
    assert list(match_names(given, known, "x").values()) == ["Lemon", "Lemon", "old name ", "Lime", "Lime", "-1", "1"]
    for names, pair in (
        (["lemon"], "'lemon'.*'Lemon'"),
        (["red pepper"], "'red pepper'.*'Red-Pepper'"),
        (["Fig", "FIG"], "'FIG'.*'Fig'"),
    ):
        with pytest.raises(UserError, match=pair):
            match_names(names, known, "x")
    assert match_names(["ab", "AB"], ["ab", "AB"], "x") == {"ab": "ab", "AB": "AB"}


def test_near_names_are_found_in_folders_and_tables():
    write("train/Lemon/1.jpg")
    write("test/lemon/2.jpg")
    write("train/Lime/3.jpg")
    Path("a.csv").write_text("path,label\nd/train/Lemon/1.jpg,Lemon\nd/train/Lime/3.jpg,lemon")
    for source, known in (("d", []), ("a.csv", []), ("d/test", ["Lemon"])):
        with pytest.raises(UserError, match="'lemon' is nearly the class 'Lemon'"):
            read_labelled(Path(source), known)


@pytest.mark.parametrize("name", ["two\nlines", "\x1b[31mred"])
def test_a_name_with_a_control_character_is_refused(name):
    with pytest.raises(UserError, match=re.escape(repr(name))):
        match_names([name], [], "x")
