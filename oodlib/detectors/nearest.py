"""A detector for any number of images, whose threshold needs none set aside."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from oodlib.activations import Activations
from oodlib.detectors.base import Detector
from oodlib.detectors.distance import KNN
from oodlib.detectors.linalg import CHUNK, l2_normalise, product

#: Both were chosen on Imagenette's training images and the tuning parts of its OOD sets, and
#: checked on two small networks. They are fixed: a value that followed the data would void the
#: promise of :meth:`NearestNeighbour.leave_one_out`.
RIDGE, BLOCK_POWER = 0.03, 0.25


@dataclass(eq=False)
class BlockLeverages(Detector):
    """A column for each block: the ridge leverage of its output among the training images'."""

    needs = ("blocks",)

    def _fit(self, train: Activations) -> None:
        self.whitenings_ = {}
        for name, block in train.blocks.items():
            moment = RIDGE * torch.eye(block.shape[1] + 1, dtype=torch.float64)
            for rows in map(_with_intercept, block.split(CHUNK)):
                moment += product(rows.T, rows)
            self.whitenings_[name] = torch.linalg.cholesky(moment).inverse().T

    def _score(self, test: Activations) -> torch.Tensor:
        whitened = (
            product(_with_intercept(test.blocks[name]), whitening)
            for name, whitening in self.whitenings_.items()
        )
        return torch.stack([rows.square().sum(1) for rows in whitened], 1)


@dataclass(eq=False)
class NearestNeighbour(Detector):
    r"""Distance :math:`d` to the nearest training image, weighted by the blocks:
    :math:`d \, h^{1/4}`. Higher is more OOD.

    :math:`d` is :class:`~oodlib.detectors.distance.KNN`'s score at :math:`k = 1`. :math:`h` is the
    geometric mean over blocks of the leverage :math:`x^\top (X^\top X + 0.03 I)^{-1} x`, or 1 if
    there are no blocks. :math:`x` is a block's output at length 1, with a 1 appended, and :math:`X`
    has those of the training images. Leverage is a Mahalanobis distance that keeps the directions
    in which no training image varies. It needs no labels.
    """

    needs = ("features",)

    def leave_one_out(self, fitted: Activations) -> torch.Tensor:
        """Score each of some training images as if it had been left out of the fit.

        A further training image can only lower a score. So these are at least the scores of full
        conformal prediction, which adds the image under test, and a threshold set on them keeps
        its false-alarm rate on average.
        """
        second = KNN(k=2)._fit_silently(Activations(features=self.nearest_.bank_))
        scores = second.score(Activations(features=fitted.features))
        if self.leverages_ is None:
            return scores
        inside = self.leverages_.score(Activations(blocks=fitted.blocks))
        return scores * _weight(inside / (1 - inside))  # by the Sherman-Morrison formula

    def _fit(self, train: Activations) -> None:
        self.nearest_ = KNN(k=1)._fit_silently(Activations(features=train.features))
        self.warnings_ += self.nearest_.warnings_
        blocks = Activations(blocks=train.blocks)
        self.leverages_ = BlockLeverages().fit(blocks) if train.blocks else None

    def _score(self, test: Activations) -> torch.Tensor:
        scores = self.nearest_.score(test)
        return scores if self.leverages_ is None else scores * _weight(self.leverages_.score(test))


def _with_intercept(block: torch.Tensor) -> torch.Tensor:
    return pad(l2_normalise(block.double()), (0, 1), value=1)


def _weight(leverages: torch.Tensor) -> torch.Tensor:
    return (BLOCK_POWER * leverages.log().mean(1)).exp()
