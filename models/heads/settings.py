"""The keys that choose the heads and set them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hcsoinn.utils.config.schema import Fraction, Schema


class HeadSettings(Schema):
    """Which heads score the features. None of these keys changes training."""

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
    hcsoinn_refinement: Literal["published", "printed"] = "published"
    hcsoinn_soinn_ad: PositiveInt = 20
    hcsoinn_soinn_max_iter: NonNegativeInt = 1
    hcsoinn_soinn_max_degree_for_removal: NonNegativeInt = 1
    hcsoinn_late_nodes: bool = False
    star_lambda: Annotated[float, Field(gt=0, le=1)] = 0.999

    hcsoinn_w_alpha: Fraction = 0.85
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
        return settings, ignored + ["knn_k (as knn_use_all is true)"] * bool(settings.knn_k and settings.knn_use_all)

    @property
    def own_head(self) -> str | None:
        """The name of the method's own classifier in the results, if it is scored."""
        return "FC" if self.eval_fc else None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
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
