"""What a learner is. It turns images into features, and may train as tasks arrive."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from hcsoinn.backbone.vit import ViT
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.heads.subspaces import Subspaces
from hcsoinn.models.task import Batch, Task
from hcsoinn.utils.data.transforms import Preprocessing


class Learner(nn.Module, ABC):
    """For each task the trainer calls `grow`, `fit` and `remember`, in that order, and then `scores`.

    A feature is [segments, width]: a row for each network, or branch of one, that the image goes through. Most
    methods have one segment, APER has two, and EASE and CL-LoRA gain one with each task.
    All that is learned is in `state_dict()`, and `backbone` is never changed.
    """

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = backbone
        self.n_tasks = n_tasks  # as planned
        self.tasks: list[range] = []  # the classes of each task so far, the current one included
        self.versions: Counter[int] = Counter()  # how often each segment has changed

    def grow(self, classes: range) -> None:
        """Add the modules of a new task, which is already the last of `tasks`. The trainer moves them to the device."""

    @abstractmethod
    def fit(self, task: Task) -> Sequence[int]:
        """Train, and return the segments that now differ from the last task's. The others stay cached."""

    def remember(self, task: Task) -> None:
        """Keep what `scores` needs from `task.features`, such as class means.

        It is also given any later images of an earlier task's classes. Nothing trains on those.
        """

    def stored_images(self) -> set[int]:
        """The ids of the training images that a later `fit` will read again. A saved model holds their pixels."""
        return set()

    @abstractmethod
    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        """The given segments of each image's feature: [batch, segments, width]."""

    @abstractmethod
    def scores(self, features: Tensor) -> Tensor:
        """The method's own classifier: [n, all segments, width] → [n, classes so far]."""

    def other_classifiers(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Any that the method has beside `scores`, by their names in the results."""
        return {}

    def space(self, task: int) -> range:
        """The segments that describe the classes of a task. The newest task's space ends at the newest segment."""
        return range(1)

    def subspaces(self) -> Subspaces | None:
        """For a method that scores a class in all segments, with a weight for each, as EASE does."""
        return None

    @property
    def drifts(self) -> bool:
        """Whether a task's training can change the segments of earlier tasks. It bounds the size of the record."""
        return True

    @property
    def segments(self) -> range:
        return range(self.space(len(self.tasks) - 1).stop)

    @property
    def remembers(self) -> bool:
        """If not, `scores` learns by training alone."""
        return type(self).remember is not Learner.remember

    @property
    def embed_batch_size(self) -> int | None:
        """Set only by a method whose features depend on the batch. Otherwise the device decides."""
        return None

    def caveats(self) -> list[str]:
        """Those of the settings, and any that depend on the tasks so far."""
        return self.settings.caveats()

    def pilot_preprocessing(self) -> Preprocessing:
        """The transforms of the method's published recipe."""
        return Preprocessing()
