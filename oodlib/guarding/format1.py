"""Open what the releases up to format 1 stored. Nothing else knows that they differed."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oodlib.extraction.heads import FORMAT_1
from oodlib.guarding.tensor_adapter import options_for
from oodlib.models import Pretrained, pretrained

#: The two ways in which those releases made a model of a name.
FIRST, SECOND = "first release", "second release"
_LAYERS = nn.Linear, nn.Conv2d
_AFFINE = (*_LAYERS, nn.BatchNorm1d, nn.Dropout, nn.Identity)  # in evaluation mode


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state of format 2 that gives the same verdicts."""
    old, source = state["guard"], state.get("model")
    adapter: dict[str, Any] = {"kind": "embeddings", **old["identity"]}
    if "weights" in old["identity"]:
        options = options_for(old["detector"]) | {"output": FORMAT_1} | old["layers"]
        build = FIRST if options["output"] == FORMAT_1 else SECOND
        adapter = {"kind": "tensors", "identity": old["identity"], "options": options}
        adapter["build"] = build
    if source:
        head = None if source["weight"] is None else [source["weight"], source["bias"]]
        build = FIRST if source.get("legacy", True) else SECOND
        adapter |= {"kind": "images", "name": source["name"], "head": head, "build": build}
        adapter["whole"] = False
    known = {
        "scores": old["held_out"],
        "rows": old.get("known") or {},
        "left_out": old.get("left_out", False),
        "lengths": [0, math.inf],
        "firsts": None,
        "predictions": None,
    }
    kept = {name: old[name] for name in ("detector", "false_alarm_rate", "confidence", "classes")}
    return kept | {"adapter": adapter, "known": known, "album": {"rows": {}}}


def load_model(name: str, build: str) -> Pretrained:
    """Build a timm model with the features that an earlier release read of it.

    The first antialiased DINOv2's position embeddings, and read what timm pools. The second read
    the inputs of all the classifier's parts, side by side.
    """
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if name.startswith("local-dir:") or (folder.is_dir() and folder.name != name):
        name = f"local-dir:{folder.resolve()}"
    model = pretrained.load(name, legacy=True) if build == FIRST else _second(name)
    model.source = name
    return model


def _second(name: str) -> Pretrained:
    preprocessing, body = pretrained.build(name)
    if parts := list(_affine_parts(head := body.get_classifier())):
        places, read = {module: place for place, module in body.named_modules()}, _Inputs()
        for part in parts:
            body.set_submodule(places[part], read)
        body.register_forward_hook(read.joined)
    linear = head if isinstance(head, nn.Linear) else nn.Identity()
    return Pretrained(preprocessing, body, linear).eval()


class _Inputs(nn.Module):
    """Stands in for each part of a classifier, and keeps the different tensors that they get."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[int, torch.Tensor] = {}

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        self.kept[id(features)] = features
        return features[:, :1]

    def joined(self, *_: Any) -> torch.Tensor:
        kept, self.kept = self.kept, {}
        return torch.cat([features.flatten(1) for features in kept.values()], 1)


def _affine_parts(classifier: Any) -> Iterator[nn.Module]:
    """Yield each part of what timm calls the classifier. Of an MLP, only the last layer counts."""
    if isinstance(classifier, tuple | nn.ModuleList):
        for part in classifier:
            yield from _affine_parts(part)
        return
    leaves = [module for module in classifier.modules() if not list(module.children())]
    if layers := [leaf for leaf in leaves if isinstance(leaf, _LAYERS)]:
        yield classifier if all(isinstance(leaf, _AFFINE) for leaf in leaves) else layers[-1]
