"""What the `dataset` key can name: one of PILOT's sets, `digits`, an image folder, a label file or a feature file."""

from dataclasses import dataclass
from pathlib import Path

from hcsoinn.utils.errors import UserError, suggest

PILOT_README = "https://github.com/LAMDA-CL/LAMDA-PILOT (the README's Datasets section has the split archive)"


@dataclass(frozen=True)
class Named:
    folders: tuple[str, ...]  # under the data root; the first is PILOT's
    classes: int
    source: str = PILOT_README
    archive: str | None = None  # the class of torchvision that downloads it when there are no class folders


CIFAR_PAGE = "https://www.cs.toronto.edu/~kriz/cifar.html"
PILOT_SETS = {
    "cifar224": Named(("cifar224", "cifar100"), 100, CIFAR_PAGE, "CIFAR100"),
    "cifar100": Named(("cifar100", "cifar224"), 100, CIFAR_PAGE, "CIFAR100"),
    "cifar10": Named(("cifar10",), 10, CIFAR_PAGE, "CIFAR10"),
    "cub": Named(("cub",), 200),
    "imagenetr": Named(("imagenet-r", "imagenetr"), 200),
    "imageneta": Named(("imagenet-a", "imageneta"), 200),
    "objectnet": Named(("objectnet",), 200),
    "omnibenchmark": Named(("omnibenchmark",), 300),
    "vtab": Named(("vtab-cil/vtab", "vtab"), 50),
    "imagenet100": Named(("imagenet100", "imagenet"), 100, "https://image-net.org"),
    "imagenet1000": Named(("imagenet", "imagenet1000"), 1000, "https://image-net.org"),
}
NAMES = (*PILOT_SETS, "digits")
NO_DATASET = "none"  # that of a model which `learn` made


def resolve_dataset(dataset: str) -> str:
    """A name in lower case, or else an absolute path. A path need not exist yet, but a bare word is no path."""
    if (name := dataset.strip().lower()) in (*NAMES, NO_DATASET):
        return name
    path = Path(dataset).expanduser()
    if not dataset or not (path.exists() or path.suffix[1:] or path.name != dataset):
        raise UserError(f"{dataset!r} is neither a folder nor one of {', '.join(NAMES)}{suggest(dataset, NAMES)}")
    return str(path.resolve())


def is_feature_file(dataset: str) -> bool:
    return dataset.lower().endswith(".npz")
