"""The figures of the screening study."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from oodlib.plots.marks import label_rows, one_legend
from oodlib.plots.theme import WIDTH, pair_names, style
from oodlib.plots.trends import trend


def by_pair(table: pd.DataFrame) -> None:
    """Draw each ``detector``'s AUROC and share ``caught``, in a row for each pair."""
    labels = pair_names(table)
    order = list(labels.unique())
    figure, axes = plt.subplots(1, 2, figsize=(WIDTH, 1.3 + 0.32 * len(order)), sharey=True)
    for ax, (column, text) in zip(axes, [("auroc", "AUROC"), ("caught", "Caught")], strict=True):
        for name, rows in table.groupby("detector", sort=False):
            heights = labels[rows.index].map(order.index)
            ax.plot(100 * rows[column], heights, ls="", ms=5, alpha=0.85, **style(str(name)))
        ax.set_xlabel(f"{text} (%)")
        label_rows(ax, order)
    one_legend(figure)


def power(table: pd.DataFrame) -> None:
    """Draw the share ``caught`` against ``outliers``, in a panel for each count of ``inliers``."""
    panels = list(table.groupby("inliers", sort=False))
    _, axes = plt.subplots(
        len(panels), figsize=(WIDTH, 0.8 + 2.2 * len(panels)), sharey=True, squeeze=False
    )
    for ax, (inliers, panel) in zip(axes[:, 0], panels, strict=True):
        trend(panel.assign(auroc=panel.caught), "outliers", ax=ax, ylabel="Caught (%)")
        counts = np.sort(panel.outliers.unique())
        ax.set(xscale="log", title=f"Among {inliers:,} ID images", xlabel="OOD images, and share")
        ax.set_xticks(counts, [f"{n}\n{n / (n + inliers):.0%}" for n in counts])
        ax.minorticks_off()
    axes[0, 0].set(ylim=(-2, 102))
