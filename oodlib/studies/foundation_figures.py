"""Figures of the models and detectors, and of labelled images against zero-shot detection."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from oodlib.plots.marks import label_rows, one_legend, series_style
from oodlib.plots.theme import BLACK, GREY, TEXT, WIDTH, network_name, set_name, style


def models_by_group(means: pd.DataFrame, marked: Sequence[str] = ()) -> None:
    """Draw each model's range of detectors in each group of pairs. Mark some of them, or all."""
    groups = list(means.groupby("group", sort=False))
    heights = [rows.network.nunique() for _, rows in groups]
    size = WIDTH, 1.2 + 0.3 * len(groups) + 0.24 * sum(heights)
    figure, axes = plt.subplots(
        len(groups), figsize=size, sharex=True, squeeze=False, height_ratios=heights
    )
    for ax, (group, rows) in zip(axes[:, 0], groups, strict=True):
        networks = list(rows.network.unique())
        spans = 100 * rows.groupby("network", sort=False).auroc.agg(["min", "max"])
        ax.hlines(range(len(networks)), spans["min"], spans["max"], GREY, lw=7, alpha=0.3)
        shown = rows[rows.detector.isin(marked)] if marked else rows
        for detector, own in shown.groupby("detector", sort=False):
            look = style(str(detector).partition("(")[0])
            ax.plot(100 * own.auroc, own.network.map(networks.index), ls="", ms=5, **look)
        label_rows(ax, list(map(network_name, networks)))
        ax.set_title(group, loc="left")
    ax.set_xlabel("Mean AUROC (%)")
    one_legend(figure)


def shots(curves: pd.DataFrame) -> None:
    """Draw AUROC against labelled images a class, with a level line for each zero-shot detector."""
    panels = list(curves.groupby("id", sort=False))
    down = -(-len(panels) // 2)
    figure = plt.figure(figsize=(WIDTH, 0.9 + 1.3 * down))
    for number, (name, rows) in enumerate(panels, 1):
        ax = figure.add_subplot(down, 2, number, title=set_name(str(name)))
        labelled = rows[rows.shots > 0]
        for place, (network, own) in enumerate(labelled.groupby("network", sort=False)):
            look = series_style(f"Nearest on {network_name(str(network))}", 2 * place)
            band = 100 * own.low, 100 * own.high
            ax.fill_between(own.shots, *band, color=look["color"], alpha=0.15, lw=0)
            ax.plot(own.shots, 100 * own.auroc, lw=1.2, ms=3, **look)
        for row in rows[rows.shots == 0].itertuples():
            look = style(row.detector.partition("(")[0])
            ax.axhline(100 * row.auroc, color=look["color"], ls="--", lw=1.2, label=look["label"])
        ax.set_xscale("log")
        ax.minorticks_off()
        ax.set_xticks(ticks := np.unique(labelled.shots), ticks)
    figure.supxlabel("Labelled images of each class", fontsize=TEXT, color=BLACK)
    figure.supylabel("AUROC (%)", fontsize=TEXT, color=BLACK)
    one_legend(figure)
