"""The `report` command and the table formats, on results whose figures are worked by hand."""

import csv
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from hcsoinn.utils.report import plots
from hcsoinn.utils.report.tables import Number, Table
from hcsoinn.utils.storage.run_folder import read_results, write_json


def write_run(folder, seed, last, scaled_down=False, **keys):
    """Two tasks: 90 after the first, `last` after the second."""
    head = {"top1": [90, last], "average": (90 + last) / 2, "last": last, "forgetting": None}
    folder.mkdir(parents=True)
    results = {
        "config": {"model_name": "ease", "dataset": "cub", "seed": [seed], "alpha": 0.1, "shuffle": True} | keys,
        "digests": {"dataset": "abc"},
        "data": {"task_sizes": [3, 2]},
        "scaled_down": scaled_down,
        "notes": ["Scaled down: max_epochs=1"] * scaled_down,
        "heads": {"FC": head | {"matrix": [[90, last - 5], [0, last + 5]]}},
    }
    write_json(folder / "results.json", results)
    return read_results(folder / "results.json")


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_seeds_are_averaged_and_experiments_kept_apart(cli, tmp_path):
    for seed, last in enumerate((70, 80, 90)):
        write_run(tmp_path / f"runs/a/seed_{seed}", seed, last)
    write_run(tmp_path / "runs/b/seed_0", 0, 50, alpha=0.2)
    write_run(tmp_path / "runs/c/seed_0", 0, 10, scaled_down=True, max_epochs=1)
    shutil.copytree(tmp_path / "runs/a/seed_0", tmp_path / "copy")

    status, output, _ = cli("report", "runs", "runs/a", "copy", "--output", "out")

    assert status == 0
    rows = read_csv((tmp_path / "out/table.csv").read_text())
    assert [[row[key] for key in ("Experiment", "Seeds", "Average", "Last", "Last SD")] for row in rows] == [
        ["ease on cub, alpha=0.1", "3", "85.00", "80.00", "10.00"],
        ["ease on cub, alpha=0.2", "1", "70.00", "50.00", ""],
        ["ease on cub (scaled down)", "1", "50.00", "10.00", ""],
    ]
    assert "80.00 ± 10.00" in output and "Scaled down: max_epochs=1" in output and "repeats seed 0" in output
    assert r"80.00 $\pm$ 10.00" in (tmp_path / "out/table.tex").read_text()
    pictures = sorted((tmp_path / "out").glob("*.png"))
    assert [path.stem for path in pictures] == ["curves", "matrix_1", "matrix_2", "matrix_3"]
    assert all(np.asarray(Image.open(path)).std() > 0 for path in pictures)


def test_the_table_goes_to_the_output(cli, tmp_path):
    write_run(tmp_path / "logs/ease/seed_0", 0, 70)
    assert cli("report", "logs", "--output", "report")[0] == 0
    assert "70.00" in (tmp_path / "report/table.md").read_text(encoding="utf-8")


def test_the_plots_show_the_mean_over_seeds(tmp_path):
    runs = [write_run(tmp_path / str(seed), seed, last) for seed, last in enumerate((60, 80))]
    figure = plots.curves({r"$\unknown$": runs})
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[3, 90], [5, 70]]
    figure.savefig(io.BytesIO())  # the title is not read as mathematics
    assert plots.matrices("title", runs).axes[0].images[0].get_array().tolist() == [[90, 65], [None, 75]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no finished run"), ("{", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 99}', "newer")],
)
def test_what_is_no_run_is_refused_and_nothing_written(content, cause, refusal, tmp_path):
    (tmp_path / "run").mkdir()
    if content:
        (tmp_path / "run/results.json").write_text(content)
    assert cause in refusal("report", "run", "--output", "out")
    assert "no such folder" in refusal("report", "absent")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_users_text_stays_text():
    table = Table(["Name", "Δ"], [["=a|b_c, 50% & _d_\n<e>\\", Number(-1.5)], ["plain", Number(None)]])
    assert table.markdown().splitlines()[2] == r"| =a\|b_c, 50% \& \_d\_ \<e>\\ | -1.50 |"
    assert read_csv(table.csv()) == [{"Name": "'=a|b_c, 50% & _d_\n<e>\\", "Δ": "-1.50"}, {"Name": "plain", "Δ": ""}]
    assert table.latex().splitlines()[:6] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Name & $\Delta$ \\",
        r"\midrule",
        r"=a\textbar{}b\_c, 50\% \& \_d\_ \textless{}e\textgreater{}\textbackslash{} & -1.50 \\",
        r"plain &  \\",
    ]


@pytest.mark.parametrize(
    ("keys", "lasts", "figure", "note"),
    [
        ({"shuffle": False}, (70, 70), " 70.00 |", "varied nothing"),
        ({"shuffle": False, "init_lr": 0.1}, (70, 72), "71.00 ± 1.41", "varied the training alone"),
        ({"init_lr": 0.1}, (70, 70), "70.00 ± 0.00", "varied the class order and the training"),
    ],
)
def test_a_table_says_what_the_seeds_varied(keys, lasts, figure, note, cli, tmp_path):
    for seed, last in enumerate(lasts):
        write_run(tmp_path / f"runs/{seed}", seed, last, **keys)
    output = cli("report", "runs")[1]
    assert figure in output and note in output
    assert ("± 0.00" in output) == keys.get("shuffle", True)
