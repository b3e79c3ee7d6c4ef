"""Work out what a model returned, from its last operations, and check that against the values."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from oodlib.activations import are_probabilities, two_classes

#: How a guard of format 1 read its model. Its threshold holds only for that reading.
FORMAT_1 = "format 1"
#: Operations that can make a score for each class, and those that only a hidden layer ends in.
_SCORING = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "mm", "addmm", "einsum", "cdist"}
_SCORING |= {"cosine_similarity"}
_HIDDEN = {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu", "selu", "gelu", "silu"}
_HIDDEN |= {"mish", "hardswish", "tanh", "layer_norm", "group_norm", "rms_norm", "normalize"}
_HIDDEN |= {"lstm", "gru", "embedding"}
_SQUASHES = {"softmax", "log_softmax", "sigmoid", "log_sigmoid"}
Reading = dict[str, Tensor]


class _Layer(NamedTuple):
    """One call of a linear layer or a 1x1 convolution."""

    given: Tensor
    made: Tensor
    weight: Tensor
    bias: Tensor | None

    def head(self) -> Reading:
        return {"weight": self.weight.flatten(1)} | (
            {} if self.bias is None else {"bias": self.bias}
        )


class Trace(TorchFunctionMode):
    """Notes the last operations of a forward pass, in this thread, whoever calls them.

    Attributes:
        layers: The last few linear layers that gave one row an image.
        last: The last operation that could score classes, if that was a linear layer.
        compared: What that operation compared with the weights, if it was of another kind, such
            as a cosine or a distance.
        ending: What came last: ``"scores"``, a ``"sum"`` of two, or a ``"hidden"`` layer.
        channels: The sizes that could be that hidden layer's width.
        squash: The input and the output of a softmax or sigmoid that followed.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.from_inputs = set(map(id, inputs))  # as opposed to tensors made of weights alone
        self.compared: Tensor | None = None
        self.layers: deque[_Layer] = deque(maxlen=8)
        self.last: _Layer | None = None
        self.ending: str | None = None
        self.channels: set[int] = set()
        self.squash: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        made = result[0] if name in ("lstm", "gru") else result
        varying = self._follow([*args, *(kwargs or {}).values()], result)
        if name in _SCORING:
            self.ending, self.squash, self.last, self.compared = "scores", None, None, None
            if name == "linear" or name.startswith("conv"):
                self._note_layer(name, made, *args, **(kwargs or {}))
            elif len(varying) == 1:
                self.compared = varying[0]
        elif name in _SQUASHES and args:
            self.squash = args[0], made
        elif name in _HIDDEN or (name in ("add", "iadd") and _alike(made, *args)):
            summed = name not in _HIDDEN and made.ndim == 2  # of two heads, or a shortcut
            self.ending = "sum" if summed else "hidden"
            self.channels = {*made.shape[1:2], *made.shape[-1:]}
        elif name == "stack" and self.ending == "scores":
            self.ending = "sum"
        return result

    def _follow(self, operands: list[Any], result: Any) -> list[Tensor]:
        """Return the operands that come from the inputs, and note whether the result does."""
        varying = [tensor for tensor in _tensors(operands) if id(tensor) in self.from_inputs]
        for tensor in _tensors([result]):
            if not varying:
                self.from_inputs.discard(id(tensor))  # it may have the id of one that is gone
            elif not any(tensor is operand for operand in operands):  # as `weight.to(x)` is
                self.from_inputs.add(id(tensor))
        return varying

    def _note_layer(self, name: str, made: Tensor, /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        inputs, weight = given["input"], given["weight"]
        if name != "linear":
            if weight.shape[2:].numel() > 1 or weight.shape[1] != inputs.shape[1]:
                return  # it is wider than 1x1, or grouped
            inputs, made = inputs.movedim(1, -1), made.movedim(1, -1)
        if flat := made.shape[1:-1].numel() == 1:
            # A copy, as the next layer may work in place.
            inputs, made = (t.reshape(-1, t.shape[-1]) for t in (inputs, made.clone()))
        self.last = _Layer(inputs, made, weight, given.get("bias"))
        self.layers.extend([self.last] if flat else [])


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def interpret(trace: Trace, output: Tensor, kind: str | None, strict: bool) -> Reading:
    """Return those of the features, the logits and the head's weights that can be vouched for.

    An output that nothing explains is an error if ``strict``, and is otherwise taken for logits.
    """
    if kind == "features":
        return {"features": output}
    if kind == FORMAT_1:
        return _matching(trace.last, output) or _rescaled(trace.last, output)
    if trace.squash and (logits := _unsquashed(*trace.squash, output)) is not None:
        output, kind = logits, "logits"
    if output.shape[1] == 2 and trace.ending != "hidden" and _is_padded(output):
        output = output[:, 1:] - output[:, :1]
    hidden = not kind and trace.ending == "hidden" and _holds(output, trace.channels)
    for layer in _heads(trace, output, hidden):
        if found := _matching(layer, output):
            return _two_logits(found)
    if not kind and are_probabilities(output):  # a detector that needs more refuses these
        return {"logits": output.clamp(min=torch.finfo(output.dtype).tiny).log()}
    if not kind and are_probabilities(output.exp()):
        return {"logits": output}
    if hidden:
        return {"features": output}
    if strict and not kind and trace.ending != "scores":
        raise ValueError(
            "Does the model return logits or features? It ends in no head that can be checked. "
            "Say which: output='logits' or output='features'."
        )
    if trace.ending != "scores":
        return _two_logits({"logits": output})
    return _two_logits(_compared(trace.compared, output) | _rescaled(trace.last, output))


def _heads(trace: Trace, output: Tensor, hidden: bool) -> Iterator[_Layer | None]:
    """Yield each linear layer that may be the head, the likeliest first."""
    last = trace.last
    # A ReLU after the last layer can leave a whole batch as it was.
    layers = [layer for layer in trace.layers if not (hidden and layer is last)]
    yield last if last and last.made.ndim > 2 else None
    yield from reversed(layers)
    if last and last.made.shape == (len(output), 1) and output.shape[1] == 2:
        bias = None if last.bias is None else two_classes(last.bias, 0)
        yield _Layer(last.given, two_classes(last.made), two_classes(last.weight, 0), bias)
    alike = [layer for layer in layers if layer.made.shape == output.shape]
    for count in range(2, len(alike) + 1):  # several heads, whose mean or sum is returned
        parts = alike[-count:]
        for share in (1 / count, 1):
            if _is_close(share * torch.stack([part.made for part in parts]).sum(0), output):
                given = torch.cat([part.given for part in parts], 1)
                weight = share * torch.cat([part.weight.flatten(1) for part in parts], 1)
                biases = (share * part.bias for part in parts if part.bias is not None)
                yield _Layer(given, output, weight, sum(biases, 0 * weight[:, 0]))


def _matching(layer: _Layer | None, output: Tensor) -> Reading | None:
    """Read the model through ``layer``, if that gives its output."""
    if layer is None or (len(layer.made), layer.made.shape[-1]) != output.shape:
        return None
    if layer.made.ndim == 2:
        made = layer.made
        if made.equal(output) or _is_squashed(made, output) or _is_close(made.sigmoid(), output):
            return {"features": layer.given, "logits": made, **layer.head()}
        return None
    # The layer ran at every position. It is the head if the model returns its average, or, as
    # SqueezeNet does, the average of its positive part, which is not linear.
    pooled, positive = (t.flatten(1, -2).mean(1) for t in (layer.given, layer.made.relu()))
    for logits, weights in [(linear(pooled, **layer.head()), layer.head()), (positive, {})]:
        if _is_close(logits, output):
            return {"features": pooled, "logits": output, **weights}
        if _is_squashed(logits, output):
            return {"features": pooled, "logits": logits, **weights}
    return None


def _rescaled(layer: _Layer | None, output: Tensor) -> Reading:
    """Read a model in which more follows the head, such as a temperature."""
    if layer is not None and layer.made.shape == output.shape:
        return {"features": layer.given, "logits": output}
    return {"logits": output}


def _compared(operand: Tensor | None, output: Tensor) -> Reading:
    """Return the features of a head that is no linear layer, if it read one vector an input."""
    if operand is None or operand.ndim < 2 or len(operand) != len(output):
        return {}
    return {"features": operand.flatten(1)} if operand[0].squeeze().ndim == 1 else {}


def _unsquashed(before: Tensor, after: Tensor, output: Tensor) -> Tensor | None:
    """Return the input of a softmax or a sigmoid, if the model returned its result.

    That may be on another scale, as in per cent, or be its logarithm.
    """
    if before.numel() != output.numel():
        return None
    logits, after = before.reshape(output.shape), after.reshape(output.shape)
    scale = output.sum() / after.sum()
    rescaled = after.equal(output) or (scale > 0 and _is_close(scale * after, output))
    returned = rescaled or _is_close(after.log(), output) or _is_squashed(logits, output)
    return logits if returned else None


def _two_logits(found: Reading) -> Reading:
    if found["logits"].shape[1] != 1:
        return found
    axes = {"logits": 1, "weight": 0, "bias": 0}
    return {k: two_classes(v, axes[k]) if k in axes else v for k, v in found.items()}


def _is_padded(output: Tensor) -> bool:
    """Whether one of two columns is a zero, put there to make two logits of one."""
    return bool((output == 0).all(0).any()) and not bool((output == 1).all(0).any())


def _holds(output: Tensor, channels: set[int]) -> bool:
    """Whether the output can be a hidden layer of that many channels, pooled or flattened."""
    return any(output.shape[1] % count == 0 for count in channels if count > 1)


def _alike(*values: Any) -> bool:
    """Whether these are batches of one shape, as the result and the terms of a shortcut are."""
    tensors = [value for value in values if isinstance(value, Tensor) and value.ndim > 1]
    return len(tensors) == 3 and len({tensor.shape for tensor in tensors}) == 1


def _is_squashed(logits: Tensor, output: Tensor) -> bool:
    """Whether ``output`` is the softmax of these logits, or its logarithm."""
    return _is_close(logits.softmax(1), output) or _is_close(logits.log_softmax(1), output)


def _is_close(found: Tensor, output: Tensor) -> bool:
    room = max(2e-3, 4 * torch.finfo(output.dtype).eps) * output.abs().max()
    return bool((found - output).abs().max() <= room)
