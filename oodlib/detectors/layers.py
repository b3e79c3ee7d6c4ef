"""Detectors that score every block of a network, and pool those scores into one."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from oodlib._utils.names import check_name
from oodlib.activations import Activations
from oodlib.calibration import surprise
from oodlib.detectors.base import Detector
from oodlib.detectors.gaussians import Gaussians
from oodlib.detectors.linalg import CHUNK
from oodlib.detectors.logits import energy
from oodlib.detectors.probes import fit_probe, fit_ridge

READINGS = ("probe", "shared", "raw")
POOLINGS = ("mean", "max", "fisher")


def standardise(scores: torch.Tensor, held_out: torch.Tensor) -> torch.Tensor:
    """Express each column in standard deviations from the mean of its held-out ID scores."""
    return (scores - held_out.mean(0)) / held_out.std(0)


def pool(
    scores: torch.Tensor, held_out: torch.Tensor, pooling: str, two_sided: bool = True
) -> torch.Tensor:
    r"""Turn ``(images, blocks)`` scores into one an image, on the scale of held-out ID scores.

    ``"mean"`` and ``"max"`` pool standardised scores. ``"fisher"`` is :math:`-2 \sum_b \log p_b`,
    and only it can be ``two_sided``. Blocks are not independent, so that sum is a score and does
    not follow Fisher's chi-squared law.
    """
    check_name("pooling", pooling, POOLINGS)
    if pooling == "fisher":
        return 2 * surprise(scores, held_out, two_sided).sum(1)
    standard = standardise(scores, held_out)
    return standard.mean(1) if pooling == "mean" else standard.amax(1)


@dataclass(eq=False, kw_only=True)
class Layered(Detector):
    """Scores each block, and pools the scores. A subclass implements ``_by_block``.

    After fitting, ``blocks_`` names the blocks and ``held_out_`` holds the ``(images, blocks)``
    scores of the held-out ID images.
    """

    #: Whether a low score at a block is as suspect as a high one.
    two_sided: ClassVar[bool] = False
    pooling: str = "fisher"

    def by_block(self, test: Activations) -> torch.Tensor:
        """Return the ``(images, blocks)`` scores, before any standardising or pooling."""
        self._check_ready(test)
        return torch.cat([self._block_scores(chunk) for chunk in test.chunks(CHUNK)])

    def _by_block(self, block: str, test: Activations) -> torch.Tensor:
        raise NotImplementedError

    def _check_settings(self) -> None:
        check_name("pooling", self.pooling, POOLINGS)

    def _fit(self, train: Activations) -> None:
        self.blocks_ = list(getattr(train, self.needs[0]))

    def _calibrate(self, calibration: Activations) -> None:
        self.held_out_ = torch.cat(
            [self._block_scores(chunk) for chunk in calibration.chunks(CHUNK)]
        )
        for block, scores in zip(self.blocks_, self.held_out_.T, strict=True):
            if scores.min() == scores.max():
                raise ValueError(
                    f"All {len(scores)} held-out images get the same score at the block {block!r}, "
                    "so it cannot be standardised. Give more images, or leave that block out."
                )

    def _block_scores(self, test: Activations) -> torch.Tensor:
        if set(found := getattr(test, self.needs[0])) != set(self.blocks_):
            raise ValueError(
                f"{type(self).__name__} was fitted on the blocks {self.blocks_}, not {list(found)}."
            )
        return torch.stack([self._by_block(block, test) for block in self.blocks_], 1)

    def _score(self, test: Activations) -> torch.Tensor:
        return pool(self._block_scores(test), self.held_out_, self.pooling, self.two_sided)


@dataclass(eq=False)
class LayerEnergy(Layered):
    r"""The energy :math:`-\log \sum_i e^{z_i}` at every block, pooled. Higher is more OOD.

    ``reading`` says what :math:`z` is. With ``"probe"`` it is the logits of a linear probe on the
    block's average over positions, as at the early exits of Lin et al., 2021. With ``"shared"`` it
    is the logits of the classifier's own head on that average, after a ridge map to the final
    features if the widths differ. With ``"raw"`` it is the block's activations themselves
    (Guglielmo and Masana, 2025). ``pooling`` is ``"mean"``, ``"max"`` or ``"fisher"``. OOD images
    can have the lower energy at an early block, so Fisher's p-values are two-sided.

    Fitting holds a float32 copy of one block, or with ``"shared"`` the logits in float64.
    """

    two_sided = True
    reading: str = "probe"

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("block_energies",) if self.reading == "raw" else ("blocks",)

    @property
    def fit_needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return {"probe": ("labels",), "shared": ("features",), "raw": ()}[self.reading]

    def _check_settings(self) -> None:
        super()._check_settings()
        check_name("reading", self.reading, READINGS)

    def _fit(self, train: Activations) -> None:
        super()._fit(train)
        if self.reading == "probe":
            self.heads_ = {k: fit_probe(v, train.labels) for k, v in train.blocks.items()}
        elif self.reading == "shared":
            weight, bias = train.head()
            # A ridge map is linear in its targets: mapping to the features and then applying the
            # head is the same as mapping to the logits.
            logits = torch.cat([f.double() @ weight.T + bias for f in train.features.split(CHUNK)])
            self.heads_ = {
                k: (weight, bias) if v.shape == train.features.shape else fit_ridge(v, logits)
                for k, v in train.blocks.items()
            }

    def _by_block(self, block: str, test: Activations) -> torch.Tensor:
        if self.reading == "raw":
            return test.block_energies[block].double()
        weight, bias = self.heads_[block]
        return energy(test.blocks[block].double() @ weight.T + bias)


@dataclass(eq=False)
class LayerMahalanobis(Layered):
    """The Mahalanobis score of every block's average over positions, pooled. Higher is more OOD.

    Lee et al., 2018, weigh the blocks by a regression on OOD data. Here ``pooling`` (``"mean"``,
    ``"max"`` or ``"fisher"``, with one-sided p-values) needs ID data only.
    """

    needs, fit_needs = ("blocks",), ("labels",)

    def _fit(self, train: Activations) -> None:
        super()._fit(train)
        self.classes_ = {k: Gaussians.fit(v, train.labels) for k, v in train.blocks.items()}

    def _by_block(self, block: str, test: Activations) -> torch.Tensor:
        return self.classes_[block].nearest(test.blocks[block])
