"""The images themselves."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt


def images(rows: Mapping[str, Any], count: int = 8) -> None:
    """Draw the first ``count`` images of each entry in a row, under the entry's name.

    An entry is an ``ImageSet``, or a tensor of ``(images, 3, side, side)`` that holds bytes or
    numbers from 0 to 1.
    """
    figure = plt.figure(figsize=(0.8 * count, 1.05 * len(rows)))
    strips = figure.subfigures(len(rows), squeeze=False)[:, 0]
    for strip, (name, row) in zip(strips, rows.items(), strict=True):
        strip.suptitle(name, x=0.01, ha="left", fontsize=10, parse_math=False)
        pixels = getattr(row, "images", row)[:count].detach().cpu()
        if pixels.is_floating_point():
            pixels = pixels.clamp(0, 1)
        axes = strip.subplots(1, count, squeeze=False)[0]
        for ax in axes:
            ax.set_axis_off()
        for ax, image in zip(axes, pixels, strict=False):
            ax.imshow(image.permute(1, 2, 0), interpolation="nearest")
