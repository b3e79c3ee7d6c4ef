"""Detectors that read the order of the logits, which tends to recur within a class."""

import math
from dataclasses import dataclass, field

import torch

from oodlib.activations import Activations
from oodlib.detectors import degeneracy, rankings
from oodlib.detectors.base import Detector


@dataclass(eq=False)
class ExCeL(Detector):
    r"""The largest logit, plus a reward for each class that stands at one of its usual ranks.

    Karunanayake et al., 2023. The score is :math:`-a \sum_{j > 0} L_{\rho_j, j} - (1 - a) \max z`,
    where :math:`\rho` is the image's ranking and :math:`a` is ``alpha``. Higher is more OOD.

    :math:`L` coarsens the predicted class's rank probability matrix :math:`P`. In units of
    :math:`1 / C`, it is ``reward`` where :math:`P` is above ``frequent``, 1 where it is above 1,
    −1 where it is above 0, and minus ``reward`` where it is 0. It takes :math:`C^3 / 4` bytes.
    """

    needs = ("logits",)
    needs_level = True
    fit_needs = ("labels",)
    alpha: float = 0.8
    reward: float = 10.0
    frequent: float = 5.0

    def _check_settings(self) -> None:
        self._expect("alpha", 0 <= self.alpha <= 1, "from 0 to 1")
        self._expect("reward", self.reward > 0, "positive")
        self._expect("frequent", self.frequent >= 1, "at least 1")

    def _fit(self, train: Activations) -> None:
        classes = train.logits.shape[1]
        edges = torch.tensor([0, 1, self.frequent], dtype=torch.float64) / classes
        # A level takes two bits, so the tables of four predicted classes share their bytes.
        self.levels_ = torch.zeros((classes + 3) // 4, classes, classes, dtype=torch.uint8)
        for label, rows in enumerate(rankings.correct_rows(train.logits, train.labels)):
            levels = torch.bucketize(rankings.probabilities(train.logits[rows]), edges)
            self.levels_[label // 4] |= levels.byte() << 2 * (label % 4)
        # With fewer images, a class that stands at a rank once is already frequent there.
        least = max(2, math.ceil(classes / self.frequent))
        self.warnings_ += degeneracy.thin_classes(train, least)

    def _score(self, test: Activations) -> torch.Tensor:
        classes = test.logits.shape[1]
        order = rankings.observed(test.logits)
        packed = self.levels_[order[:, :1] // 4, order[:, 1:], torch.arange(1, classes)]
        levels = (packed >> 2 * (order[:, :1] % 4)) & 3
        values = torch.tensor([-self.reward, -1, 1, self.reward], dtype=torch.float64)
        usual = values[levels].sum(1) / classes
        return -self.alpha * usual - (1 - self.alpha) * test.logits.double().amax(1)


@dataclass(eq=False)
class RankOODScore(Detector):
    r"""RankOOD's score with equal weights: the mean of :math:`-\log \operatorname{softmax}(u)_i`.

    Denipitiyage et al., 2025, re-implemented from a description. Higher is more OOD. Here
    :math:`u_i = z_{\pi_i} / \gamma^{r_i} - R_i`, where :math:`\pi` is the predicted class's
    canonical ranking and :math:`r_i` counts the ranks from :math:`i` on that hold another class.

    The reference :math:`R_i` is the 95th percentile of :math:`z_{\pi_i}` over the class's correct
    training images that have at least its median number of ranks right. A class with no correct
    image takes the mean of the other references. The median and the default ``gamma`` are our
    choices. The paper retrains the network first (:class:`~oodlib.training.ListMLE`), and fits a
    weight to each of the :meth:`terms`. It divides the logits as they are, so the penalty depends
    on their level. It is unreliable with many classes.

    Attributes:
        top: How many of the first ranks to read.
        bottom: How many of the last ranks to read.
        gamma: The penalty for each wrong rank. 1 turns it off.
        signed: Multiply negative logits by the penalty, since dividing raises them.
        canonical: A list of classes for each class. By default it is found from ``train``.
    """

    needs = ("logits",)
    fit_needs = ("labels",)
    top: int = 10
    bottom: int = 10
    gamma: float = 1.1
    signed: bool = False
    canonical: list[list[int]] | None = field(default=None, repr=False)

    def terms(self, test: Activations) -> torch.Tensor:
        """Return ``-log softmax(u)``, with a row for each image and a column for each rank."""
        self._check_ready(test)
        return self._terms(test.logits)

    def _check_settings(self) -> None:
        self._expect("top", self.top >= 1, "at least 1")
        self._expect("bottom", self.bottom >= 0, "at least 0")
        self._expect("top", self.top + self.bottom >= 2, "at least 2 when bottom is 0")
        self._expect("gamma", self.gamma >= 1, "at least 1")

    def _fit(self, train: Activations) -> None:
        classes = train.logits.shape[1]
        self.ranks_ = rankings.ends(classes, self.top, self.bottom)
        if self.canonical is None:
            self.canonical_ = rankings.canonical(train.logits, train.labels, self.ranks_)
        else:
            self.canonical_ = torch.tensor(self.canonical)
        if self.canonical_.shape != (classes, len(self.ranks_)):
            raise ValueError(
                f"canonical must be (classes, ranks read) = {classes, len(self.ranks_)}, "
                f"not {tuple(self.canonical_.shape)}."
            )
        references = torch.full(self.canonical_.shape, torch.nan, dtype=torch.float64)
        for label, rows in enumerate(rankings.correct_rows(train.logits, train.labels)):
            if len(rows):
                listed, wrong = self._compare(train.logits[rows])
                orderly = wrong.sum(1) <= wrong.sum(1).median()
                references[label] = listed[orderly].quantile(0.95, dim=0)
        self.references_ = references.where(references.isfinite(), references.nanmean(0))
        self.warnings_ += degeneracy.thin_classes(train, 2)

    def _compare(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits in canonical order, and which ranks hold another class."""
        expected = self.canonical_[logits.argmax(1)]
        wrong = rankings.observed(logits)[:, self.ranks_] != expected
        return logits.double().gather(1, expected), wrong

    def _terms(self, logits: torch.Tensor) -> torch.Tensor:
        listed, wrong = self._compare(logits)
        penalty = self.gamma ** wrong.double().flip(1).cumsum(1).flip(1)
        penalised = torch.where((listed < 0) & self.signed, listed * penalty, listed / penalty)
        return -(penalised - self.references_[logits.argmax(1)]).log_softmax(1)

    def _score(self, test: Activations) -> torch.Tensor:
        return self._terms(test.logits).mean(1)
