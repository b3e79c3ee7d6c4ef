"""Judge a pool as a whole: set its copies aside, screen the rest, and group what is flagged."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from oodlib import screening
from oodlib.activations import Activations
from oodlib.detectors import Detector
from oodlib.guarding import messages
from oodlib.guarding.known import Known, above_all

#: A group has at least so many members, and parts join if their mean cosine is above the second.
SMALLEST_GROUP, LEAST_COSINE = 4, 0.3
LEAST_TO_LEARN = screening.FIRST_CALIBRATE + screening.LEAST_CALIBRATION
#: Groups are found among the most unusual images, since memory grows as the square of their count.
MOST_CLUSTERED = 3000


@dataclass(frozen=True, eq=False)
class Pool:
    """The scores of a pool's different new inputs, and those to compare them with.

    A copy is no fresh draw: sixty of one ordinary image would look like a crowd of outliers.

    Attributes:
        found: The activations of all the inputs.
        place: For each of them, its row in ``scores``, or -1 for a copy of a known input.
        known: The known activations, if the guard has any to learn from.
        known_count: How many known inputs there are. Only some of them calibrate.
        notes: What a user must know to read the verdicts.
    """

    found: Activations
    place: np.ndarray
    calibration_scores: np.ndarray
    scores: np.ndarray
    known: Activations | None
    known_count: int
    noun: str
    notes: list[str]

    @classmethod
    def of(cls, found: Activations, detector: Detector, kept: Known, noun: str) -> "Pool":
        """Learn from a pool, whose activations carry ids."""
        scores = detector.score(replace(found, ids=None))
        seen = torch.cat([detector.seen_, *([kept.rows.ids] if kept.rows else [])])
        new = ~torch.isin(found.ids, seen).numpy()
        ids, first = np.unique(found.ids.numpy()[new], return_index=True)
        if not len(ids):
            raise ValueError(f"These are all copies of the guard's known {noun}: give new ones.")
        rows, place = np.flatnonzero(new)[first], np.searchsorted(ids, found.ids.numpy())
        notes = [] if kept.rows else [f"{messages.NO_KNOWN}. Fit it again to learn from a batch."]
        if old := int((~new).sum()):
            notes += [f"Copies of known {noun} are accepted and left out: {old:,} here."]
        if twins := int(new.sum()) - len(ids):
            notes += [f"Copies within the batch count once and share a verdict: {twins:,} here."]
        known, count = None, len(kept.scores)
        usual, learnt = kept.scores.numpy(), scores[rows].numpy()
        if kept.rows.features is not None:
            known = kept.rows[-count:]
            alike = found.with_rows({name: found.rows()[name] for name in known.rows()})
            usual, learnt = screening.rescore(known, alike[rows], usual, learnt)
        off_scale = kept.off_scale(found)[rows] != 0
        learnt = above_all(torch.tensor(learnt), off_scale, torch.tensor(usual)).numpy()
        return cls(found, np.where(new, place, -1), usual, learnt, known, count, noun, notes)

    def drift(self) -> float:
        """Return the p-value for "these are drawn as the known inputs are"."""
        return screening.drift_of_scores(self.calibration_scores, self.scores)

    def verdicts(self, rate: float, classes: list[str]) -> pd.DataFrame:
        """Return a row for each input."""
        columns = screening.discoveries(self.calibration_scores, self.scores, rate)._asdict()
        of_a_copy = {"score": np.nan, "p_value": 1.0, "flagged": False}
        table = pd.DataFrame(
            {k: np.append(columns[k], v)[self.place] for k, v in of_a_copy.items()}
        )
        predictions, names = messages.predictions(self.found, classes)
        table.insert(0, "prediction", predictions)
        ranked = np.lexsort((self.place, -table.score))[: table.flagged.sum()]
        table["group"] = pd.Series(self._groups(ranked), ranked, "Int64").replace(0, pd.NA)
        count = len(self.calibration_scores)
        table["message"] = [
            messages.screened(None if row < 0 else p, count, flag, rate, name, self.noun)
            for row, p, flag, name in zip(
                self.place, table.p_value, table.flagged, names, strict=True
            )
        ]
        return table

    def shortage(self, rate: float) -> tuple[int, str]:
        """Return how many inputs must stand out together for any to be flagged, and say so."""
        size, noun = len(self.scores), self.noun
        counts = np.arange(1, size + 1)
        least = 1 + int((1 / (len(self.calibration_scores) + 1) > rate * counts / size).sum())

        def needed(outliers: int) -> str:
            return f"{screening.least_known(size, outliers, rate, self.known is not None):,}"

        limit = f"nothing is flagged unless {least:,} of these {size:,} stand out together"
        goals = {size: "anything", max(size // 10, 1): f"{size // 10:,} together", 1: "a lone one"}
        advice = ", and ".join(f"{needed(k)} to flag {goals[k]}" for k in goals if k < least)
        return least, (
            f"With {self.known_count:,} known {noun}, at this false discovery rate, "
            f"{'nothing can be flagged' if least > size else limit}. "
            f"Known {noun} needed: {advice}."
        )

    def unlearnt(self) -> list[str]:
        """Say so if there were too few known inputs to learn from the pool."""
        if self.known is None or self.known_count >= LEAST_TO_LEARN:
            return []
        return [
            f"Nothing was learnt from the batch: that takes {LEAST_TO_LEARN} known {self.noun}."
        ]

    def _groups(self, rows: np.ndarray) -> np.ndarray:
        """Number the groups of look-alikes among these rows from 1, largest first. 0 is none."""
        from sklearn.cluster import AgglomerativeClustering

        if len(rows) < SMALLEST_GROUP or self.found.features is None:
            return np.zeros(len(rows), int)
        usual, images = (
            replace(screening.essentials(part), logits=None)
            for part in (self.known or self.found, self.found[rows])
        )
        points = screening.embed(usual, images)
        top = points[:MOST_CLUSTERED]
        labels = AgglomerativeClustering(
            None, metric="precomputed", linkage="average", distance_threshold=1 - LEAST_COSINE
        ).fit_predict(1 - top @ top.T)
        sizes = (
            pd.Series(labels).value_counts(sort=False).sort_values(ascending=False, kind="stable")
        )
        kept = sizes.index[sizes >= SMALLEST_GROUP]
        # A row's product with a group's mean is its mean cosine with the members.
        means = [top[labels == label].mean(0) for label in kept]
        rest = points[MOST_CLUSTERED:]
        cosines = [np.full(len(rest), LEAST_COSINE), *(rest @ mean for mean in means)]
        return np.r_[kept.get_indexer(labels) + 1, np.argmax(cosines, 0)]
