"""HC-SOINN, the classifier of section 4.1 and Algorithm 1. The mathematics is in `utils/topology`."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints
from sklearn.utils.validation import check_is_fitted, validate_data

from hcsoinn.utils.storage.state import State
from hcsoinn.utils.topology.clustering import LINKAGES
from hcsoinn.utils.topology.compact import pack_compact, rounded, unpack_compact
from hcsoinn.utils.topology.held_out import held_out_scores
from hcsoinn.utils.topology.inputs import (
    as_features,
    as_label_list,
    as_queries,
    as_shifts,
    rows_by_label,
    take_rows,
    to_host,
)
from hcsoinn.utils.topology.manifold import Manifold, grow, pack, shift, unpack
from hcsoinn.utils.topology.metric import WIDEST, added_scatter, scatter_without, share_of_scatter
from hcsoinn.utils.topology.refinement import REFINEMENTS
from hcsoinn.utils.topology.scoring import CosineScorer, Scorer, checked_chunks
from hcsoinn.utils.topology.shortlist import ALPHA, LazyScorer, StaticScorer
from hcsoinn.utils.topology.temperature import fit_temperature
from hcsoinn.utils.topology.threads import one_blas_thread
from hcsoinn.utils.topology.transport import follow
from hcsoinn.utils.topology.whitened import WhitenedSpace

Matrix = TypeVar("Matrix", np.ndarray, torch.Tensor)  # scores are of the same kind as the features
WARMEST = 10.0  # At a higher temperature, float32 would round different scores to one probability.


class HCSOINN(ClassifierMixin, BaseEstimator):
    """A class-incremental classifier that keeps, for each class, a mean and a graph of nodes on the unit sphere.

    A class's features are clustered (Eq. 4), the clusters are refined into nodes (Eq. 5 and 6), and a query x scores

        S(x, c) = α cos(x, μ_c) + (1 − α) max_v cos(x, v)        (Eq. 7)

    With `whiten=True` it is HC-SOINN-W: the same means and nodes, compared with x under the pooled within-class
    covariance. The local view also credits x for lying along the class's own spread, and is computed only for the 16
    classes with the nearest means (docs/whitening.md).

    Features are [n, width] arrays or tensors. Tensors are scored on their device, in float32 or better.
    A call that raises leaves the classifier as it was. Several threads may score at once, while none changes it.

    Parameters
    ----------
    alpha : float in [0, 1] or None, default=None
        The weight of the class mean in Eq. 7. At 1 this is the nearest-class-mean classifier. None is the paper's 0.5,
        or 0.85 with `whiten`.
    k_init : int or None, default=60
        The most clusters that a class is cut into. None keeps every sample.
    age_max : int, default=20
        Edges older than this are cut.
    passes : int, default=1
        Passes of refinement, T_soinn in Algorithm 1.
    prune_degree : int, default=1
        After each pass of the published refinement, nodes with at most this many edges are deleted.
    refinement : {"guarded", "published", "printed", "none"}, default="guarded"
        "published" is the procedure behind the paper's figures, whose signals are the clusters. "guarded" is the same,
        except that a mode that holds a twentieth of its class keeps a node. "printed" is Algorithm 1 as printed, whose
        signals are the samples and which deletes only isolated nodes. "none" makes every cluster a node.
    linkage : {"average", "complete", "single", "weighted"}, default="average"
        SciPy's linkage method, on cosine distances.
    whiten : bool, default=False
        Score under the pooled within-class covariance. If the features drift, `transport` must keep it current.

    Attributes
    ----------
    classes_ : [classes]
        The labels seen so far, sorted. Columns of scores and the arrays below follow this order.
    means_ : [classes, width]
        The means of the raw features.
    nodes_, raw_nodes_ : [all nodes, width]
        The nodes, grouped by class: at unit length, and at the scale of the features.
    edges_ : [all edges, 2]
        Pairs of rows of `nodes_`.
    n_nodes_, n_clusters_ : [classes]
        The number of nodes, and of clusters before refinement.
    scatter_ : [width, width] or None
        With `whiten`, the sum of the outer products of every sample's deviation from its class mean.
    temperature_ : float
        The temperature of `predict_proba`. It is cross-validated on first use after a change, from the clusters alone.
    manifolds_ : dict
        Each label's own arrays, so that learning a class copies no other. The arrays above are gathered from these
        on each access.

    Examples
    --------
    >>> from hcsoinn import HCSOINN
    >>> head = HCSOINN().partial_fit([[1.0, 0.1], [1.0, -0.1]], ["east", "east"])
    >>> head = head.partial_fit([[0.1, 1.0], [-0.1, 1.0]], ["north", "north"])
    >>> head.predict([[0.2, 3.0], [5.0, 1.0]]).tolist()
    ['north', 'east']
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        "alpha": [Interval(Real, 0, 1, closed="both"), None],
        "whiten": ["boolean"],
        "k_init": [Interval(Integral, 1, None, closed="left"), None],
        "age_max": [Interval(Integral, 1, None, closed="left")],
        "passes": [Interval(Integral, 1, None, closed="left")],
        "prune_degree": [Interval(Integral, 0, None, closed="left")],
        "refinement": [StrOptions(set(REFINEMENTS))],
        "linkage": [StrOptions(set(LINKAGES))],
    }

    classes_: np.ndarray
    manifolds_: dict[Any, Manifold]
    scatter_: np.ndarray | None
    _scorers: dict[tuple[torch.device, torch.dtype], Scorer]  # made on first use after a change
    _temperatures: dict[float, float]  # for each α, likewise

    def __init__(
        self,
        alpha: float | None = None,
        k_init: int | None = 60,
        age_max: int = 20,
        passes: int = 1,
        prune_degree: int = 1,
        refinement: str = "guarded",
        linkage: str = "average",
        whiten: bool = False,
    ) -> None:
        self.alpha = alpha
        self.k_init = k_init
        self.age_max = age_max
        self.passes = passes
        self.prune_degree = prune_degree
        self.refinement = refinement
        self.linkage = linkage
        self.whiten = whiten

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Forget everything, and learn features X [n, width] with labels y [n]."""
        return self._learn(X, y, afresh=True)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn new classes, or more samples of known ones. Other classes stay as they are.

        New samples of a known class are merged into its clusters, which are then refined afresh. `classes` is never
        needed; where it is given, a label outside it is refused.
        """
        return self._learn(X, y, afresh=not hasattr(self, "classes_"), allowed=classes)

    def partial_fit_after(self, twin: Self, X: ArrayLike, y: ArrayLike) -> Self:
        """`partial_fit`, taking the nodes of new classes from a twin that has just built them from the same samples."""
        return self._learn(X, y, afresh=not hasattr(self, "classes_"), twin=twin)

    def forget(self, labels: Iterable[Any], X: ArrayLike | None = None, y: ArrayLike | None = None) -> Self:
        """Remove these classes. Without any class left, the classifier is as if it had never been fitted.

        A whitened classifier also pools every class's spread in its scatter. Give it all the samples X [n, width] and
        y [n] that those classes learned, and it subtracts their share, so that it equals a classifier that never saw
        them. Rows of other classes are ignored. Without X, the covariance stays as it is, their share included.
        """
        gone = {label: self.manifold(label) for label in as_label_list(labels)}
        if (X is None) != (y is None):
            raise ValueError("Give both X and y, or neither.")
        if not gone:
            return self
        kept = {label: each for label, each in self.manifolds_.items() if label not in gone}
        if not kept:
            for name in ("classes_", "manifolds_", "scatter_", "n_features_in_", "feature_names_in_"):
                if hasattr(self, name):
                    delattr(self, name)
            self._scorers, self._temperatures = {}, {}
            return self
        if self.scatter_ is not None:
            share = None
            if X is not None:
                features = as_features(X)
                validate_data(self, X, reset=False, skip_check_array=True)
                share = share_of_scatter(gone, features, dict(zip(*rows_by_label(y, len(features)), strict=True)))
            self.scatter_ = scatter_without(self.scatter_, share, gone.values(), kept.values())
        self.classes_, self.manifolds_ = self.classes_[[label in kept for label in self.classes_.tolist()]], kept
        return self._store({})

    def relabel(self, new_labels: Mapping[Any, Any]) -> Self:
        """Change labels, all at once, by a mapping from old to new. Labels that it omits stay as they are."""
        self._check_fitted()
        for label in new_labels:
            self.manifold(label)  # refuses a class that was never learned
        labels = [new_labels.get(label, label) for label in self.classes_.tolist()]
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError("Labels cannot mix strings and numbers.")
        classes, rows = rows_by_label(labels, len(labels))
        for label, own in zip(classes.tolist(), rows, strict=True):
            if len(own) > 1:
                raise ValueError(f"Two classes would have the label {label!r}. To merge, `forget` and learn them anew.")
        manifolds = self._in_order()
        self.manifolds_ = {label: manifolds[own[0]] for label, own in zip(classes.tolist(), rows, strict=True)}
        self.classes_ = classes
        return self._store({})

    def transport(
        self, before: ArrayLike, after: ArrayLike, labels: ArrayLike | None = None, ridge: float | None = None
    ) -> Self:
        """Follow a change of the network, given the features [n, width] of the same samples before and after it.

        An affine map is fitted to the pairs, and carries every mean, node and cluster, and the scatter. The samples
        may be of any classes, and none is kept. With `labels` [n], those of a known class are also its anchors: what
        the map leaves unexplained of their moves, moves that class. `ridge` shrinks the map toward a plain shift, in
        units of the samples' mean variance; by default cross-validation chooses it, and adds its errors to the scatter.
        """
        self._check_fitted()
        start, end = as_features(before).astype(np.float64), as_features(after)
        validate_data(self, before, reset=False, skip_check_array=True)
        if start.shape != end.shape:
            raise ValueError(f"`before` has shape {list(start.shape)}, but `after` has {list(end.shape)}.")
        if ridge is not None and not 0 < ridge < np.inf:
            raise ValueError(f"ridge must be positive and finite, or None, got {ridge!r}.")
        rows = {} if labels is None else dict(zip(*rows_by_label(labels, len(start)), strict=True))
        moves = end - start
        if not moves.any():
            return self
        moved, self.scatter_ = follow(self.manifolds_, self.scatter_, start, moves, rows, ridge)
        return self._store(moved)

    def move(self, shifts: Mapping[Any, ArrayLike]) -> Self:
        """Follow a drift of the features, given for each label that moves as one shift a node, [its nodes, width].

        Raw nodes move by their shifts (Eq. 10), the mean by the mean shift, and each cluster with its nearest node.
        The scatter does not move: a whitened classifier follows a drift with `transport`.
        """
        moved = {}
        with one_blas_thread():
            for label, given in shifts.items():
                manifold = self.manifold(label)
                moved[label] = shift(manifold, as_shifts(given, manifold.raw_nodes.shape))
        return self._store(moved)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The label with the highest score (Eq. 8), [n]. Always an array, since labels may be strings."""
        best = torch.cat(self._by_chunks(X, lambda scorer, chunk: scorer(chunk).argmax(dim=1)))
        return self.classes_[best.numpy(force=True)]

    def predict_proba(self, X: Matrix) -> Matrix:
        """The probability of each class, [n, classes]: the softmax of `class_scores` over `temperature_`."""
        scores = torch.cat(self._by_chunks(X, lambda scorer, chunk: scorer(chunk)))
        return _like(X, (scores / self.temperature_).softmax(dim=1))

    def decision_function(self, X: Matrix) -> Matrix:
        """`class_scores`, except that with two classes it is the second's lead over the first, [n]."""
        scores = self.class_scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def class_scores(self, X: Matrix) -> Matrix:
        """S(x, c) of Eq. 7, [n, classes]."""
        return _like(X, torch.cat(self._by_chunks(X, lambda scorer, chunk: scorer(chunk))))

    def views(self, X: Matrix) -> tuple[Matrix, Matrix]:
        """The two views of Eq. 7, each [n, classes]: the global one, of the class mean, and the local one."""
        to_mean, to_node = zip(*self._by_chunks(X, lambda scorer, chunk: scorer.views(chunk)), strict=True)
        return _like(X, torch.cat(to_mean)), _like(X, torch.cat(to_node))

    def scorer(self) -> Scorer:
        """A module that gives `class_scores` [n, classes] for float32 features [n, width], and can be exported.

        It is on the CPU, holds every class as it is now, and checks nothing of its input.
        """
        with torch.autocast("cpu", enabled=False):
            return self._make_scorer(StaticScorer, torch.float32).eval()

    def manifold(self, label: Any) -> Manifold:
        """The mean, nodes, edges and clusters of one class."""
        self._check_fitted()
        if label not in self.manifolds_:
            raise ValueError(f"The classifier has not learned the class {label!r}.")
        return self.manifolds_[label]

    def state(self) -> State:
        """All that was learned, as a fixed number of arrays and a list of labels. The settings are not in it."""
        manifolds = self._in_order()
        arrays = pack(manifolds) if self.scatter_ is None else pack_compact(manifolds, self.scatter_)
        return arrays | {"classes": self.classes_.tolist()}

    def restore(self, state: State) -> Self:
        """Forget everything, and take up the `state` of a classifier that had the same settings."""
        if self.whiten != ("scatter" in state):
            raise ValueError(f"The state is that of a classifier with whiten={not self.whiten}.")
        manifolds, scatter = unpack_compact(state) if self.whiten else (unpack(state), None)
        by_label = dict(zip(state["classes"], manifolds, strict=True))
        validate_data(self, state["means"], reset=True, skip_check_array=True)
        self.classes_, self.manifolds_, self.scatter_ = np.array(state["classes"]), by_label, scatter
        return self._store({})

    @property
    def means_(self) -> np.ndarray:
        return np.stack([manifold.mean for manifold in self._in_order()])

    @property
    def nodes_(self) -> np.ndarray:
        return np.concatenate([manifold.nodes for manifold in self._in_order()])

    @property
    def raw_nodes_(self) -> np.ndarray:
        return np.concatenate([manifold.raw_nodes for manifold in self._in_order()])

    @property
    def edges_(self) -> np.ndarray:
        starts = np.cumsum(self.n_nodes_) - self.n_nodes_
        return np.concatenate([each.edges + start for each, start in zip(self._in_order(), starts, strict=True)])

    @property
    def n_nodes_(self) -> np.ndarray:
        return np.array([len(manifold.nodes) for manifold in self._in_order()])

    @property
    def n_clusters_(self) -> np.ndarray:
        return np.array([len(manifold.sizes) for manifold in self._in_order()])

    @property
    def temperature_(self) -> float:
        self._check_fitted()
        temperatures, alpha = self._temperatures, self._alpha()
        if alpha not in temperatures:
            scores, columns = held_out_scores(
                self._in_order(), self.scatter_, lambda X, y, held: clone(self).fit(X, y).class_scores(held)
            )
            temperatures[alpha] = min(fit_temperature(scores, columns), WARMEST)
        return temperatures[alpha]

    def _learn(
        self, X: ArrayLike, y: ArrayLike, afresh: bool, allowed: ArrayLike | None = None, twin: Self | None = None
    ) -> Self:
        self._validate_params()
        features = as_features(X)
        labels, rows = rows_by_label(y, len(features))
        if allowed is not None and (strays := set(labels.tolist()) - set(to_host(allowed))):
            raise ValueError(f"The labels {sorted(strays)} are not in `classes`.")
        if self.whiten and features.shape[1] > WIDEST:
            raise ValueError(f"Whitening takes features of width up to {WIDEST}, got {features.shape[1]}.")
        if not afresh:
            self._check_fitted()
            validate_data(self, X, reset=False, skip_check_array=True)
            if isinstance(labels[0], str) != isinstance(self.classes_[0], str):
                raise ValueError(f"Labels cannot mix strings and numbers: got {labels[0]!r} and {self.classes_[0]!r}.")

        known, scatter = ({}, None) if afresh else (self.manifolds_, self.scatter_)
        with one_blas_thread():
            grown = {
                label: twin.manifold(label)
                if twin and label not in known
                else self._grow(known.get(label), take_rows(features, own))
                for label, own in zip(labels.tolist(), rows, strict=True)
            }
        if self.whiten:
            added = added_scatter(features, rows, [known.get(label) for label in grown])
            scatter = added if scatter is None else scatter + added

        if afresh:
            validate_data(self, X, reset=True, skip_check_array=True)  # It records the width and column names.
        else:
            unseen = labels[[label not in known for label in grown]]
            labels = np.sort(np.concatenate([self.classes_, unseen]), kind="stable")  # This merges two sorted runs.
        self.classes_, self.manifolds_, self.scatter_ = labels, known, scatter
        return self._store(grown)

    def _grow(self, known: Manifold | None, features: np.ndarray) -> Manifold:
        return grow(
            known,
            features,
            k_init=self.k_init,
            linkage=self.linkage,
            refinement=self.refinement,
            passes=self.passes,
            age_max=self.age_max,
            prune_degree=self.prune_degree,
        )

    def _store(self, manifolds: dict[Any, Manifold]) -> Self:
        self.manifolds_.update({label: rounded(new) if self.whiten else new for label, new in manifolds.items()})
        self._scorers, self._temperatures = {}, {}
        return self

    def _check_fitted(self) -> None:
        check_is_fitted(self)
        if self.whiten != (self.scatter_ is not None):
            raise ValueError("`whiten` was changed after fitting. Call `fit` again.")

    def _in_order(self) -> list[Manifold]:
        self._check_fitted()
        return [self.manifolds_[label] for label in self.classes_.tolist()]

    def _by_chunks[T](self, X: Any, score: Callable[[Scorer, torch.Tensor], T]) -> list[T]:
        """Check the queries, and call `score` on one chunk of them after another."""
        self._check_fitted()
        queries = as_queries(X)
        if hasattr(self, "feature_names_in_") or not torch.is_tensor(X) or queries.shape[1] != self.n_features_in_:
            validate_data(self, X, reset=False, skip_check_array=True)  # This is slow, beside a lone query.
        dtype = torch.promote_types(queries.dtype, torch.float32)
        with torch.autocast(queries.device.type, enabled=False), torch.autocast("cpu", enabled=False):
            scorer = self._cached_scorer(queries.device, dtype)
            return [score(scorer, chunk) for chunk in checked_chunks(queries, dtype, scorer.footprint)]

    def _cached_scorer(self, device: torch.device, dtype: torch.dtype) -> Scorer:
        """Every change replaces the cache, so a scorer that was made before the change can never enter the new one."""
        scorers, alpha = self._scorers, self._alpha()
        scorer = scorers.get((device, dtype))
        if scorer is None or scorer.alpha != alpha:
            scorer = scorers[device, dtype] = self._make_scorer(LazyScorer, dtype).to(device)
        return scorer

    def _make_scorer(self, whitened: type[LazyScorer | StaticScorer], dtype: torch.dtype) -> Scorer:
        manifolds = self._in_order()
        if self.scatter_ is None:
            return CosineScorer(manifolds, self._alpha(), dtype)
        return whitened(WhitenedSpace(manifolds, self.scatter_, dtype), self._alpha())

    def _alpha(self) -> float:
        """α may be set after fitting, so it is checked here. To check every setting would slow a lone query."""
        validate_parameter_constraints(self._parameter_constraints, {"alpha": self.alpha}, type(self).__name__)
        return (ALPHA if self.whiten else 0.5) if self.alpha is None else float(self.alpha)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves the scorers behind, as they may be on a device."""
        return {**super().__getstate__(), "_scorers": {}, "_temperatures": {}}


def _like(X: Any, scores: torch.Tensor) -> Any:
    return scores if isinstance(X, torch.Tensor) else scores.numpy()
