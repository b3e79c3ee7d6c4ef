"""Figures for methods that train on a pool of unlabelled images."""

from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from oodlib.plots import intervals
from oodlib.plots.marks import one_legend
from oodlib.plots.theme import BLACK, GREY, ID, OOD, WIDTH, pair_names, style

#: The pools, from the one that knows the most about the test images to none at all.
RUNGS = {
    "leak": "The scored images",
    "disjoint": "Other images, same classes",
    "held_out": "Other classes, same OOD set",
    "other_set": "Another OOD set",
    "id_only": "ID images only",
    "none": "No pool",
}


def _panels(table: pd.DataFrame, height: float) -> Iterator[tuple[Axes, pd.DataFrame]]:
    """Yield a titled panel for each pair, one under another, then give the figure one legend."""
    pairs = list(table.groupby(pair_names(table), sort=False))
    size = WIDTH, 0.6 + height * len(pairs)
    figure, axes = plt.subplots(len(pairs), figsize=size, sharex=True, sharey=True, squeeze=False)
    for ax, (pair, rows) in zip(axes.flat, pairs, strict=True):
        ax.set_title(pair)
        ax.tick_params(labelbottom=True)
        yield ax, rows
    one_legend(figure)


def _by_rung(
    table: pd.DataFrame, series: str, value: str, xlabel: str, dashed: Any, looks: Any = None
) -> None:
    """Draw ``value`` in points on each rung. ``dashed`` places a line, from a panel's rows."""
    # Every panel starts with an empty row for each rung, since a pair may lack one.
    empty = pd.DataFrame({"rung": [rung for rung in RUNGS if rung in set(table.rung)]})
    if "seed_min" not in table:
        table = table.assign(seed_min=table[value], seed_max=table[value])
    for ax, rows in _panels(table, 3.2):
        intervals(
            pd.concat([empty, rows]).replace({"rung": RUNGS}), "rung", series, value, ax, looks
        )
        ax.axvline(dashed(rows), color=GREY, ls="--", lw=0.8, zorder=0)
        ax.set_xlabel(xlabel)
    plt.gcf().supylabel("What the pool holds", size="medium")


def ladder(summary: pd.DataFrame) -> None:
    """Draw each detector's AUROC on each ``rung``, with a dashed line at MSP's."""

    def of_msp(rows: pd.DataFrame) -> float:
        return 100 * rows.auroc[(rows.detector == "msp") & (rows.rung == "none")].mean()

    _by_rung(summary, "detector", "auroc", "AUROC (%)", of_msp)


def entropy_gaps(gaps: pd.DataFrame, margin: float) -> None:
    """Draw the mean entropy ``gap`` on each ``rung``, for the pool and both kinds of test image."""
    colours = {"Pool": BLACK, "ID test images": ID, "OOD test images": OOD}
    looks = {name: {"color": colour} for name, colour in colours.items()}
    scaled = gaps.assign(**gaps[["gap", "low", "high"]] / 100)  # so that a point is one nat
    _by_rung(scaled, "images", "gap", "Mean entropy gap (nats)", lambda _: margin, looks)


def flagged(rates: pd.DataFrame, target: float) -> None:
    """Draw the ``rate`` of ID and of OOD images flagged under each ``rule``, on each ``rung``."""
    looks = {}
    for images, colour in {"ID": ID, "OOD": OOD}.items():
        looks[f"{images}, score above 1"] = {"color": colour, "marker": "o", "mfc": "white"}
        looks[f"{images}, calibrated"] = {"color": colour, "marker": "s"}
    rates = rates.assign(mark=rates.images + ", " + rates.rule)
    _by_rung(rates, "mark", "rate", "Test images flagged (%)", lambda _: 100 * target, looks)


def shares(summary: pd.DataFrame) -> None:
    """Draw each detector's AUROC against the ``share`` of OOD images in the pool."""
    for ax, rows in _panels(summary, 2.4):
        for name, own in rows.sort_values("share").groupby("detector", sort=False):
            look = style(name)
            ax.vlines(100 * own.share, 100 * own.low, 100 * own.high, look["color"], lw=1.1)
            ax.plot(100 * own.share, 100 * own.auroc, lw=1, ms=4.5, **look)
        ax.set(xlabel="OOD images in the pool (%)", ylabel="AUROC (%)")
