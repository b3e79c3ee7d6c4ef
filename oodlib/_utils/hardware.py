"""The one place that chooses a device and a precision."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

log = logging.getLogger(__name__)
Model = TypeVar("Model", bound=nn.Module)


def device() -> torch.device:
    """Return the device named by ``OODLIB_DEVICE``, else a GPU that works, else the CPU."""
    return torch.device(os.environ.get("OODLIB_DEVICE") or _best())


@functools.cache
def _best() -> str:
    """Try each GPU. torch calls one available even if it was built with no kernels for it."""
    for kind, present in [("cuda", torch.cuda.is_available), ("mps", torch.mps.is_available)]:
        if present():
            try:
                torch.testing.assert_close(_gradient(kind), _gradient("cpu"), rtol=0.05, atol=0.05)
            except (RuntimeError, AssertionError) as error:
                log.warning("The %s GPU is not used, as torch cannot run on it: %s", kind, error)
            else:
                return kind
    return "cpu"


@torch.inference_mode(False)
@torch.enable_grad()
def _gradient(kind: str) -> torch.Tensor:
    """Go forwards and backwards through the kinds of layer that our networks have."""
    images = torch.arange(96.0).sin().view(2, 3, 4, 4).to(kind).requires_grad_()
    kernel = torch.arange(216.0).cos().view(8, 3, 3, 3).to(kind)
    maps = nn.functional.interpolate(images, 8, mode="bicubic", antialias=True)
    maps = nn.functional.conv2d(maps.contiguous(memory_format=torch.channels_last), kernel)
    maps = nn.functional.batch_norm(maps, None, None, training=True)
    gradient = torch.autograd.grad(maps.sigmoid().square().sum(), images)[0].cpu()
    return gradient / gradient.abs().max()


def place(model: Model) -> Model:
    """Move a model to the device. One in float64 stays off Apple's GPU, which has no such type."""
    kinds = {tensor.dtype for tensor in [*model.parameters(), *model.buffers()]}
    return model.to("cpu" if torch.float64 in kinds and device().type == "mps" else device())


def training_precision() -> str:
    """Return ``"bfloat16"`` where the processor has it natively, else ``"float32"``.

    Only training uses it. With 8 bits of precision, scores would tie and rankings would change.
    """
    kind = device().type
    if kind == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = kind == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if native else "float32"


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 as float32, where cuDNN's default is TF32, with 11 bits of precision.

    The settings belong to the process, so threads must take turns with this. Meanwhile torch
    refuses to read its older ``allow_tf32`` flags, which are left alone: the two must not be mixed.
    """
    every: Any = torch.backends
    cudnn, mkldnn = every.cudnn, every.mkldnn
    # Parents come first, so that a setting that only inherits is not touched, and still inherits.
    levels = every, cudnn, cudnn.conv, cudnn.rnn, every.cuda.matmul, mkldnn.conv, mkldnn.matmul
    with ExitStack() as restore:
        for level in levels:
            if level.fp32_precision != "ieee":
                restore.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield


def describe() -> str:
    """Name the processor that :func:`device` stands for."""
    if device().type == "cuda":
        return torch.cuda.get_device_name(device())
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    if device().type == "mps":
        return f"{name} GPU"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
