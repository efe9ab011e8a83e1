"""STAR, the aligner of section 4.2 and Algorithm 2: each node follows the drift of one stored sample."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import validate_data

from hcsoinn.utils.hcsoinn import HCSOINN
from hcsoinn.utils.storage.state import State, as_array, split
from hcsoinn.utils.topology.inputs import as_features, as_label_list, rows_by_label
from hcsoinn.utils.topology.sphere import unit
from hcsoinn.utils.topology.threads import one_blas_thread


@dataclass(frozen=True, eq=False)
class Track:
    """The anchors of one class."""

    samples: list[Any]  # [a]
    references: np.ndarray  # [a, width] h_ref, the features when last embedded
    drifts: np.ndarray  # [a, width] δ
    anchor_of: np.ndarray  # [nodes] the anchor that each node follows
    n_learned: int  # samples that the head had of this class; with more, it has other nodes


class STAR:
    """Keeps an `HCSOINN` in step with a network that goes on training.

    For each task: train the network, `align` the old classes, `head.partial_fit` the new samples, and `select` their
    anchors. A call that raises leaves the head and the aligner as they were.

    Parameters
    ----------
    head : HCSOINN
        The classifier, which is moved in place.
    lam : float in (0, 1], default=0.999
        λ of Eq. 9, the weight of the newest drift.

    Examples
    --------
    >>> import numpy as np
    >>> from hcsoinn import HCSOINN, STAR
    >>> samples, labels = np.array([[2.0, 0.0], [0.0, 2.0]]), ["east", "north"]
    >>> head = HCSOINN().partial_fit(samples, labels)  # the network starts as the identity
    >>> star = STAR(head, lam=1).select(samples, labels, samples)
    >>> star = star.align(lambda anchors: np.stack(anchors) + 1)  # and then learns to add 1
    >>> head.means_.tolist()
    [[3.0, 1.0], [1.0, 3.0]]
    """

    def __init__(self, head: HCSOINN, lam: float = 0.999) -> None:
        if not 0 < lam <= 1:
            raise ValueError(f"lam must be in (0, 1], got {lam!r}.")
        self.head = head
        self.lam = lam
        self.tracks: dict[Any, Track] = {}

    @property
    def anchors(self) -> list[Any]:
        """The stored samples, in the order in which `align` embeds them."""
        return [sample for track in self.tracks.values() for sample in track.samples]

    def select(self, features: ArrayLike, labels: ArrayLike, samples: Any) -> Self:
        """Give an anchor to every node of the classes in `labels`, which the head has just learned.

        `features` [n, width] are those of `samples`, which is anything indexable by position. The old anchors of a
        known class compete with its new samples, and those that are not chosen again are dropped.
        """
        matrix = as_features(features)
        validate_data(self.head, features, reset=False, skip_check_array=True)
        classes, rows = rows_by_label(labels, len(matrix))
        if len(samples) != len(matrix):
            raise ValueError(f"Got {len(matrix)} rows of features but {len(samples)} samples.")
        with one_blas_thread():
            tracks = {
                label: self._choose(label, matrix[own], samples, own.tolist())
                for label, own in zip(classes.tolist(), rows, strict=True)
            }
        self.tracks.update(tracks)
        return self

    def align(self, embed: Callable[[list[Any]], ArrayLike], batch_size: int | None = 256) -> Self:
        """Embed the anchors again, and move the head's nodes and means by their drift (Eq. 9 and 10).

        `embed` takes a list of at most `batch_size` samples (None: all of them) and gives their features [n, width],
        as an array or a tensor. It runs without gradients. Before the first class there is nothing to do.
        A whitened head is moved by its `transport`, fitted to the anchors, and λ plays no part.
        """
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, or None, got {batch_size!r}.")
        self._check_in_step()
        if not self.tracks:
            return self
        features = self._embed_anchors(embed, batch_size)

        tracks, start = {}, 0
        for label, track in self.tracks.items():
            current = features[start : start + len(track.samples)].copy()
            drifts = (1 - self.lam) * track.drifts + self.lam * (current - track.references)  # Eq. 9
            tracks[label] = replace(track, references=current, drifts=drifts)
            start += len(current)
        if self.head.whiten:  # its covariance must move too
            labels = [label for label, track in tracks.items() for _ in track.samples]
            self.head.transport(np.concatenate([track.references for track in self.tracks.values()]), features, labels)
        else:
            self.head.move({label: track.drifts[track.anchor_of] for label, track in tracks.items()})
        self.tracks = tracks
        return self

    def forget(self, labels: Iterable[Any]) -> Self:
        """Remove these classes from the head, as `HCSOINN.forget` does without samples, and drop their anchors."""
        gone = set(as_label_list(labels))
        self.head.forget(gone)
        self.tracks = {label: track for label, track in self.tracks.items() if label not in gone}
        return self

    def relabel(self, new_labels: Mapping[Any, Any]) -> Self:
        """Change labels in the head, as `HCSOINN.relabel` does, and in the anchors."""
        self.head.relabel(new_labels)
        self.tracks = {new_labels.get(label, label): track for label, track in self.tracks.items()}
        return self

    def state(self) -> State:
        """The anchors and their drifts, without the head. Anchors must be JSON values, or arrays of one shape."""
        tracks = self.tracks.values()
        if not tracks:
            return {"classes": []}
        return {
            "classes": list(self.tracks),
            "anchors": _stack(self.anchors),
            "n_anchors": np.array([len(track.samples) for track in tracks]),
            "references": np.concatenate([track.references for track in tracks]),
            "drifts": np.concatenate([track.drifts for track in tracks]),
            "n_nodes": np.array([len(track.anchor_of) for track in tracks]),
            "anchor_of": np.concatenate([track.anchor_of for track in tracks]),
            "n_learned": np.array([track.n_learned for track in tracks]),
        }

    def restore(self, state: State) -> Self:
        """Take up the `state` of an aligner. Its head is restored separately."""
        tracks = {}
        if state["classes"]:
            anchors = iter(state["anchors"])
            for label, references, drifts, anchor_of, n_learned in zip(
                state["classes"],
                split(state["references"], state["n_anchors"]),
                split(state["drifts"], state["n_anchors"]),
                split(state["anchor_of"], state["n_nodes"]),
                as_array(state["n_learned"]).tolist(),
                strict=True,
            ):
                samples = [_own_copy(next(anchors)) for _ in references]
                tracks[label] = Track(samples, references, drifts, anchor_of, n_learned)
        self.tracks = tracks
        return self

    def _choose(self, label: Any, features: np.ndarray, samples: Any, rows: list[int]) -> Track:
        manifold = self.head.manifold(label)
        references = np.asarray(features, dtype=np.float32)
        drifts, kept = np.zeros_like(references), []
        if old := self.tracks.get(label):
            references, drifts = np.concatenate([old.references, references]), np.concatenate([old.drifts, drifts])
            kept = old.samples
        matches = match_in_order(manifold.raw_nodes, references)
        chosen = matches[: len(references)]  # any further nodes share these
        stored = [kept[i] if i < len(kept) else _own_copy(samples[rows[i - len(kept)]]) for i in chosen]
        position = {candidate: anchor for anchor, candidate in enumerate(chosen)}
        anchor_of = np.array([position[candidate] for candidate in matches])
        return Track(stored, references[chosen], drifts[chosen], anchor_of, manifold.n_samples)

    def _check_in_step(self) -> None:
        """Refuse to align a head that has learned anything since its anchors were selected."""
        learned = getattr(self.head, "manifolds_", {})
        expected = {label: (manifold.n_samples, len(manifold.nodes)) for label, manifold in learned.items()}
        tracked = {label: (track.n_learned, len(track.anchor_of)) for label, track in self.tracks.items()}
        for label in expected | tracked:
            if expected.get(label) != tracked.get(label):
                raise ValueError(
                    f"The nodes of class {label!r} do not match its anchors. "
                    "Call `select` after every `partial_fit`, and make a new STAR after `fit`."
                )

    def _embed_anchors(self, embed: Callable[[list[Any]], ArrayLike], batch_size: int | None) -> np.ndarray:
        anchors = self.anchors
        size = batch_size or len(anchors)
        features = np.empty((len(anchors), self.head.n_features_in_), dtype=np.float32)
        for start in range(0, len(anchors), size):
            with torch.no_grad():
                batch = as_features(embed(anchors[start : start + size]), first_row=start)
            target = features[start : start + size]
            if batch.shape != target.shape:
                raise ValueError(f"`embed` gave features of shape {list(batch.shape)}, not {list(target.shape)}.")
            target[:] = batch
        return features


def match_in_order(raw_nodes: np.ndarray, candidates: np.ndarray) -> list[int]:
    """Each node in turn takes the free candidate of highest cosine. Once none is free, nodes share their nearest."""
    directions = unit(candidates)
    taken = np.zeros(len(candidates), dtype=bool)
    matches: list[int] = []
    for node in raw_nodes:
        closeness = directions @ node
        if len(matches) < len(candidates):
            closeness[taken] = -np.inf
        matches.append(int(closeness.argmax()))
        taken[matches[-1]] = True
    return matches


def _stack(samples: list[Any]) -> Any:
    """Arrays or tensors as one, and anything else as a list of plain values."""
    if isinstance(samples[0], torch.Tensor):
        return torch.stack(samples)
    if isinstance(samples[0], np.ndarray):
        return np.stack(samples)
    return [sample.item() if isinstance(sample, np.generic) else sample for sample in samples]


def _own_copy(sample: Any) -> Any:
    """A row of a batch is a view: it would keep the whole batch alive, and change with it."""
    if isinstance(sample, torch.Tensor):
        return sample.detach().clone()
    if isinstance(sample, np.ndarray):
        return sample.copy()
    if type(sample) in (tuple, list):
        return type(sample)(map(_own_copy, sample))
    if type(sample) is dict:
        return {key: _own_copy(value) for key, value in sample.items()}
    return sample
