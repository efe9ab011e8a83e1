"""The benchmark runs. Its times are nobody's to assert."""

import subprocess
import sys

from tests.helpers import ROOT, SMALL


def test_each_part_prints_a_table(small):
    parts = ["building", "scoring", "scale", "loading", "network", "throughput", "growth"]
    options = ["--quick", "--repeats=1", f"--backbone={SMALL}", f"--weights={small['backbone_weights']}", "--only"]
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/benchmark.py", *options, *parts], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n\n| ") == len(parts)
    assert "| Training " in done.stdout
