"""Try a fitted detector on made-up inputs, so that a guard never starts blind."""

import torch

from oodlib import calibration, detectors
from oodlib.activations import Activations
from oodlib.detectors import Detector
from oodlib.detectors.linalg import l2_normalise
from oodlib.guarding import DEFAULT_DETECTOR

#: How many inputs are made up, and how many must be plainly foreign for a refusal.
COUNT, LEAST = 24, 8
#: The most known inputs that they are compared with.
COMPARED = 1000


def patterns(low: torch.Tensor, high: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Return noise, flat colours, waves and stripes: inputs of this shape, within these values."""
    draw = torch.Generator().manual_seed(0)
    count, flat = COUNT // 4, [1] * len(shape[1:])
    noise = torch.rand(count, *shape, generator=draw)
    colours = torch.rand(3 * count, *shape[:1], *flat, generator=draw)
    phases = 6.3 * colours[count:]
    for axis, size in enumerate(shape[1:]):
        rates = 0.02 * 100 ** torch.rand(2 * count, 1, *flat, generator=draw)
        phases = phases + rates * torch.arange(size).view(-1, *flat[axis + 1 :])
    waves, stripes = phases.sin().chunk(2)
    # A little noise, since a model may divide by an input's spread.
    made = [noise, 0.98 * colours[:count] + 0.02 * noise, (waves + 1) / 2, (stripes > 0).float()]
    values = low + (high.float() - low.float()) * torch.cat(made)
    return (values if low.is_floating_point() else values.round()).to(low.dtype)


def shuffled(features: torch.Tensor) -> torch.Tensor:
    """Return embeddings in which each value is a known one, but from another column and row."""
    draw = torch.Generator().manual_seed(0)
    places = torch.randint(features.numel(), (COUNT, features.shape[1]), generator=draw)
    return features.take(places)


def check(
    detector: Detector, scores: torch.Tensor, held: Activations, foreign: Activations
) -> None:
    """Refuse a detector that finds plainly foreign inputs no more unusual than known ones.

    A made-up input is plainly foreign if it is as far from the known ones as the loneliest
    twentieth of those. So where the known inputs are themselves noise, nothing is refused.
    """
    field = "logits" if held.features is None else "features"
    if any(getattr(foreign, name) is None for name in (field, *detector.needs)):
        return  # a file's logits cannot be made up
    known, made = (l2_normalise(getattr(x, field)[:COMPARED].double()) for x in (held, foreign))
    gaps = torch.cdist(known, known).fill_diagonal_(torch.inf).amin(1)
    foreign = foreign[torch.cdist(made, known).amin(1) >= gaps.quantile(0.95)]
    if len(foreign) < LEAST:
        return
    p_values = calibration.p_values(detector.score(foreign), scores)
    if p_values.median() > 0.5 and (p_values <= 0.1).double().mean() < 0.25:
        label = detectors.label(detector)
        advice = "another model" if label == DEFAULT_DETECTOR else repr(DEFAULT_DETECTOR)
        raise ValueError(
            f"This guard would be blind: {label} finds {int((p_values > 0.5).sum())} of "
            f"{len(foreign)} plainly foreign images, such as noise, more ordinary than most known "
            f"images. Choose {advice}."
        )
