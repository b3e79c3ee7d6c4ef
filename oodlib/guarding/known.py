"""What a guard keeps of its known inputs."""

import math
from dataclasses import dataclass, replace

import torch

from oodlib.activations import Activations
from oodlib.detectors import Detector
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
    """

    scores: torch.Tensor
    rows: Activations
    left_out: bool
    lengths: tuple[float, float]

    @classmethod
    def of(
        cls,
        detector: Detector,
        train: Activations,
        held: Activations,
        scores: torch.Tensor,
        confidence: float | None,
    ) -> "Known":
        """Keep what is needed of the two parts, which must carry ids."""
        own = Activations(
            features=held.features, logits=held.logits, blocks=held.blocks, ids=held.ids
        )[fitting.distinct(held)]
        # These come without logits: a head that was fitted on them knows them too well.
        both = fitting.neighbours(detector, train, own, confidence)
        known = cls(scores, own if both is None else both, both is not None, (math.inf, 0))
        return known.widened(train).widened(held)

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
