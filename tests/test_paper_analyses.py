"""The paper's ablations, sweeps, timings and figures: Tables 3, 4, 5 and 8, and Figures 1, 3, 4 and 5."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial import procrustes
from torch.testing import assert_close

from hcsoinn.models.engine.live import LiveSource
from scripts.paper.ablation import Table5, Table8
from scripts.paper.drift import Drift, procrustes_distance
from scripts.paper.soinn import grow_nodes, vote
from scripts.paper.sweeps import Figure4
from scripts.paper.timing import Timing
from scripts.paper.tsne import Maps
from tests.helpers import Stream, as_options
from tests.studies import read_runs, reproduce

DRIFTING = {"init_lr": 0.05, "max_epochs": 1}


@pytest.mark.parametrize("shape", [(5, 40), (40, 5)])
def test_procrustes_distance_is_the_root_of_scipys_disparity(shape):
    before, after = np.random.default_rng(0).normal(size=(2, *shape))
    assert procrustes_distance(before, after) == pytest.approx(procrustes(before, after)[2] ** 0.5)
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(shape[1], shape[1])))[0]
    assert procrustes_distance(before, 3 * before @ rotation + 7) == pytest.approx(0, abs=1e-6)
    assert procrustes_distance(before[:1], after[:1]) == 0


def on_circle(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)


def test_pure_soinn_by_hand():
    nodes = grow_nodes(on_circle(40, 180, 30), first=on_circle(0, 90))
    # 40° is near both nodes: the winner moves all the way to it, and its neighbour a hundredth of the way, to 89.5°.
    # 180° is far from both, and becomes a node. 30° draws the winner a third of the way, and both neighbours a 300th.
    assert np.allclose(nodes, on_circle(40 - 10 / 3, 89.5 - 59.5 / 300, 180 - 150 / 300))
    # With no third node, each has one edge, and the first two stay.
    assert np.allclose(grow_nodes(on_circle(40, 50), first=on_circle(0, 90))[0], on_circle(45)[0])


def test_the_vote_by_hand():
    nodes = [torch.tensor(on_circle(*own)) for own in ([60], [-62, 62, 170], [180], [90])]
    votes = 1 / (1 - np.cos(np.radians([60, 62])))
    assert vote(torch.tensor(3 * on_circle(0)), nodes)[0].tolist() == pytest.approx([votes[0], 2 * votes[1], -2, -1])


def analysed(tiny, *analyses, **keys):
    """CODA-Prompt through its three tasks under these analyses, and each head's scores."""
    stream = Stream(tiny, "coda_hcsoinn", **DRIFTING, hcsoinn_refinement="published", **keys)
    stream.analyses = [analysis(stream.pipeline) for analysis in analyses]
    stream.pipeline.run(stream.task_data, stream.analyses)
    return stream, stream.scores(stream.embed(range(18)))


@pytest.fixture(scope="module")
def plain(tiny):
    return analysed(tiny)


@pytest.fixture(scope="module")
def variants(tiny, plain):
    run = SimpleNamespace(settings=plain[0].settings)
    items = [item for study in (Figure4(), Table5(), Table8()) for item in study.rescored_heads(run)]
    return analysed(tiny, heads=list({str(item): item for item in items}.values()))[1]


@pytest.mark.parametrize(
    ("keys", "same"),
    [
        (
            {"star_lambda": 0.9},
            {"λ = 0.9": "HC-SOINN+STAR", "α = 0.5": "HC-SOINN"},
        ),
        (
            {"hcsoinn_soinn_max_iter": 0, "hcsoinn_alpha": 0.0, "hcsoinn_max_proto_per_class": 18},
            {"Pure HC, K_init = 18, α = 0": "HC-SOINN", "HC+STAR, K_init = 18, α = 0": "HC-SOINN+STAR"},
        ),
        ({"use_hc_soinn_fc_fusion": True, "hc_soinn_fc_fusion_b": 0.5}, {"w = 0.5": "Fusion", "α = 1": "NCM"}),
    ],
)
def test_an_extra_head_scores_as_a_run_with_its_settings_would(keys, same, variants, tiny):
    _, scores = analysed(tiny, **keys)
    for variant, head in same.items():
        assert_close(variants[variant], scores[head], atol=1e-4, rtol=0)


def test_each_swept_setting_reaches_its_head(variants):
    for one, other in [("α = 0", "α = 1"), ("passes = 0", "passes = 1"), ("age_max = 1", "age_max = 20")]:
        assert (variants[one] - variants[other]).abs().max() > 1e-3
    assert (variants["λ = 0.9"] - variants["λ = 1"]).abs().max() > 1e-3


def test_old_images_that_an_analysis_reads_reach_no_head(plain, tiny):
    stream, scores = analysed(tiny, Drift, Maps)
    assert_close(scores, plain[1], atol=1e-5, rtol=0)
    assert stream.train.rows[0].keys() == stream.pipeline.stored_images()

    distances = np.array(stream.analyses[0].findings["distances"])
    assert distances.shape == (3, 3) and distances[0].max() < 1e-6 < distances[1:].min()
    first, stale, moved = stream.analyses[1].findings["panels"]
    assert [(each["task"], len(each["images"])) for each in (first, stale)] == [(1, 9), (3, 9)]
    assert stale["images"] == moved["images"] and stale["graphs"] != moved["graphs"]
    assert moved["gap"] < stale["gap"]


def test_timed_heads_are_the_same_heads(plain, tiny):
    assert_close(analysed(tiny, Timing)[1], plain[1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("studies", "options", "n_runs", "n_rows"),
    [
        (["table3", "table4"], [], 2, 7),
        (["table5"], [], 1, 13),
        (["table8"], ["--dataset", "inr"], 1, 4),
        (["figure1"], ["--dataset", "cub"], 3, 6),
        (["figure3"], [], 1, 3),
        (["figure4"], [], 1, 34),
        (["figure5"], [], 2, 28 + 34),
    ],
    ids=lambda value: value[0] if isinstance(value, list) and value else None,
)
def test_a_study_trains_once_for_each_run(studies, options, n_runs, n_rows, tiny, tmp_path, monkeypatch):
    tasks, advance = [], LiveSource.advance
    monkeypatch.setattr(LiveSource, "advance", lambda *args, **keys: (tasks.append(args[1]), advance(*args, **keys)))
    keys = {key: tiny[key] for key in ("dataset", "backbone_weights", "image_size")}
    keys |= {"init_cls": 2, "increment": 2, "max_classes": 4, "train_per_class": 3, "test_per_class": 2}
    for study in studies:
        status, rows = reproduce(study, tmp_path, "--quick", *options, keys=keys)
        assert (status, len(rows)) == (0, n_rows)
        assert all(text for row in rows for column, text in row.items() if column not in ("Nodes", "Notes"))
        if study.startswith("figure"):
            assert np.asarray(Image.open(tmp_path / f"paper/{study}-quick.png")).std() > 0
    assert len(read_runs(tmp_path)) == n_runs and len(tasks) == 2 * n_runs


def test_figure_4_is_drawn_from_a_run_that_recorded_every_image(tiny, cli, tmp_path, monkeypatch):
    keys = {key: tiny[key] for key in ("dataset", "backbone_weights", "image_size")} | {"init_cls": 3, "increment": 3}
    assert cli("--config", "coda_hcsoinn", "--quick", "--set=record=all", *as_options(keys))[0] == 0
    monkeypatch.setattr(LiveSource, "advance", None)
    status, rows = reproduce("figure4", tmp_path / "logs", "--quick", keys=keys)
    assert (status, len(rows)) == (0, 34)
    (run,) = tmp_path.glob("logs/**/seed_0")
    assert reproduce("figure4", tmp_path / "elsewhere", "--run", run.parent)[1] == rows
