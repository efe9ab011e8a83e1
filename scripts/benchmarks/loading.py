"""How many images a second reach the device, against torchvision's usual pipeline, which hands over float32."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from hcsoinn.utils.data.dataset import Split
from hcsoinn.utils.data.images import open_image
from hcsoinn.utils.data.loader import PRELOAD, Loader
from hcsoinn.utils.data.transforms import Preprocessing
from hcsoinn.utils.data.workers import shared_workers
from hcsoinn.utils.report.tables import Number, Table

from .commands import write_photos
from .timing import Bench, count

BATCH = 32
STOCK_VIEWS = {
    "Training": [transforms.RandomResizedCrop(224, scale=(0.05, 1.0)), transforms.RandomHorizontalFlip()],
    "Test": [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)],
}


def loading(bench: Bench) -> Table:
    rows: list[list[str | Number]] = []
    machine, n_images = bench.machine, BATCH * (1 if bench.quick else 16 * max(1, bench.machine.workers))

    def drain(batches: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> None:
        deque((images.to(machine.device) for images, _ in batches()), maxlen=0)

    shared_workers(machine.workers, PRELOAD).start(wait=True)  # a run starts ours once, and torchvision's on each pass
    for width, height in ((32, 32), (640, 480)):
        with tempfile.TemporaryDirectory() as folder:
            files = np.array(write_photos(Path(folder), n_images, (width, height)))
            loader = Loader(Split(files, np.zeros(n_images, int), open_image), Preprocessing(), machine)
            for view, steps in STOCK_VIEWS.items():
                images = ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor()]))
                stock = partial(DataLoader, images, BATCH, num_workers=machine.workers)
                ours = partial(loader, list(np.arange(n_images).reshape(-1, BATCH)), augment=view == "Training")
                times = bench.best(partial(drain, stock), partial(drain, ours))
                rows.append([f"{width} × {height}", view, *(count(round(n_images / each)) for each in times)])
    return Table(["JPEG", "View", "torchvision (images/s)", "Ours"], rows, [f"Workers: {machine.workers}"])
