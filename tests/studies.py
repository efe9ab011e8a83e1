"""What the tests of the paper's tables and figures share."""

import csv
import json

from scripts.paper.command import main


def reproduce(study, output, *options, keys=None):
    """Make a table or figure, and give the exit status and the rows of its CSV file."""
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in (keys or {}).items()]
    status = main([study, "--output", str(output), "--device", "cpu", *map(str, options), *assignments])
    (path,) = output.glob(f"paper/{study}*.csv")
    return status, list(csv.DictReader(path.open(encoding="utf-8-sig", newline="")))


def read_runs(output):
    return [json.loads(path.read_text()) for path in sorted(output.rglob("results.json"))]
