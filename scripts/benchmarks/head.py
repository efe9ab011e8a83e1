"""The classifier, on synthetic features: against the plain loop of tests/oracle.py, and a bare matrix product."""

import tracemalloc
from functools import partial
from importlib import import_module

import numpy as np
import torch

from hcsoinn import HCSOINN
from hcsoinn.utils.report.tables import Number, Table

from .timing import Bench, count, ms

WIDTH = 768


def make_classes(n_classes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Features and labels of classes with five modes each. As in a ViT's, a few directions hold most variance."""
    rng = np.random.default_rng(0)
    spread = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5
    modes = rng.standard_normal((n_classes, 1, WIDTH)) + 0.7 * rng.standard_normal((n_classes, 5, WIDTH))
    labels = np.arange(n_classes).repeat(size)
    noise = rng.standard_normal((len(labels), WIDTH), dtype=np.float32)
    return (modes.astype(np.float32)[labels, rng.integers(5, size=len(labels))] + noise) * spread, labels


def building(bench: Bench) -> Table:
    rows = []
    for size in bench.sizes(50, 500, 5000):
        features, labels = make_classes(1, size)
        oracle = partial(import_module("tests.oracle").build, features)
        plain, ours = bench.best(oracle, partial(HCSOINN().fit, features, labels), short=size < 5000)
        rows.append([count(size), ms(plain), ms(ours), Number(plain / ours, style=".1f")])
    return Table(["Samples of a class", "Plain loop (ms)", "HCSOINN.fit (ms)", "Speed-up"], rows)


def scoring(bench: Bench) -> Table:
    rows, device = [], bench.machine.device
    for n_classes in bench.sizes(100, 1000):
        heads = [HCSOINN(whiten=whiten).fit(*make_classes(n_classes, 60)) for whiten in (False, True)]
        vectors = torch.from_numpy(np.concatenate([heads[0].means_, heads[0].nodes_], dtype=np.float32)).to(device)
        for size in bench.sizes(1, 10_000):
            queries = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
            for head in heads:
                head.class_scores(queries[:1])  # puts the prototypes on the device
            calls = [partial(torch.mm, queries, vectors.T), *(partial(head.class_scores, queries) for head in heads)]
            rows.append([count(n_classes), count(size), *map(ms, bench.best(*calls, short=size == 1))])
    return Table(["Classes", "Queries", "Bare product (ms)", "HC-SOINN (ms)", "HC-SOINN-W (ms)"], rows)


def scale(bench: Bench) -> Table:
    rows = []
    shapes = [(n, 20) for n in bench.sizes(100, 1000, 10_000)] + [(1, n) for n in bench.sizes(1000, 10_000, 100_000)]
    for n_classes, size in shapes:
        fit = partial(HCSOINN(whiten=True).fit, *make_classes(n_classes, size))
        tracemalloc.start()
        fit()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append([count(n_classes), count(size), Number(bench.best(fit)[0]), count(peak // 10**6)])
    return Table(["Classes", "Samples of each", "Fitting HC-SOINN-W (s)", "Peak beside the input (MB)"], rows)
