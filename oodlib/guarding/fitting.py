"""Share the known inputs out between a head, a detector and its threshold."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import nn

from oodlib import calibration
from oodlib.activations import Activations
from oodlib.detectors import Detector
from oodlib.detectors.fusion import LEAST_CALIBRATION
from oodlib.detectors.nearest import NearestNeighbour
from oodlib.detectors.probes import fit_probe
from oodlib.guarding import DEFAULT_DETECTOR

#: The share of a folder that sets the threshold, unless the rate asked for needs more.
CALIBRATION_SHARE = 0.25
#: The weight and the bias of a linear layer.
Head = tuple[torch.Tensor, torch.Tensor]


def fit_and_calibrate(
    detector: Detector, train: Activations, held: Activations, rate: float, confidence: float | None
) -> tuple[Detector, torch.Tensor]:
    """Return a fitted copy of the detector, and a score for each different calibration image."""
    check_unseen(held, train.ids)
    first = distinct(held)
    if len(first) < (least := calibration.least_held_out(rate, confidence)):
        raise ValueError(
            f"That false-alarm rate needs at least {least} different calibration images, but only "
            f"{len(first)} of the {len(held)} are. A copy says nothing new: give more images."
        )
    held, fitted = held[first], copy.deepcopy(detector)
    if (both := neighbours(detector, train, held, confidence)) is not None:
        assert isinstance(fitted, NearestNeighbour)
        return fitted.fit(replace(both, ids=None)), fitted.leave_one_out(held)
    return fitted.fit(*hold_out(detector, train)), fitted.score(held)


def neighbours(
    detector: Detector, train: Activations, held: Activations, confidence: float | None
) -> Activations | None:
    """Return both parts as one, if the calibration images fit too and are each left out in turn."""
    # Where the training images are the more, the split stands: it may keep near copies together.
    if not _leaves_out(detector, confidence) or len(train) >= len(held):
        return None
    parts = train if train.labels is None else train[train.labels >= 0], held
    return Activations.concatenate(
        [Activations(features=part.features, blocks=part.blocks, ids=part.ids) for part in parts]
    )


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


def divide(
    found: Activations,
    detector: Detector,
    rate: float,
    confidence: float | None,
    classes: Sequence[str],
) -> tuple[Activations, Activations, float]:
    """Split a folder's activations, which are in random order, and put them under a new head.

    Return the training part, the calibration part, and the head's accuracy on images that it was
    not fitted on, or NaN if there are none.
    """
    count = calibration_count(len(found), detector, rate, confidence)
    held, train = found[:count], found[count:]
    if len(classes) < 2:
        if "logits" in (*detector.needs, *detector.fit_needs):
            raise ValueError(f"{type(detector).__name__} reads logits, so it needs two classes.")
        return with_head(train, None, None), with_head(held, None, None), math.nan
    if len(train):
        # The head is kept from the images that the detector sets aside, as from any new image.
        rest, tested = hold_out(detector, train)[0], held
    else:
        # This detector reads no head, so the head may see the images that set the threshold.
        places = pd.Series(found.labels).groupby(found.labels.numpy()).cumcount().to_numpy()
        rest, tested = found[places % 4 != 3], found[places % 4 == 3]
    if missing := sorted(set(range(len(classes))) - set(rest.labels.tolist())):
        raise ValueError(
            f"The class {classes[missing[0]]!r} has too few images: none is left to fit."
        )
    weights = [tensor.float() for tensor in fit_probe(rest.features, rest.labels)]
    right = with_head(tested, *weights).logits.argmax(1) == tested.labels
    return with_head(train, *weights), with_head(held, *weights), float(right.double().mean())


def with_head(
    found: Activations, weight: torch.Tensor | None, bias: torch.Tensor | None
) -> Activations:
    """Return the activations under another linear head, or under none."""
    if weight is None:
        return replace(found, logits=None, weight=None, bias=None)
    logits = nn.functional.linear(found.features, weight, bias)
    return replace(found, logits=logits, weight=weight, bias=bias, options={})


def calibration_count(
    images: int, detector: Detector, rate: float, confidence: float | None
) -> int:
    """Return how many of a folder's images set the threshold: all, if each can be left out."""
    least = calibration.least_held_out(rate, confidence)
    everything = _leaves_out(detector, confidence)
    fitting = 0 if everything else least_training_images(detector)
    if images < least + fitting:
        raise ValueError(
            f"This guard needs at least {least + fitting} different images, {least} of them to "
            f"calibrate that false-alarm rate, but there are {images}. Add images."
            + (" Or keep the default detector." if fitting > 1 else "")
        )
    share = 1 if everything else CALIBRATION_SHARE
    return min(max(round(share * images), least), images - fitting)


def _leaves_out(detector: Detector, confidence: float | None) -> bool:
    """Whether the same inputs can fit it and set its threshold. A subclass may score otherwise."""
    return type(detector) is NearestNeighbour and confidence is None
