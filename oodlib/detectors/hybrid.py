"""A detector that joins a distance between features with a confidence from logits."""

from dataclasses import dataclass

import torch

from oodlib.activations import Activations
from oodlib.detectors.base import Detector
from oodlib.detectors.gaussians import Gaussians
from oodlib.detectors.linalg import CHUNK
from oodlib.detectors.logits import neg_log_msp


@dataclass(eq=False)
class HybridAdd(Detector):
    r"""The Mahalanobis score plus :math:`1 - \max_c p_c`, each standardised. Higher is more OOD.

    Li et al., 2025. Taking the means and standard deviations from held-out ID images is our choice.
    """

    needs, fit_needs = ("features", "logits"), ("labels",)

    def _fit(self, train: Activations) -> None:
        self.classes_ = Gaussians.fit(train.features, train.labels)

    def _calibrate(self, calibration: Activations) -> None:
        parts = torch.cat([self._raw_scores(chunk) for chunk in calibration.chunks(CHUNK)])
        self.mean_, self.spread_ = parts.mean(0), parts.std(0, correction=0)
        if not self.spread_.all():
            raise ValueError("HybridAdd needs calibration images whose scores differ.")

    def _raw_scores(self, test: Activations) -> torch.Tensor:
        others = -(-neg_log_msp(test.logits)).expm1()
        return torch.stack([self.classes_.nearest(test.features), others], 1)

    def _score(self, test: Activations) -> torch.Tensor:
        return ((self._raw_scores(test) - self.mean_) / self.spread_).sum(1)
