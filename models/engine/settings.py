"""The keys that every method has. A method's file adds its own, with its CIFAR-100 recipe as the defaults."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from hcsoinn.backbone.names import IN1K, IN21K, resolve_checkpoint
from hcsoinn.models.heads.settings import HeadSettings
from hcsoinn.utils.config.defaults import DEFAULTS_VERSION
from hcsoinn.utils.config.devices import device_name
from hcsoinn.utils.config.schema import Schema
from hcsoinn.utils.data.names import PILOT_SETS, is_feature_file, resolve_dataset

Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1, max_length=1000)]
USUAL_SIZE = 224  # pixels


class ExperimentSettings(Schema):
    """The data, the backbone and the stream of tasks."""

    model_name: str
    dataset: str = "cifar224"
    backbone_type: str = IN1K
    backbone_weights: str | None = None
    preprocessing: Literal["pilot", "backbone"] | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bfloat16 where the hardware has it
    init_cls: PositiveInt = 10
    increment: PositiveInt = 10
    shuffle: bool = True
    seed: Seeds = Field([1993])
    device: list[str] | None = None
    prefix: str = ""
    print_forget: bool = False
    record: Literal["auto", "all"] | bool = "auto"  # auto: unless it is large. all: every old training image too
    defaults_version: Annotated[int, Field(ge=1, le=DEFAULTS_VERSION)] = DEFAULTS_VERSION

    # Each of these scales a run down, and its results say so.
    max_classes: PositiveInt | None = None
    train_per_class: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    max_epochs: PositiveInt | None = None
    image_size: Annotated[int, Field(ge=32, le=1024)] | None = None

    inert: ClassVar = {
        *("memory_size", "memory_per_class", "fixed_memory", "checkpoint_dir", "checkpoint_name"),
        *("procrustes_debug_force_eval", "procrustes_debug_use_testset"),
        *("procrustes_probe_start", "procrustes_probe_end"),
    }
    fixed: ClassVar = {
        "pretrained": (True, "training from random weights"),
        "save_checkpoint": (False, "the published code's checkpoints"),
        "load_all_checkpoints": (False, "the published code's checkpoints"),
        "visualize_tsne": (False, "the t-SNE figure"),
        "test_only_first_task_classes": (False, "the t-SNE figure"),
        "analyze_cluster_structure_drift": (False, "the Procrustes analysis"),
        "training_time_profile_last_task": (False, "this profiler (results.json times each phase)"),
        "speed_profile_last_task": (False, "this profiler (results.json times each phase)"),
    }

    @field_validator("dataset")
    @classmethod
    def _dataset(cls, dataset: str) -> str:
        return resolve_dataset(dataset)

    @field_validator("backbone_type")
    @classmethod
    def _backbone(cls, name: str, others: ValidationInfo) -> str:
        return "none" if is_feature_file(others.data.get("dataset", "")) else resolve_checkpoint(name)

    @field_validator("backbone_weights")
    @classmethod
    def _weights(cls, path: str | None) -> str | None:
        return str(Path(path).expanduser().absolute()) if path else None  # not resolved: a link's suffix is the format

    @field_validator("preprocessing")
    @classmethod
    def _preprocessing(cls, choice: str | None, others: ValidationInfo) -> str:
        """PILOT's transforms are the recipe of its own weights on its own data. Other weights lose by them."""
        as_pilot = others.data.get("dataset") in PILOT_SETS and others.data.get("backbone_type") in (IN1K, IN21K)
        return choice or ("pilot" if as_pilot else "backbone")

    @field_validator("record", mode="before")
    @classmethod
    def _record(cls, choice: Any) -> Any:
        if not isinstance(choice, bool) and choice not in ("auto", "all"):
            raise ValueError("expected auto, true, false or all")
        return choice

    @field_validator("seed", mode="before")
    @classmethod
    def _seeds(cls, seed: Any) -> Any:
        return seed if isinstance(seed, list) else [seed]

    @field_validator("device", mode="before")
    @classmethod
    def _devices(cls, device: Any) -> list[str] | None:
        return None if device is None else [*map(device_name, device if isinstance(device, list) else [device])]

    @property
    def scaled_down(self) -> list[str]:
        """The limits that are set, as `key=value`."""
        keys = ["max_classes", "train_per_class", "test_per_class", "max_epochs"]
        if self._has_small_images():
            keys.append("image_size")
        return [f"{key}={getattr(self, key)}" for key in keys if getattr(self, key)]

    def _has_small_images(self) -> bool:
        """Weights that were trained on larger images, as DINOv2's were, are in ordinary use at the usual size."""
        if self.image_size is None or self.image_size >= USUAL_SIZE or is_feature_file(self.dataset):
            return False
        import timm

        trained: Any = timm.models.get_pretrained_cfg(self.backbone_type)
        return self.image_size < trained.input_size[-1]


class Settings(HeadSettings, ExperimentSettings):
    needs_vit: ClassVar[bool] = True  # if not, any timm model or a feature file will do as the backbone

    def check_classes(self, n_classes: int) -> None:
        """Refuse, before the first task, settings that would fail by the last."""

    def caveats(self) -> list[str]:
        """Published faults that the config asks for by name. The results are marked with them."""
        return self.head_caveats()
