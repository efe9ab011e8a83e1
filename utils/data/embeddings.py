"""The embeddings that a model keeps of its learned images, in blocks of ids, so that an edit rewrites few files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hcsoinn.utils.storage.state import State, as_array

BLOCK = 1024  # ids


@dataclass(frozen=True, eq=False)
class Block:
    """It is replaced and never changed, so copies of a model share it."""

    ids: np.ndarray  # [n] ascending
    features: np.ndarray  # [n, segments, width] float32
    file: str | None = None  # the part that holds it, once it is saved

    def state(self) -> State:
        return {"ids": self.ids, "features": self.features}

    @cached_property
    def lengths(self) -> np.ndarray:
        return _lengths(self.features.reshape(len(self.ids), -1))


@dataclass
class Embeddings:
    blocks: dict[int, Block] = field(default_factory=dict)  # by id // BLOCK

    def __len__(self) -> int:
        return sum(len(block.ids) for block in self.blocks.values())

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype=np.int64), *(block.ids for block in self.blocks.values())])

    def restore(self, number: int, state: State, file: str) -> None:
        """Take up the `state` of one block."""
        ids, features = as_array(state["ids"]), as_array(state["features"])
        is_sound = features.ndim == 3 and ids.shape == features.shape[:1] and (np.diff(ids) > 0).all()
        if not is_sound or set(ids // BLOCK) != {number}:
            raise ValueError(f"{file} does not hold one embedding for each of its ids")
        self.blocks[number] = Block(ids, features, file)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        found = np.zeros(len(ids), dtype=bool)
        for number, rows in _by_block(ids):
            if number in self.blocks:
                found[rows] = np.isin(ids[rows], self.blocks[number].ids)
        return found

    def take(self, ids: np.ndarray) -> np.ndarray:
        """[ids, segments, width], of ids that are held."""
        features = np.empty((len(ids), *next(iter(self.blocks.values())).features.shape[1:]), dtype=np.float32)
        for number, rows in _by_block(ids):
            block = self.blocks[number]
            features[rows] = block.features[np.searchsorted(block.ids, ids[rows])]
        return features

    def add(self, ids: np.ndarray, features: np.ndarray) -> None:
        """Of ids that are not held yet."""
        for number, rows in _by_block(ids):
            old = self.blocks.get(number, Block(ids[:0], features[:0]))
            order = np.argsort(together := np.concatenate([old.ids, ids[rows]]))
            self.blocks[number] = Block(together[order], np.concatenate([old.features, features[rows]])[order])

    def drop(self, ids: np.ndarray) -> None:
        for number, _ in _by_block(ids[self.holds(ids)]):
            block = self.blocks.pop(number)
            if (kept := ~np.isin(block.ids, ids)).any():
                self.blocks[number] = Block(block.ids[kept], block.features[kept])

    def nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For queries [n, segments × width], the ids [n, count] of highest cosine, and those cosines."""
        units = queries / _lengths(queries)[:, None]
        ids, cosines = np.empty((len(queries), 0), dtype=np.int64), np.empty((len(queries), 0), dtype=np.float32)
        for block in self.blocks.values():
            cosines = np.hstack([cosines, units @ block.features.reshape(len(block.ids), -1).T / block.lengths])
            ids = np.hstack([ids, np.broadcast_to(block.ids, (len(queries), len(block.ids)))])
            best = np.argpartition(-cosines, min(count, cosines.shape[1]) - 1, axis=1)[:, :count]
            ids, cosines = np.take_along_axis(ids, best, axis=1), np.take_along_axis(cosines, best, axis=1)
        order = np.lexsort((ids, -cosines), axis=1)
        return np.take_along_axis(ids, order, axis=1), np.take_along_axis(cosines, order, axis=1)


def _by_block(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each block's number, with the positions of its ids among those given."""
    order = np.argsort(ids // BLOCK, kind="stable")
    numbers, starts = np.unique(ids[order] // BLOCK, return_index=True)
    return zip(numbers.tolist(), np.split(order, starts)[1:], strict=True)


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=1).clip(min=np.finfo(np.float32).tiny)
