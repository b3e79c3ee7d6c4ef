"""What a guard keeps of its known inputs."""

import math
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import one_hot

from oodlib.activations import Activations
from oodlib.detectors import Detector, sharing
from oodlib.detectors.neighbourhood import firsts_of
from oodlib.guarding import fitting

#: The least and the greatest factor by which features may lie beyond the known lengths.
MARGINS = 2, 10


@dataclass(frozen=True, eq=False)
class Known:
    """The calibration scores, and the activations that screening and further calibration need.

    Attributes:
        scores: One for each different calibration input.
        rows: Those inputs, after any training inputs. The first release kept none.
        left_out: Whether the detector was fitted on all of ``rows``, each left out of its score.
        lengths: The least and the greatest length of any known input's features.
        firsts: A mask of the calibration inputs that keeps one of each group of near copies.
        predictions: The class that the head gives each. Format 1 kept neither of these two.
    """

    scores: torch.Tensor
    rows: Activations
    left_out: bool
    lengths: tuple[float, float]
    firsts: torch.Tensor | None
    predictions: torch.Tensor | None

    @classmethod
    def of(
        cls, plan: fitting.Plan, train: Activations, held: Activations, scores: torch.Tensor
    ) -> "Known":
        """Keep what is needed of the two parts, which carry ids. ``held`` has no exact copies."""
        rows = Activations(
            features=held.features, logits=held.logits, blocks=held.blocks, ids=held.ids
        )
        # These come without logits: a head that was fitted on them knows them too well.
        both = fitting.neighbours(plan, train, held)
        rows = rows if both is None else both
        firsts = None if held.features is None else firsts_of(held)
        predictions = None if held.logits is None else held.logits.argmax(1)
        known = cls(scores, rows, both is not None, (math.inf, 0), firsts, predictions)
        return known.widened(train).widened(held)

    @sharing()
    def grown(self, new: Activations, detector: Detector, rate: float) -> tuple["Known", Detector]:
        """Add labelled calibration inputs, and return the detector to use with them."""
        guessed = None if new.logits is None else new.logits.argmax(1)
        # With just the fields of the first.
        rows = Activations.concatenate([self.rows, new])
        start, predictions = len(self.training), self.predictions
        if predictions is not None and guessed is not None:
            predictions = torch.cat([predictions, guessed])
        if self.left_out and not start:  # in the order that a new fit would have
            order = rows.ids.argsort()
            rows, predictions = rows[order], None if predictions is None else predictions[order]
        held, grouped = rows[start:], self.firsts is not None
        if predictions is not None:  # by which near copies are told from classmates
            held = replace(held, logits=one_hot(predictions).float())
        if self.left_out:
            plan = fitting.Plan(detector, rate, None)
            detector, scores = fitting.fit_and_calibrate(plan, rows[:start], held, grouped)
        else:
            scores = torch.cat([self.scores, detector.score(new)])
        firsts = firsts_of(held) if grouped else None
        grown = Known(scores, rows, self.left_out, self.lengths, firsts, predictions)
        return grown.widened(new), detector

    @property
    def training(self) -> Activations:
        """Those of ``rows`` that have no score."""
        return self.rows[: len(self.rows) - len(self.scores)]

    def widened(self, more: Activations) -> "Known":
        """Count the lengths of these features as known too."""
        if more.features is None or not len(more):
            return self
        low, high = map(float, more.features.float().norm(dim=1).aminmax())
        return replace(self, lengths=(min(low, self.lengths[0]), max(high, self.lengths[1])))

    def off_scale(self, found: Activations) -> torch.Tensor:
        """Return 1 for features that are far longer than any known, -1 for far shorter, else 0.

        Most detectors cannot see this, as they scale features to length 1 or trust large logits.
        The known range is widened by its own ratio, within :data:`MARGINS`. Only where lengths
        span many powers of ten can a known input fall outside, and that happens at most twice in
        as many inputs as are known.
        """
        if found.features is None:
            return torch.zeros(len(found), dtype=torch.long)
        (low, high), lengths = self.lengths, found.features.float().norm(dim=1)
        margin = min(max(high / low if low else math.inf, MARGINS[0]), MARGINS[1])
        return (lengths > high * margin).long() - (lengths < low / margin).long()


def above_all(scores: torch.Tensor, rows: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Raise the scores of the marked rows above all the ``others``, unless they are already."""
    top = float(others.max())
    return scores.where(~rows, scores.clamp(min=top + 1e-3 * (abs(top) or 1)))
