"""The studies' parameter ``model``: what it may say."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from oodlib._utils.names import check_name
from oodlib.models import published

_FACTORY_ONLY = ("arguments", "weights", "mean", "std", "channels", "features", "output")


@dataclass(frozen=True)
class ModelSpec:
    """A trained network of the user's. The manual's page "The model parameter" has each entry."""

    factory: str | None = None
    pretrained: str | None = None
    name: str | None = None
    arguments: dict[str, Any] | None = None
    weights: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    channels: int | None = None
    blocks: list[str] | None = None
    features: str | None = None
    output: str | None = None
    classes: list[str] | None = None
    probe: bool | None = None
    trained_on: list[str] | None = None

    @classmethod
    def parse(cls, value: Any) -> "ModelSpec":
        """Read a name, a folder or a mapping, and refuse what is wrong in it."""
        if isinstance(value, str | os.PathLike):
            value = {"pretrained": value}
        if not isinstance(value, Mapping):
            raise ValueError(f"model must be a name, a folder or a mapping, not {value!r}.")
        for key in value:
            check_name("entry of model", key, [entry.name for entry in fields(cls)])
        given = {key: _checked(key, item) for key, item in value.items() if item is not None}
        if ("factory" in given) == ("pretrained" in given):
            raise ValueError(
                "model needs either factory, as in 'my_module:Net', or pretrained, which is a "
                "name or a folder."
            )
        if "pretrained" in given and (extra := [key for key in _FACTORY_ONLY if key in given]):
            raise ValueError(f"model's {extra[0]} goes with factory, and not with pretrained.")
        if given.get("pretrained") in published.NETWORKS:
            given = published.entries(given.pop("pretrained")) | given
        return cls(**{"name": given.get("factory", given.get("pretrained")), **given})


#: A value of each entry's type. One value may stand for a list of one.
_EXAMPLE: dict[str, Any] = {entry.name: "" for entry in fields(ModelSpec)}
_EXAMPLE |= {"arguments": {}, "mean": [0.0], "std": [0.0], "channels": 3, "probe": True}
_EXAMPLE |= {"blocks": [""], "classes": [""], "trained_on": [""]}


def _checked(key: str, value: Any, example: Any = None) -> Any:
    example = _EXAMPLE[key] if example is None else example
    if isinstance(example, list):
        items = value if isinstance(value, list | tuple) else [value]
        return [_checked(key, item, example[0]) for item in items]
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if type(value) is int and isinstance(example, str | float):
        return type(example)(value)
    if type(value) is not type(example):
        raise ValueError(f"model's {key} must hold a {type(example).__name__}, not {value!r}.")
    return value
