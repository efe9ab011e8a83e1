"""The runs behind the paper's tables and figures, and whether one may be set against the paper."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from easydict import EasyDict

from hcsoinn.models.engine.registry import make_settings, quick
from hcsoinn.models.engine.settings import Settings
from hcsoinn.models.heads.settings import HeadSettings
from hcsoinn.utils.config.files import SHIPPED, read_config
from hcsoinn.utils.errors import UserError
from hcsoinn.utils.report.compare import seed_notes


class Benchmark(NamedTuple):
    label: str
    folder: str  # of its configs, under exps/
    images: tuple[int, int]  # training and test images in PILOT's split, which is the paper's


class Method(NamedTuple):
    label: str
    config: str


DATASETS = {
    "cifar": Benchmark("CIFAR-100", "", (50_000, 10_000)),
    "cub": Benchmark("CUB-200", "cub", (9_430, 2_358)),
    "inr": Benchmark("ImageNet-R", "inr", (24_000, 6_000)),
}
BASELINES = {  # of Table 1
    "simplecil": Method("SimpleCIL", "simplecil_hcsoinn"),
    "dualprompt": Method("DualPrompt", "dualprompt_hcsoinn"),
    "coda_prompt": Method("CODA-Prompt", "coda_hcsoinn"),
    "aper_adapter": Method("APER", "aper_hcsoinn"),
    "ease": Method("EASE", "ease_hcsoinn"),
    "sema": Method("SEMA", "sema_hcsoinn"),
    "cllora": Method("CL-LoRA", "cllora_hcsoinn"),
}
REHEARSAL = {  # of Table 7
    "icarl": Method("iCaRL", "icarl"),
    "der": Method("DER", "der"),
    "foster": Method("FOSTER", "foster"),
    "memo": Method("MEMO", "memo"),
}
METHODS = BASELINES | REHEARSAL

STAR = {"use_feature_alignment": True}  # keys for a study that needs STAR, whether or not the features drift
PUBLISHED_RULE = {"hcsoinn_refinement": "published"}

# A user's change to any other key makes it another experiment than the paper's.
HARMLESS = {"seed", "precision", "device", "backbone_weights", "prefix", "print_forget", *HeadSettings.model_fields}


@dataclass(frozen=True)
class Recipe:
    """How the user wants every run changed."""

    overrides: Mapping[str, Any]
    quick: bool
    as_published: bool
    record: bool | str = False  # what the study needs a run's record to hold
    finished: Mapping[str, Any] | None = None  # the config of a finished run, to be read in place of the paper's


@dataclass(eq=False)
class Run:
    """One training run for each seed of a config."""

    dataset: str
    method: str
    heads: tuple[str, ...] = ()  # those that the study shows; by default all
    keys: Mapping[str, Any] = field(default_factory=dict)  # what the study changes in the config
    settings: Settings = field(init=False)
    changed: list[str] = field(init=False)  # the keys that the user has changed
    seeds: list[EasyDict] = field(default_factory=list)  # the results; none if it failed

    def configure(self, recipe: Recipe) -> None:
        path = SHIPPED / DATASETS[self.dataset].folder / f"{METHODS[self.method].config}.json"
        published = SHIPPED / "paper" / path.relative_to(SHIPPED)
        path = published if recipe.as_published and published.exists() else path
        keys = read_config(str(path)) | dict(self.keys) | PUBLISHED_RULE
        if recipe.as_published:
            keys["precision"] = "float32"
        if recipe.record:
            keys["record"] = recipe.record
        if recipe.finished:
            asked = {**recipe.finished, **PUBLISHED_RULE, **recipe.overrides}
        else:
            asked = quick(keys, recipe.overrides) if recipe.quick else {**keys, **recipe.overrides}
        try:
            self.settings, _ = make_settings(asked)
        except UserError as error:
            raise UserError(f"{path.relative_to(SHIPPED.parent)} with --set: {error}") from None
        shipped, _ = make_settings(keys)
        self.changed = [key for key, value in self.settings if key != "record" and value != dict(shipped).get(key)]
        if self.heads == ("KAC",):  # the others would cost passes over the images, and are not shown
            self.settings = self.settings.model_copy(update=dict(HeadSettings.model_validate({"use_ncm": False})))
            self.changed = [key for key in self.changed if key not in HeadSettings.model_fields]

    @property
    def data_label(self) -> str:
        return Path(self.settings.dataset).name if "dataset" in self.changed else DATASETS[self.dataset].label

    @property
    def method_label(self) -> str:
        return Path(self.settings.model_name).name if "model_name" in self.changed else METHODS[self.method].label

    @property
    def title(self) -> str:
        return f"{self.method_label}{' with KAC' if self.keys.get('use_kac') else ''} on {self.data_label}"

    @property
    def scale(self) -> str:
        """The end of a picture's title, as a picture travels without its notes."""
        return " (scaled down)" if self.seeds[0].scaled_down else ""

    @property
    def caption(self) -> str:
        return self.title + self.scale

    @property
    def comparable(self) -> bool:
        """Whether it is the paper's experiment: the whole recipe, on the whole of the same data."""
        return HARMLESS.issuperset(self.changed) and not self._other_data()

    def notes(self) -> list[str]:
        """What a reader of its figures must know."""
        if not self.seeds:
            return ["Did not finish"]
        limits = {limit.partition("=")[0] for limit in self.settings.scaled_down}
        values = self.settings.model_dump(mode="json")
        changes = [f"{key}={Path(str(values[key])).name}" for key in self.changed if key not in limits]
        notes = [*self.seeds[0].notes, *seed_notes(values, len(self.seeds))]
        if changes:
            notes.append(f"Changed: {', '.join(changes)}")
        notes += self._other_data()
        if self.comparable and (precision := self.seeds[0].environment.precision) != "float32":
            notes.append(f"The backbone ran in {precision}, and the paper's in float32")
        if not self.comparable:
            notes.append("Not the paper's experiment, so not set against its figures")
        return notes

    def _other_data(self) -> list[str]:
        if not self.seeds or not HARMLESS.issuperset(self.changed):
            return []
        found = self.seeds[0].data.train_images, self.seeds[0].data.test_images
        theirs = DATASETS[self.dataset].images
        return [] if found == theirs else [f"Training and test images: {found}, where the paper has {theirs}"]
