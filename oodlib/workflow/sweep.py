"""Run a study once for each combination of some parameters' values."""

import itertools
import json
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oodlib._utils import project, writing
from oodlib._utils.names import check_name
from oodlib.workflow import execution, parameters


def plan(
    study: str,
    profile: str,
    changes: ChainMap[str, Any],
    swept: Sequence[tuple[str, str]],
    output: Path | None = None,
    force: bool = False,
) -> dict[Path, ChainMap[str, Any]]:
    """Return each run's folder and changes, once all their values and folders are checked.

    ``swept`` has each parameter's name with its list of values, as YAML.
    """
    usual = parameters.defaults(study)
    grid: dict[str, list[Any]] = {}
    for name, text in swept:
        check_name("parameter to sweep", name, [n for n in usual if n != "output_dir"])
        if name in grid:
            raise ValueError(f"{name} is swept twice. Give all its values in one list.")
        grid[name] = parameters.parse_sweep(name, text, usual[name])
    home = project.run_folder(output or changes.get("output_dir"), "sweeps", study)
    runs = {}
    for combination in itertools.product(*grid.values()):
        point = dict(zip(grid, combination, strict=True))
        folder = home / _folder_name(point)
        runs[folder] = changes.new_child(point)
        execution.prepare(study, profile, runs[folder], folder, force)
    return runs


def _folder_name(point: Mapping[str, Any]) -> str:
    """Spell the values, with a digest after them unless that spelling is exact on any system."""
    exact = ",".join(f"{name}={json.dumps(v, default=str)}" for name, v in point.items())
    if re.fullmatch(r"[a-z0-9_=,.-]{1,80}", plain := exact.replace('"', "")):
        return plain
    words = re.sub(r"[^\w=.-]+", "_", plain).replace("=_", "=")[:70].strip("_")
    return f"{words}-{writing.checksum(exact.encode())[:6]}"
