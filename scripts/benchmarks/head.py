"""The classifier, on synthetic features: against the plain loop of tests/oracle.py, and the paper's head."""

import tracemalloc
from functools import partial
from importlib import import_module

import numpy as np
import torch

from hcsoinn import HCSOINN
from hcsoinn.utils.report.tables import Number, Table

from .timing import Bench, count, ms

WIDTH = 768
SPREAD = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5


def make_classes(n_classes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Features and labels of classes with five modes each. As in a ViT's, a few directions hold most variance."""
    rng = np.random.default_rng(0)
    modes = rng.standard_normal((n_classes, 1, WIDTH)) + 0.7 * rng.standard_normal((n_classes, 5, WIDTH))
    labels = np.arange(n_classes).repeat(size)
    noise = rng.standard_normal((len(labels), WIDTH), dtype=np.float32)
    return (modes.astype(np.float32)[labels, rng.integers(5, size=len(labels))] + noise) * SPREAD, labels


def building(bench: Bench) -> Table:
    rows = []
    for size in bench.sizes(50, 500, 5000):
        features, labels = make_classes(1, size)
        oracle = partial(import_module("tests.oracle").build, features, refinement="published")
        plain, ours = bench.best(oracle, partial(HCSOINN().fit, features, labels), short=size < 5000)
        rows.append([count(size), ms(plain), ms(ours), Number(plain / ours, style=".1f")])
    return Table(["Samples of a class", "Plain loop (ms)", "HCSOINN.fit (ms)", "Speed-up"], rows)


def scoring(bench: Bench) -> Table:
    """`predict` on noisy copies of learned samples, once the classes that they need are whitened and on the device."""
    rows, rng = [], np.random.default_rng(1)
    for n_classes in bench.sizes(100, 1000, 10_000):
        n_samples = 60 if n_classes < 10_000 else 20
        features, labels = make_classes(n_classes, n_samples)
        heads = [HCSOINN(refinement="published").fit(features, labels), HCSOINN(whiten=True).fit(features, labels)]
        for size in bench.sizes(1, 2000):
            noise = 0.5 * SPREAD * rng.standard_normal((size, WIDTH), dtype=np.float32)
            queries = torch.from_numpy(rng.choice(features, size) + noise).to(bench.machine.device)
            calls = [partial(head.predict, queries) for head in heads]
            for call in calls:
                call()
            paper, ours = bench.best(*calls, short=size == 1)
            sizes = map(count, (n_classes, n_samples, size))
            rows.append([*sizes, ms(paper), ms(ours), Number(paper / ours, style=".1f")])
    return Table(["Classes", "Samples of each", "Queries", "HC-SOINN (ms)", "HC-SOINN-W (ms)", "Speed-up"], rows)


def teaching(bench: Bench) -> Table:
    """An app that teaches and asks in turn, against whitening every class before the first answer."""

    def teach_and_ask(head: HCSOINN, samples: torch.Tensor) -> None:
        head.partial_fit(samples, [len(head.classes_)] * len(samples)).predict(samples[:1])

    rows = []
    for n_classes in bench.sizes(100, 1000, 10_000):
        features, labels = make_classes(n_classes + 1, 20)
        head = HCSOINN(whiten=True).fit(features[:-20], labels[:-20])
        samples = torch.from_numpy(features[-20:]).to(bench.machine.device)
        eager, lazy = bench.best(head.scorer, partial(teach_and_ask, head, samples))
        rows.append([count(n_classes), ms(eager), ms(lazy), Number(eager / lazy, style=".1f")])
    return Table(["Classes of 20", "Whitening every class (ms)", "Adding one and asking (ms)", "Speed-up"], rows)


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
