"""Nodes and edges against the plain loop, and the free functions that build them."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage

from hcsoinn import HCSOINN
from hcsoinn.utils.topology import clustering, refinement
from hcsoinn.utils.topology.sphere import slerp_weights, unit
from tests import oracle

SETTINGS = [
    {},
    {"passes": 3},
    {"age_max": 1},
    {"age_max": 2, "passes": 3, "k_init": 25},
    {"k_init": 1},
    {"k_init": 2},
    {"k_init": 5, "passes": 2},
    {"k_init": None},
    {"k_init": 20, "prune_degree": 0, "age_max": 1, "passes": 2},
    {"k_init": 20, "prune_degree": 2},
    {"k_init": 20, "prune_degree": 50, "age_max": 1},
    {"k_init": 20, "linkage": "complete"},
    {"k_init": 20, "linkage": "single"},
    {"k_init": 20, "linkage": "weighted"},
]


def multimodal(seed, n=80, width=16, modes=4, noise=0.4):
    """One class of several modes, whose features differ in length."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=width) + rng.normal(size=(modes, width))
    return (centres[rng.integers(modes, size=n)] + noise * rng.normal(size=(n, width))) * rng.uniform(1, 3, (n, 1))


def assert_matches_oracle(features, **settings):
    head = HCSOINN(**settings).fit(features, np.zeros(len(features), dtype=int))
    mean, nodes, raw_nodes, edges = oracle.build(features, **settings)
    assert head.edges_.tolist() == edges
    np.testing.assert_allclose(head.means_[0], mean, atol=1e-12)
    np.testing.assert_allclose(head.nodes_, nodes, atol=2e-6)
    np.testing.assert_allclose(head.raw_nodes_, raw_nodes, atol=2e-5)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("refinement", ["guarded", "published", "printed", "none"])
def test_a_class_is_built_as_by_the_plain_loop(refinement, settings):
    for seed, n in enumerate([2, 3, 30, 80]):
        assert_matches_oracle(multimodal(seed, n), refinement=refinement, **settings)


@pytest.mark.parametrize("refinement", ["published", "printed"])
def test_float32_features_of_a_vit_width_match_too(refinement):
    assert_matches_oracle(multimodal(0, n=150, width=768).astype(np.float32), refinement=refinement)


def test_nodes_are_the_same_when_cosines_are_taken_in_blocks(monkeypatch):
    monkeypatch.setattr(refinement, "BLOCK", 7)
    assert_matches_oracle(multimodal(0, n=40))


def test_rounding_never_puts_a_cluster_back_twice(monkeypatch):
    monkeypatch.setattr(refinement, "ROUNDING", -1e-9)  # Every cosine now seems a little higher than it was.
    head = HCSOINN().fit(multimodal(0, n=20), [0] * 20)
    assert len(np.unique(head.nodes_, axis=0)) == len(head.nodes_) == 20


def spread_and_burst(seed, n_spread, n_burst, parts):
    """A class of spread samples, and a burst of near-copies elsewhere. The burst has `parts` tight groups."""
    rng = np.random.default_rng(seed)
    spread = rng.normal(size=64) + 0.15 * rng.normal(size=(n_spread, 64))
    groups = rng.normal(size=64) + 0.25 * rng.normal(size=(parts, 64))
    return spread, groups[np.arange(n_burst) % parts] + 0.01 * rng.normal(size=(n_burst, 64))


@pytest.mark.parametrize("pieces", [1, 10])
@pytest.mark.parametrize(
    ("n_spread", "n_burst", "parts"), [(400, 100, 1), (380, 20, 1), (380, 20, 2), (38, 2, 1), (19, 1, 1)]
)
def test_a_twentieth_of_a_class_keeps_a_node(n_spread, n_burst, parts, pieces):
    covered = {"guarded": [], "published": []}
    for seed in range(6):
        spread, burst = spread_and_burst(seed, n_spread, n_burst, parts)
        features = np.random.default_rng(seed).permutation(np.concatenate([spread, burst]))
        for name, head in (("guarded", HCSOINN()), ("published", HCSOINN(refinement="published"))):
            for piece in np.array_split(features, pieces):
                head.partial_fit(piece, [0] * len(piece))
            covered[name].append(head.views(burst)[1].min() > 0.8)
    assert all(covered["guarded"])
    assert not all(covered["published"])


def test_a_smaller_mode_is_pruned_as_published():
    features = np.concatenate(spread_and_burst(0, 381, 19, 1))
    assert HCSOINN().fit(features, [0] * 400).views(features[-1:])[1] < 0.5


def test_nearly_parallel_features_match_too():
    assert_matches_oracle(multimodal(0, noise=0.01), passes=2)


@pytest.mark.parametrize("cosine", [-0.9, 0.0, 0.5, 0.999, 0.9999, 1.0])
@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_slerp_turns_by_its_share_of_the_angle(cosine, rate):
    angle = np.arccos(cosine)
    keep, take = slerp_weights(cosine, rate)
    moved = keep * np.array([1, 0]) + take * np.array([np.cos(angle), np.sin(angle)])
    np.testing.assert_allclose(moved, [np.cos(rate * angle), np.sin(rate * angle)], atol=1e-6)


def test_slerp_stays_put_between_opposite_vectors():
    assert slerp_weights(-1.0, 0.5) == (1.0, 0.0)


@pytest.mark.parametrize("seed", range(10))
def test_a_cluster_weighs_as_much_as_its_samples(seed):
    rng = np.random.default_rng(seed)
    old, sizes, new, k = multimodal(seed, 20), rng.integers(1, 9, 20), multimodal(seed, 30), int(rng.integers(1, 20))
    merged = clustering.cluster(new, clustering.Clusters(unit(old), old, sizes), k, "average")

    everything = np.concatenate([old.repeat(sizes, axis=0), new])
    groups = oracle.cluster(everything, k, "average")
    assert merged.sizes.tolist() == [len(rows) for rows in groups]
    np.testing.assert_allclose(merged.centres, [everything[rows].mean(axis=0) for rows in groups], atol=1e-12)


@pytest.mark.parametrize("k", range(1, 8))
def test_tied_merges_are_cut_together_as_by_scipy(k):
    features = np.eye(4).repeat(2, axis=0)
    expected = fcluster(linkage(features, "average", metric="cosine"), k, "maxclust").max()
    assert len(clustering.cluster(features, None, k, "average").sizes) == expected


def test_a_large_class_is_linked_a_buffer_at_a_time(monkeypatch):
    linked, link = [], clustering._link
    monkeypatch.setattr(clustering, "BUFFER", 100)
    monkeypatch.setattr(clustering, "_link", lambda each, how: linked.append(len(each.sizes)) or link(each, how))
    features = multimodal(0, n=350)
    clusters = clustering.cluster(features, None, 10, "average")
    assert linked == [100, 110, 110, 60]
    np.testing.assert_allclose(clusters.sizes @ clusters.centres, features.sum(axis=0))


@pytest.mark.parametrize("seed", range(5))
def test_a_large_class_of_float32_is_cut_as_by_scipy(seed, monkeypatch):
    monkeypatch.setattr(clustering, "LARGE", 100)
    features = multimodal(seed, n=400, width=64).astype(np.float32)
    clusters, groups = clustering.cluster(features, None, 30, "average"), oracle.cluster(features, 30, "average")
    assert clusters.sizes.tolist() == [len(rows) for rows in groups]
    np.testing.assert_allclose(clusters.centres, [features[rows].mean(axis=0) for rows in groups], atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_copies_that_differ_by_rounding_alone_never_leave_too_many_clusters(seed, monkeypatch):
    monkeypatch.setattr(clustering, "LARGE", 100)
    rng = np.random.default_rng(seed)
    features = (multimodal(seed, n=3).repeat(100, axis=0) * rng.uniform(1, 3, (300, 1))).astype(np.float32)
    for k in (3, 5, 20):
        sizes = clustering.cluster(features, None, k, "average").sizes
        assert 3 <= len(sizes) <= k and sizes.sum() == 300
