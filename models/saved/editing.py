"""Changes to what a model has learned. Each touched class is built anew from the embeddings that the model keeps."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models.engine.embedding import Embedder
from hcsoinn.models.families.memory import Memory
from hcsoinn.models.heads.base import Removal, forget_means, make_heads
from hcsoinn.models.saved.state import ModelState
from hcsoinn.utils.classifiers.ncm import NCM
from hcsoinn.utils.data.images import ImageSource
from hcsoinn.utils.data.loader import Loader
from hcsoinn.utils.data.sample_index import FORGOTTEN
from hcsoinn.utils.data.tasks import TaskData
from hcsoinn.utils.errors import UserError, first_few
from hcsoinn.utils.storage.state import as_array

NO_IDS = np.empty(0, dtype=np.int64)


class KeptEmbedder(Embedder):
    """It gives a model's kept embeddings, and runs the network only on the other images."""

    def __init__(self, state: ModelState, loader: Loader) -> None:
        super().__init__(state.learner, loader)
        self.state = state

    def __call__(self, ids: np.ndarray, segments: Sequence[int]) -> Tensor:
        self.state.drop_stale_embeddings()
        kept = self.state.embeddings
        if not (is_kept := kept.holds(ids)).any():
            return super().__call__(ids, segments)
        found = torch.from_numpy(kept.take(ids[is_kept])).to(self.loader.machine.device)
        if len(segments) < found.shape[1]:
            found = found[:, list(segments)]
        if is_kept.all():
            return found
        features = found.new_empty(len(ids), *found.shape[1:])
        features[is_kept], features[~is_kept] = found, super().__call__(ids[~is_kept], segments)
        return features

    def keep(self, ids: set[int]) -> None:
        """All are kept until the edit ends, for the model to take over."""


class Edit:
    """One change to a copy of a model's state.

    `photos` are the images at hand, by id. Those that are not learned yet are in the index with the label FORGOTTEN.
    """

    def __init__(self, state: ModelState, photos: Mapping[int, ImageSource]) -> None:
        self.state, self.index, self.pipeline = state, state.index, state.pipeline
        self.photos = np.array(list(photos), dtype=np.int64)
        self.at_hand = np.zeros(len(self.index), dtype=bool)
        self.at_hand[[*photos, *self.index.pixels]] = True
        self.images = self.index.as_split(photos)
        self.is_exact = state.is_complete  # whether the heads were built from the very embeddings that are kept
        self.pipeline.source.train = KeptEmbedder(state, Loader(self.images, state.preprocessing, state.machine))
        state.shared.storable = self._storable
        learner, n_labels = state.learner, len(state.names)
        modules = learner.named_modules()
        self.prototypes = [name for name, each in modules if isinstance(each, NCM) and len(each.classes) == n_labels]

    def apply(self, labels: np.ndarray, names: Sequence[str] = ()) -> None:
        """Give every id its label, or FORGOTTEN. Labels past the last are those of `names`, which are one new task."""
        state, first = self.state, len(self.state.names)
        if (labels == FORGOTTEN).all():
            raise UserError(f"{state.folder} would be left with no class; to be rid of the model, delete the folder")
        state.shared.forgotten = forgotten = set(range(first)) - set(labels.tolist())
        self.relearn(np.where(labels < first, labels, FORGOTTEN))
        state.names = [None if label in forgotten else name for label, name in enumerate(state.names)]
        if names:
            self.index.labels[:] = labels
            state.names += names
            self._learn_task(range(first, len(state.names)), np.flatnonzero(labels >= first))

        self.index.erase(gone := np.flatnonzero(labels == FORGOTTEN))
        state.embeddings.drop(gone)
        if len(lacking := self.photos[(labels[self.photos] != FORGOTTEN) & ~state.embeddings.holds(self.photos)]):
            state.embeddings.add(lacking, as_array(self.pipeline.source.train(lacking, state.learner.segments).float()))
        if state.is_complete and not self.is_exact:
            self._rebuild_heads()
        self._keep_columns()

    def hold_out(self, ids: np.ndarray, in_learner: bool) -> None:
        """Forget images for a trial that is never saved. Every class keeps some of its images."""
        labels = self.index.labels.copy()
        labels[ids] = FORGOTTEN
        self.state.shared.storable = np.asarray
        self.relearn(labels, in_learner)

    def close(self) -> None:
        """Let go of the photos and their features."""
        del self.pipeline.source.train
        self.state.shared.storable = np.asarray
        self.state.shared.cache.clear()

    @torch.no_grad()
    def relearn(self, labels: np.ndarray, in_learner: bool = True) -> None:
        """Move images among the known classes. Nothing trains on them, as that would undo the tasks since."""
        old, heads = self.index.labels.copy(), self.pipeline.heads.values()
        changed = old != labels
        # A class that only gains images can take them as they come, but its nodes then depend on their order.
        touched = np.union1d(old[changed], labels[changed] if self.is_exact else NO_IDS)
        touched = touched[touched != FORGOTTEN]
        before, after = np.isin(old, touched), np.isin(labels, touched) | (changed & (labels != FORGOTTEN))
        rebuilds_all = len(touched) > 0 and not all(head.can_forget for head in heads)
        needed = (labels != FORGOTTEN) if rebuilds_all else after
        # Without the embeddings of a class, its spread could not be taken out of the pooled covariance.
        lacking = self._lacking(np.flatnonzero(needed | before))
        self._refuse_without(lacking if self.state.is_frozen else lacking[needed[lacking]])

        stores_images = bool(self.state.learner.stored_images())
        if len(touched):
            whole = np.flatnonzero(before & ~np.isin(old, old[lacking]))
            for head in () if rebuilds_all else heads:
                head.forget(Removal(touched.tolist(), whole, self.is_exact))
            if in_learner and not self._forget_in_learner(touched.tolist()):
                in_learner = False  # `remember` would count the images twice
                self.index.labels[:] = labels
                self._remember(np.flatnonzero(changed & (labels != FORGOTTEN)), stores_images)
        self.index.labels[:] = labels
        ids = self.index.in_order(np.flatnonzero(after))
        if in_learner:
            self._remember(ids, stores_images)
        if rebuilds_all:
            self._rebuild_heads()
        else:
            self.pipeline.add(ids)

    def _learn_task(self, classes: range, ids: np.ndarray) -> None:
        had_embeddings = len(self.index.ids) > len(ids)
        self.pipeline.learn(
            TaskData(classes, self.index.in_order(ids) if self.state.is_frozen else ids, NO_IDS, NO_IDS)
        )
        self.state.drop_stale_embeddings()
        if had_embeddings and not len(self.state.embeddings):  # the heads have followed a drift
            self.is_exact = False

    def _rebuild_heads(self) -> None:
        pipeline, old = self.pipeline, self.state.shared
        fresh = make_heads(pipeline.source, self.state.learner.settings)
        pipeline.heads = {name: fresh[name] for name in pipeline.heads}
        self.state.shared.forgotten, self.state.shared.storable = old.forgotten, old.storable
        pipeline.add(self.index.in_order(self.index.ids))

    def _forget_in_learner(self, labels: list[int]) -> bool:
        """Undo `remember` for some classes, and say whether the learner can. What training has changed stays."""
        can = False
        for module in self.state.learner.modules():
            gone = torch.tensor(labels, device=self.state.machine.device)
            if isinstance(module, NCM):
                forget_means(module, labels)
            elif isinstance(module, Memory):
                kept = ~torch.isin(module.labels, gone)
                module.ids, module.labels = module.ids[kept], module.labels[kept]
            elif callable(forget := getattr(module, "forget", None)):
                forget(gone)
            else:
                continue
            can = True
        return can

    def _remember(self, ids: np.ndarray, stores_images: bool) -> None:
        self.pipeline.source.remember(self._storable(ids) if stores_images else ids)

    def _keep_columns(self) -> None:
        """A learner's own scores have a column for every label, so a forgotten class gets a prototype of zeros."""
        for name in self.prototypes:
            means = self.state.learner.get_submodule(name)
            assert isinstance(means, NCM)
            missing = np.setdiff1d(np.arange(len(self.state.names)), as_array(means.classes))
            if len(missing) and means.sums.ndim == 2:
                means.partial_fit(
                    means.sums.new_zeros(len(missing), means.sums.shape[1]), means.classes.new_tensor(missing)
                )

    def _storable(self, ids: np.ndarray) -> np.ndarray:
        return ids[self.at_hand[ids]]

    def _lacking(self, ids: np.ndarray) -> np.ndarray:
        """Those that have neither an embedding nor a photo."""
        return ids[~self.at_hand[ids] & ~self.state.embeddings.holds(ids)]

    def _refuse_without(self, lacking: np.ndarray) -> None:
        if len(lacking):
            names = first_few(repr(self.state.names[label]) for label in np.unique(self.index.labels[lacking]))
            what = f"this edit needs the embeddings of {len(lacking):,} images of {names}"
            raise needs_photos(self.state, what)


def needs_photos(state: ModelState, what: str) -> UserError:
    return UserError(
        f"{state.folder}: {what}, which the model lacks; supply them by learning those photos again, "
        f"with: learn {state.folder} PHOTOS"
    )
