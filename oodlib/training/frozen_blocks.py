"""Fine-tune only a network's last blocks, and run the blocks below them once for each image."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from oodlib.data import ImageSet
from oodlib.models import ResNet


class UpperBlocks(ResNet):
    """A copy of a network from the block ``start`` on. It takes what the block before returns."""

    def __init__(self, model: ResNet, start: int) -> None:
        nn.Module.__init__(self)
        self.blocks = copy.deepcopy(model.blocks[start:])
        self.head = copy.deepcopy(model.head)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.blocks(images.contiguous(memory_format=torch.channels_last)).mean((2, 3))


def freeze(model: nn.Module, blocks: int) -> tuple[ResNet, Callable[[ImageSet], ImageSet]]:
    """Cut one of our networks in two, above the stem and the first ``blocks`` blocks.

    With 0, nothing is frozen, not even the stem.

    Returns:
        The upper part, and a function that replaces each image of a set by its feature map from
        the lower part. Together they give the network's logits, and the upper part costs less to
        train. Train it without shifts or flips, which would act on the maps.
    """
    if not isinstance(model, ResNet):
        raise TypeError(f"Only our ResNet can be frozen, not {type(model).__name__}.")
    if not 0 <= blocks < len(model.blocks):
        raise ValueError(
            f"This network has {len(model.blocks)} blocks, so from 0 to {len(model.blocks) - 1} "
            f"can be frozen, not {blocks}."
        )
    if blocks == 0:
        return model, lambda images: images
    lower = copy.deepcopy(model).eval()
    lower.blocks = lower.blocks[:blocks]
    return UpperBlocks(model, blocks).eval(), partial(_maps, lower)


@torch.no_grad()
def _maps(lower: ResNet, images: ImageSet) -> ImageSet:
    """Return the last block's outputs, times 255 because an ``ImageSet`` is divided by it."""
    maps: list[torch.Tensor] = []
    with lower.blocks.register_forward_hook(lambda _, __, output: maps.append(255 * output.cpu())):
        for pixels, _ in images.batches():
            lower.features(pixels.to(lower.head.weight))
    return replace(images, images=torch.cat(maps).contiguous())
