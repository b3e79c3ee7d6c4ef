"""A guard's verdicts in words. A p-value is given as a count, so nobody takes it for a chance."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch

from oodlib.activations import Activations
from oodlib.detectors.fusion import Fusion
from oodlib.detectors.kernel import KernelRidge
from oodlib.detectors.linalg import CHUNK
from oodlib.detectors.zero_shot import ZeroShot

_SIGNALS = (
    "The meaning signal fired: it fits none of the known classes well.",
    "The look signal fired: its colours or textures are unlike those of the training images.",
)
_LOOK_OF_OTHERS = "The look signal fired: the network's layers respond to it unusually."
_KERNEL = (
    "It fits none of the known kinds of {} well.",
    "It is further from its nearest known {} than they are from theirs.",
    "It is far from all the known {}.",
)
_OUTPUTS = "The classifier's outputs are unlike those that it gives for known {}."
_FEATURES = "Its features are unlike those of the known {}."
_NAMES = "The names of the known classes fit it badly."
_CHANCE = "Too few stand out with it to rule out chance."
NO_KNOWN = "This guard was made by an earlier oodlib, and kept only the scores of its known inputs"


def promise(false_alarm_rate: float, confidence: float | None, noun: str = "images") -> str:
    """Say what a threshold promises."""
    when = "on average" if confidence is None else f"with {100 * confidence:g}% confidence"
    return f"at most {100 * false_alarm_rate:g}% of known {noun} are flagged, {when}"


@contextmanager
def worded(noun: str) -> Iterator[None]:
    """Have a refusal say ``noun`` for "images", which is all that a detector knows to call them."""
    try:
        yield
    except ValueError as error:
        if type(error) is ValueError:
            error.args = (re.sub(r"(?<= )images\b(?![/='])", noun, str(error)),)
        raise


def predictions(found: Activations, classes: list[str]) -> tuple[list[Any], list[Any]]:
    """Return the number and the name of each input's class, or ``None`` if there is no head."""
    if found.logits is None:
        return [None] * len(found), [None] * len(found)
    numbers = found.logits.argmax(1).tolist()
    return numbers, [classes[number] for number in numbers]


def scored(
    detector: Any, found: Activations, threshold: float, rate: float, noun: str
) -> tuple[torch.Tensor, list[str]]:
    """Return the detector's scores, and for each what there is to say of why."""
    if type(detector) not in (Fusion, KernelRidge):  # a subclass may score otherwise
        why = _OUTPUTS if detector.needs == ("logits",) else _FEATURES
        why = _NAMES if isinstance(detector, ZeroShot) else why.format(noun)
        scores = detector.score(found)
        return scores, [why * flag for flag in (scores > threshold).tolist()]
    scores, signals = map(torch.cat, zip(*map(detector.explain, found.chunks(CHUNK)), strict=True))
    rows = zip(signals.tolist(), (scores > threshold).tolist(), strict=True)
    if type(detector) is KernelRidge:
        return scores, [_KERNEL[row.index(max(row))].format(noun) * flag for row, flag in rows]
    return scores, [_fired(row, rate, noun) if flag else "No signal fired." for row, flag in rows]


def _fired(signals: list[float], rate: float, noun: str) -> str:
    """A signal fired if it is rare enough alone. If neither is, the larger one did."""
    texts = _SIGNALS if noun == "images" else (_SIGNALS[0], _LOOK_OF_OTHERS)
    least = min(-math.log(rate), max(signals))
    return " ".join(text for text, signal in zip(texts, signals, strict=False) if signal >= least)


def screened(
    p_value: float | None, count: int, flagged: bool, rate: float, nearest: str | None, noun: str
) -> str:
    """Put in words a verdict on one input of a pool. A copy of a known input has no p-value."""
    if p_value is None:
        return f"Accepted: a copy of one of the known {noun}.{_named(nearest)}"
    rare = not flagged and p_value <= max(rate, 1 / (count + 1))
    return verdict(p_value, flagged, _CHANCE * rare, nearest, count, noun)


def verdict(
    p_value: float, flagged: bool, reason: str, nearest: str | None, count: int, noun: str
) -> str:
    """Put one verdict in words. ``count`` is the number of calibration inputs."""
    start, known = "Flagged" if flagged else "Accepted", f"{count:,} known {noun}"
    if as_high := round(p_value * (count + 1)) - 1:
        only, verb = "only " if flagged else "", "was" if as_high == 1 else "were"
        how = f"{only}{as_high:,} of {known} {verb} as unusual"
    else:
        how = f"more unusual than all {known}"
    return f"{start}: {how}. {reason}".rstrip() + _named(nearest)


def with_nearest(verdicts: pd.DataFrame, names: list[list[str]]) -> pd.DataFrame:
    """Add the column ``nearest``, and to each flagged input's message the first of its names."""
    told = []
    for message, flagged, nearest in zip(verdicts.message, verdicts.flagged, names, strict=True):
        start, named, end = message.partition(_named("")[:-1])
        like = f" It is most like {nearest[0]}." if flagged and nearest else ""
        told.append(start + like + named + end)
    return verdicts.assign(message=told, nearest=pd.Series(names, dtype=object))


def _named(nearest: str | None) -> str:
    return "" if nearest is None else f" Predicted class: {nearest}."
