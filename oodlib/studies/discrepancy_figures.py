"""Figures for methods that train on a pool of unlabelled images."""

from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from oodlib.plots.marks import interval_marks, label_rows
from oodlib.plots.theme import BLACK, GREY, ID, OOD, pair_names, style

#: The pools, from the one that knows the most about the test images to none at all.
RUNGS = {
    "leak": "The test images",
    "disjoint": "Other images, same classes",
    "held_out": "Other classes, same OOD set",
    "other_set": "Another OOD set",
    "id_only": "ID images only",
    "none": "No pool",
}


def _panels(table: pd.DataFrame, height: float) -> Iterator[tuple[Axes, pd.DataFrame]]:
    """Yield a titled panel for each pair, two to a row, then give the figure one legend."""
    pairs = list(table.groupby(pair_names(table), sort=False))
    shape = (len(pairs) + 1) // 2, min(2, len(pairs))
    figure, axes = plt.subplots(
        *shape, figsize=(7.2, height * shape[0]), sharex=True, sharey=True, squeeze=False
    )
    for ax, (pair, rows) in zip(axes.flat, pairs, strict=False):
        ax.set_title(pair)
        yield ax, rows
    for ax in axes.flat[len(pairs) :]:
        ax.remove()
    marks: dict[str, Any] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        marks |= dict(zip(labels, handles, strict=True))
    columns = 2 if len(marks) == 4 else 3
    figure.legend(list(marks.values()), list(marks), loc="outside upper center", ncols=columns)


def _rung_axis(ax: Axes, rungs: list[str]) -> None:
    label_rows(ax, [RUNGS[rung] for rung in rungs])
    if ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        ax.set_ylabel("What the pool holds")


def _rungs(table: pd.DataFrame) -> list[str]:
    return [rung for rung in RUNGS if rung in set(table.rung)]


def ladder(summary: pd.DataFrame, reference: str = "msp") -> None:
    """Draw each detector's AUROC on each ``rung``, with a dashed line at the ``reference``."""
    rungs = _rungs(summary)
    for ax, rows in _panels(summary, 4.4):
        on_rung = rows.groupby("rung")
        offset = (on_rung.cumcount() + 0.5) / on_rung.rung.transform("size") - 0.5
        rows = rows.assign(y=rows.rung.map(rungs.index) + 0.8 * offset)
        for name, own in rows.groupby("detector", sort=False):
            look = style(name)
            interval_marks(ax, own, "auroc", own.y, ms=4.5, **look)
            if name == reference:
                ax.axvline(100 * own.auroc.mean(), color=look["color"], ls="--", lw=0.7, zorder=0)
        _rung_axis(ax, rungs)
        ax.set_xlabel("AUROC (%)")


def entropy_gaps(gaps: pd.DataFrame, margin: float) -> None:
    """Draw the mean entropy ``gap`` on each ``rung``, for the pool and both kinds of test image."""
    looks = {"Pool": (BLACK, "D"), "ID test images": (ID, "o"), "OOD test images": (OOD, "s")}
    rungs = _rungs(gaps)
    for ax, rows in _panels(gaps, 3.3):
        for place, (name, (colour, marker)) in enumerate(looks.items()):
            own = rows[rows.images == name]
            y = own.rung.map(rungs.index) + 0.25 * (place - 1)
            ax.hlines(y, own.low, own.high, colour, lw=1.1)
            ax.plot(own.gap, y, ls="", ms=4, color=colour, marker=marker, label=name)
        ax.axvline(margin, color=GREY, ls="--", lw=0.8, zorder=0)
        _rung_axis(ax, rungs)
        ax.set_xlabel("Mean entropy gap (nats)")


def shares(summary: pd.DataFrame) -> None:
    """Draw AUROC against the ``share`` of OOD images. A detector with no share is a level line."""
    for ax, rows in _panels(summary, 3.1):
        for name, own in rows.sort_values("share").groupby("detector", sort=False):
            look = style(name)
            if own.share.isna().all():
                level = 100 * own.iloc[0][["auroc", "low", "high"]].astype(float)
                ax.axhline(level.auroc, color=look["color"], ls="--", lw=0.9, label=look["label"])
                ax.axhspan(level.low, level.high, color=look["color"], alpha=0.12, lw=0)
            else:
                ax.vlines(100 * own.share, 100 * own.low, 100 * own.high, look["color"], lw=1.1)
                ax.plot(100 * own.share, 100 * own.auroc, lw=1, ms=4.5, **look)
        ax.set(xlabel="OOD images in the pool (%)", ylabel="AUROC (%)")


def flagged(rates: pd.DataFrame, target: float) -> None:
    """Draw the ``rate`` of ID and of OOD images flagged under each ``rule``, on each ``rung``."""
    rungs = _rungs(rates)
    rules = list(rates.rule.unique())
    for ax, rows in _panels(rates, 3.9):
        for (kind, rule), own in rows.groupby(["images", "rule"], sort=False):
            colour, place = {"ID": ID, "OOD": OOD}[kind], rules.index(rule)
            y = own.rung.map(rungs.index) + 0.7 * ((place + 0.5) / len(rules) - 0.5)
            ax.hlines(y, 100 * own.low, 100 * own.high, colour, lw=1.1)
            look: dict[str, Any] = {
                "marker": "osD^"[place % 4],
                "mfc": colour if place else "white",
            }
            ax.plot(100 * own.rate, y, ls="", ms=4.5, c=colour, label=f"{kind}, {rule}", **look)
        ax.axvline(100 * target, color=GREY, ls="--", lw=0.8, zorder=0)
        _rung_axis(ax, rungs)
        ax.set_xlabel("Test images flagged (%)")
