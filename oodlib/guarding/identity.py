"""Tell whether a model and its inputs are those that a guard was calibrated for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from oodlib._utils import cache
from oodlib.extraction import extract
from oodlib.extraction.batches import MASK, Inputs
from oodlib.guarding.sequences import first, named

_ADVICE = "A threshold holds only for the model that it was set on: fit a new guard."


@dataclass(frozen=True, eq=False)
class Identity:
    """What a guard remembers of its model.

    Attributes:
        weights: A digest of all the weights.
        sample: One value of each weight tensor, which is quick enough to compare at every check.
        response: The output for a fixed pattern. They tell models apart that share their weights.
        shapes: The shapes that one calibration input had.
        floating: Whether the inputs were floating-point numbers.
        names: The model's arguments, if it got several. The two entries above are of the first.
        others: The shape of each further argument, and whether it was floating-point.
    """

    weights: str
    sample: torch.Tensor
    response: torch.Tensor
    shapes: list[list[int]]
    floating: bool
    names: list[str] | None = None
    others: Sequence[Any] = ()

    @classmethod
    def of(
        cls, model: nn.Module, batches: Sequence[Inputs], output: str | None = None
    ) -> "Identity":
        """Describe a model, given a batch of each shape that it gets."""
        tensors = named(batches[0])
        main, *others = tensors.values()
        draft = cls(
            weights=_digest(model),
            sample=_sample(model),
            response=torch.empty(0),
            shapes=[list(first(batch).shape[1:]) for batch in batches],
            floating=main.is_floating_point(),
            names=None if "" in tensors else list(tensors),
            others=[(list(other.shape[1:]), other.is_floating_point()) for other in others],
        )
        for batch in batches:
            draft.check_names(batch)
        return replace(draft, response=draft._respond(model, output))

    @property
    def noun(self) -> str:
        """What messages call the inputs. Token ids and padded sequences are no images."""
        pixels = self.floating or len(self.shapes[0]) > 1
        return "images" if pixels and MASK not in (self.names or ()) else "inputs"

    def check_same(self, model: nn.Module, output: str | None = None) -> "Identity":
        """Refuse any other model, and return the identity of this one."""
        if _digest(model) != self.weights:
            raise ValueError(f"This is a different model: its weights are not the same. {_ADVICE}")
        response = self._respond(model, output)
        # The tolerance leaves room for another processor's rounding.
        room = 0.01 * float(self.response.nan_to_num().abs().max())
        if response.shape != self.response.shape or not response.allclose(
            self.response, 0, room, equal_nan=True
        ):
            raise ValueError(f"This is a different model: it gives other outputs. {_ADVICE}")
        return replace(self, sample=_sample(model))

    def check_unchanged(self, model: nn.Module) -> None:
        """Refuse a model that has been trained further since."""
        if not torch.equal(_sample(model), self.sample):
            raise RuntimeError(f"The model's weights changed after the guard was fitted. {_ADVICE}")

    def check_names(self, inputs: Inputs) -> Inputs:
        """Refuse a batch that gives the model other arguments than the calibration batches did."""
        if (names := sorted(named(inputs))) != (wanted := sorted(self.names or [""])):
            was, now = (" and ".join(each) or "one tensor" for each in (wanted, names))
            raise ValueError(f"The guard was calibrated on {was}, but a batch gives {now}.")
        return inputs

    def as_batch(self, inputs: Inputs) -> Inputs:
        """Return one input or several as a batch, if they are of the kind that was calibrated."""
        self.check_names(inputs)
        alone = first(inputs).ndim == len(self.shapes[0])
        tensors = {
            name: tensor[None] if alone else tensor for name, tensor in named(inputs).items()
        }
        batch = first(tensors)
        fixed = len(self.shapes) == 1 and MASK not in tensors
        if fixed and list(batch.shape[1:]) != self.shapes[0]:
            raise ValueError(
                f"The guard was calibrated on inputs of shape {tuple(self.shapes[0])}, but got "
                f"{tuple(first(inputs).shape)}. Prepare them as the calibration {self.noun} were."
                + ("" if self.floating else f" With an {MASK}, tokens can have any length.")
            )
        if batch.is_floating_point() != self.floating:
            kind = "floating-point" if self.floating else "integer"
            raise ValueError(f"The guard was calibrated on {kind} inputs, but got {batch.dtype}.")
        if not len(batch):
            raise ValueError(f"There are no {self.noun} to check: the batch is empty.")
        return tensors if self.names else batch

    def _respond(self, model: nn.Module, output: str | None) -> torch.Tensor:
        steps = (torch.arange(math.prod(self.shapes[0])) % 251).reshape(1, *self.shapes[0])
        batch: Any = steps / 251 if self.floating else steps % 2
        if self.names:
            rest = (
                torch.ones(1, *shape, dtype=None if real else torch.long)
                for shape, real in self.others
            )
            batch = dict(zip(self.names, [batch, *rest], strict=True))
        found = extract(model, [batch], blocks=(), output=output, check=False)
        return (found.features if found.logits is None else found.logits).float()


def _digest(model: nn.Module) -> str:
    tensors = (tensor for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor))
    # The names are left out, so that a library may rename its layers.
    return cache.digest({f"{i:06}": tensor for i, tensor in enumerate(tensors)})


@torch.no_grad()
def _sample(model: nn.Module) -> torch.Tensor:
    """Take the tensors from where ``state_dict`` does, which is too slow to call at every check."""
    firsts = [
        tensor.as_strided((1,), (1,))
        for module in model.modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and tensor.numel() and name not in module._non_persistent_buffers_set
    ]
    return torch.cat(firsts).float().nan_to_num().cpu() if firsts else torch.empty(0)
