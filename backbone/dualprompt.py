"""DualPrompt's prompts (Wang et al., ECCV 2022): one that all images share, and a pool from which each takes one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcsoinn.backbone.vit import Hook
from hcsoinn.utils.classifiers.ncm import cosines


def _uniform(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1))


def _hooks(blocks: list[int], prompts: Tensor) -> dict[int, Hook]:
    """prompts [B, blocks, {K, V}, length, D]"""
    return {block: Hook(prefix=(rows[:, 0], rows[:, 1])) for block, rows in zip(blocks, prompts.unbind(1), strict=True)}


class GeneralPrompt(nn.Module):
    """The G-prompt: the same prefixes for every image and task."""

    def __init__(self, blocks: list[int], length: int, width: int) -> None:
        super().__init__()
        self.blocks = blocks
        self.prompt = _uniform(len(blocks), 2, length, width)

    def forward(self, batch_size: int) -> dict[int, Hook]:
        return _hooks(self.blocks, self.prompt.expand(batch_size, *self.prompt.shape))


class ExpertPool(nn.Module):
    """The E-prompts. A slot is a prompt and its key, both parameters of their own, so that old slots can stay put."""

    def __init__(self, blocks: list[int], length: int, width: int) -> None:
        super().__init__()
        self.blocks = blocks
        self.shape = (len(blocks), 2, length, width)
        self.prompts = nn.ParameterList()
        self.keys = nn.ParameterList()

    def grow(self) -> None:
        """A new slot starts with a copy of the last one's prompt, and a random key."""
        self.prompts.append(nn.Parameter(self.prompts[-1].detach().clone()) if self.prompts else _uniform(*self.shape))
        self.keys.append(_uniform(self.shape[-1]))

    def forward(self, query: Tensor, slot: int | None = None, vote: bool = False) -> tuple[dict[int, Hook], Tensor]:
        """query [B, D] → each image's prefixes, and the cosine [B] between its query and their key.

        An image takes `slot` if given, or else the slot of its closest key; with `vote`, the batch's commonest choice.
        """
        similarity = cosines(query, torch.stack(list(self.keys)))  # [B, slots]
        chosen = similarity.argmax(1) if slot is None else torch.full(query.shape[:1], slot, device=query.device)
        if vote:
            chosen = F.one_hot(chosen, len(self.keys)).sum(0).argmax().expand_as(chosen)
        # A product and not a look-up, whose gradient would add up in no fixed order.
        choice = F.one_hot(chosen, len(self.keys)).to(query.dtype)
        prompts = torch.tensordot(choice, torch.stack(list(self.prompts)), dims=1)
        return _hooks(self.blocks, prompts), (choice * similarity).sum(1)
