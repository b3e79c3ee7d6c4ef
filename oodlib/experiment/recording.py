"""A notebook's record of itself: its tables, scores and verdicts, and their provenance."""

import importlib.metadata
import json
import platform
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

import oodlib
from oodlib import results, training
from oodlib._utils import cache, hardware, project, score_file
from oodlib._utils.tables import as_csv, declaration
from oodlib.data import ImageSet
from oodlib.experiment.claims import PROTOCOL, judged
from oodlib.experiment.scoreboard import Scoreboard, origin
from oodlib.experiment.trials import Trial
from oodlib.experiment.validation import check_values
from oodlib.score_table import ScoreTable

#: What can move a result. Matplotlib's fonts draw the bundled letters.
PACKAGES = (
    *("torch", "torchvision", "numpy", "pandas", "pillow", "scikit-learn", "scipy", "matplotlib"),
    *("pyarrow", "timm", "zuko", "pytorch-ood"),
)


class Run:
    """Collects a study's tables, and writes them all when :meth:`finish` is called.

    Make it straight after the parameters cell, as ``Run("name", globals())``: the plain values
    with lower-case names are checked and recorded as its parameters. The results go to the
    parameter ``output_dir``, by default ``runs/notebook/<name>``. ``force`` lets them replace
    files there that no earlier run of the study wrote.

    A kernel's first run fixes which names are parameters, so restart the kernel after adding one.

    It also keeps the scores of each ``Scoreboard`` that made a table, or that the namespace holds.
    """

    def __init__(self, study: str, namespace: Mapping[str, Any], force: bool = False) -> None:
        # Its usual lock is a semaphore, which Python 3.14 reports as leaked when a kernel ends.
        tqdm.set_lock(threading.RLock())
        self.study = study
        self.parameters = _parameters(study, namespace)
        self._chosen, self._force = self.parameters.pop("output_dir", None), force
        self.folder = project.run_folder(self._chosen, "notebook", study)
        results.check_replaceable(self.folder, study, force=force)
        check_values(self.parameters)
        self._tables: dict[str, pd.DataFrame] = {}
        self._declared: dict[str, dict[str, Any]] = {}
        self._claims: dict[str, dict[str, Any]] = {}
        self._data: dict[str, dict[str, Any]] = {}
        self._checkpoints: dict[str, str] = {}
        self._kept: set[Path] = set()
        self._model: dict[str, str] | None = None
        self._notes: list[str] = []
        self._namespace = namespace
        self._classes: list[pd.DataFrame] = []
        self._class_names: dict[str, dict[str, Any]] = {}
        self._commit = _git_commit()
        self._started = time.monotonic()
        print(f"Networks run on {hardware.device()}: {hardware.describe()}.", file=sys.stderr)

    def used(self, trial: Trial, keep_checkpoint: bool = False) -> None:
        """Record a trial's data digests and checkpoint. A kept checkpoint can be published."""
        for part, images in vars(trial.data).items():
            self.used_images(part, images)
        for parts in trial.ood_data.values():
            for part, images in vars(parts).items():
                self.used_images(f"OOD {part}", images)
        names = self._class_names.setdefault(trial.id, {"id": trial.data.test.classes, "ood": {}})
        names["ood"] |= {ood: parts.test.classes for ood, parts in trial.ood_data.items()}
        if path := training.checkpoint(trial.model):
            self._checkpoints[path.stem] = cache.read(path)[1]["precision"]
            if keep_checkpoint:
                self._kept.add(path)
        # Where `model` is left unset, such a trial is one of the study's own published networks.
        if trial.about and self.parameters.get("model", True):
            self._model = {key: trial.about[key] for key in ("name", "digest")}
            self.note(*trial.about["notes"])

    def note(self, *notes: str) -> None:
        """Say what a reader of this run must know, and keep it. ``oodlib run`` shows it too."""
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                print(f"Note: {note}", file=sys.stderr)

    def used_images(self, part: str, images: ImageSet) -> None:
        """Record the digest of some images, and the ``part`` that they played."""
        self._classes.append(pd.DataFrame({"id": images.ids, "label": images.labels}))
        self._data[f"{part} {images.digest}"] = {
            "set": images.name,
            "part": part,
            "images": len(images),
            "digest": images.digest,
        }

    def table(
        self,
        name: str,
        table: pd.DataFrame,
        keys: Sequence[str] | None = None,
        intervals: Mapping[str, Sequence[str]] | None = None,
    ) -> pd.DataFrame:
        """Keep a tidy table (its index is not stored), and hand it back.

        ``oodlib verify`` matches rows by their keys, and judges the figures that have intervals.
        A ``Scoreboard``'s table declares both itself, also when it is filtered or sorted.

        Args:
            name: The table's file is ``<name>.csv``.
            table: The table.
            keys: The columns that say what a row is about, such as ``["id", "ood"]``.
            intervals: The columns that bound each figure, as in ``{"auroc": ("low", "high")}``.
        """
        if Path(name).name != name or name.startswith("."):
            raise ValueError(f"A table's name must be a plain file name, not {name!r}.")
        self._declared[name] = declaration(name, table, keys, intervals)
        self._tables[name] = table.copy()
        return table

    def claim(
        self,
        claim: str,
        published: str,
        measure: str,
        found: Mapping[str, Any] | str,
        caveat: str,
        *,
        source: str | None = None,
        size: float | None = None,
        conditions: Mapping[str, Any] | None = None,
        margin: float | None = None,
        toy: bool = False,
    ) -> None:
        """Keep a claim, with its verdict, for the chapter and the front page.

        Args:
            claim: What the source says, in a sentence.
            published: The source's own figure in words, with the source's name. It may be empty.
            measure: What our figure is. It is shown multiplied by 100, as points.
            found: ``difference``, ``low``, ``high`` and ``outcome``, as in a row of
                ``Scoreboard.compare``. A ``"win"`` means that the claim is reproduced. Or the
                reason why it was not tested, which takes the caveat's place.
            caveat: What differs from the source's set-up and could change this verdict.
            source: A key of the bibliography, or ``"ours"`` for a prediction of our own, which is
                held or failed.
            size: The source's figure, in the unit of ``difference``. A win of under half of it is
                only weaker.
            conditions: What must be true of the experiment, each in words and with whether it is.
                If one is false, the claim is not tested. Give an experiment's claims the same ones.
            margin: For a claim of a difference, the least that would matter, fixed before the run.
                An interval that lies within it of zero means no effect. It is at most ``size / 2``.
            toy: The data were designed to show the claim, so a win only illustrates it.
        """
        caveat, figures = (found, None) if isinstance(found, str) else (caveat, found)
        row = {"claim": claim, "published": published, "measure": measure}
        verdict = judged(figures, source, size, conditions or {}, margin, toy)
        row |= {name: verdict.pop(name) for name in ("value", "low", "high", "verdict")}
        self._claims[claim] = row | {"caveat": caveat} | verdict
        self.table("claims", self.claims, ["claim"], {"value": ("low", "high")})

    @property
    def claims(self) -> pd.DataFrame:
        """The verdicts so far."""
        return pd.DataFrame(self._claims.values())

    def finish(self) -> None:
        """Write the tables, scores and ``run.json``. An earlier run stays until all are ready."""
        with results.replacing(self.folder, self.study, self._force) as staged:
            for name, table in self._tables.items():
                (staged / f"{name}.csv").write_bytes(as_csv(table).encode())
            for kept in self._kept:
                (staged / "models").mkdir(exist_ok=True)
                shutil.copyfile(kept, staged / "models" / kept.name)
            if rows := self._scored():
                score_file.write(staged / score_file.NAME, score_file.shortened(rows))
            results.write_record(staged, self._record())
        if not self._chosen:
            print(f"Results are in {self.folder}")

    def _scored(self) -> list[score_file.Scored]:
        """A scoreboard goes by the names of its tables, and by that of its variable."""
        order = sorted(self._tables, key=lambda name: name != "metrics")
        made = {name: origin(self._tables[name]) for name in order}
        boards = {k: v for k, v in self._namespace.items() if isinstance(v, Scoreboard)}
        held = {name: board for name, board in boards.items() if board._whole is board}
        names: dict[ScoreTable, list[str]] = {}
        for name, board in [*made.items(), *held.items()]:
            if board and not name.startswith("_") and name not in names.get(board, ()):
                # The name of another scoreboard's table would mislead.
                taken = made.get(name) not in (None, board)
                names.setdefault(board, []).append(f"{name}_" if taken else name)
        labelled = pd.concat(self._classes or [pd.DataFrame(columns=["id", "label"])])
        # An image that two sets number differently has no one label.
        classes = labelled.drop_duplicates().drop_duplicates("id", keep=False).set_index("id")
        return [row for board in names for row in board.scored(names[board], classes["label"])]

    def _record(self) -> dict[str, Any]:
        saved = sum(cache.saved.values())
        return {
            "format_version": results.FORMAT_VERSION,
            "protocol": PROTOCOL,
            "study": self.study,
            "profile": "notebook",
            "changed": None,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "wall_seconds": round(time.monotonic() - self._started, 1),
            "cpu_seconds": round(time.process_time(), 1),
            "cached_cpu_seconds": None if pd.isna(saved) else round(saved, 1),
            "parameters": self.parameters,
            "seeds": self.parameters.get("seeds"),
            "git_commit": self._commit,
            "packages": _versions(),
            "processor": hardware.describe(),
            "threads": torch.get_num_threads(),
            "precision": {"training": hardware.training_precision(), "inference": "float32"},
            "tables": {name: len(table) for name, table in self._tables.items()},
            "declarations": self._declared,
            "checkpoints": self._checkpoints,
            "model": self._model,
            "notes": self._notes,
            "scores_note": "",
            "data": list(self._data.values()),
            "classes": self._class_names,
        }


def _parameters(study: str, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain values with lower-case names."""
    names = list(namespace)
    if isinstance(namespace, dict) and "__builtins__" in namespace:
        names = namespace.setdefault(f"_names_of_{study}", names)  # not those that cells make later
    plain = {}
    for name in names:
        if name[0].islower():
            with suppress(KeyError, TypeError, ValueError):
                plain[name] = json.loads(json.dumps(namespace[name], default=_for_json))
    return plain


def _for_json(value: object) -> str | list[int]:
    """In Jupyter, people also write a folder as a ``Path``, and the seeds as a ``range``."""
    if isinstance(value, Path):
        return str(value.expanduser().absolute())
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"A {type(value).__name__} is no plain value.")


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "oodlib": oodlib.__version__}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _git_commit() -> str | None:
    """Return the checked-out commit, with ``-dirty`` after it if tracked files have changed."""
    home = project.around(Path.cwd()) or project.around(Path(__file__))
    if not (home and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, check=False)
    return done.stdout.strip() or None
