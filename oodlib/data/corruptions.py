"""Damaged copies of images: the same classes, under a shift in how they look."""

import math
from dataclasses import replace

import numpy as np
import scipy
import torch
from torch.nn.functional import affine_grid, grid_sample

from oodlib._utils.names import check_name
from oodlib.data.images import ImageSet

#: The strength at each severity, on pixels from 0 to 1: the standard deviation of Gaussian noise,
#: that of a Gaussian blur in 32nds of the image's side, and the share of contrast that is kept.
STRENGTHS = {
    "noise": (0.04, 0.06, 0.08, 0.09, 0.10),
    "blur": (0.4, 0.6, 0.7, 0.8, 1.0),
    "contrast": (0.75, 0.5, 0.4, 0.3, 0.15),
}


def corrupt(images: ImageSet, kind: str, severity: int) -> ImageSet:
    """Apply ``"noise"``, ``"blur"`` or ``"contrast"`` at a severity from 1 to 5.

    An image's id seeds its noise, so the result does not depend on the other images. A copy keeps
    its label and its id, because it is not a new draw: a ``Scoreboard`` counts it and its original
    as one image, and a detector fitted on the original refuses it.
    """
    check_name("corruption", kind, STRENGTHS)
    if severity not in range(1, 6):
        raise ValueError(f"severity must be a whole number from 1 to 5, not {severity!r}.")
    damaged = damage(images, kind, STRENGTHS[kind][int(severity) - 1])
    return replace(damaged, name=f"{images.name} ({kind} {severity})")


def damage(images: ImageSet, kind: str, strength: float) -> ImageSet:
    """Do as :func:`corrupt` does, at any strength, in the units of ``STRENGTHS``."""
    check_name("corruption", kind, STRENGTHS)
    if not 0 <= strength < math.inf:
        raise ValueError(f"The strength of {kind} must be a number from 0 up, not {strength!r}.")
    damaged = torch.empty_like(images.images)
    for row, (image, number) in enumerate(zip(images.images, images.ids.tolist(), strict=True)):
        pixels = image.numpy() / 255
        if kind == "noise":
            pixels += np.random.default_rng(number % 2**64).normal(0, strength, pixels.shape)
        elif kind == "blur":
            pixels = scipy.ndimage.gaussian_filter(
                pixels, strength * pixels.shape[-1] / 32, axes=(1, 2)
            )
        else:
            mean = pixels.mean((1, 2), keepdims=True)
            pixels = mean + strength * (pixels - mean)
        damaged[row] = torch.from_numpy((255 * pixels.clip(0, 1)).round())
    return replace(images, name=f"{images.name} ({kind} {strength:g})", images=damaged)


def rotate(images: ImageSet, degrees: float) -> ImageSet:
    """Turn each image anticlockwise about its centre. A copy keeps its label and its id.

    A multiple of 90 degrees only moves pixels. Any other angle leaves two artefacts: edge pixels
    are drawn out to fill the corners, and bicubic interpolation blurs a little.
    """
    if not math.isfinite(degrees):
        raise ValueError(f"An angle must be a finite number of degrees, not {degrees!r}.")
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
    grid = affine_grid(turn, [1, *images.images.shape[1:]], align_corners=False)
    grid = grid.expand(len(images), -1, -1, -1)
    pixels = grid_sample(images.images.float(), grid, "bicubic", "border", align_corners=False)
    return _copy(images, f"rotation {degrees:g}", pixels)


def blend(
    images: ImageSet, others: ImageSet, share: float, keep_contrast: bool = False
) -> ImageSet:
    """Mix a ``share`` of another image into each. A copy keeps the first image's label and id.

    Row ``i`` is mixed with row ``i`` of ``others``, which start again if they run out. A mean of
    two images has less contrast than they have. ``keep_contrast`` stretches each channel about its
    mean, until its standard deviation is the same mix of theirs, and then clips it.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"The share of a blend must be from 0 to 1, not {share!r}.")
    if not len(others) or others.images.shape[1:] != images.images.shape[1:]:
        raise ValueError(
            f"A blend needs other images of the shape {tuple(images.images.shape[1:])}, but got "
            f"{len(others)} of the shape {tuple(others.images.shape[1:])}."
        )
    own, other = (
        images.images.float(),
        others.images[torch.arange(len(images)) % len(others)].float(),
    )
    pixels = own.lerp(other, share)
    if keep_contrast:
        wanted = own.std((2, 3), keepdim=True).lerp(other.std((2, 3), keepdim=True), share)
        spread, mean = torch.std_mean(pixels, (2, 3), keepdim=True)
        pixels = mean + (pixels - mean) * wanted / spread.clamp(min=1e-3)
    return _copy(images, f"blend {share:g}", pixels)


def _copy(images: ImageSet, change: str, pixels: torch.Tensor) -> ImageSet:
    changed = pixels.clamp(0, 255).round().byte()
    return replace(images, name=f"{images.name} ({change})", images=changed)
