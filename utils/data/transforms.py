"""The training and test views of an image. Both end in 8-bit pixels; scaling happens on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from PIL import Image
from torch import Tensor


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

    def resize(self, image: Image.Image) -> Image.Image:
        """The test view before its crop."""
        from timm.data.transforms import ResizeKeepRatio
        from torchvision import transforms

        side = int(self.size / self.crop_fraction)
        if self.crop_mode == "border":
            return ResizeKeepRatio(side, longest=1.0, interpolation=self.interpolation)(image)
        size = (side, side) if self.crop_mode == "squash" else side
        return transforms.Resize(size, transforms.InterpolationMode(self.interpolation))(image)

    def view(self, augment: bool) -> Callable[[Any], Tensor]:
        from timm.data.transforms import CenterCropOrPad
        from torchvision import transforms

        if augment:
            steps = [
                transforms.RandomResizedCrop(self.size, scale=(self.min_area, 1.0)),
                transforms.RandomHorizontalFlip(0.5 if self.mirror else 0.0),
            ]
        elif self.crop_mode == "border":
            red, green, blue = (round(255 * value) for value in self.mean)
            steps = [self.resize, CenterCropOrPad(self.size, fill=(red, green, blue))]
        else:
            steps = [self.resize, transforms.CenterCrop(self.size)]
        return transforms.Compose([*steps, transforms.PILToTensor()])

    def scaler(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """From 8-bit pixels [batch, 3, size, size] to what the network takes."""
        mean, std = (torch.tensor(values, device=device)[:, None, None] for values in (self.mean, self.std))
        return lambda pixels: (pixels / 255).sub_(mean).div_(std)
