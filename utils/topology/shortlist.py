"""The score of HC-SOINN-W. Every class is compared by its mean, and a query's shortlist also by nodes and spread.

The rule is written once, in `ShortlistScorer`. Its two subclasses differ only in how they fetch a class's rows.
"""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from hcsoinn.utils.topology.scoring import Scorer
from hcsoinn.utils.topology.whitened import LocalModel, WhitenedSpace

ALPHA = 0.85  # the default
SHORTLIST = 16


class ShortlistScorer(Scorer):
    """The two views of W6 in docs/whitening.md."""

    centre: Tensor  # [width]
    matrix: Tensor  # [width, width]
    means: Tensor  # [classes, width + 1] u_c
    radii: Tensor  # [classes] r_c

    def __init__(self, space: WhitenedSpace, alpha: float) -> None:
        super().__init__(alpha)
        for name in ("centre", "matrix", "means", "radii"):
            self.register_buffer(name, getattr(space, name))
        self.height, self.query_length, self.radius = space.height, space.query_length, space.radius
        self.size = min(SHORTLIST, len(space.means))
        most_rows = max(len(each.raw_nodes) + len(each.sizes) for each in space.manifolds)
        self.footprint = max(*space.means.shape, self.size * most_rows)

    def views(self, features: Tensor) -> tuple[Tensor, Tensor]:
        points = F.pad((features - self.centre) @ self.matrix, (0, 1), value=self.height)  # W1 and W3
        directions = points / torch.linalg.vector_norm(points, dim=1, keepdim=True)  # q, [n, width + 1]
        global_view = directions @ self.means.T  # W4, [n, classes]

        to_mean, shortlist = global_view.topk(self.size, dim=1)  # [n, shortlist]
        to_nodes, along_axes, log_dets = self.compare(directions, shortlist)
        radii = self.radii[shortlist]
        radius_gain = (radii - self.radius) * self.query_length * to_mean - (radii**2 - self.radius**2) / 2
        gain = (radius_gain + (along_axes - log_dets) / 2) / max(1, self.query_length * self.radius)  # W5

        # The gain counts as much in the score as the mean does. Above the default α it fades, to nothing at 1.
        alpha = min(self.alpha, ALPHA)
        listed = to_nodes + alpha / (1 - alpha) * gain
        # Other classes are scored by their mean, all lowered by as much as it takes to stay below the shortlist.
        lowest = torch.lerp(listed, to_mean, alpha).amin(dim=1, keepdim=True)
        drop = (to_mean[:, -1:] - lowest).clamp(min=0)
        return global_view, (global_view - drop / (1 - alpha)).scatter(1, shortlist, listed)

    @abstractmethod
    def compare(self, directions: Tensor, shortlist: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compare queries [n, width + 1] with the classes on their shortlists [n, shortlist].

        The results have the shortlist's shape: the highest product with a node, the squared distance from the mean
        along the class's axes, and the log-determinant of the class's covariance.
        """


class LazyScorer(ShortlistScorer):
    """Whitens a class when it is first on a shortlist, and compares it with all of its queries in one product.

    Several threads may score at once. At worst two of them whiten the same class, with the same result.
    """

    def __init__(self, space: WhitenedSpace, alpha: float) -> None:
        super().__init__(space, alpha)
        self.space = space
        self.local_models: dict[int, LocalModel] = {}

    def compare(self, directions: Tensor, shortlist: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # A pair is a query and a class on its shortlist. Sorting brings each class's pairs together.
        classes, pairs = shortlist.flatten().sort()
        distinct, groups, counts = classes.cpu().unique_consecutive(return_inverse=True, return_counts=True)
        models, sizes = [self._local_model(index) for index in distinct.tolist()], counts.tolist()
        most_nodes = max(model.n_nodes for model in models)
        most_axes = max(len(model.rows) - model.n_nodes for model in models)

        # In every row of products the nodes end, and the axes begin, at the same column.
        products = directions.new_zeros(len(pairs), most_nodes + most_axes)
        products[:, :most_nodes] = -torch.inf
        for model, rows, out in zip(models, (pairs // self.size).split(sizes), products.split(sizes), strict=True):
            columns = out.narrow(1, most_nodes - model.n_nodes, len(model.rows))
            torch.addmm(model.offsets, directions.index_select(0, rows), model.rows.T, out=columns)

        to_nodes, along_axes = products[:, :most_nodes].amax(dim=1), products[:, most_nodes:].square_().sum(dim=1)
        log_dets = directions.new_tensor([model.log_det for model in models])[groups]
        results = torch.stack([to_nodes, along_axes, log_dets])
        to_nodes, along_axes, log_dets = torch.empty_like(results).index_copy_(1, pairs, results).view(3, -1, self.size)
        return to_nodes, along_axes, log_dets

    def _local_model(self, index: int) -> LocalModel:
        if index not in self.local_models:
            model, device = self.space.local_model(index), self.means.device
            self.local_models[index] = model._replace(rows=model.rows.to(device), offsets=model.offsets.to(device))
        return self.local_models[index]


class StaticScorer(ShortlistScorer):
    """Holds every class, and runs the same operators whatever the queries are, so it can be traced or exported."""

    rows: Tensor  # [all rows + 1, width + 1] the last is zero
    offsets: Tensor  # [all rows + 1]
    table: Tensor  # [classes, most nodes + most axes] each class's rows, padded with its first node and the zero row
    log_dets: Tensor  # [classes]

    def __init__(self, space: WhitenedSpace, alpha: float) -> None:
        super().__init__(space, alpha)
        models = [space.local_model(index) for index in range(len(space.means))]
        self.register_buffer("rows", torch.cat([*(model.rows for model in models), 0 * space.means[:1]]))
        self.register_buffer("offsets", F.pad(torch.cat([model.offsets for model in models]), (0, 1)))
        self.register_buffer("log_dets", space.means.new_tensor([model.log_det for model in models]))

        n_rows, n_nodes = torch.tensor([[len(model.rows), model.n_nodes] for model in models]).split(1, dim=1)
        starts, n_axes = n_rows.cumsum(dim=0) - n_rows, n_rows - n_nodes  # [classes, 1]
        self.most_nodes = int(n_nodes.max())
        nodes, axes = torch.arange(self.most_nodes), torch.arange(int(n_axes.max()))
        node_rows = torch.where(nodes < n_nodes, starts + nodes, starts)
        axis_rows = torch.where(axes < n_axes, starts + n_nodes + axes, len(self.rows) - 1)
        self.register_buffer("table", torch.cat([node_rows, axis_rows], dim=1))

    def compare(self, directions: Tensor, shortlist: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = self.table[shortlist]  # [n, shortlist, rows]
        # One place of the shortlist is taken at a time, so that a query holds the rows of only one class.
        by_place = [F.embedding(rows[:, place], self.rows) @ directions[:, :, None] for place in range(self.size)]
        products = torch.stack(by_place, dim=1)[..., 0] + self.offsets[rows]
        to_nodes, along_axes = products[..., : self.most_nodes], products[..., self.most_nodes :]
        return to_nodes.amax(dim=2), along_axes.square().sum(dim=2), self.log_dets[shortlist]
