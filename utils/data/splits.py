"""What the name of a folder or of a list says about the images in it. A name is a hint: a class may be `train`."""

import re
from dataclasses import dataclass
from functools import lru_cache

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # the first that is there is used
STORES = {"images", "imgs", "img", "jpg", "jpegimages", "data", "dataset", "unlabeled", "unlabelled"}
FILLERS = STORES | {"set", "split", "image", "list", "labels"}  # as in training_set, which says no more than train
GLUED = re.compile(rf"({'|'.join(TRAIN_NAMES + TEST_NAMES)})({'|'.join(FILLERS)}|val)")  # as in testset


@dataclass(frozen=True, order=True)
class SplitName:
    """`seg_train` has the word `train`, and the rest `seg`. The plainest names sort first, and test before val."""

    rest: tuple[str, ...]
    rank: int
    length: int

    @property
    def is_train(self) -> bool:
        return self.rank < len(TRAIN_NAMES)

    @property
    def is_plain(self) -> bool:
        """Whether the name says nothing else, as `bullet_train` and `test tube` do."""
        return not self.rest


@lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName | None:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+", name)]
    words = [glued[1] if (glued := GLUED.fullmatch(word)) else word for word in words]
    for rank, word in enumerate(TRAIN_NAMES + TEST_NAMES):
        if word in words:
            return SplitName(tuple(other for other in words if other not in {word, *FILLERS}), rank, len(name))
    return None


def is_plain_split(name: str) -> bool:
    return (split := split_name(name)) is not None and split.is_plain


def is_plain_test(name: str) -> bool:
    return (split := split_name(name)) is not None and split.is_plain and not split.is_train


def is_store(name: str) -> bool:
    """Whether a name, such as `images`, says only that files are kept there."""
    return name.lower() in STORES
