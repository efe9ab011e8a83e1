"""EASE with HC-SOINN: both cosines of Eq. 7 become EASE's weighted sum over subspaces, so α = 1 is EASE itself.

A task's nodes span the subspaces that it knew. Adapters are frozen after their task, so STAR stays off.
"""

from hcsoinn.models.ease import Learner
from hcsoinn.models.recipes.ease_hcsoinn import Settings

__all__ = ["Learner", "Settings"]
