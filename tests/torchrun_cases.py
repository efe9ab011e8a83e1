"""What each process does in tests/test_torchrun.py: every case in turn, so that PyTorch is imported once."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from hcsoinn.utils import distributed
from tests.helpers import Stream


def outcome(keys):
    """All that three tasks lead to: the trained weights, the test features, and every head's scores."""
    stream = Stream(keys, keys["model_name"]).learn(3)
    features = stream.test(np.arange(len(stream.data.test)), stream.learner.segments)
    return {"learned": stream.learned(), "features": features, "scores": stream.scores(features)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with distributed.process_group(torch.device("cpu")):
        for name, keys in json.loads((folder / "cases.json").read_text()).items():
            torch.save(outcome(keys), folder / f"{name}-{distributed.rank()}.pt")
