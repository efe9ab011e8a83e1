"""Nodes and edges against the plain loop, and the free functions that build them."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage

from hcsoinn import HCSOINN
from hcsoinn.utils.topology import clustering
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
@pytest.mark.parametrize("refinement", ["published", "printed", "none"])
def test_a_class_is_built_as_by_the_plain_loop(refinement, settings):
    for seed, n in enumerate([2, 3, 30, 80]):
        assert_matches_oracle(multimodal(seed, n), refinement=refinement, **settings)


@pytest.mark.parametrize("refinement", ["published", "printed"])
def test_float32_features_of_a_vit_width_match_too(refinement):
    assert_matches_oracle(multimodal(0, n=150, width=768).astype(np.float32), refinement=refinement)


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
