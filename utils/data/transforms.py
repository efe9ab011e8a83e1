"""The training and test views of an image. Both end in 8-bit pixels; scaling happens on the device.

The test view needs only Pillow and NumPy, so torch is imported where a tensor is asked for.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    import torch
    from torch import Tensor

DECODE_MARGIN = 2  # a JPEG is decoded at least this many times as large as the test view, so that our filter shrinks it


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are PILOT's standard transforms, which do not normalise."""

    size: int = 224
    crop_fraction: float = 224 / 256  # test view: the side of the centre crop over the resized shorter side
    interpolation: str = "bicubic"  # of the test view
    min_area: float = 0.05  # training view: the smallest random crop
    mirror: bool = True  # training view: flip half of the images
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    crop_mode: Literal["center", "squash", "border"] = "center"  # test view: resize the shorter side, both, the longer

    @classmethod
    def of_backbone(cls, config: dict[str, Any]) -> Self:
        """What timm records for a checkpoint, in its `pretrained_cfg`."""
        return cls(
            size=config["input_size"][-1],
            crop_fraction=config["crop_pct"],
            interpolation=config["interpolation"],
            min_area=0.08,
            mean=tuple(config["mean"]),
            std=tuple(config["std"]),
            crop_mode=config["crop_mode"],
        )

    @property
    def side(self) -> int:
        """What the test view resizes to, before its crop."""
        return int(self.size / self.crop_fraction)

    def min_side(self, augment: bool = False) -> int:
        """The shorter side at which a large JPEG may be decoded, for `open_image`."""
        if augment:  # the smallest crop is still not enlarged
            return max(self.min_side(), math.ceil(self.size / math.sqrt(self.min_area)))
        return DECODE_MARGIN * self.side

    def resize(self, image: Image.Image) -> Image.Image:
        """The test view before its crop. Sides are rounded as by torchvision, and for `border` as by timm."""
        if self.crop_mode == "squash":
            width = height = self.side
        elif self.crop_mode == "border":
            width, height = (max(1, round(side / (max(image.size) / self.side))) for side in image.size)
        else:
            width, height = (int(self.side * side / min(image.size)) for side in image.size)
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])

    def pixels(self, image: Image.Image) -> np.ndarray:
        """The test view of an RGB image: 8-bit pixels [3, size, size]."""
        image = self.resize(image)
        fill = tuple(round(255 * value) for value in self.mean) if self.crop_mode == "border" else 0
        view = Image.new("RGB", (self.size, self.size), fill)
        left, top = (
            (self.size - side) // 2 if side < self.size else -round((side - self.size) / 2) for side in image.size
        )
        view.paste(image, (left, top))  # what overhangs is cropped
        return np.array(view).transpose(2, 0, 1)

    def view(self, augment: bool) -> Callable[[Any], Tensor]:
        """From an RGB image to a tensor of 8-bit pixels [3, size, size]. The function can be pickled."""
        if not augment:
            return self._test_view

        from torchvision import transforms

        crop = transforms.RandomResizedCrop(self.size, scale=(self.min_area, 1.0))
        flip = transforms.RandomHorizontalFlip(0.5 if self.mirror else 0.0)
        return transforms.Compose([crop, flip, transforms.PILToTensor()])

    def _test_view(self, image: Image.Image) -> Tensor:
        import torch

        return torch.from_numpy(self.pixels(image))

    def scaler(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """From 8-bit pixels [batch, 3, size, size] to what the network takes."""
        import torch

        mean, std = (torch.tensor(values, device=device)[:, None, None] for values in (self.mean, self.std))
        return lambda pixels: (pixels / 255).sub_(mean).div_(std)
