"""A guard's file: its tensors as safetensors, and all else as JSON in that file's header.

Loading builds only detectors that are already imported, and runs nothing from the file. Nor does
the file hold a user's code: after a change to how their class scores, they must fit a new guard.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from oodlib import models
from oodlib._utils import cache, hardware
from oodlib.detectors import Detector
from oodlib.detectors.gaussians import Gaussians
from oodlib.guarding import format1
from oodlib.guarding.embedding_adapter import EmbeddingAdapter
from oodlib.guarding.identity import Identity
from oodlib.guarding.image_adapter import ImageAdapter, uncrop
from oodlib.guarding.pipeline import Adapter
from oodlib.guarding.tensor_adapter import TensorAdapter
from oodlib.models.wrapper import linear_head

#: A file names the detectors' classes and fitted attributes. To rename one, raise this number and
#: migrate older files in :func:`read`.
FORMAT_VERSION = 2


def to_bytes(state: dict[str, Any]) -> bytes:
    """Return the file that :func:`read` gives this state from."""
    tensors: cache.Tensors = {}
    record = {"format_version": FORMAT_VERSION, "state": _encode(state, tensors)}
    with tempfile.TemporaryDirectory() as folder:
        cache.write(path := Path(folder, "guard"), tensors, guard=json.dumps(record))
        return path.read_bytes()


def read(path: Path) -> dict[str, Any]:
    """Return a guard's state, in today's format."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no guard file {path}.")
    try:
        tensors, notes = cache.read(path)
    except ValueError as error:
        raise ValueError(f"Cannot open a guard: {error}") from error
    if "guard" not in notes:
        raise ValueError(f"{path} holds tensors, but no guard.")
    record = json.loads(notes["guard"])
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer oodlib. Upgrade to open it.")
    state = _decode(record["state"], tensors)
    return format1.migrate(state) if record["format_version"] == 1 else state


def adapter_state(adapter: Adapter) -> dict[str, Any]:
    """Return all of an adapter but its model. Of a named one, that is the name and the head."""
    if not isinstance(adapter, TensorAdapter):
        return {"kind": "embeddings", **vars(adapter)}
    state = {"identity": vars(adapter.identity), "options": adapter.options, "build": adapter.build}
    if not isinstance(adapter, ImageAdapter):
        return {"kind": "tensors", **state}
    layer = adapter.model.head
    head = [layer.weight, layer.bias] if isinstance(layer, nn.Linear) else None
    named = {"name": adapter.model.source, "head": head, "whole": adapter.whole}
    return {"kind": "images", **state, **named}


def adapter_of(state: dict[str, Any], model: Any) -> Adapter:
    """Undo :func:`adapter_state`, for the same model only. ``model`` may be its name."""
    if (kind := state.pop("kind")) == "embeddings":
        if model is not None:
            raise ValueError("This guard reads embeddings, so it takes no model.")
        return EmbeddingAdapter(**state)
    if kind == "tensors" and model is None:
        raise ValueError(
            "This guard was saved from Python, and needs the model that it was fitted on: "
            "Guard.load(path, model)."
        )
    if not isinstance(model, nn.Module):
        # A mapping could name code to run, so a file's name is always taken as text.
        model = _named(str(state["name"] if model is None else model), state["build"])
        if kind == "images":
            model.head = linear_head(*state["head"]) if state["head"] else nn.Identity()
            if state["whole"]:
                uncrop(model)
        hardware.place(model)
    options = state["options"]
    identity = Identity(**state["identity"]).check_same(model, options.get("output"))
    if kind == "images":
        return ImageAdapter(model, identity, options, state["build"], state["whole"])
    return TensorAdapter(model, identity, options, state["build"])


def _named(name: str, build: str | None) -> models.Pretrained:
    try:
        return format1.load_model(name, build) if build else models.load(name)
    except OSError as error:
        advice = "If it has moved, say where: --model NAME, or Guard.load(path, NAME)."
        raise OSError(f"{error}\n{advice}") from error


def _subclasses(base: type) -> list[type]:
    """List them in the order in which they were defined, so a cell's latest class comes last."""
    children: list[type] = base.__subclasses__()
    return [base, *(kind for child in children for kind in _subclasses(child))]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("oodlib.")


def _class(name: str, module: str | None) -> type:
    """Find a class among those that exist. Only a user's class is stored with its module."""
    alike = [kind for kind in (Gaussians, *_subclasses(Detector)) if kind.__name__ == name]
    found = [kind for kind in alike if (None if _is_ours(kind) else kind.__module__) == module]
    # A script's class has no module to be known by, and the first release stored none.
    others = [kind for kind in alike if not _is_ours(kind) and module in (None, "__main__")]
    if not found and len({kind.__module__ for kind in others}) != 1:
        path = f"{'MODULE' if module in (None, '__main__') else module}:{name}"
        raise ValueError(
            f"This guard uses the detector {path!r}, and a guard's file imports nothing. Import "
            "that class first or, on the command line, name it with --detector."
        )
    return (found or others)[-1]


def _encode(value: Any, tensors: cache.Tensors) -> Any:
    if isinstance(value, torch.Tensor):
        tensors[name := str(len(tensors))] = value.clone()
        return {"tensor": name}
    if isinstance(value, Detector | Gaussians):
        home = {} if _is_ours(type(value)) else {"module": type(value).__module__}
        return {"class": type(value).__name__, **home, **_encode(vars(value), tensors)}
    if isinstance(value, np.generic):
        return _encode(value.item(), tensors)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _encode(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {"fields": {name: _encode(item, tensors) for name, item in value.items()}}
    if isinstance(value, dict) and all(isinstance(name, int | np.integer) for name in value):
        return {"items": _encode(list(value.items()), tensors)}
    if isinstance(value, list | tuple):
        return [_encode(item, tensors) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"A guard cannot store a {type(value).__name__}: keep fitted state in tensors or arrays."
    )


def _decode(value: Any, tensors: cache.Tensors) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if "array" in value:
        return _decode(value["array"], tensors).numpy()
    if "items" in value:
        return dict(_decode(value["items"], tensors))
    fields = {name: _decode(item, tensors) for name, item in value["fields"].items()}
    if "class" not in value:
        return fields
    made: Any = object.__new__(_class(value["class"], value.get("module")))
    vars(made).update(fields)
    return made
