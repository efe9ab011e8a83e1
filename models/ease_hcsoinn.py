"""EASE with HC-SOINN: both cosines of Eq. 7 become EASE's weighted sum over subspaces, so α = 1 is EASE itself.

A task's nodes span the subspaces that it knew. Adapters are frozen after their task, so STAR stays off.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from hcsoinn.models import ease
from hcsoinn.models.base import Classifier
from hcsoinn.models.recipes.ease_hcsoinn import Settings
from hcsoinn.utils.hcsoinn import HCSOINN


class Learner(ease.Learner):
    settings: Settings

    def head_scores(self, classifier: Classifier, features: Tensor, space: range) -> Tensor:
        if not isinstance(classifier, HCSOINN):
            return super().head_scores(classifier, features, space)
        counts = classifier.n_nodes_.tolist()
        labels = torch.tensor([*classifier.classes_, *classifier.classes_.repeat(counts)], device=features.device)
        # Eq. 7's nodes, at the scale of the synthetic prototypes that will extend them.
        nodes = classifier.nodes_ * np.linalg.norm(classifier.raw_nodes_, axis=1, keepdims=True)
        vectors = torch.cat([features.new_tensor(classifier.means_), features.new_tensor(nodes)])
        to_mean, *to_nodes = self.match(features, vectors, labels, space).split([len(counts), *counts], dim=1)
        to_nearest = torch.stack([own.amax(1) for own in to_nodes], dim=1)
        return torch.lerp(to_nearest, to_mean, cast(float, classifier.alpha))  # the plugin always sets it
