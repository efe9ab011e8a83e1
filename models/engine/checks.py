"""`check`: what every method and every head must pass. Ours pass the same checks in the test suite."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.engine.checkpoints import Checkpoints, Phase
from hcsoinn.models.engine.pipeline import Pipeline
from hcsoinn.models.engine.record import RecordSource
from hcsoinn.models.engine.recorder import Recorder
from hcsoinn.models.engine.trial import Trial, trial_keys
from hcsoinn.models.heads.registry import HEADS
from hcsoinn.utils.config.code import existing_file, import_file, is_python_file
from hcsoinn.utils.errors import UserError, first_line
from hcsoinn.utils.report.log import log
from hcsoinn.utils.storage.parts import read_part, write_part

WITH_STAR = ["FC", "NCM", "HC-SOINN", "HC-SOINN+STAR", "HC-SOINN-W", "HC-SOINN-W+STAR"]
ROUNDING = 1e-3  # between two float32 routes through the ViT, relative to the largest value


class Failure(Exception):
    """A check has failed. The message says what was found."""


class Subject:
    """One run through three tasks, with what could be seen after each. The checks compare other runs with it."""

    def __init__(self, keys: Mapping[str, Any], folder: Path) -> None:
        self.keys, self.folder = keys, folder
        self.trial = trial = Trial(keys)
        self.backbone = {name: tensor.clone() for name, tensor in trial.learner.backbone.state_dict().items()}
        self.scores: list[dict[str, Tensor]] = []
        self.cached: list[Tensor] = []
        self.fresh: list[Tensor] = []
        self.strays: list[set[int]] = []  # the images that a task read, and was not allowed to
        self.saved: list[str] = []  # the file of the state after each task
        opened, loader = set(), trial.source.train.loader

        def spy(item: np.ndarray) -> Any:
            opened.add(item.tobytes())
            return loader.split.open(item)

        trial.source.train.loader = replace(loader, split=replace(loader.split, open=spy))
        recorder = Recorder(trial.pipeline, folder / "record", trial.task_data, every_image=False)
        for count, task in enumerate(trial.task_data, start=1):
            allowed = trial.pipeline.stored_images() | set(task.train_ids.tolist())
            opened.clear()
            trial.pipeline.run(trial.task_data[:count], [recorder])
            self.strays.append({i for i, item in enumerate(loader.split.items) if item.tobytes() in opened} - allowed)
            self.cached.append(trial.source.queries(task.test_ids).features)
            self.fresh.append(trial.embed(task.test_ids))
            self.scores.append(trial.scores(self.fresh[-1]))
            heads = {name: head.state() for name, head in trial.pipeline.heads.items()}
            self.saved.append(write_part(folder, "state", {"learner": trial.source.state(), "heads": heads}))


def scores_are_finite(subject: Subject) -> None:
    """Every class so far gets a finite score, in tasks of uneven size"""
    for task, by_head in zip(subject.trial.task_data, subject.scores, strict=True):
        expected = [len(task.test_ids), task.classes.stop]
        for name, scores in by_head.items():
            if list(scores.shape) != expected:
                raise Failure(f"{name} gave scores of shape {list(scores.shape)}, and not {expected}")
            if not scores.isfinite().all():
                raise Failure(f"{name} gave NaN or infinity")


def scores_ignore_the_batch(subject: Subject) -> None:
    """An image's scores do not depend on the others in its batch"""
    for ids in ([17], [11, 0, 5]):
        for name, scores in subject.trial.scores(subject.trial.embed(ids)).items():
            _compare(scores, subject.scores[-1][name][ids], ROUNDING, f"the scores of {name} change with the batch")


def heads_learn(subject: Subject) -> None:
    """Classes of flat colours are told apart, the old ones too"""
    trial = Trial({**subject.keys, "model_name": "simplecil"}).learn(3)
    ids = trial.task_data[-1].test_ids
    for name, scores in trial.scores(trial.embed(ids)).items():
        if (right := np.mean(scores.argmax(1).numpy(force=True) == trial.source.test_labels(ids))) < 0.6:
            raise Failure(f"{name} gets {right:.0%} right; column c must be label c, and a higher score a better one")


def backbone_stays(subject: Subject) -> None:
    """The backbone never changes"""
    for name, tensor in subject.trial.learner.backbone.state_dict().items():
        _compare(tensor, subject.backbone[name], 0, f"{name} has changed; train a copy of the backbone instead")


def changes_are_reported(subject: Subject) -> None:
    """`fit` returns every segment that it changed"""
    for task, (cached, fresh) in enumerate(zip(subject.cached, subject.fresh, strict=True)):
        _compare(cached, fresh, ROUNDING / 10, f"after task {task}, features changed in a segment that it left out")


def old_images_stay_unread(subject: Subject) -> None:
    """A task reads only its own images and the stored ones"""
    for task, strays in enumerate(subject.strays):
        if strays:
            raise Failure(f"task {task} read {len(strays)} other training images; name those in `stored_images`")


def seed_repeats(subject: Subject) -> None:
    """A seed repeats its result, whichever heads are on"""
    alone = Trial({**subject.keys, "heads": [subject.trial.source.own_heads[0]]}).learn(3)
    _compare_learners(alone, subject, "draw random numbers from PyTorch alone")


def state_is_whole(subject: Subject) -> None:
    """What is saved after a task scores alike, and learns the next task alike"""
    trial, state = Trial(subject.keys), read_part(subject.folder / subject.saved[1])
    trial.pipeline.heads = {name: head for name, head in trial.pipeline.heads.items() if head.has_state}
    trial.source.restore(trial.tasks[:2], state["learner"])
    for name, head in trial.pipeline.heads.items():
        head.restore(state["heads"][name])
    for task in (1, 2):
        trial.learn(task - 1)
        for name, scores in trial.scores(trial.embed(trial.task_data[task].test_ids)).items():
            fault = f"{name} differs after task {task}; something that was learned is not in the saved state"
            _compare(scores, subject.scores[task][name], ROUNDING, fault)


def training_resumes(subject: Subject) -> None:
    """A run that is stopped after any epoch goes on to the same result"""
    state, folder = read_part(subject.folder / subject.saved[1]), subject.folder / "checkpoints"
    while True:
        trial = Trial({**subject.keys, "heads": [subject.trial.source.own_heads[0]]})
        trial.source.restore(trial.tasks[:2], state["learner"])
        trial.source.checkpoints = partial(_Stopping, folder)
        try:
            trial.learn()
        except _Stop:
            continue
        return _compare_learners(trial, subject, "keep what the objective changes in the learner's own buffers")


def record_replays(subject: Subject) -> None:
    """`rescore` gives the run's accuracy after every task"""
    source = RecordSource(subject.folder / "record", subject.trial.source.device)
    replay = Pipeline(source, subject.trial.learner.settings)
    replay.run(source.task_data())
    for name, history in subject.trial.pipeline.histories.items():
        if replay.histories[name] != history:
            raise Failure(f"{name} has {replay.histories[name].top1} from the record, and {history.top1} in the run")


type Check = Callable[[Subject], None]
SHARED_CHECKS: list[Check] = [scores_are_finite, scores_ignore_the_batch, state_is_whole, record_replays]
HEAD_CHECKS: list[Check] = [*SHARED_CHECKS, heads_learn]
METHOD_CHECKS: list[Check] = [
    *SHARED_CHECKS,
    *(backbone_stays, changes_are_reported, old_images_stay_unread, seed_repeats, training_resumes),
]


def check_file(name: str, keys: Mapping[str, Any]) -> bool:
    """Print a line for each check of a head or a method, and say whether all passed. `keys` are its options or keys."""
    module = import_file(existing_file(name)) if is_python_file(name) else None
    if name in HEADS or (hasattr(module, "Head") and not hasattr(module, "Settings")):
        own, checks = {"model_name": "coda_prompt", "heads": [{**keys, "type": name}]}, HEAD_CHECKS
    elif module and not hasattr(module, "Settings"):
        raise UserError(f"{name} defines neither a Head, nor the Settings of a method")
    else:
        own, checks = {"heads": WITH_STAR, **keys, "model_name": name}, METHOD_CHECKS
    passed = True
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for check, fault in _outcomes(trial_keys(Path(scratch), own), Path(scratch), checks):
            print(f"FAILED  {check.__doc__}: {fault}" if fault else f"ok      {check.__doc__}", flush=True)
            passed = passed and not fault
    return passed


def _outcomes(keys: Mapping[str, Any], folder: Path, checks: Sequence[Check]) -> Iterator[tuple[Check, str | None]]:
    log.disabled = True  # the trials' own lines would bury the outcomes
    try:
        subject = Subject(keys, folder)
        for check in checks:
            try:
                check(subject)
            except (Failure, UserError) as error:
                yield check, str(error)
            except Exception as error:  # the user's code, in a situation that a plain run does not meet
                yield check, f"{type(error).__name__}: {first_line(error)}"
            else:
                yield check, None
    finally:
        log.disabled = False


class _Stop(Exception):
    pass


class _Stopping(Checkpoints):
    """Stops the run as soon as it has saved an epoch."""

    def next_phase(self, *arguments: Any) -> Phase:
        return _StoppingPhase(next(self.paths), *arguments)


class _StoppingPhase(Phase):
    def save(self, epochs: int, last: bool) -> None:
        super().save(epochs, last)
        raise _Stop


def _compare(ours: Tensor, theirs: Tensor, tolerance: float, fault: str) -> None:
    if ours.shape != theirs.shape:
        raise Failure(fault)
    if ours.numel() and not (ours.double() - theirs.double()).abs().max() <= tolerance * theirs.double().abs().max():
        raise Failure(fault)


def _compare_learners(trial: Trial, subject: Subject, remedy: str) -> None:
    state = trial.source.state()
    for name, tensor in subject.trial.source.state().items():
        _compare(state.get(name, torch.empty(0)), tensor, 0, f"{name} differs; {remedy}")
