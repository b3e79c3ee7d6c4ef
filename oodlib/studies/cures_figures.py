"""Figures of calibration, and of likelihood against detection."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from oodlib.plots.theme import BLACK, GREY
from oodlib.plots.trends import trend


def reliability(table: pd.DataFrame, series: str) -> Axes:
    """Draw the ``observed`` share of OOD images against the ``predicted`` one, for each series."""
    _, ax = plt.subplots(figsize=(5.6, 3.8))
    ax.plot([0, 100], [0, 100], color=GREY, lw=0.8, ls="--", label="Calibrated")
    for (name, rows), marker in zip(table.groupby(series, sort=False), "osD^vPX*", strict=False):
        (line,) = ax.plot(100 * rows.predicted, 100 * rows.observed, marker=marker, label=name)
        seeds = 100 * rows.seed_min, 100 * rows.seed_max
        ax.vlines(100 * rows.predicted, *seeds, line.get_color(), lw=5, alpha=0.25)
    ax.set(xlabel="Predicted P(OOD | x) (%)", ylabel="Images that are OOD (%)")
    ax.figure.legend(loc="outside upper center", ncols=2)
    return ax


def loss_against_auroc(table: pd.DataFrame) -> None:
    """Draw AUROC against the ID ``loss``, in a panel for each ``detector`` and ``unit``."""
    panels = list(table.groupby(["detector", "unit"], sort=False))
    _, axes = plt.subplots(1, len(panels), figsize=(7.2, 3.4), sharey=True, squeeze=False)
    for ax, ((model, unit), rows) in zip(axes[0], panels, strict=True):
        trend(rows, "loss", "ood", ax, title=model, xlabel=f"Loss on held-out ID images ({unit})")
        ax.axhline(50, color=GREY, lw=0.8, zorder=0)
        ax.locator_params("x", nbins=5)
        ax.label_outer()


def gaussian_example(table: pd.DataFrame) -> None:
    """Draw the ``loss`` and the AUROC of a Gaussian model against its ``mean``."""
    _, axes = plt.subplots(1, 2, figsize=(7.2, 2.6))
    best = table.loc[table.loss.idxmin()]
    panels = [("loss", 1, "Loss on ID data (nats)"), ("auroc", 100, "AUROC (%)")]
    for ax, (column, scale, label) in zip(axes, panels, strict=True):
        ax.plot(table["mean"], scale * table[column])
        ax.plot(best["mean"], scale * best[column], "o", color=BLACK, label="The true model")
        ax.set(xlabel="The model's mean, μ", ylabel=label)
    axes[0].legend(loc="upper center")
