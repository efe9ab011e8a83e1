"""Every method takes the same steps on a GPU as on the CPU.

With HCSOINN_CHECK_DEVICE=cpu, the CPU's own kernels stand in for the GPU, which checks these tests themselves.
"""

import os

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hcsoinn.backbone import kernels
from hcsoinn.models.engine.registry import method_names
from hcsoinn.utils.distributed import Dropout
from tests.helpers import Stream

DEVICE = os.environ.get("HCSOINN_CHECK_DEVICE", "cuda")
TOLERANCE = 0.01  # of a vector's length: rounding gives far less, and a wrong step far more


def two_tasks(keys, method, device):
    """The gradient of each step, and the features and scores at the end. A task is one batch."""
    found = []

    def record(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        found.append(torch.cat([p.grad.flatten().cpu() for p in parameters if p.grad is not None]))

    with register_optimizer_step_pre_hook(record):
        stream = Stream(keys, method, device=device, max_epochs=1).learn(2)
    features = stream.embed()
    assert features.device.type == torch.device(device).type
    with torch.no_grad():
        return [*found, features.cpu(), stream.learner.scores(features).cpu()]


@pytest.mark.skipif(DEVICE != "cpu" and not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("method", [name for name in method_names() if not name.endswith("_hcsoinn")])
def test_a_method_takes_the_cpus_steps(method, tiny, monkeypatch, capsys):
    monkeypatch.setattr(Dropout, "forward", lambda _, x: x)  # each device has a generator of its own
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # it would round the patches to ten bits
    on_device = two_tasks(tiny, method, DEVICE)
    monkeypatch.setattr(kernels, "HAS_ONEDNN", False)
    on_cpu = two_tasks(tiny, method, "cpu")
    errors = [float((a - b).norm() / b.norm().clamp(min=1e-12)) for a, b in zip(on_device, on_cpu, strict=True)]
    with capsys.disabled():
        print(f"\n{method}: {len(errors) - 2} steps, largest relative difference {max(errors):.1e}", end=" ")
    assert all(error < TOLERANCE for error in errors), errors
