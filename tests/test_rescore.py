"""The record of a run, `rescore`, and the `heads` key."""

import json
import shutil
from pathlib import Path

import pytest

from hcsoinn.models.engine import factory, recorder
from hcsoinn.models.engine.registry import make_settings
from tests.helpers import ON_SIX_BLOCKS, Stream, as_options, contents, outcome

# Other settings, other nodes and other anchors than those of the run.
OTHERS = [
    *("FC", "NCM", "SLDA", "KNN-upperbound"),
    {"type": "HC-SOINN+STAR", "k_init": 2, "lam": 0.5, "alpha": 0.2},
    {"type": "HC-SOINN-W+STAR", "anchors_per_class": 2},
    {"type": "HC-SOINN-W", "name": "means alone", "alpha": 1},
    {"type": "Fusion", "b": 0.5, "temperature": 0.01},
]


@pytest.fixture
def hard(config, photographs):
    """Real photographs on a random network, so that any other features would give other accuracies."""
    return lambda name, **keys: config(name, dataset=str(photographs), max_classes=6, train_per_class=6, **keys)


@pytest.mark.parametrize(
    "name", ["simplecil", "coda_prompt", "aper_adapter", "ease", "cllora", "sema", "foster", "memo"]
)
def test_any_heads_rescore_as_if_they_had_been_in_the_run(name, hard, cli, monkeypatch):
    command, heads = ("--config", hard(name, init_lr=0.05)), as_options({"heads": OTHERS})
    bare = dict.fromkeys(("use_ncm", "use_hc_soinn", "use_feature_alignment", "use_hc_soinn_fc_fusion"), False)
    assert cli(*command, *as_options(bare), "--set=record=all", "--output=run")[0] == 0
    assert cli(*command, *heads, "--set=record=false", "--output=anew")[0] == 0
    assert not Path("anew/seed_1/record").exists()

    shutil.rmtree("run/seed_1/model")
    monkeypatch.setattr(factory, "make_backbone", None)
    status, _, error = cli("rescore", shutil.move("run", "moved"), "--output=again", *heads)
    assert status == 0, error
    again, anew = (outcome(folder)["heads"] for folder in ("again", "anew"))
    for head in (*again.values(), *anew.values()):
        del head["stored_image_bytes"]  # known only for the images that the run itself stored
    assert again == anew
    assert len({head["average"] for head in again.values()}) > 2


def test_the_default_record_serves_other_settings_and_names_what_it_lacks(hard, cli, refusal, tmp_path):
    few = {"hcsoinn_max_proto_per_class": 2, "star_anchors_per_class": 2}
    command = ("--config", hard("coda_prompt", init_lr=0.05, **few))
    changes = as_options({"hcsoinn_alpha": 0.1, "star_lambda": 0.5, "star_anchors_per_class": 1})
    assert cli(*command, "--output=run")[0] == cli(*command, *changes, "--output=anew")[0] == 0
    for _ in range(2):
        assert cli("rescore", "run", "--output=again", *changes)[0] == 0
    assert outcome("again") == outcome("anew") | {"rescored": True}
    assert outcome("again")["heads"] != outcome("run")["heads"]

    line = refusal("rescore", "run", "--output=more", "--set=star_anchors_per_class=6")
    assert "HC-SOINN-W+STAR cannot" in line and "earlier training images after task 2" in line and "record=all" in line
    assert not (tmp_path / "more").exists()


@pytest.mark.parametrize(
    ("recorded", "asked", "words"),
    [
        ("NCM", "HC-SOINN-W", "task 2's images as they were before its training"),
        ("FC", "NCM", "task 1's training images"),
    ],
)
def test_what_no_head_of_the_run_read_is_named(recorded, asked, words, config, cli, refusal):
    assert cli("--config", config("coda_prompt", heads=[recorded]), "--output=run")[0] == 0
    assert words in refusal("rescore", "run", "--output=again", f"--set=heads={asked}")


def test_rescore_refuses_and_changes_nothing(config, cli, refusal, tmp_path):
    assert cli("--config", config("simplecil"), "--output=run")[0] == cli("rescore", "run", "--output=again")[0] == 0
    before = contents(tmp_path)
    assert "'init_lr' is none" in refusal("rescore", "run", "--output=x", "--set=init_lr=1")
    assert "did you mean 'hcsoinn_alpha'" in refusal("rescore", "run", "--output=x", "--set=hcsoinn_alhpa=1")
    assert "a run that trained" in refusal("rescore", "run", "--output=run")
    assert "differs in hcsoinn_alpha" in refusal("rescore", "run", "--output=again", "--set=hcsoinn_alpha=1")
    assert "the run that trained" in refusal("rescore", "again", "--output=x")
    assert "results of rescore" in refusal("--config=c.json", "--output=again")
    assert "no such folder" in refusal("rescore", "nowhere", "--output=x")
    assert "has no NME" in refusal("rescore", "run", "--output=x", "--set=heads=NME")
    assert contents(tmp_path) == before
    for path in (tmp_path / "run/seed_1/record").iterdir():
        whole = path.read_bytes()
        path.write_bytes(whole[:-9] + bytes(9 * [7]))
        assert path.name in refusal("rescore", "run", "--output=x")
        path.write_bytes(whole)


@pytest.mark.parametrize("every_image", [False, True])
@pytest.mark.parametrize("name", ["simplecil", "coda_prompt", "ease", "cllora", "foster"])
def test_the_size_that_is_worked_out_bounds_the_record_closely(name, every_image, tiny, small, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "FILE_BYTES", 5000)  # several files for a task
    keys = {"use_hc_soinn": True, "use_feature_alignment": True, "max_epochs": 1} | ON_SIX_BLOCKS.get(name, {})
    stream = Stream(tiny | small | keys, name)
    bound = recorder.record_bytes(stream.pipeline, stream.task_data, every_image)
    stream.pipeline.run(stream.task_data, [recorder.Recorder(stream.pipeline, tmp_path, stream.task_data, every_image)])
    files = [path.read_bytes() for path in tmp_path.glob("*.safetensors")]
    arrays = sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in files)  # without the headers
    assert 0.8 * bound < arrays <= bound


def test_a_large_record_is_off_unless_it_is_asked_for(config, cli, refusal, monkeypatch):
    monkeypatch.setattr(recorder, "AUTOMATIC_BYTES", 1000)
    command = ("--config", config("simplecil"), "--output=run")
    output = cli(*command)[1]
    assert output.index("keeps no record") < output.index("Learning on")
    assert "record=true" in refusal("rescore", "run", "--output=again")
    assert "differs in record; add --force" in refusal(*command, "--set=record=true")
    assert cli(*command, "--set=record=true", "--force")[0] == cli("rescore", "run", "--output=again")[0] == 0


def test_a_heads_options_default_to_the_configs_keys():
    heads = ["ncm", {"type": "HC-SOINN", "alpha": 0.7, "name": "a"}, {"type": "KNN", "k": 3}]
    settings, ignored = make_settings({"model_name": "sema", "heads": heads, "hcsoinn_soinn_ad": 7, "use_knn": True})
    mean, topology, neighbours = settings.head_specs()
    assert (mean.name, topology.name, ignored) == ("NCM", "a", ["use_knn (as heads is given)"])
    assert (topology.settings.hcsoinn_alpha, topology.settings.hcsoinn_soinn_ad) == (0.7, 7)
    assert (neighbours.settings.knn_k, neighbours.settings.knn_use_all) == (3, False)


@pytest.mark.parametrize(
    ("heads", "words"),
    [
        ([], "at least 1 item"),
        (["HC-SOIN"], "did you mean 'HC-SOINN'?"),
        (["NCM", "NCM"], "two are called 'NCM'"),
        ([{"alpha": 1}], 'an object with a "type"'),
        ([{"type": "HC-SOINN", "alhpa": 1}], "did you mean 'alpha'?"),
        ([{"type": "HC-SOINN", "alpha": 2}], "less than or equal to 1"),
        ([{"type": "NCM", "name": "a\nb"}], "one line of text"),
        ([{"type": "NCM", "name": "items"}], "reserved"),
        (["Fusion", "HC-SOINN"], "list that head before it"),
        ("NCM,SLDA", "write a list as JSON"),
        (["nowhere.py"], "nowhere.py is not a file"),
    ],
)
def test_a_bad_list_of_heads_is_refused(heads, words, refusal):
    line = refusal("--config=simplecil", f"--set=heads={json.dumps(heads)}", "--dry-run")
    assert "heads" in line and words in line


def test_apers_segments_can_be_whitened_side_by_side(tiny, small, config, refusal):
    stream = Stream(tiny | small, "aper_hcsoinn", hcsoinn_w_features="concat").learn(2)
    assert stream.pipeline.heads["HC-SOINN-W"].classifier.means_.shape == (5, 2 * stream.source.width)
    assert "grow in number" in refusal("--config", config("ease", hcsoinn_w_features="concat"))


def test_a_kac_run_is_rescored_and_force_replaces_a_rescoring(config, cli):
    assert cli("--config", config("coda_prompt", use_kac=True), "--output=run")[0] == 0
    for options in ((), ("--set=hcsoinn_alpha=0.7", "--force")):
        assert cli("rescore", "run", "--output=again", *options)[0] == 0
    assert outcome("again")["config"]["hcsoinn_alpha"] == 0.7
    assert outcome("again")["heads"]["KAC"] == outcome("run")["heads"]["KAC"]
