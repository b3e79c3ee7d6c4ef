"""Share the known inputs out between a head, a detector and its threshold."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import nn

from oodlib import calibration
from oodlib.activations import Activations
from oodlib.detectors import Detector
from oodlib.detectors.fusion import LEAST_CALIBRATION
from oodlib.detectors.kernel import KernelRidge
from oodlib.detectors.nearest import NearestNeighbour
from oodlib.detectors.neighbourhood import check_count, folds, groups_of
from oodlib.detectors.probes import fit_probe
from oodlib.guarding import DEFAULT_DETECTOR

#: The share of a folder that sets the threshold, unless the rate asked for needs more.
CALIBRATION_SHARE = 0.25
#: The weight and the bias of a linear layer.
Head = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Plan:
    """A detector to fit, and the promise that its threshold must keep."""

    detector: Detector
    rate: float
    confidence: float | None

    def __post_init__(self) -> None:
        calibration.least_held_out(self.rate, self.confidence)  # refuses a bad one before any work


def fit_and_calibrate(
    plan: Plan, train: Activations, held: Activations, grouped: bool = True
) -> tuple[Detector, torch.Tensor]:
    """Return a fitted copy of the detector, and a score for each different calibration image.

    Where each is left out in turn, its near copies go with it if they are ``grouped``.
    """
    check_unseen(held, train.ids)
    first, detector = distinct(held), plan.detector
    if len(first) < (least := calibration.least_held_out(plan.rate, plan.confidence)):
        raise ValueError(
            f"That false-alarm rate needs at least {least} different calibration images, but only "
            f"{len(first)} of the {len(held)} are. A copy says nothing new: give more images."
        )
    held, fitted = held[first], copy.deepcopy(detector)
    if (both := neighbours(plan, train, held)) is None:
        return fitted.fit(*hold_out(detector, train)), fitted.score(held)
    if isinstance(fitted, KernelRidge):
        return fitted.fit(replace(both, ids=None)), fitted.held_out_[-len(held) :]
    assert isinstance(fitted, NearestNeighbour)
    both = replace(both, labels=None, ids=None)
    scores, groups = fitted.fit(both).leave_one_out(both), torch.arange(len(both))
    if grouped:
        groups[-len(held) :] = groups_of(held) + len(both) - len(held)
    copied = groups.bincount()[groups] > 1
    for out in folds(groups, groups):
        if (out := out & copied).any():
            scores[out] = NearestNeighbour()._fit_silently(both[~out]).score(both[out])
    return fitted, scores[-len(held) :]


def neighbours(plan: Plan, train: Activations, held: Activations) -> Activations | None:
    """Return both parts as one, if the calibration images fit too and are each left out in turn."""
    # Where the training images are the more, the split stands: it may keep near copies together.
    if not _leaves_out(plan) or len(train) >= len(held):
        return None
    parts = train if train.labels is None else train[train.labels >= 0], held
    bare = [Activations(features=part.features, blocks=part.blocks, ids=part.ids) for part in parts]
    labelled = not len(train) and held.labels is not None and held.labels.min() >= 0
    return replace(Activations.concatenate(bare), labels=held.labels if labelled else None)


def distinct(found: Activations) -> np.ndarray:
    """Return the numbers of the rows that are no copies of earlier ones."""
    return np.sort(np.unique(found.ids.numpy(), return_index=True)[1])


def check_unseen(held: Activations, training_ids: torch.Tensor) -> None:
    """Refuse calibration images that something was fitted on."""
    if again := int(torch.isin(held.ids, training_ids).sum()):
        raise ValueError(
            f"{again} of the {len(held)} calibration images are training images too. That overlap "
            "makes the threshold too low: calibrate on images that nothing was fitted on."
        )


def least_training_images(detector: Detector) -> int:
    """Return the fewest training images that :func:`hold_out` can divide."""
    return 2 * LEAST_CALIBRATION if detector.calibrates else 1


def hold_out(detector: Detector, train: Activations) -> tuple[Activations, Activations | None]:
    """Set a fifth of ``train`` aside, by digest, for a detector that standardises its scores.

    It may not have the calibration images: their scores must be drawn as a new image's is.
    """
    if (least := least_training_images(detector)) == 1:
        return train, None
    if len(train) < least:
        raise ValueError(
            f"A guard with {type(detector).__name__} needs at least {least} training images, but "
            f"there are {len(train)}. Give more, or choose the detector {DEFAULT_DETECTOR!r}."
        )
    order = train.ids.argsort()
    aside = train.ids[order] <= train.ids[order[max(least // 2, len(train) // 5) - 1]]
    return train[order[~aside]], train[order[aside]]


def split(found: Activations, plan: Plan) -> tuple[Activations, Activations]:
    """Return a training and a calibration part of inputs in random order, near copies together."""
    if (count := calibration_count(len(found), plan)) == len(found):
        return found[:0], found
    groups = groups_of(found)
    held = groups <= groups.sort().values[count - 1]
    return found[~held], found[held]


def divide(
    found: Activations, plan: Plan, classes: Sequence[str]
) -> tuple[Activations, Activations, torch.Tensor]:
    """:func:`split` a folder's activations, and put both parts under a new head.

    Also return whether the head is right on each image that it was not fitted on.
    """
    detector = plan.detector
    train, held = split(found, plan)
    if len(classes) < 2:
        if "logits" in (*detector.needs, *detector.fit_needs):
            raise ValueError(f"{type(detector).__name__} reads logits, so it needs two classes.")
        return with_head(train, None, None), with_head(held, None, None), torch.empty(0)
    if len(train):
        # The head is kept from the images that the detector sets aside, as from any new image.
        rest, tested = hold_out(detector, train)[0], held
    else:
        # This detector reads no head, so the head may see the images that set the threshold.
        groups = pd.Series(groups_of(found))
        places = groups.groupby(found.labels.numpy()).rank(method="dense").to_numpy()
        rest, tested = found[places % 4 != 0], found[places % 4 == 0]
    if missing := sorted(set(range(len(classes))) - set(rest.labels.tolist())):
        raise ValueError(
            f"The class {classes[missing[0]]!r} has too few images: none is left to fit, once "
            f"{len(found) - len(rest)} of all {len(found)} are set aside. Add images."
        )
    weights = [tensor.float() for tensor in fit_probe(rest.features, rest.labels)]
    right = with_head(tested, *weights).logits.argmax(1) == tested.labels
    return with_head(train, *weights), with_head(held, *weights), right


def with_head(
    found: Activations, weight: torch.Tensor | None, bias: torch.Tensor | None
) -> Activations:
    """Return the activations under another linear head, or under none."""
    if weight is None:
        return replace(found, logits=None, weight=None, bias=None)
    logits = nn.functional.linear(found.features, weight, bias)
    return replace(found, logits=logits, weight=weight, bias=bias, options={})


def calibration_count(images: int, plan: Plan) -> int:
    """Return how many of a folder's images set the threshold: all, if each can be left out."""
    least = calibration.least_held_out(plan.rate, plan.confidence)
    everything = _leaves_out(plan)
    fitting = 0 if everything else least_training_images(plan.detector)
    check_count(images)
    if images < least + fitting:
        raise ValueError(
            f"This guard needs at least {least + fitting} different images, {least} of them to "
            f"calibrate that false-alarm rate, but there are {images}. Add images."
            + (" Or keep the default detector." if fitting > 1 else "")
        )
    share = 1 if everything else CALIBRATION_SHARE
    return min(max(round(share * images), least), images - fitting)


def _leaves_out(plan: Plan) -> bool:
    """Whether the same inputs can fit it and set its threshold. A subclass may score otherwise."""
    return type(plan.detector) in (KernelRidge, NearestNeighbour) and plan.confidence is None
