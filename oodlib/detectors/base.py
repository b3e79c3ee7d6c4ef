"""What every detector shares: the checks, the chunking and the bookkeeping."""

import copy
import warnings
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import torch

from oodlib.activations import Activations, check_logits
from oodlib.detectors.copies import shared_images
from oodlib.detectors.linalg import CHUNK


class DegenerateFitWarning(UserWarning):
    """A detector keeps to its definition, but on these activations its scores may mean little."""


@dataclass(eq=False)
class Detector:
    """Gives each image a score. Higher is more OOD.

    A subclass is a dataclass of its hyperparameters. It names the fields of
    :class:`~oodlib.Activations` that it reads, and implements ``_score``, with ``_fit`` if it
    learns from the training images and ``_calibrate`` if it needs held-out ones. Fitted state
    ends in an underscore. If the fit is degenerate, it appends to the list ``warnings_`` why, and
    what to use instead.
    """

    #: The fields that scoring reads, and the further ones that fitting reads.
    needs: ClassVar[tuple[str, ...]] = ()
    fit_needs: ClassVar[tuple[str, ...]] = ()
    #: What it may see before scoring: ``"id"``, ``"outliers"`` (auxiliary) or ``"target"`` OOD.
    sees: ClassVar[str] = "id"
    #: Whether it reads how large a row's logits are, which their softmax does not tell.
    needs_level: ClassVar[bool] = False
    #: Whether it was fitted on true logits, so that probabilities would get wrong scores.
    has_logits_ = False

    def __init_subclass__(cls) -> None:
        for name in ("needs", "fit_needs"):
            if isinstance(value := vars(cls).get(name), str):  # ("features") lacks its comma
                setattr(cls, name, (value,))

    @property
    def calibrates(self) -> bool:
        """Whether it standardises its scores on held-out images."""
        return type(self)._calibrate is not Detector._calibrate

    def fit(self, train: Activations, calibration: Activations | None = None) -> Self:
        """Learn from ID images, and forget any earlier fit.

        Args:
            train: Activations of the classifier's training images.
            calibration: Those of ID images that the classifier has not seen. Only detectors that
                standardise their scores use them. If absent, they hold out a copy of a fifth of
                ``train``, which the classifier has seen, so their p-values come out too small.
                Every detector refuses them if some are also in ``train``.

        Labels of -1 and +1 are the classes 0 and 1. Otherwise a negative label means no class,
        and its rows are left out. If all rows have one, the images count as unlabelled.

        Warns:
            DegenerateFitWarning: Once for each reason to doubt the fit. ``warnings_`` keeps them.
        """
        self._fit_silently(train, calibration)
        for message in self.warnings_:
            warnings.warn(f"{type(self).__name__}: {message}", DegenerateFitWarning, stacklevel=2)
        return self

    def _fit_silently(self, train: Activations, calibration: Activations | None = None) -> Self:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.warnings_: list[str] = []
        self._check_settings()
        self.widths_ = self._require(train, self.needs)
        if "logits" in self.needs:
            check_logits(train.logits, type(self).__name__, self.needs_level)
            self.has_logits_ = True
        if calibration is not None:
            self._check_disjoint(train, calibration)
            calibration = numbered_alike(calibration, train)
        train = _of_known_classes(numbered_alike(train, train))
        self._require(train, self.fit_needs)
        self.seen_ = torch.empty(0, dtype=torch.long)
        if self.calibrates and calibration is None:
            held = torch.randperm(len(train), generator=torch.Generator().manual_seed(0)) % 5 == 0
            train, calibration = train[~held], train[held]
        self._record_ids(train)
        self._fit(train)
        if self.calibrates and calibration is not None:
            self._check_unseen(calibration)
            calibration = _of_known_classes(calibration)
            self._record_ids(calibration)
            self._calibrate(calibration)
        self.settings_ = {f.name: copy.deepcopy(getattr(self, f.name)) for f in fields(self)}
        return self

    def score(self, test: Activations) -> torch.Tensor:
        """Return one float64 score for each image. Higher is more OOD."""
        self._check_ready(test)
        scores = torch.cat([torch.as_tensor(self._score(chunk)) for chunk in test.chunks(CHUNK)])
        if scores.isnan().any():
            raise ValueError(
                f"{self} has no score for row {int(scores.isnan().nonzero()[0, 0])}: its "
                "arithmetic overflows or divides by 0. Change its settings, or use another."
            )
        return scores

    def _fit_parts(self, parts: list["Detector"], train: Activations) -> list["Detector"]:
        """Fit the detectors that this one is made of, and take over their warnings."""
        for part in parts:
            self.warnings_ += part._fit_silently(train).warnings_
        self.warnings_ = list(dict.fromkeys(self.warnings_))
        return parts

    def _check_settings(self) -> None:
        """Raise a ``ValueError`` if a hyperparameter is out of range."""

    def _fit(self, train: Activations) -> None:
        """Set the fitted state."""

    def _calibrate(self, calibration: Activations) -> None:
        """Set the state that comes from held-out ID images."""

    def _score(self, test: Activations) -> torch.Tensor:
        raise NotImplementedError

    def _expect(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}'s {name} must be {wanted}, not {getattr(self, name)!r}."
            )

    def _require(self, activations: Activations, names: tuple[str, ...]) -> dict[str, int]:
        if not isinstance(activations, Activations):
            raise TypeError(
                f"{type(self).__name__} takes Activations, not {type(activations).__name__}. "
                "Wrap it: Activations(features=..., logits=...)."
            )
        return activations.require(names, type(self).__name__)

    def _check_disjoint(self, train: Activations, calibration: Activations) -> None:
        self._require(calibration, ())
        if again := shared_images(train, calibration):
            raise ValueError(
                f"{type(self).__name__} would be fitted on {again} of these calibration images. "
                "That overlap makes ID images look too familiar: calibrate on other images."
            )

    def _record_ids(self, activations: Activations) -> None:
        if activations.ids is not None:
            self.seen_ = torch.cat([self.seen_, activations.ids])

    def _check_ready(self, test: Activations) -> None:
        name = type(self).__name__
        if not hasattr(self, "settings_"):
            raise RuntimeError(f"{name} is not fitted. Call fit(train) before score.")
        if changed := [k for k, v in self.settings_.items() if v != getattr(self, k)]:
            raise RuntimeError(f"{name}'s {', '.join(changed)} changed after fit. Call fit again.")
        self._check_unseen(test)

    def _check_unseen(self, activations: Activations) -> None:
        name = type(self).__name__
        if (widths := self._require(activations, self.needs)) != self.widths_:
            raise ValueError(f"{name} was fitted on the widths {self.widths_}, but got {widths}.")
        if self.has_logits_ and len(activations) > 1:  # one row can sum to 1 by chance
            check_logits(activations.logits, name, needs_level=False)
        if activations.ids is not None and (again := torch.isin(activations.ids, self.seen_).sum()):
            raise ValueError(
                f"{name} was fitted on {again} of these images. That overlap flatters a detector: "
                "use images that it has not seen."
            )


def _of_known_classes(images: Activations) -> Activations:
    """Leave out the rows whose label is negative or, if every label is, the labels."""
    if images.labels is None or (known := images.labels >= 0).all():
        return images
    return images[known] if known.any() else replace(images, labels=None)


def numbered_alike(images: Activations, like: Activations) -> Activations:
    """Number the labels as the classes of ``like``, with -1 for a name that it lacks."""
    if images.labels is None or like.labels is None:
        return images
    if not like.classes and like.labels.unique().tolist() == [-1, 1]:
        return replace(images, labels=images.labels.clamp(min=0))
    if not (images.classes and like.classes) or images.classes == like.classes:
        return images
    known = {name: number for number, name in enumerate(like.classes)}
    numbers = torch.tensor([known.get(name, -1) for name in images.classes])
    labels = numbers[images.labels].where(images.labels >= 0, -1)
    return replace(images, labels=labels, classes=like.classes)
