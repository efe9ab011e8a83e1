"""Times HC-SOINN against plain references, on synthetic features, and prints Markdown tables.

    python scripts/benchmark.py [--device cuda] [--repeats N]

Building is compared with the plain loop in tests/oracle.py. Scoring is compared with the bare product of the queries
and all means and nodes. Contenders take turns, and each figure is the best of its repeats.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hcsoinn import HCSOINN

WIDTH = 768


def make_classes(n_classes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Features and labels of classes with five modes each. As in a ViT's, a few directions hold most variance."""
    rng = np.random.default_rng(0)
    spread = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5
    modes = rng.standard_normal((n_classes, 1, WIDTH)) + 0.7 * rng.standard_normal((n_classes, 5, WIDTH))
    labels = np.arange(n_classes).repeat(size)
    noise = rng.standard_normal((len(labels), WIDTH), dtype=np.float32)
    return (modes.astype(np.float32)[labels, rng.integers(5, size=len(labels))] + noise) * spread, labels


def best_times(calls: list[Callable[[], object]], repeats: int, device: torch.device) -> list[float]:
    """The shortest time of each call, in milliseconds."""
    best = [math.inf] * len(calls)
    for _ in range(repeats):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            if device.type != "cpu":
                torch.get_device_module(device).synchronize()
            best[index] = min(best[index], 1000 * (time.perf_counter() - start))
    return best


def time_building(size: int, repeats: int) -> str:
    features, labels = make_classes(10, size)
    calls: list[Callable[[], object]] = [
        partial(import_module("tests.oracle").build, features[:size]),
        partial(HCSOINN().fit, features[:size], labels[:size]),
        partial(HCSOINN().fit, features, labels),
    ]
    plain, one, ten = best_times(calls, repeats, torch.device("cpu"))
    return f"| {size:,} | {plain:,.1f} | {one:,.2f} | {plain / one:.1f}× | {ten / 10:,.2f} | {10 * plain / ten:.1f}× |"


def time_scoring(head: HCSOINN, n_queries: int, repeats: int, device: torch.device) -> str:
    queries = torch.randn(n_queries, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    vectors = torch.from_numpy(np.concatenate([head.means_, head.nodes_], dtype=np.float32)).to(device)
    head.class_scores(queries[:1])  # puts the prototypes on the device
    bare, ours = best_times([lambda: queries @ vectors.T, lambda: head.class_scores(queries)], repeats, device)
    sizes = f"{len(head.classes_):,} | {head.n_nodes_.sum():,} | {n_queries:,}"
    return f"| {sizes} | {bare:,.2f} | {ours:,.2f} | {ours / bare:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu", help="where to score; building is on the CPU")
    parser.add_argument("--repeats", type=int, default=3, help="of the long cases; short ones get ten times as many")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(f"Building, in ms a class of width {WIDTH}\n")
    print("| Samples | Plain loop | One class a call | Speed-up | Ten a call | Speed-up |\n" + "|---:" * 6 + "|")
    for size, factor in [(50, 10), (500, 10), (5000, 1)]:
        print(time_building(size, factor * args.repeats), flush=True)

    print(f"\nScoring on {args.device}, in ms a call, with {torch.get_num_threads()} CPU threads\n")
    print("| Classes | Nodes | Queries | Bare product | `class_scores` | Ratio |\n" + "|---:" * 6 + "|")
    for n_classes in (100, 1000):
        head = HCSOINN().fit(*make_classes(n_classes, 60))
        for n_queries, factor in [(1, 10), (10_000, 1)]:
            print(time_scoring(head, n_queries, factor * args.repeats, args.device), flush=True)


if __name__ == "__main__":
    main()
