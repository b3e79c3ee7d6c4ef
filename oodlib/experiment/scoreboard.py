"""The scoreboard on which a study enters its detectors, trial by trial."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from oodlib import detectors
from oodlib.activations import Activations
from oodlib.detectors import Detector
from oodlib.experiment.trials import Trial
from oodlib.score_table import ScoreTable, image_labels


class Scoreboard(ScoreTable):
    """Collects the scores of many detectors, pairs and seeds, and says who beats whom.

    .. code-block:: python

        board = Scoreboard()
        for trial in setup.trials({"digits": ["letters"]}, seeds=[0, 1]):
            for name in ["msp", "knn"]:
                board.evaluate(trial, name)
        board.summary()
        board.compare([("knn", "msp")])

    Each entry has the labels ``id``, ``ood``, ``detector`` and ``seed``, and any others that a
    study adds. A 95% interval is for the *mean* AUROC of a group of entries, and covers both the
    test images and the seeds. An image that several entries share counts as one draw.
    """

    def evaluate(
        self, trial: Trial, name: str, detector: Detector | None = None, **labels: Any
    ) -> Detector:
        """Fit a detector on a trial, enter it on each of the trial's pairs, and return it.

        Args:
            trial: The model, with its ID and OOD images.
            name: The entries' label ``detector``.
            detector: By default, ``detectors.create(name)``.
            labels: Further labels of the entries, as in ``data="low"``.
        """
        fitted = (detector or detectors.create(name)).fit(trial.train, trial.calibration)
        labels.setdefault("sees", fitted.sees)
        self.record(trial, name, lambda test: trial.score(fitted, test), **labels)
        return fitted

    def record(
        self,
        trial: Trial,
        name: str,
        score: Callable[[Activations], Any],
        oods: Sequence[str] | None = None,
        **labels: Any,
    ) -> None:
        """Enter any scoring function on a trial's pairs.

        Args:
            trial: The model, with its ID and OOD images.
            name: The entries' label ``detector``.
            score: Takes activations, and gives a score for each image. Higher is more OOD.
            oods: The OOD sets to score. By default, all of the trial's.
            labels: Further labels of the entries, and ``sees`` as for :meth:`add`.
        """
        known = score(trial.test)
        labels = {"id": trial.id, "seed": trial.seed, "accuracy": trial.accuracy, **labels}
        for ood in trial.ood_data if oods is None else oods:
            ids = np.concatenate([trial.test.ids, trial.ood[ood].ids])
            classes = image_labels(trial.test, trial.ood[ood])
            self.add(known, score(trial.ood[ood]), ids, classes, ood=ood, detector=name, **labels)


def origin(table: pd.DataFrame) -> ScoreTable | None:
    """Return the scoreboard that a table was made from, if pandas has handed the note on."""
    return getattr(table.attrs.get("scoreboard"), "board", None)
