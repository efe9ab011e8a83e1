"""Corrections to a model give the model that clean data would have given, and leave nothing of what is forgotten."""

import io
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import hcsoinn
from hcsoinn import UserError, create, load
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.engine.registry import method_names
from hcsoinn.utils.data import embeddings
from hcsoinn.utils.data.images import fingerprint
from tests import processes
from tests.helpers import ALL_HEADS, ON_SIX_BLOCKS, ROOT, as_options, contents, copy_classes, is_tidy, page
from tests.processes import start, starve, status_of

NAMES = [f"class-{label:03}" for label in range(6)]
MANY_HEADS = {"heads": ["FC", "NCM", "HC-SOINN", "HC-SOINN+STAR", "Fusion", "HC-SOINN-W", "HC-SOINN-W+STAR", "KNN"]}


@pytest.fixture
def make(small, tmp_path, monkeypatch):
    """A new model on the small backbone."""
    monkeypatch.chdir(tmp_path)
    return lambda folder="m", **keys: create(folder, **small | keys)


@pytest.fixture
def photos(pictures, tmp_path):
    return copy_classes(pictures, tmp_path / "photos", range(3))


def assert_same(model, clean, queries, atol=1e-4):
    assert sorted(model.classes) == sorted(clean.classes)
    for head in model.heads:
        model.head = clean.head = head
        found, expected = (each.scores(queries)[:, np.argsort(each.classes)] for each in (model, clean))
        assert_allclose(found, expected, atol=atol, rtol=atol, err_msg=head)


@pytest.mark.parametrize(
    ("seed", "keys"), [(0, {}), (1, {}), (2, {}), (3, MANY_HEADS), (4, {"heads": ["HC-SOINN-W", "SLDA", "FeCAM"]})]
)
def test_any_sequence_of_edits_gives_the_model_of_the_final_data(seed, keys, make, monkeypatch):
    monkeypatch.setattr(embeddings, "BLOCK", 16)
    rng = np.random.default_rng(seed)
    images = [np.kron(rng.integers(0, 256, (4, 4, 3)), np.ones((8, 8, 1))).astype(np.uint8) for _ in range(100)]
    queries, keys = images[90:], keys | {"hcsoinn_max_proto_per_class": 6, "keep_images": True}
    truth = {row: "abc"[row % 3] for row in range(36)}
    model = make(**keys).learn([images[row] for row in truth], list(truth.values()))
    for step, kind in enumerate(rng.permutation(["learn"] * 4 + ["forget", "drop", "rename", "merge"] * 2)):
        old, other = rng.choice(sorted(set(truth.values())), 2).tolist()
        if kind == "learn" or old == other:  # new images and known ones, for new classes and known ones
            given = {row: rng.choice([old, other, f"new {step}"]).item() for row in rng.choice(90, 20).tolist()}
            model.learn([images[row] for row in given], list(given.values()))
            truth |= given
        elif kind == "forget":
            model.forget(classes=[old])
            truth = {row: name for row, name in truth.items() if name != old}
        elif kind == "drop":
            gone = rng.choice(list(truth), 3, replace=False).tolist()
            model.forget(images=[images[row] for row in gone])
            truth = {row: name for row, name in truth.items() if row not in gone}
        else:
            new = other if kind == "merge" else f"renamed {step}"
            model.rename(old, new, merge=kind == "merge")
            truth = {row: new if name == old else name for row, name in truth.items()}
        if step % 3 == 0:
            model = load("m")
    rows = rng.permutation(list(truth))
    clean = make("clean", **keys).learn([images[row] for row in rows], [truth[row] for row in rows])
    assert_allclose(model.predict_proba(queries).max(axis=1), clean.predict_proba(queries).max(axis=1), atol=1e-3)
    assert_same(load("m"), clean, queries, atol=1e-3)
    assert is_tidy(Path("m"))


def test_the_commands_correct_a_model_without_embedding_anything_again(learn, cli, photos, queries):
    shutil.move(photos / "class-000/0.png", photos / "class-001/stray.png")
    (photos / "twin").mkdir()
    for name in ("1.png", "2.png"):
        shutil.move(photos / "class-002" / name, photos / "twin")
    learn("m", photos)
    shutil.move(photos / "class-001/stray.png", photos / "class-000/0.png")
    (photos / "class-001/3.png").unlink()
    with patch.object(Embedder, "_compute", side_effect=AssertionError):
        assert "moved to another class: 1" in learn("m", photos)
        assert "Images: 17 (1 forgotten)" in cli("forget", "m", "--images", "photos/class-001/3.png")[1]
        assert "Classes: 3." in cli("rename", "m", "twin", "class-002", "--merge")[1]
    for name in ("1.png", "2.png"):
        shutil.move(photos / "twin" / name, photos / "class-002")
    learn("clean", photos)
    assert_same(load("m"), load("clean"), queries)


def test_nothing_of_a_forgotten_image_stays_in_the_folder(make, photos):
    model, secret = make(keep_images=True, **MANY_HEADS), photos / "class-001/secret.png"
    (photos / "class-001/0.png").rename(secret)
    state = model.learn(photos)._state
    id_ = state.index.paths.index(str(secret))
    traces = [b"secret", fingerprint(secret), state.embeddings.take(np.array([id_])).tobytes()[:32]]
    traces += [state.index.pixels[id_].tobytes()[:64], b"class-002"]

    def found():
        return [any(trace in content for content in contents(Path("m")).values()) for trace in traces]

    assert all(found())
    model.forget("class-002", images=secret)
    assert not any(found())


def test_a_wrong_edit_is_refused_and_changes_nothing(learn, refusal, photos, queries):
    learn("m", photos)
    before = contents(Path("m"))
    assert "no class 'class-01'; did you mean" in refusal("forget", "m", "class-000", "class-01")
    assert "has not learned" in refusal("forget", "m", "class-000", "--images", queries[0])
    assert "has not learned absent.png" in refusal("forget", "m", "--images", "absent.png")
    assert "name a class" in refusal("forget", "m")
    assert "left with no class" in refusal("forget", "m", "--images", photos)
    assert "--merge" in refusal("rename", "m", "class-000", "class-001")
    assert "nearly the class" in refusal("rename", "m", "class-000", "Class 001")
    assert "1 to 255 characters" in refusal("rename", "m", "class-000", " ")
    assert contents(Path("m")) == before


def test_a_forgotten_name_can_be_learned_again_and_every_folder_renamed(make, photos, queries):
    model = make().learn(photos).forget("class-000").learn(photos)
    assert model.classes == ["class-001", "class-002", "class-000"]
    for name in NAMES[:3]:
        (photos / name).rename(photos / f"other {name}")
    assert_same(model.learn(photos), make("clean").learn(photos), queries)


@pytest.mark.parametrize("name", [name for name in method_names() if not name.endswith("_hcsoinn")])
def test_every_method_forgets_a_class_and_goes_on(name, make, pictures, queries, tmp_path):
    keys = {"model_name": name, "max_epochs": 1, "keep_images": True} | ALL_HEADS | ON_SIX_BLOCKS.get(name, {})
    model, before = make(**keys), {}
    for task, labels in enumerate(([0, 1], [2, 3])):
        model.learn(copy_classes(pictures, tmp_path / str(task), labels, "[012].png"))
    for head in {"NCM", "HC-SOINN"}.intersection(model.heads):
        model.head = head
        before[head] = model.scores(queries)
    model.forget(NAMES[1]).rename(NAMES[2], "two")
    for head, scores in before.items():
        assert_allclose(load("m", head).scores(queries), scores[:, [0, 2, 3]], atol=1e-4)

    model.forget(NAMES[0]).learn(copy_classes(pictures, tmp_path / "last", [3, 4, 5], "[34].png"))
    model = load("m")
    assert model.classes == ["two", *NAMES[3:]]
    assert set(model.predict(queries[9:])) >= {NAMES[5]}
    for head in model.heads:
        model.head = head
        assert np.isfinite(model.scores(queries)).all(axis=0).tolist() == [True] * 4, head
    assert_allclose(load("m").predict_proba(queries).sum(axis=1), 1, atol=1e-5)


def test_the_prototypes_of_ease_lose_what_is_forgotten(make, photos):
    model = make(model_name="ease", max_epochs=1).learn(photos).forget(NAMES[1], images=photos / "class-000/0.png")
    prototypes = load("m")._state.learner.prototypes.flatten(1)
    assert_allclose(prototypes[0], model.embed(photos.glob("class-000/[1-5].png")).mean(axis=0), atol=1e-5)
    assert not prototypes[1].any()


def test_a_users_head_sees_no_gap_where_a_class_was(make, photos, queries):
    Path("own.py").write_text(page("adding-a-head.md")[0][0])
    model = make(heads=["own.py"]).learn(photos).forget(NAMES[1])
    shutil.rmtree(photos / NAMES[1])
    assert_same(model, make("clean", heads=["own.py"]).learn(photos), queries)


def test_an_edit_that_needs_old_photos_asks_for_them(learn, cli, refusal, photos, pictures, queries, tmp_path):
    options = ("--config=coda_hcsoinn", "--set=max_epochs=1")
    assert "left out: HC-SOINN+STAR, HC-SOINN-W+STAR" in learn("m", photos, *options)
    learn("m", copy_classes(pictures, tmp_path / "later", [3, 4]), *options)
    assert not list(tmp_path.glob("m/images*"))
    assert cli("forget", "m", "--images", "later/class-003/0.png")[0] == 0
    for edit in (("forget", "m", "--images", "photos/class-000/0.png"), ("rename", "m", *NAMES[:2], "--merge")):
        assert "images of 'class-000', which the model lacks; supply them" in refusal(*edit)
    learn("m", copy_classes(pictures, tmp_path / "old", [0]))
    assert cli(*edit)[0] == 0
    assert load("m").predict(queries[:6]) == [NAMES[1]] * 6


def test_images_are_stored_only_on_request(learn, refusal, small, photos, pictures, tmp_path):
    for option in ("--config=icarl", "--set=use_feature_alignment=true", '--set=heads=["KNN-upperbound"]'):
        assert "--keep-images" in refusal("learn", "m", photos, option, *as_options(small))
    assert not Path("m").exists()
    options = ("--config=coda_hcsoinn", "--set=max_epochs=1")
    learn("m", photos, *options, "--keep-images")
    learn("m", copy_classes(pictures, tmp_path / "later", [3, 4]), *options)
    assert len(list(tmp_path.glob("m/images*"))) == 2


def test_a_runs_model_is_corrected_like_any_other(cli, config, learn, pictures, queries, tmp_path):
    assert cli("--config", config("simplecil"), '--set=heads=["HC-SOINN-W"]', "--output=run")[::2] == (0, "")
    model = load("run/seed_1/model").forget(NAMES[3:], images=pictures / "train/class-000/0.png")
    (copy_classes(pictures, tmp_path / "p", range(3)) / "class-000/0.png").unlink()
    learn("clean", "p")
    assert_same(model, load("clean"), queries, atol=0.02)  # a run builds its nodes in the order of the files


def test_a_model_of_format_1_is_renamed_and_says_what_it_lacks(cli, refusal, small, queries):
    shutil.copytree(ROOT / "tests/format-1/default", "m")
    weights = f"--set=backbone_weights={small['backbone_weights']}"
    assert cli("predict", "m", queries[0], "--csv=out.csv", weights)[0] == 0
    assert Path("out.csv").read_text().splitlines()[1].endswith(",,")
    assert json.loads(cli("info", "m", "--json", weights)[1])["cross_validation"] is None
    for command in (("forget", "m", NAMES[0]), ("predict", "m", queries[0], "--explain")):
        assert "m PHOTOS" in refusal(*command, weights)
    before = load("m", changes=small).scores(queries)
    assert cli("rename", "m", NAMES[3], "three", weights)[0] == 0
    assert json.loads(Path("m/model.json").read_text())["format"] == 2
    assert load("m", changes=small).classes == [*NAMES[:3], "three"]
    assert_array_equal(load("m", changes=small).scores(queries), before)


def test_a_model_without_embeddings_is_edited_once_it_has_the_photos(make, photos, pictures, queries, tmp_path):
    manifest = make().learn(photos)._state.manifest.model_dump(exclude={"parts": {"embeddings0"}})
    Path("m/model.json").write_text(json.dumps(manifest))
    model = load("m").learn(copy_classes(pictures, tmp_path / "first", [0])).forget(NAMES[0])
    shutil.rmtree(photos / NAMES[0])
    clean = make("clean").learn(photos)
    assert_same(model, clean, queries, atol=1e-3)
    with pytest.raises(UserError, match=r"learn \S+m PHOTOS"):
        model.predict_proba(queries)
    assert_allclose(model.learn(photos).predict_proba(queries), clean.predict_proba(queries), atol=1e-3)


@pytest.mark.parametrize("edit", [("forget", NAMES[0]), ("rename", *NAMES[:2], "--merge"), ("rename", NAMES[0], "x")])
def test_a_kill_or_a_full_disk_leaves_the_old_model_or_the_new(edit, learn, cli, photos, queries, tmp_path):
    def command(folder):
        return edit[0], shutil.copytree(tmp_path / "old", tmp_path / folder), *edit[1:]

    learn("old", photos)
    cli(*command("new"))
    whole, met = {tuple(load(name).classes): load(name).scores(queries) for name in ("old", "new")}, set()
    for moment in count(1):
        status = status_of(start(processes.killed, command(str(moment)), tmp_path / str(moment), moment))
        met.add(classes := tuple((model := load(str(moment))).classes))
        assert_allclose(model.scores(queries), whole[classes], atol=1e-5)
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert len(met) == 2
    assert "File too large" in starve(command("full"), 1000)
    assert contents(Path("full")) == contents(Path("old"))


def test_a_failed_edit_leaves_the_loaded_model_as_it_was(make, photos, queries):
    model = make().learn(photos)
    before = model.scores(queries)
    with patch("os.fsync", side_effect=OSError(28, "No space left on device")), pytest.raises(OSError, match="space"):
        model.forget(NAMES[0], images=photos / "class-001/0.png")
    assert_array_equal(model.scores(queries), before)
    assert_same(model.forget(NAMES[2]), load("m"), queries, atol=0)


def test_a_stale_model_changes_nothing_until_it_reloads(make, photos, queries):
    early = make()
    stale = make().learn(photos)
    load("m").calibrate()
    assert not stale.reload()
    load("m").forget(NAMES[2])
    before = contents(Path("m"))
    for edit in (lambda: stale.forget(NAMES[0]), lambda: stale.rename(NAMES[0], "x"), lambda: early.learn(photos)):
        with pytest.raises(UserError, match="just changed the model"):
            edit()
    assert (contents(Path("m")), len(stale.classes)) == (before, 3)
    assert stale.reload()
    assert stale.learn(queries[-1], "five").classes == load("m").classes == [*NAMES[:2], "five"]
    shutil.rmtree("m")
    with pytest.raises(UserError, match="is gone"):
        stale.forget("five")
    assert not Path("m").exists()


def test_python_teaches_with_any_kind_of_image(make, queries):
    def kinds():
        paths, pixels = queries[::3], [np.array(Image.open(path)) for path in queries[::3]]
        files = paths[0], paths[1].read_bytes(), io.BytesIO(paths[2].read_bytes()), Image.open(paths[3])
        return [*files, pixels[4], torch.from_numpy(pixels[5]).permute(2, 0, 1)]

    model, state = make(), torch.manual_seed(5).get_state()
    with pytest.raises(hcsoinn.UserError, match="learned nothing yet"):
        model.predict(queries)
    with torch.inference_mode():
        model.learn(kinds(), torch.arange(6))
    assert torch.equal(torch.get_rng_state(), state)
    assert model.predict(kinds()) == load("m").predict(queries[1::3]) == list("012345")
    assert_allclose(model.embed(kinds()), model.embed(queries[::3]), atol=1e-6)
    assert model.embed(kinds()[4]).shape == (1, 64)
    name = model.explain(kinds()[4])[0][0].path
    assert model.forget(images=[*kinds()[:3], name]).classes == ["3", "5"]
    for images, labels, words in (
        (queries, ["a"], "one label for each"),
        (queries, None, "labels"),
        ([b"x"], "a", "1 by"),
    ):
        with pytest.raises(UserError, match=words):
            model.learn(images, labels)
    with pytest.raises(UserError, match="holds a model already"):
        make()


def test_threads_get_the_old_answers_or_the_new_while_one_edits(make, photos, queries):
    model = make().learn(photos)
    whole = {3: model.scores(queries), 2: make("two").learn(photos).forget(NAMES[2]).scores(queries)}

    def ask(step):
        if step == 8:
            model.forget(NAMES[2])
        assert model.is_known(queries[:2]).shape == (2,)
        return model.scores(queries)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, range(16)))
    assert {scores.shape[1] for scores in answers} == {2, 3}
    for scores in answers:
        assert_allclose(scores, whole[scores.shape[1]], atol=1e-5)


def test_a_stream_may_refill_one_buffer(make, queries):
    frames = [np.array(Image.open(path)) for path in queries]

    def camera():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    labels = [path.parent.name for path in queries]
    model = make().learn(camera(), labels)
    assert_same(model, make("clean").learn(frames, labels), queries)
    assert_array_equal(model.scores(camera()), model.scores(frames))


def test_forget_finds_every_form_of_a_photo_and_no_empty_path(make, photos):
    model, (edited, opened) = make().learn(photos), sorted(photos.glob("class-000/*"))[:2]
    Image.open(edited).rotate(90).save(edited)
    assert model.learn(photos).info()["images"] == 19
    with pytest.raises(UserError, match="empty path"):
        model.forget(images="")
    assert model.forget(classes=None, images=[edited, Image.open(opened)]).info()["images"] == 16


def test_a_stale_model_does_not_say_that_it_knows_what_is_gone(make, photos, monkeypatch):
    stale = make().learn(photos)
    other = load("m")
    monkeypatch.chdir(photos)
    other.forget(NAMES[0])
    with pytest.raises(UserError, match="another process"):
        stale.learn(photos)
    for labels in (3.5, b"ab"):
        with pytest.raises(UserError, match="named by text"):
            other.learn(sorted(photos.glob("class-001/*"))[:2], labels)
