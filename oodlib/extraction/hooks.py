"""Run a model once, and record its blocks, its features and its logits on the way."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from oodlib._utils import hardware
from oodlib._utils.names import check_name
from oodlib.extraction import blocks as pooling
from oodlib.extraction import heads
from oodlib.extraction.batches import MASK, Inputs, other_mask, takes

# Models can share layers, and their modes and torch's settings belong to the whole process. So
# threads take turns, a batch at a time.
_TURN = threading.RLock()
_PADDED = (
    "may hold padding, and {!r} could mark that with 0 or with 1. "
    f"Add an {MASK} to the batch, with 0 at the padding"
)


@contextmanager
def hooked(
    model: nn.Module,
    blocks: Sequence[str] | None = (),
    features: str | None = None,
    output: str | None = None,
    energies: bool = True,
    strict: bool = False,
) -> Iterator[Callable[[Inputs], dict[str, Any]]]:
    """Hook into a model, and yield a differentiable function from inputs to named outputs.

    If ``strict``, that refuses to guess what the model returns, or to average what may be padding.
    """
    output = output or getattr(model, "oodlib_output", None)
    features = features or getattr(model, "oodlib_features", None)
    blocks = getattr(model, "oodlib_blocks", None) if blocks is None else blocks
    if output not in (None, heads.FORMAT_1):
        check_name("kind of output", output, ["logits", "features"])
    with _TURN, ExitStack() as undo:
        if next(model.parameters(), torch.empty(0)).is_cuda:
            undo.enter_context(hardware.full_precision())
        recorder = _Recorder(model, blocks, features, output, energies, strict)
        for name, module in recorder.watched.items():
            undo.enter_context(module.register_forward_hook(partial(recorder.record, name)))
        for module in recorder.modules.values():
            if isinstance(module, nn.DataParallel):  # its copies would run in other threads
                undo.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = []
        if "torch._dynamo" in sys.modules:  # compiled code would pass the hooks by
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if any(module.training for module in recorder.modules.values()):
            for module in recorder.modules.values():
                undo.callback(setattr, module, "training", module.training)
            undo.callback(model.train, model.training)  # a model may do more there than set flags
            model.eval()
        yield recorder.read


class _Recorder:
    """Runs a model, and keeps what the ``watched`` modules return in this thread."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[str] | None,
        features: str | None,
        output: Any,
        energies: bool,
        strict: bool,
    ) -> None:
        self.model, self.features, self.output, self.energies = model, features, output, energies
        self.modules = {_uncompiled(name): module for name, module in model.named_modules()}
        self.blocks = pooling.find(self.modules) if blocks is None else list(blocks)
        self.named = [*(blocks or ()), *([] if features is None else [features])]
        for name in self.named:
            check_name("module", _uncompiled(name), self.modules)
        self.watched = {name: self.modules[_uncompiled(name)] for name in self.blocks + self.named}
        self.thread, self.strict = threading.get_ident(), strict

    def read(self, inputs: Inputs) -> dict[str, Any]:
        weights = chain(self.model.parameters(), self.model.buffers())
        like = next((t for t in weights if t.is_floating_point()), torch.empty(0))
        given = {
            name: tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
            for name, tensor in (inputs if isinstance(inputs, dict) else {"": inputs}).items()
        }
        first = next(iter(given.values()))
        self.count, self.mask = len(first), given.get(MASK)
        self.other_mask = other_mask(given)
        self.padded: set[str] = set()
        if self.mask is not None and not takes(self.model, MASK):
            del given[MASK]  # it still keeps the padding out of the averages
        self.aspect = first.shape[2] / first.shape[3] if first.ndim == 4 else 1.0
        self.seen: dict[str, torch.Tensor] = {}
        self.calls: Counter[str] = Counter()
        self.trace = heads.Trace(given.values())
        with self.trace:
            returned = self.model(**given) if isinstance(inputs, dict) else self.model(first)
        self._check_calls()
        found = heads.interpret(self.trace, *self._result(returned), self.strict)
        named = self.seen.get("features")
        if named is not None and "weight" in found and not named.equal(found["features"]):
            found = {"logits": found["logits"]}  # the head does not read those features
        halves = (torch.float16, torch.bfloat16)
        return {k: v.float() if v.dtype in halves else v for k, v in (found | self.seen).items()}

    def record(self, name: str, module: nn.Module, _: object, returned: Any) -> None:
        if threading.get_ident() != self.thread:
            return
        self.calls[name] += 1
        with torch._C.DisableTorchFunction():  # the trace is of the model's operations alone
            if isinstance(returned, Mapping):
                returned = list(returned.values())
            parts = returned if isinstance(returned, tuple | list) else [returned]
            tensors = (t for t in parts if isinstance(t, torch.Tensor) and t.ndim > 1)
            if (output := next((t for t in tensors if len(t) == self.count), None)) is None:
                return
            if self.other_mask and output.ndim == 3 and name not in self.named:
                self.padded.add(name)
                return
            pooled = pooling.average(module, output, self.aspect, self._tokens(output))
            if name == self.features:
                self.seen["features"] = pooled
            if name in self.blocks:
                self.seen[f"blocks/{name}"] = pooled
            if name in self.blocks and self.energies:
                self.seen[f"block_energies/{name}"] = pooling.energy(output, self._tokens(output))

    def _tokens(self, output: torch.Tensor) -> torch.Tensor | None:
        """Return which positions of a sequence are not padding, if the batch says."""
        if self.other_mask and output.ndim == 3 and self.strict:
            raise ValueError(f"The average of a sequence {_PADDED.format(self.other_mask)}.")
        if self.mask is None or output.ndim != 3:
            return None
        if output.shape[:2] != self.mask.shape:
            raise ValueError(
                f"An attention mask of {tuple(self.mask.shape)} does not fit an output of "
                f"{tuple(output.shape)}. Name other blocks, or none: blocks=[]."
            )
        return self.mask.bool()

    def _check_calls(self) -> None:
        """Refuse a named module that did not give one output. Leave out a block that we chose."""
        left_out = {}
        for name in self.watched:
            if not (calls := self.calls[name]):
                fault = "never ran, or was called as .forward(x), which no hook sees"
            elif calls > 1:
                fault = f"ran {calls} times in one pass, so its output is ambiguous"
            elif name in self.padded:
                fault = _PADDED.format(self.other_mask)
            elif ("features" if name == self.features else f"blocks/{name}") not in self.seen:
                fault = "must return a tensor with a row for each input"
            else:
                continue
            if name not in self.named:
                left_out[name] = fault
                self.seen.pop(f"blocks/{name}", None)
                self.seen.pop(f"block_energies/{name}", None)
            elif self.output != heads.FORMAT_1:
                raise ValueError(f"The module {name!r} {fault}. Name another one.")
        for name, fault in list(left_out.items())[:1]:
            message = f"{len(left_out)} of the model's blocks are left out: {name!r} {fault}."
            warnings.warn(f"{message} To choose others, pass blocks=[...].", stacklevel=2)

    def _result(self, returned: Any) -> tuple[torch.Tensor, str | None]:
        """Return the model's output as ``(inputs, width)``, and what it is if that is known."""
        kind, fields = self.output, returned if isinstance(returned, Mapping) else {}
        for name in ("logits", "pooler_output", "last_hidden_state"):
            if (value := fields.get(name, getattr(returned, name, None))) is not None:
                returned, kind = value, kind if name == "logits" else "features"
                break
        if not kind and _is_scripted_classifier(self.model):
            kind = "logits"
        if isinstance(returned, torch.Tensor):
            if kind == "features" and returned.ndim > 2:
                mask = self._tokens(returned)
                returned = pooling.average(self.model, returned, self.aspect, mask)
            # A model that ends in squeeze() loses an axis for one logit, and one for one image.
            width = returned.shape[1] if returned.ndim > 1 else returned.numel() // self.count
            if returned.numel() == self.count * width:
                return returned.reshape(self.count, width), kind
        got = tuple(returned.shape) if hasattr(returned, "shape") else type(returned).__name__
        raise ValueError(
            f"The model must return one (inputs, classes) tensor, or an object with .logits, not "
            f"{got}. For an encoder's map, pass output='features'."
        )


def _is_scripted_classifier(model: nn.Module) -> bool:
    """TorchScript hides its operations from a trace, but its graph shows the last one."""
    if not isinstance(model, torch.jit.ScriptModule):
        return False
    graph = model.inlined_graph  # its nodes live only as long as it does
    return bool(next(graph.outputs()).node().kind() == "aten::linear")


def _uncompiled(name: str) -> str:
    """Take out of a module's name the wrapper that ``torch.compile`` adds."""
    return name.replace("_orig_mod.", "").removesuffix("_orig_mod").rstrip(".")
