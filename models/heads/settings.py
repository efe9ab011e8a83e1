"""The keys that choose the heads and set them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from hcsoinn.models.heads.registry import FILE, HEADS, HeadType
from hcsoinn.utils.config.code import existing_file, is_python_file
from hcsoinn.utils.config.schema import Fraction, Schema
from hcsoinn.utils.errors import UserError, suggest

MAX_HEADS = 1000
SWITCHES = (
    *("eval_fc", "use_ncm", "use_hc_soinn", "use_feature_alignment", "use_paper_head", "use_whitening", "rivals"),
    *("use_hc_soinn_fc_fusion", "use_knn", "knn_upperbound"),
)


class HeadSpec(NamedTuple):
    """One head that a config asks for."""

    name: str  # in the results
    type: str  # a name in the registry, or the path of a file
    kind: HeadType
    settings: HeadSettings  # the config's, with this head's options in place of their keys
    options: Mapping[str, Any]  # those that have no config key


class HeadSettings(Schema):
    """Which heads score the features. None of these keys changes training."""

    heads: Annotated[list[Any], Field(min_length=1, max_length=MAX_HEADS)] | None = None  # None: the switches choose

    eval_fc: bool = True
    use_ncm: bool = True
    use_hc_soinn: bool = False
    use_feature_alignment: bool = False
    use_paper_head: bool = True  # with use_hc_soinn: HC-SOINN, and HC-SOINN+STAR
    use_whitening: bool = True  # with use_hc_soinn: HC-SOINN-W, and HC-SOINN-W+STAR
    rivals: list[Literal["RanPAC", "SLDA", "FeCAM"]] = Field([])

    hcsoinn_alpha: Fraction = 0.5
    hcsoinn_max_proto_per_class: PositiveInt | None = 60
    hcsoinn_linkage: Literal["average", "complete", "single", "weighted"] = "average"
    hcsoinn_use_soinn_refinement: bool = True
    hcsoinn_refinement: Literal["guarded", "published", "printed"] = "guarded"
    hcsoinn_soinn_ad: PositiveInt = 20
    hcsoinn_soinn_max_iter: Annotated[int, Field(ge=0, le=1000)] = 1
    hcsoinn_soinn_max_degree_for_removal: NonNegativeInt = 1
    hcsoinn_late_nodes: bool = False
    star_lambda: Annotated[float, Field(gt=0, le=1)] = 0.999

    hcsoinn_w_alpha: Fraction = 0.85
    hcsoinn_w_features: Literal["mean", "concat", "mean_of_all"] = "mean"
    star_anchors_per_class: PositiveInt = 5  # of HC-SOINN-W+STAR; the paper's STAR keeps one for each node

    use_hc_soinn_fc_fusion: bool = False
    hc_soinn_fc_fusion_a: NonNegativeFloat | None = None
    hc_soinn_fc_fusion_b: Fraction = 0.3
    hc_soinn_fc_calib_temp: PositiveFloat = 1.0
    hc_soinn_hc_calib_temp: PositiveFloat = 1.0

    use_knn: bool = False
    knn_metric: Literal["euclidean", "cosine"] = "euclidean"
    knn_use_all: bool = True  # every training feature votes; if false, the knn_k nearest
    knn_k: PositiveInt | None = None
    knn_upperbound: bool = False  # adds KNN-upperbound, which stores every training image

    renamed: ClassVar = {"hcsoinn_max_iter": "hcsoinn_soinn_max_iter"}
    inert: ClassVar = {
        *("hcsoinn_tau_merge", "hcsoinn_tau_reject", "hcsoinn_soinn_lam", "hcsoinn_soinn_threshold_scale"),
        *("hcsoinn_max_degree_for_removal", "hcsoinn_profile_sync_cuda", "use_full_task_rehearsal"),
    }
    fixed: ClassVar = {
        "hcsoinn_distance": ("cosine", "other distances"),
        "hcsoinn_coarse_topk": (None, "the batch-wide shortlist of classes"),
        "hcsoinn_profile_inference": (False, "this profiler (results.json times each phase)"),
        "knn_prune_zero_usage": (False, "this pruning, which chooses features by the test images"),
    }

    @classmethod
    def parse(cls, keys: Mapping[str, Any]) -> tuple[Self, list[str]]:
        settings, ignored = super().parse(keys)
        if settings.knn_k and settings.knn_use_all:
            ignored.append("knn_k (as knn_use_all is true)")
        if settings.heads:
            changed = [key for key in SWITCHES if getattr(settings, key) != cls.model_fields[key].default]
            ignored += [f"{key} (as heads is given)" for key in changed]
        return settings, ignored

    @property
    def own_head(self) -> str | None:
        """The name of the method's own classifier in the results, if it is scored."""
        return "FC" if self.eval_fc else None

    def head_specs(self, own_heads: Sequence[str] = ("FC",)) -> list[HeadSpec]:
        """The heads to score, for a method that has these classifiers of its own, the main one first."""
        return [self._spec(item) for item in self.heads or self._switched_on(own_heads)]

    def head_caveats(self) -> list[str]:
        late = [spec for spec in self.head_specs() if "late_nodes" in spec.kind.options]
        if any(spec.settings.hcsoinn_late_nodes for spec in late):
            return ["hcsoinn_late_nodes: each task's own classes were scored without their nodes"]
        return []

    def _switched_on(self, own_heads: Sequence[str]) -> list[Any]:
        paper, whitened = self.use_hc_soinn and self.use_paper_head, self.use_hc_soinn and self.use_whitening
        switches = {
            "NCM": self.use_ncm,
            "HC-SOINN": paper,
            "HC-SOINN+STAR": paper and self.use_feature_alignment,
            "Fusion": self.use_hc_soinn_fc_fusion,
            "HC-SOINN-W": whitened,
            "HC-SOINN-W+STAR": whitened and self.use_feature_alignment,
            "KNN": self.use_knn,
            "KNN-upperbound": self.knn_upperbound,
        }
        others = [{"type": "FC", "of": name, "name": name} for name in own_heads[1:]]
        own = [own_heads[0], *others] if self.own_head or own_heads[0] == "KAC" else []  # KAC is always scored
        return [*own, *(name for name, on in switches.items() if on), *dict.fromkeys(self.rivals)]

    def _spec(self, item: str | dict[str, Any]) -> HeadSpec:
        options: dict[str, Any] = {"type": item} if isinstance(item, str) else dict(item)
        type_ = options.pop("type")
        if is_python_file(type_):
            return HeadSpec(options.pop("name", Path(type_).stem), type_, FILE, self, options)
        name, kind = options.pop("name", type_), HEADS[type_]
        own = {key: options.pop(key) for key in kind.free_options if key in options}
        if unknown := [key for key in options if key not in kind.options]:
            known = [*kind.options, *kind.free_options]
            hint = suggest(unknown[0], known) or f"; it takes {', '.join(['name', *known])}"
            raise UserError(f"heads: {type_} has no option {unknown[0]!r}{hint}")
        if options.get("k"):
            options.setdefault("use_all", False)
        keys = {key: getattr(self, key) for key in kind.options.values()}
        try:
            settings, _ = HeadSettings.parse(keys | {kind.options[key]: value for key, value in options.items()})
        except UserError as error:
            raise UserError(f"heads: {name}: {error}") from None
        return HeadSpec(name, type_, kind, settings, own)

    @field_validator("heads", mode="before")
    @classmethod
    def _items(cls, items: Any) -> Any:
        """A lone item stands for a list of one, and a path becomes absolute."""
        if items is None:
            return None
        return [_checked_item(item) for item in (items if isinstance(items, list) else [items])]

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads:
            return self._check_list()
        for key in ("use_feature_alignment", "use_hc_soinn_fc_fusion"):
            if getattr(self, key) and not self.use_hc_soinn:
                raise ValueError(f"{key}: it builds on HC-SOINN, so it needs use_hc_soinn")
        if self.knn_upperbound and not self.use_knn:
            raise ValueError("knn_upperbound: it needs use_knn")
        if self.use_hc_soinn and not (self.use_paper_head or self.use_whitening):
            raise ValueError("use_hc_soinn: it needs use_paper_head or use_whitening")
        if self.use_hc_soinn_fc_fusion and not self.use_paper_head:
            raise ValueError("use_hc_soinn_fc_fusion: it fuses the paper's head, so it needs use_paper_head")
        if not (self.own_head or self.use_ncm or self.use_hc_soinn or self.use_knn or self.rivals):
            raise ValueError("eval_fc, use_ncm and use_hc_soinn are all false, so nothing would be scored")
        return self

    def _check_list(self) -> Self:
        names: list[str] = []
        for spec in self.head_specs():
            if spec.name in names:
                raise ValueError(f'heads: two are called {spec.name!r}; give each its own "name"')
            if hasattr(dict, spec.name):  # results are read by attribute too
                raise ValueError(f'heads: the name {spec.name!r} is reserved; give that head another "name"')
            if spec.type == "Fusion" and fused_head(spec, names) not in names:
                raise ValueError(f"heads: {spec.name} fuses {fused_head(spec, names)!r}, so list that head before it")
            names.append(spec.name)
        return self


def check_head_keys(keys: Mapping[str, Any]) -> None:
    """Refuse a key that would change training or the data."""
    for key in keys:
        if key not in (*HeadSettings.model_fields, *HeadSettings.renamed, *HeadSettings.inert, *HeadSettings.fixed):
            hint = suggest(key, HeadSettings.model_fields) or "; any other key needs a new run"
            raise UserError(f"rescore takes the keys of heads alone, and {key!r} is none{hint}")


def fused_head(spec: HeadSpec, earlier: Sequence[str]) -> str:
    """The name of the head that a Fusion mixes with the method's own."""
    return spec.options.get("of", "HC-SOINN+STAR" if "HC-SOINN+STAR" in earlier else "HC-SOINN")


def _checked_item(item: Any) -> str | dict[str, Any]:
    if isinstance(item, str):
        return _checked_type(item)
    if not isinstance(item, dict) or not isinstance(item.get("type"), str):
        raise ValueError('each item is the name of a head, the path of a .py file, or an object with a "type"')
    name = item.get("name", "unnamed")
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 100):
        raise ValueError("a name is one line of text, of at most 100 characters")
    return item | {"type": _checked_type(item["type"])}


def _checked_type(name: str) -> str:
    if is_python_file(name):
        return existing_file(name)
    spelled = {known.lower(): known for known in HEADS}
    if "," in name:
        raise ValueError(f"""{name!r} is no head; write a list as JSON, as in --set 'heads=["NCM", "SLDA"]'""")
    if name.lower() not in spelled:
        hint = suggest(name.upper(), HEADS) or f"; choose from {', '.join(HEADS)}, or give the path of a .py file"
        raise ValueError(f"no head is called {name!r}{hint}")
    return spelled[name.lower()]
