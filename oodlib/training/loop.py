"""The one training loop. What it minimises is an objective, passed in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm

from oodlib._utils import cache, hardware
from oodlib.data import ImageSet
from oodlib.training.recipe import Recipe


@dataclass(frozen=True)
class Batch:
    """What an objective gets at each step: augmented images from 0 to 1, and their labels."""

    images: torch.Tensor
    labels: torch.Tensor
    recipe: Recipe
    generator: torch.Generator

    def draw(self, other: ImageSet, count: int) -> torch.Tensor:
        """Return ``count`` random images of another set, augmented like this batch."""
        rows = torch.randint(len(other), (count,), generator=self.generator)
        return self.recipe.augment(other.images[rows], self.generator).to(self.images.device) / 255


#: Returns a batch's loss, or yields one for each update that the batch should cause.
Objective = Callable[[nn.Module, Batch], torch.Tensor | Iterator[torch.Tensor]]


def run(
    model: nn.Module, data: ImageSet, recipe: Recipe, objective: Objective, seed: int, state: Path
) -> None:
    """Train ``model`` in place. ``state`` is saved after each epoch, and resumed if it exists."""
    device = hardware.device()
    model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    hooks = [_keep_ordinary_layout(layer) for layer in model.modules() if _is_narrow(layer)]
    optimizer = torch.optim.SGD(
        model.parameters(), momentum=0.9, nesterov=True, weight_decay=recipe.weight_decay
    )
    generator = torch.Generator().manual_seed(seed)
    done = _resume(state, model, optimizer, generator)
    steps = max(1, len(data) // recipe.batch_size)
    label = f"training on {data.name}, seed {seed}"
    epochs = tqdm(range(done, recipe.epochs), label, recipe.epochs, initial=done, unit="epoch")
    for epoch in epochs:
        order = torch.randperm(len(data), generator=generator)
        total = torch.zeros((), device=device)
        for step, rows in enumerate(order.split(recipe.batch_size)[:steps]):
            progress = (epoch + (step + 0.5) / steps) / recipe.epochs
            optimizer.param_groups[0]["lr"] = recipe.rate(progress)
            images = recipe.augment(data.images[rows], generator).to(device) / 255
            batch = Batch(images, data.labels[rows].to(device), recipe, generator)
            for loss in _in_training_precision(_losses(objective, model, batch)):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
        if not total.isfinite():
            raise FloatingPointError(f"The loss diverged while {label}. Lower the learning rate.")
        epochs.set_postfix(loss=f"{total.item() / steps:.3f}", refresh=False)
        _save(state, model, optimizer, generator, epoch + 1)
    for hook in hooks:
        hook.remove()
    model.eval()


def _is_narrow(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Whether this is a strided 1x1 convolution of under 8 input channels.

    On AVX2 processors, torch 2.14 corrupts memory in its backward pass if it is channels-last.
    """
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.weight.shape[1] < 8


def _keep_ordinary_layout(layer: nn.Conv2d) -> RemovableHandle:
    """torch picks channels-last if either the weight or the input is."""
    layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)
    return layer.register_forward_pre_hook(
        lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format)
    )


def _losses(objective: Objective, model: nn.Module, batch: Batch) -> Iterator[torch.Tensor]:
    """Yield what an objective returns or yields, which must be at least one loss."""
    given, count = objective(model, batch), 0
    for loss in given if isinstance(given, Iterator) else [given]:
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            what = f"a tensor of {tuple(loss.shape)}" if torch.is_tensor(loss) else repr(loss)
            raise TypeError(
                "An objective must return or yield a loss: a tensor of one number, computed from "
                f"the model with its gradient. This one gave {what}."
            )
        count += 1
        yield loss.reshape(())
    if not count:
        raise ValueError("The objective gave no loss, so nothing would be trained.")


def _in_training_precision(losses: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Run each forward pass under autocast, and leave it before the weights change."""
    kind, reduced = hardware.device().type, hardware.training_precision() == "bfloat16"
    while True:
        # Any thread can clear autocast's cache, which would change how a gradient is rounded.
        with torch.autocast(kind, torch.bfloat16, enabled=reduced, cache_enabled=False):
            loss = next(losses, None)
        if loss is None:
            return
        yield loss


def _save(
    path: Path, model: nn.Module, optimizer: torch.optim.SGD, generator: torch.Generator, done: int
) -> None:
    momentum = {
        f"momentum/{name}": optimizer.state[parameter]["momentum_buffer"]
        for name, parameter in model.named_parameters()
        if parameter in optimizer.state
    }
    tensors = {**model.state_dict(), **momentum, "generator/": generator.get_state()}
    cache.write(path, tensors, epochs=str(done))


def _resume(
    path: Path, model: nn.Module, optimizer: torch.optim.SGD, generator: torch.Generator
) -> int:
    """Restore what :func:`_save` stored, and return the number of epochs already done."""
    if not (found := cache.lookup(path)):
        return 0
    tensors, notes = found
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    generator.set_state(tensors["generator/"])
    for name, parameter in model.named_parameters():
        if (momentum := tensors.get(f"momentum/{name}")) is not None:
            optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(
                momentum
            )
    return int(notes["epochs"])
