"""The modules that score: the one that is exported, and the lazy one that a whitened classifier keeps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from hcsoinn import HCSOINN
from hcsoinn.utils.topology import scoring
from hcsoinn.utils.topology.whitened import WhitenedSpace
from tests.test_whitening import blobs

X, y = blobs([70, 9, 1, 3] * 6)
X = X.astype(np.float32)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_classes", [1, 24])
def test_the_module_gives_the_scores_of_the_classifier_as_it_was(n_classes, whiten):
    head = HCSOINN(whiten=whiten, alpha=0.7).fit(X[y < n_classes], y[y < n_classes])
    scorer, expected = head.scorer(), head.class_scores(X)
    head.partial_fit(X + 1, y)
    assert_allclose(scorer(torch.from_numpy(X)), expected, atol=1e-5)


@pytest.mark.parametrize("block", [1, 7])
def test_blocks_of_nodes_change_no_score(block, monkeypatch):
    head = HCSOINN().fit(X, y)
    expected = head.class_scores(X)
    monkeypatch.setattr(scoring, "BLOCK", block)
    assert_allclose(head.scorer()(torch.from_numpy(X)), expected, atol=1e-6)


@pytest.mark.parametrize("whiten", [False, True])
def test_it_is_exported_with_standard_operators_and_a_free_batch_size(whiten):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    head = HCSOINN(whiten=whiten).fit(X, y)
    shapes = ({0: torch.export.Dim("batch")},)
    model = torch.onnx.export(head.scorer(), (torch.from_numpy(X[:2]),), dynamic_shapes=shapes).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for queries in (X[:1], X[::5]):
        assert_allclose(session.run(None, {"features": queries})[0], head.class_scores(queries), atol=1e-5)


def test_a_query_whitens_only_its_shortlist_and_only_once(monkeypatch):
    whitened, whiten = [], WhitenedSpace.local_model
    monkeypatch.setattr(WhitenedSpace, "local_model", lambda space, c: whitened.append(c) or whiten(space, c))
    head = HCSOINN(whiten=True).fit(X, y)
    head.predict(X[:1])
    assert sorted(whitened) == sorted(np.argsort(head.views(X[:1])[0][0])[-16:])


CHANGES = {
    "a new class": lambda head: head.partial_fit(3 * X[:30], [99] * 30),
    "more samples": lambda head: head.partial_fit(3 * X[:30], [0] * 30),
    "forget": lambda head: head.forget([0], X, y),
    "relabel": lambda head: head.relabel({0: 99}),
    "transport": lambda head: head.transport(X, X + np.sin(X)),
    "move": lambda head: head.move({0: head.manifold(0).raw_nodes}),
    "restore": lambda head: head.restore(HCSOINN(whiten=True).fit(X[::2], y[::2]).state()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_metric_is_never_stale(change):
    asked, fresh = HCSOINN(whiten=True).fit(X, y), HCSOINN(whiten=True).fit(X, y)
    asked.predict(X[:1])
    assert_array_equal(change(asked).class_scores(X), change(fresh).class_scores(X))


def test_threads_may_ask_a_new_classifier_at_once():
    batches, alone = np.array_split(X, 24), HCSOINN(whiten=True).fit(X, y)
    with ThreadPoolExecutor(8) as pool:
        scores = list(pool.map(HCSOINN(whiten=True).fit(X, y).class_scores, batches))
    assert_allclose(np.concatenate(scores), alone.class_scores(X), atol=1e-5)


def test_it_scores_in_and_out_of_inference_mode():
    head, queries = HCSOINN(whiten=True).fit(X, y), torch.from_numpy(X)
    with torch.inference_mode():
        first = head.class_scores(queries[:1])
    assert_allclose(head.class_scores(queries)[:1], first, atol=1e-5)
