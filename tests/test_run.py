"""Whole runs through the command line: their results, their log, their folders, and `embed`."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist

from hcsoinn import HCSOINN
from hcsoinn.models.engine import feature_file
from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.utils.data.tasks import class_order
from hcsoinn.utils.storage.files import claimed
from tests.helpers import Stream, as_options, needs_cuda, write_config


@pytest.fixture
def blobs(tmp_path):
    """Features of seven overlapping classes, and a config that learns them in tasks of 3, 3 and 1."""
    rng = np.random.default_rng(0)
    centres, arrays = rng.normal(size=(7, 12)), {}
    for split, count in (("train", 80), ("test", 30)):
        labels = arrays[f"{split}_labels"] = rng.permutation(np.arange(7).repeat(count))
        arrays[f"{split}_features"] = (centres[labels] + 1.5 * rng.normal(size=(len(labels), 12))).astype(np.float32)
    np.savez(tmp_path / "blobs.npz", **arrays)
    keys = {"model_name": "simplecil_hcsoinn", "dataset": "blobs.npz", "init_cls": 3, "increment": 3}
    write_config(tmp_path / "blobs.json", keys)
    return arrays


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("late", [False, True])
def test_curves_are_those_of_a_plain_loop(late, blobs, cli, tmp_path):
    assert cli("--config", "blobs.json", "--output", "out", "--set", f"hcsoinn_late_nodes={json.dumps(late)}")[0] == 0
    results = results_of(tmp_path / "out/seed_1993")

    order, expected = class_order(7, 1993, True), {"NCM": [], "HC-SOINN": []}
    members = [blobs["train_features"][blobs["train_labels"] == label] for label in order]
    nodes = [HCSOINN().fit(rows, [0] * len(rows)).nodes_ for rows in members]
    for known, seen in ((0, 3), (3, 6), (6, 7)):
        asked = np.isin(blobs["test_labels"], order[:seen])
        queries, truth = blobs["test_features"][asked], blobs["test_labels"][asked]
        to_mean = cdist(queries, [rows.mean(0) for rows in members[:seen]], "cosine")
        to_node = np.stack([cdist(queries, own, "cosine").min(1) for own in nodes[:seen]], axis=1)
        if late:
            to_node[:, known:] = to_mean[:, known:]
        for name, distance in (("NCM", to_mean), ("HC-SOINN", to_mean + to_node)):
            expected[name].append(round(100 * np.mean(order[distance.argmin(1)] == truth), 2))

    assert {name: results["heads"][name]["top1"] for name in expected} == expected
    assert results["heads"]["FC"]["top1"] == expected["NCM"] != expected["HC-SOINN"]
    assert results["heads"]["HC-SOINN"]["nodes"] == [len(own) for own in nodes]
    assert results["data"]["class_names"] == [str(label) for label in order]
    assert bool(results["notes"]) == late


def test_a_run_leaves_pilots_log_a_plot_and_a_table(tiny, cli, tmp_path):
    config = write_config(tmp_path / "c.json", tiny | {"model_name": "coda_hcsoinn", "print_forget": True})
    status, output, error = cli("--config", config, "--set", "prefix=../a b")
    assert (status, error) == (0, "")
    (folder,) = tmp_path.glob("logs/coda_hcsoinn/pictures*/3/2/a_b_vit_tiny*/seed_1")
    results, log = results_of(folder), (folder / "run.log").read_text()

    assert results["format"] == 1
    assert {"FC", "NCM", "HC-SOINN", "HC-SOINN+STAR"} <= results["heads"].keys()
    assert results["scaled_down"]
    assert "Scaled down: max_epochs=2, image_size=32" in output
    assert results["heads"]["HC-SOINN+STAR"]["stored_images"] == sum(results["heads"]["HC-SOINN"]["nodes"])
    for name, head in results["heads"].items():
        assert re.search(rf"\| {re.escape(name)} +\| +{head['average']:.2f} \| +{head['last']:.2f} \|", output)
    fc = results["heads"]["FC"]
    for line in (
        *("init_cls: 3", "Learning on 3-5", "No NME accuracy.", f"CNN top1 curve: {fc['top1']}"),
        *(f"Average Accuracy (CNN): {fc['average']}", f"Forgetting (CNN): {fc['forgetting']}"),
    ):
        assert re.search(rf"^[\d-]+ [\d:,]+ \[\w+\.py\] => {re.escape(line)}$", log, re.MULTILINE), line
    assert re.search(r"Task 2, Epoch 2/2 => Loss \d\.\d{3}, Train_accy \d+\.\d\d", log)
    assert Image.open(folder / "curves.png").format == "PNG"


def test_a_finished_run_is_shown_and_not_repeated(blobs, cli, tmp_path):
    first = cli("--config", "blobs.json")[1]
    (path,) = tmp_path.rglob("results.json")
    written = path.stat().st_mtime_ns
    again = cli("--config", "blobs.json", "--set", "seed=[1993,5]")[1]
    assert first[first.index("| Head") :] in again
    assert path.stat().st_mtime_ns == written
    assert results_of(path.parent.with_name("seed_5"))["config"]["seed"] == [5]
    assert "seed: [5]" not in (path.parent / "run.log").read_text()


def test_different_experiments_never_share_a_folder(blobs, cli, refusal, tmp_path):
    cli("--config", "blobs.json")
    (first,) = tmp_path.rglob("seed_1993")
    other = ("--config", "blobs.json", "--set", "hcsoinn_alpha=0.2", "--set", "seed=1")
    assert "differs in hcsoinn_alpha" in refusal(*other, "--output", first.parent)
    cli(*other)
    np.savez(tmp_path / "blobs.npz", **blobs | {"test_features": -blobs["test_features"]})
    assert "the content of dataset" in refusal("--config", "blobs.json", "--output", first.parent)
    cli("--config", "blobs.json")
    assert len({path.parents[1] for path in tmp_path.rglob("results.json")}) == 3


def test_a_folder_in_use_or_of_a_newer_format_is_refused(blobs, refusal, tmp_path):
    with claimed(tmp_path / "out/seed_1993"):
        assert "another process" in refusal("--config", "blobs.json", "--output", "out")
    (tmp_path / "out/seed_1993/results.json").write_text('{"format": 99}')
    assert "format 99" in refusal("--config", "blobs.json", "--output", "out")
    assert "blobs.json" in refusal("--config", "blobs.json", "--output", "blobs.json")


def test_a_gpu_that_is_not_there(blobs, cli, refusal):
    status, output, _ = cli("--config", "blobs.json", "--set", 'device=["99"]')
    assert status == 0
    assert "asks for cuda:99, which is not here" in output
    assert "--device cuda:99" in refusal("--config", "blobs.json", "--device", "cuda:99")


def test_a_diverging_run_reports_no_accuracy(tiny, refusal, tmp_path):
    config = write_config(tmp_path / "c.json", tiny | {"model_name": "coda_prompt", "init_lr": 1e37, "batch_size": 4})
    assert "the loss became" in refusal("--config", config)
    assert not list(tmp_path.rglob("results.json"))


def test_star_moves_the_nodes_by_what_training_did_to_their_anchors(tiny):
    stream = Stream(tiny, "coda_hcsoinn", star_lambda=1.0).learn()
    head, space = stream.pipeline.heads["HC-SOINN+STAR"], range(1)
    anchors, nodes = np.array(head.aligners[space].anchors), head.classifiers[space].raw_nodes_
    before = Embedder(stream.learner, stream.train.loader)(anchors, space)[:, 0]
    drift = (Embedder(stream.learn().learner, stream.train.loader)(anchors, space)[:, 0] - before).numpy()
    assert np.abs(drift).max() > 0.01
    np.testing.assert_allclose(head.classifiers[space].raw_nodes_[: len(nodes)], nodes + drift, atol=1e-4)
    np.testing.assert_array_equal(stream.pipeline.heads["HC-SOINN"].classifiers[space].raw_nodes_[: len(nodes)], nodes)


def test_frozen_features_are_computed_once_and_not_kept_beyond_their_use(tiny):
    stream, passes = Stream(tiny, "coda_hcsoinn", tuned_epoch=0), []

    def count_plain_passes(_, inputs):
        passes.append(len(inputs[0]) if len(inputs) == 1 else 0)

    with stream.learner.backbone.register_forward_pre_hook(count_plain_passes):
        for _ in stream.tasks:
            stream.learn().test(np.arange(18), range(1))
    assert sum(passes) == len(stream.data.train) + len(stream.data.test)
    assert set(stream.train.frozen) == set().union(*(head.stored_images() for head in stream.pipeline.heads.values()))


def embed_options(tiny):
    keys = ("backbone_type", "backbone_weights", "image_size", "device", "precision")
    return [f"--set={key}={tiny[key]}" for key in keys]


def test_embed_gives_timms_features_and_they_give_the_same_run(tiny, cli, refusal, tmp_path):
    assert cli("embed", tiny["dataset"], "f.npz", *embed_options(tiny))[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["f.npz"]
    expected = Stream(tiny, "simplecil").stock_features(range(18))
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["test_features"], expected, atol=1e-4)

    config = write_config(tmp_path / "c.json", tiny | {"model_name": "simplecil_hcsoinn"})
    cli("--config", config, "--output", "images")
    cli("--config", config, "--output", "features", "--set", "dataset=f.npz")
    images, features = (results_of(tmp_path / name / "seed_1") for name in ("images", "features"))
    assert (images["heads"], images["data"]) == (features["heads"], features["data"])
    assert "f.npz exists" in refusal("embed", tiny["dataset"], "f.npz")
    assert ".npz" in refusal("embed", tiny["dataset"], "f.txt")


def test_a_stopped_embed_goes_on_where_it_was(tiny, cli, tmp_path, monkeypatch):
    computed, compute = [], Embedder._compute

    def stopping_once(self, ids, segments):
        computed.append(len(ids))
        if len(computed) == 3:
            raise KeyboardInterrupt
        compute(self, ids, segments)

    cli("embed", tiny["dataset"], "whole.npz", *embed_options(tiny))
    monkeypatch.setitem(feature_file.PART_SIZE, "cpu", 16)
    monkeypatch.setattr(Embedder, "_compute", stopping_once)
    assert cli("embed", tiny["dataset"], "f.npz", *embed_options(tiny))[0] == 130
    assert not (tmp_path / "f.npz").exists()
    assert cli("embed", tiny["dataset"], "f.npz", *embed_options(tiny))[0] == 0
    assert computed == [16, 16, 4, 4, 16, 2]
    for key, array in np.load(tmp_path / "whole.npz").items():
        np.testing.assert_array_equal(np.load(tmp_path / "f.npz")[key], array)


def test_a_stand_in_for_a_named_set_is_marked(tiny, cli, tmp_path):
    shutil.copytree(tiny["dataset"], tmp_path / "data/cub")
    cli("--config", write_config(tmp_path / "c.json", tiny | {"model_name": "simplecil", "dataset": "cub"}))
    (path,) = tmp_path.rglob("results.json")
    assert "6 classes in place of 200" in results_of(path.parent)["notes"][0]


def test_pretrained_weights_learn_real_photographs(photographs, cli, tmp_path):
    options = (f"--set=dataset={photographs}", "--set=init_cls=4", "--set=increment=4", "--output=out")
    status, _, error = cli("--config", "coda_hcsoinn", "--quick", *options)
    assert status == 0, error
    heads = results_of(tmp_path / "out/seed_0")["heads"]
    assert min(heads[name]["last"] for name in ("NCM", "HC-SOINN", "HC-SOINN+STAR")) > 40  # chance is 5


@needs_cuda
def test_a_gpu_gives_the_cpus_features_and_results(tiny, cli, tmp_path):
    on_gpu = Stream(tiny, "simplecil", device="cuda").learn().embed()
    torch.testing.assert_close(on_gpu.cpu(), Stream(tiny, "simplecil").learn().embed(), atol=1e-2, rtol=1e-2)
    config = write_config(tmp_path / "c.json", tiny | {"model_name": "simplecil_hcsoinn"})
    for device in ("cpu", "cuda"):
        assert cli("--config", config, "--device", device, "--output", device)[0] == 0
    cpu, gpu = (results_of(tmp_path / device / "seed_1") for device in ("cpu", "cuda"))
    assert gpu["environment"]["device"] == "cuda"
    assert [head["top1"] for head in gpu["heads"].values()] == [head["top1"] for head in cpu["heads"].values()]


def test_a_short_run_says_why_its_linear_layer_is_behind(tiny, small, cli):
    for name in ("coda_hcsoinn", "simplecil_hcsoinn"):
        output = cli("--config", name, *as_options(tiny | small), "--set=max_epochs=1")[1]
        assert ("FC is low because" in output) == (name == "coda_hcsoinn")


def test_features_too_wide_to_whiten_are_refused_before_any_work(cli, refusal, tmp_path):
    features, labels = np.random.default_rng(0).normal(size=(4, 9000)), np.arange(4) % 2
    np.savez("f.npz", train_features=features, test_features=features, train_labels=labels, test_labels=labels)
    command = ("--config=simplecil_hcsoinn", "--set=dataset=f.npz", "--set=init_cls=2")
    assert "up to 8192 wide, and these are 9000" in refusal(*command)
    assert not (tmp_path / "logs").exists()
    assert cli(*command, "--set=use_whitening=false")[0] == 0
