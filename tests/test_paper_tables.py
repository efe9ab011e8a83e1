"""The shipped configs, and the tables of ordinary runs: Tables 1, 2 and 6."""

import json
from statistics import mean

import pytest
from easydict import EasyDict

from hcsoinn.backbone.names import IN1K
from hcsoinn.models.engine.registry import make_settings
from hcsoinn.utils.config.files import read_config
from scripts.paper import command
from scripts.paper.accuracy import Table1
from scripts.paper.runs import BASELINES, Recipe, Run
from scripts.paper.study import PUBLISHED
from tests.studies import read_runs, reproduce

SPLITS = {"": ("cifar224", 10), "cub/": ("cub", 10), "inr/": ("imagenetr", 5)}


@pytest.mark.parametrize("folder", SPLITS)
@pytest.mark.parametrize("method", BASELINES)
def test_a_baseline_and_its_pair_share_a_recipe_on_the_papers_split(folder, method):
    alone, pair = (dict(make_settings(read_config(folder + name))[0]) for name in (method, BASELINES[method].config))
    dataset, size = SPLITS[folder]
    assert [alone[key] for key in ("model_name", "dataset", "init_cls", "increment")] == [method, dataset, size, size]
    assert alone["backbone_type"] == IN1K
    assert {key for key in pair if pair[key] != alone[key]} - {"use_feature_alignment"} == {
        "model_name",
        "use_hc_soinn",
    }


def test_as_published_asks_for_the_published_faults():
    for as_published in (False, True):
        run = Run("inr", "dualprompt")
        run.configure(Recipe({}, quick=False, as_published=as_published))
        assert (run.settings.batchwise_prompt, run.settings.tuned_epoch) == (as_published, 10)
        for dataset in ("cifar", "cub", "inr"):
            run = Run(dataset, "aper_adapter")
            run.configure(Recipe({}, quick=False, as_published=as_published))
            assert run.settings.hcsoinn_soinn_max_iter == (3 if as_published else 1)


def test_the_papers_figures_agree_from_table_to_table():
    for method, rows in PUBLISHED["table2"].items():
        assert {head: rows[head] for head in ("FC", "HC-SOINN")} == PUBLISHED["table1"][method]
    assert PUBLISHED["table8"]["dualprompt"]["w = 0"] == PUBLISHED["table2"]["dualprompt"]["HC-SOINN+STAR"]
    for dataset, average in {"cifar": 18.68, "cub": 18.61, "inr": 20.61}.items():  # the last row of Table 6
        assert round(mean(rows["HC-SOINN"][dataset][0] for rows in PUBLISHED["table6"].values()), 2) == average


def table1_row(overrides, quick=False, images=(50_000, 10_000)):
    """The row of SimpleCIL's own classifier on CIFAR-100, if two seeds gave these results."""
    run = Run("cifar", "simplecil")
    run.configure(Recipe(overrides, quick, as_published=False))
    data = {"train_images": images[0], "test_images": images[1]}
    rest = {"data": data, "notes": [], "environment": {"precision": "float32"}}
    run.seeds = [EasyDict(heads={"FC": {"average": x, "last": 76.0}}, **rest) for x in (83.0, 84.0)]
    return Table1().table([run]).texts()[1][3:]


def test_a_whole_run_is_set_against_the_paper():
    expected = ["83.50 ± 0.71", "82.30", "+1.20", "76.00 ± 0.00", "76.21", "-0.21"]
    assert table1_row({}) == table1_row({"precision": "bfloat16", "seed": [1, 2], "increment": 10}) == expected


@pytest.mark.parametrize(
    "case",
    [
        {"overrides": {}, "quick": True},
        {"overrides": {"max_epochs": 1}},
        {"overrides": {"increment": 5}},
        {"overrides": {}, "images": (800, 400)},
    ],
)
def test_any_other_run_is_not(case):
    assert table1_row(**case) == ["83.50 ± 0.71", "76.00 ± 0.00"]


@pytest.fixture(scope="module")
def stand_in(tiny, pictures, tmp_path_factory):
    """Options and keys for a data root that has six classes in place of CUB, and no ImageNet-R."""
    root = tmp_path_factory.mktemp("root")
    (root / "cub").symlink_to(pictures)
    keys = {key: tiny[key] for key in ("backbone_weights", "image_size")}
    return ["--quick", "--data-root", root], keys | {"init_cls": 3, "increment": 3, "train_per_class": 3}


def test_the_tables_share_their_runs_and_go_on_past_a_failure(stand_in, tmp_path, capsys):
    options, keys = stand_in
    status, rows = reproduce("table1", tmp_path, *options, "--dataset", "inr", "cub", keys=keys)
    assert status == 1
    assert capsys.readouterr().err.count("imagenetr is not here") == 7
    failed = [row for row in rows if row["Data set"] == "ImageNet-R"]
    assert len(failed) == 14 and not any(row["Average"] or row["Last"] for row in failed)
    assert not any("paper" in column for column in rows[0])

    runs = {run["config"]["model_name"]: run["heads"] for run in read_runs(tmp_path)}
    for label, config in BASELINES.values():
        shown = {row["Head"]: float(row["Last"]) for row in rows[14:] if row["Method"] == label}
        assert shown == {name: head["last"] for name, head in runs[config].items() if name != "NCM"}
        assert "HC-SOINN-W" in shown

    status, rows = reproduce("table2", tmp_path, *options, "--dataset", "cub", "--method", "coda_prompt", keys=keys)
    heads = ["FC", "NCM", "HC-SOINN", "HC-SOINN+STAR", "HC-SOINN-W", "HC-SOINN-W+STAR", "KAC"]
    assert (status, [row["Head"] for row in rows if row["Last"]]) == (0, heads)

    status, rows = reproduce("table6", tmp_path, *options, "--dataset", "cub", keys=keys)
    assert (status, rows[0]["Nodes"]) == (0, f"{mean(runs['simplecil_hcsoinn']['HC-SOINN']['nodes']):.2f}")
    assert len(read_runs(tmp_path)) == 8  # KAC's is the only new one
    scored = [list(json.loads(path.read_text())["heads"]) for path in tmp_path.rglob("results.json")]
    assert [names for names in scored if "KAC" in names] == [["KAC"]]
    assert {path.suffix for path in tmp_path.glob("paper/table1-quick.*")} == {".md", ".csv", ".tex"}


def test_one_run_that_crashes_does_not_end_the_others(monkeypatch, tmp_path, capsys):
    def crash(settings, *_):
        raise RuntimeError(f"out of memory in {settings.model_name}")

    monkeypatch.setattr(command, "Experiment", crash)
    status, rows = reproduce("table1", tmp_path, "--dataset", "cub", "--method", "ease", "sema")
    assert status == 1 and "out of memory in sema_hcsoinn" in capsys.readouterr().err
    assert [rows[0][column] for column in ("Last", "Last, paper", "Last, Δ")] == ["", "81.21", ""]


@pytest.mark.parametrize(
    ("options", "cause"), [(["--set", "tuned_epoch=1"], "ease_hcsoinn.json"), (["--method", "l2p"], "invalid choice")]
)
def test_a_mistake_is_refused_before_any_run(options, cause, tmp_path, capsys):
    assert command.main(["table1", "--dataset", "cub", "--output", str(tmp_path), *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())
