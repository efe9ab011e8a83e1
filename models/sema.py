"""SEMA (Wang et al., CVPR 2025), with the recipe of its published code.

The first task trains an adapter in every block. In the last blocks each adapter has a descriptor of the inputs it
has seen; such a block gains an adapter when a later task looks strange to all its descriptors. A router mixes them.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hcsoinn.backbone.sema import Descriptor, Expert, Mixture, plain_adapter
from hcsoinn.backbone.vit import Hook, ViT
from hcsoinn.models import base
from hcsoinn.models.recipes.sema import Settings
from hcsoinn.models.task import Batch, Task
from hcsoinn.models.training import Step, classification, train
from hcsoinn.utils import distributed
from hcsoinn.utils.report.log import log, progress


class Learner(base.Learner):
    settings: Settings
    recent_errors: Tensor  # [images, blocks], of the descriptors that are training

    def __init__(self, settings: Settings, backbone: ViT, n_tasks: int) -> None:
        super().__init__(settings, backbone, n_tasks)
        backbone.check_blocks("adapt_end_layer", [settings.adapt_end_layer])
        growing = range(settings.adapt_start_layer, settings.adapt_end_layer + 1)
        make_expert = partial(Expert, backbone.width, settings.ffn_num, settings.rd_dim)
        self.mixtures = {block: Mixture(make_expert) for block in growing}
        self.branches = nn.ModuleList(
            self.mixtures[block] if block in growing else plain_adapter(backbone.width, settings.ffn_num)
            for block in range(backbone.depth)
        )
        self.hooks = {
            block: Hook(branch=part, mixes_tokens=block in growing) for block, part in enumerate(self.branches)
        }
        self.fc = settings.make_head(backbone.width, zero_bias=True)
        self.register_buffer("recent_errors", torch.empty(0), persistent=False)  # a buffer, so a checkpoint holds it

    def grow(self, classes: range) -> None:
        self.fc.grow(len(classes))

    def fit(self, task: Task) -> Sequence[int]:
        if task.index == 0:
            self.fit_experts(task, range(self.backbone.depth))
        elif not self.expand(task):
            self.fit_function(task, [])
            return []
        return self.segments

    def expand(self, task: Task) -> bool:
        """Scan the task until a whole scan adds nothing. A block grows once at most. Whether any did."""
        waiting, grew = list(self.mixtures), True
        while waiting and grew:
            grew, batches = False, task.shuffled(self.settings.detect_batch_size)
            for batch in progress(task.augmented(batches), "scanning", len(batches)):
                if (block := self.first_surprised(batch, waiting)) is not None:
                    self.mixtures[block].grow()
                    log.info(f"Adapter {block}.{len(self.mixtures[block].experts) - 1} added at block {block}")
                    self.fit_experts(task, [block])
                    waiting.remove(block)
                    grew = True
                if not waiting:
                    break
        return len(waiting) < len(self.mixtures)

    @torch.no_grad()
    def first_surprised(self, batch: Batch, blocks: list[int]) -> int | None:
        """The shallowest of the blocks to which the batch is new."""
        means, threshold = self.token_means(batch, blocks), self.settings.exp_threshold
        novelty = {block: self.mixtures[block].novelty(batch.shard.all_gather(means[block])) for block in blocks}
        return distributed.broadcast(next((block for block in blocks if novelty[block] > threshold), None))

    def fit_experts(self, task: Task, blocks: Sequence[int]) -> None:
        """The two phases for the newest modules of some blocks, which never train again."""
        experts = {block: self.mixtures[block].experts[-1] for block in blocks if block in self.mixtures}
        modules = [self.branches[block] for block in blocks if block not in experts]
        modules += [module for expert in experts.values() for module in (expert.adapter, expert.router)]
        self.fit_function(task, modules)
        self.fit_descriptors(task, {block: expert.descriptor for block, expert in experts.items()})

    def fit_function(self, task: Task, modules: list[nn.Module]) -> None:
        def objective(batch: Batch) -> Step:
            return classification(self.scores(self.embed(batch, self.segments)), batch, task)

        plan = self.settings.plan(self.settings.func_epoch, self.settings.init_lr)
        train(self, task, nn.ModuleList([*modules, self.fc]).parameters(), objective, plan)

    def fit_descriptors(self, task: Task, descriptors: dict[int, Descriptor]) -> None:
        blocks = list(descriptors)
        self.recent_errors = self.recent_errors.new_empty(0, len(blocks))

        def objective(batch: Batch) -> Step:
            means = self.token_means(batch, blocks)
            errors = torch.stack([descriptors[block](means[block]) for block in blocks])  # [blocks, B]
            recent = torch.cat([self.recent_errors, batch.shard.all_gather(errors.T)])
            self.recent_errors = recent[-self.settings.buffer_size :]
            return Step(errors.mean(1).sum())

        log.info(f"Task {task.index}, descriptors of blocks {blocks}")
        plan = self.settings.plan(self.settings.rd_epoch, self.settings.rd_lr)
        train(self, task, nn.ModuleList(descriptors.values()).parameters(), objective, plan)
        for block, errors in zip(blocks, self.recent_errors.T.contiguous(), strict=True):
            descriptors[block].record(errors)

    @torch.no_grad()
    def token_means(self, batch: Batch, blocks: list[int]) -> dict[int, Tensor]:
        """What the descriptors of the blocks see, [B, D] each, from a pass that ends at the deepest."""
        means = {}

        def watch(block: int, h: Tensor) -> Tensor:
            means[block] = h.float().mean(1)
            return self.mixtures[block](h)

        hooks = self.hooks | {block: Hook(branch=partial(watch, block), mixes_tokens=True) for block in blocks}
        self.backbone.blocks(self.backbone.tokens(batch.images), hooks, stop=max(blocks) + 1, class_only=True)
        return means

    def embed(self, batch: Batch, segments: Sequence[int]) -> Tensor:
        return self.backbone(batch.images, self.hooks)[:, None]

    def scores(self, features: Tensor) -> Tensor:
        return self.fc(features[:, 0])
