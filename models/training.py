"""The one training loop."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.convs.linears import CosineLinear
from hcsoinn.models.base import Learner
from hcsoinn.models.plan import Plan
from hcsoinn.models.task import Batch, Task
from hcsoinn.utils import distributed
from hcsoinn.utils.distributed import Gradients
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.log import log, progress

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


class Diverged(UserError):
    """Training gave NaN or infinity."""


@dataclass(frozen=True)
class Step:
    """What a method makes of one batch."""

    loss: Tensor  # a mean over the images, plus any terms that do not depend on them
    correct: Tensor | None = None  # [B], for the log
    first: Gradients | None = None  # a step of its own, taken before the one on `loss` but from the same weights


def classification(logits: Tensor, batch: Batch, task: Task, penalty: Tensor | float = 0.0) -> Step:
    """Cross-entropy among the task's own classes, which are the last columns of `logits`."""
    logits, targets = logits[:, -len(task.classes) :], batch.labels - task.classes.start
    return Step(F.cross_entropy(logits, targets) + penalty, logits.argmax(1) == targets)


def distillation(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Cross-entropy to the teacher's softened logits [B, K], on the first K columns.

    As published, there is no factor T², and the teacher is not detached.
    """
    return F.cross_entropy(logits[:, : teacher.shape[1]] / temperature, (teacher / temperature).softmax(1))


def gradients(loss: Tensor, parameters: list[nn.Parameter], retain_graph: bool = False) -> Gradients:
    """A parameter that the loss does not reach is absent, so it gets neither decay nor momentum."""
    found = torch.autograd.grad(loss, parameters, retain_graph=retain_graph, allow_unused=True)
    return {parameter: grad for parameter, grad in zip(parameters, found, strict=True) if grad is not None}


def train(
    learner: Learner, task: Task, parameters: Iterable[nn.Parameter], objective: Callable[[Batch], Step], plan: Plan
) -> None:
    """Minimise `objective` over `parameters`, on training views of the task's images. All else is frozen.

    A resumed run calls `fit` again, and this function then skips the epochs that it had finished.
    """
    trained = list(parameters)
    learner.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_(True)
    learner.train()  # a backbone whose weights are all frozen stays in evaluation mode
    log.debug(f"Trainable params: {sum(parameter.numel() for parameter in trained)}")
    optimizer = OPTIMIZERS[plan.optimizer](trained, weight_decay=plan.weight_decay)

    steps = len(task.ids) / plan.batch_size
    steps = max(1, math.floor(steps)) if plan.drop_last else math.ceil(steps)
    order = [ids for _ in plan.rates for ids in task.shuffled(plan.batch_size)[:steps]]
    checkpoint = task.checkpoints.next_phase(learner, trained, optimizer) if task.checkpoints else None
    done = checkpoint.epochs if checkpoint else 0
    views = task.augmented(order, start=done * steps)  # one pass for all epochs, so that workers run ahead
    if checkpoint and done:
        checkpoint.restore()  # after the draws above, as it sets the random generator
        log.info(f"Task {task.index}, resuming after epoch {done} of {len(plan.rates)}")
    batches = iter(progress(views, "training", len(order) - done * steps))

    for epoch, rate in enumerate(plan.rates[done:], start=done + 1):
        optimizer.param_groups[0]["lr"] = rate
        loss, correct = _train_epoch(islice(batches, steps), objective, trained, optimizer)
        if not math.isfinite(loss):
            raise Diverged(f"the loss became {loss} in task {task.index}, epoch {epoch}: lower the learning rate")
        if checkpoint:
            checkpoint.save(epoch, last=epoch == len(plan.rates))
        accuracy = f", Train_accy {100 * torch.cat(correct).mean():.2f}" if correct else ""
        log.info(f"Task {task.index}, Epoch {epoch}/{len(plan.rates)} => Loss {loss:.3f}{accuracy}")
    next(batches, None)  # ends the bar and the workers
    # A method's own draws may have parted the processes.
    torch.set_rng_state(distributed.broadcast(torch.get_rng_state()))
    optimizer.zero_grad()
    learner.requires_grad_(False).eval()  # frozen layers have the faster kernel


def _train_epoch(
    batches: Iterable[Batch],
    objective: Callable[[Batch], Step],
    trained: list[nn.Parameter],
    optimizer: torch.optim.Optimizer,
) -> tuple[float, list[Tensor]]:
    """The mean loss, and for each batch which of its images were classified right."""
    losses, correct = [], []
    for batch in batches:
        with batch.shard.current():
            step = objective(batch)
        for own in filter(None, (step.first, gradients(step.loss, trained))):
            grads = batch.shard.mean_gradients(own, trained)
            for parameter in trained:
                parameter.grad = grads.get(parameter)
            optimizer.step()
        losses.append(batch.shard.mean(step.loss))
        if step.correct is not None:
            correct.append(batch.shard.all_gather(step.correct.float()))
    return torch.stack(losses).mean().item(), correct


def throwaway_head(learner: Learner, task: Task) -> CosineLinear:
    """A cosine layer over the task's classes, for a method that trains through it and then scores by class means."""
    return CosineLinear(learner.backbone.width, len(task.classes)).to(task.loader.machine.device)


def train_tuner(learner: Learner, task: Task, tuner: nn.Module, plan: Plan) -> None:
    """Train a module that turns the frozen ViT and images into features [B, D], through a throwaway head."""
    head = throwaway_head(learner, task)

    def objective(batch: Batch) -> Step:
        return classification(head(tuner(learner.backbone, batch.images)), batch, task)

    train(learner, task, [*tuner.parameters(), *head.parameters()], objective, plan)
