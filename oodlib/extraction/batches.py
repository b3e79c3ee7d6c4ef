"""Take batches apart, and gather the rows that come out of them."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn
from torch.utils import data

#: One tensor, or a model's keyword arguments.
Inputs = torch.Tensor | dict[str, torch.Tensor]
#: The entry of a batch that is 0 where a sequence is padded.
MASK = "attention_mask"
_LABELS = ("labels", "label", "targets", "target", "y")


@runtime_checkable
class Images(Protocol):
    """A set of images that batches itself and has an id for each, as an ``ImageSet`` does."""

    @property
    def images(self) -> torch.Tensor: ...
    @property
    def ids(self) -> torch.Tensor: ...
    def batches(self, size: int) -> Iterator[Any]: ...


def in_order(loader: Any) -> Any:
    """Undo a ``DataLoader``'s ``shuffle`` and ``drop_last``, so that row i is of input i.

    A loader with an iteration or a batch sampler of its own cannot be built again. It is returned
    as it is, unless it drops inputs.
    """
    if not isinstance(loader, data.DataLoader):
        return loader
    batcher: Any = loader.batch_sampler
    order = sampler = getattr(batcher, "sampler", loader.sampler)
    if isinstance(sampler, data.SubsetRandomSampler):
        order = sampler.indices
    elif isinstance(sampler, data.RandomSampler) and len(sampler) == len(sampler.data_source):
        order = range(len(sampler))
    drops = getattr(batcher, "drop_last", False)
    plain = batcher is None or type(batcher) is data.BatchSampler
    plain &= type(loader).__iter__ is data.DataLoader.__iter__
    if drops and not plain:
        raise ValueError("This loader drops its last inputs. Give one with drop_last=False.")
    if not plain or (order is sampler and not drops):
        return loader
    kept = "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"
    return data.DataLoader(
        loader.dataset,
        None if batcher is None else batcher.batch_size,
        sampler=None if isinstance(loader.dataset, data.IterableDataset) else order,
        **{name: getattr(loader, name) for name in kept},
    )


def unpack(batch: Any, model: nn.Module | None = None, strict: bool = False) -> tuple[Any, Any]:
    """Return a batch's inputs, and its labels or ``None``.

    Of a dictionary, the inputs are the entries that the model's ``forward`` names, or else its
    one tensor. An attention mask always stays with them. If ``strict``, a mask of another name
    that would be dropped is an error.
    """
    inputs, labels, *_ = (*batch, None, None) if isinstance(batch, tuple | list) else (batch, None)
    if isinstance(inputs, Mapping):
        if labels is None:
            labels = next((inputs[name] for name in _LABELS if name in inputs), None)
        arguments = _arguments(inputs, model)
        kept = arguments if isinstance(arguments, dict) else {}
        if strict and (name := other_mask(inputs)) and not other_mask(kept):
            raise ValueError(
                f"The model does not take the batch's {name!r}. If that marks padding, call it "
                f"{MASK}, with 0 at the padding. Otherwise leave it out of the batch."
            )
        return arguments, _of_classes(labels)
    if not isinstance(inputs, torch.Tensor | np.ndarray):
        raise TypeError(
            "A batch must be a tensor, (tensor, labels) or a dictionary of tensors, not "
            f"{type(inputs).__name__}."
        )
    inputs = _tensor(inputs)
    tokens = inputs.ndim == 2 and inputs.shape[1] > 1 and not inputs.is_floating_point()
    if tokens and getattr(labels, "shape", None) == inputs.shape:
        raise ValueError(
            "A batch has a second input, such as a mask, in the place of its labels. For a model "
            "with several inputs, make each batch a dictionary."
        )
    return inputs, _of_classes(labels)


def other_mask(batch: Mapping[str, Any]) -> str | None:
    """Name what may stand in for an attention mask. No name says whether 0 or 1 is its padding."""
    masks = [k for k, v in batch.items() if "mask" in str(k) and getattr(v, "ndim", 0) == 2]
    return masks[0] if masks and MASK not in masks else None


def _of_classes(labels: Any) -> Any:
    """Pass over targets that cannot be classes, such as maps and boxes."""
    return None if isinstance(labels, Mapping) or getattr(labels, "ndim", 0) > 2 else labels


def first_rows(inputs: Inputs) -> Any:
    """Copy two inputs of a batch, or one of two. An argument that has no row for each is whole."""
    if not isinstance(inputs, dict):
        return inputs[: 2 if len(inputs) > 2 else 1].clone()
    rows = next(iter(inputs.values())).shape[:1]
    return {k: first_rows(v) if v.shape[:1] == rows else v for k, v in inputs.items()}


def _tensor(values: torch.Tensor | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.copy()) if isinstance(values, np.ndarray) else values


def _arguments(batch: Mapping[str, Any], model: nn.Module | None) -> Inputs:
    arrays = {k: v for k, v in batch.items() if isinstance(v, torch.Tensor | np.ndarray)}
    tensors = {name: _tensor(array) for name, array in arrays.items() if name not in _LABELS}
    if not tensors:
        raise TypeError(
            f"None of {list(batch)} is a tensor of inputs. A tokenizer needs return_tensors='pt'."
        )
    parameters = _parameters(model)
    names = list(parameters)
    wide = {name: tensor for name, tensor in tensors.items() if tensor.ndim > 1}
    mask = {MASK: wide.pop(MASK)} if MASK in wide else {}
    if named := {name: tensors[name] for name in names if name in tensors and name not in mask}:
        return named[names[0]] if list(named | mask) == names[:1] else named | mask
    if len(wide) == 1 and not mask:
        return next(iter(wide.values()))
    kinds = {parameter.kind.name for parameter in parameters.values()}
    if wide and "VAR_KEYWORD" in kinds and kinds <= {"VAR_POSITIONAL", "VAR_KEYWORD"}:
        return wide | mask  # a wrapper that passes everything on
    if len(wide) == 1 and len(others := [name for name in names if name != MASK]) == 1:
        return dict(zip(others, wide.values(), strict=True)) | mask
    raise TypeError(
        f"Which of {list(batch)} is the input? The model takes {names}. Name the batch's tensors "
        "as it does, or yield (inputs, labels)."
    )


def takes(model: nn.Module, name: str) -> bool:
    """Tell whether a model can be given a keyword argument."""
    parameters = _parameters(model)
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _parameters(model: nn.Module | None) -> Mapping[str, inspect.Parameter]:
    forward = getattr(getattr(model, "_orig_mod", model), "forward", lambda: None)
    return inspect.signature(forward).parameters


@dataclass
class Buffer:
    """Rows gathered batch by batch. A bytearray grows in place, where joining tensors copies."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    raw: bytearray = field(default_factory=bytearray)
    count: int = 0

    def add(self, rows: torch.Tensor) -> None:
        if (rows.dtype, rows.shape[1:]) != (self.dtype, self.shape):
            raise ValueError(
                f"Batches must agree, but one gave {self.name} of {self.dtype} "
                f"{tuple(self.shape)} and another of {rows.dtype} {tuple(rows.shape[1:])}."
            )
        flat = torch.empty(rows.numel(), dtype=self.dtype).copy_(rows.flatten())  # on the CPU
        self.raw += flat.view(torch.uint8).numpy().data
        self.count += len(rows)

    def tensor(self) -> torch.Tensor:
        if not self.raw:
            return torch.empty(self.count, *self.shape, dtype=self.dtype)
        whole = torch.frombuffer(self.raw, dtype=self.dtype).view(self.count, *self.shape)
        # Small buffers land at any alignment, which can change the last bit of a product.
        return whole.clone() if len(self.raw) < 2**26 else whole
