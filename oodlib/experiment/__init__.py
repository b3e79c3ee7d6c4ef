"""The protocol that the studies share: trials, scoreboards and a run's record."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oodlib.experiment.recording import Run
    from oodlib.experiment.scoreboard import Scoreboard
    from oodlib.experiment.trials import Setup, Trial

__all__ = ["Run", "Scoreboard", "Setup", "Trial"]

_HOMES = {"Run": "recording", "Scoreboard": "scoreboard", "Setup": "trials", "Trial": "trials"}


def __getattr__(name: str) -> object:
    # Importing on first use keeps torch out of the book's chapters, which read claims.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
