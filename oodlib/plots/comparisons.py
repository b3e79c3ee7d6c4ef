"""Figures that compare detectors. Each draws a table that a ``Scoreboard`` made."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oodlib.plots.marks import (
    box_cells,
    interval_marks,
    label_rows,
    one_legend,
    series_style,
    slant,
)
from oodlib.plots.theme import BLACK, GREY, SKY, TEXT, WIDTH, pair_names, title


def _grid(summary: pd.DataFrame) -> pd.DataFrame:
    """AUROC in points, a row for each pair and a column for each detector, in the table's order."""
    named = summary.assign(pair=pair_names(summary))
    return 100 * named.pivot_table("auroc", "pair", "detector", sort=False)


def _heights(rows: pd.Series, names: list[str], place: int, count: int) -> pd.Series:
    """Put the marks of one of ``count`` series at its ``place`` within each named row."""
    return rows.map(names.index).astype(float) + 0.7 * ((place + 0.5) / count - 0.5)


def heat_map(summary: pd.DataFrame) -> None:
    """Draw AUROC by pair and detector, shaded by the gap to the pair's best, which is boxed.

    Each panel holds up to eight detectors, and names its own rows.
    """
    grid = _grid(summary).rename(columns=title)
    behind = grid.rsub(grid.max(axis=1), axis=0)
    panels = np.array_split(np.arange(grid.shape[1]), math.ceil(grid.shape[1] / 8))
    size = WIDTH, 0.6 + len(panels) * (0.9 + 0.2 * len(grid))
    figure, axes = plt.subplots(len(panels), figsize=size, squeeze=False)
    look = {"cmap": "Oranges", "linewidths": 0.5, "cbar": False, "annot_kws": {"size": TEXT}}
    for ax, some in zip(axes[:, 0], panels, strict=True):
        gaps = behind.iloc[:, some]
        sns.heatmap(gaps, vmin=0, vmax=30, annot=grid.iloc[:, some], fmt=".0f", ax=ax, **look)
        box_cells(ax, gaps.to_numpy() == 0)
        ax.set(xlabel="", ylabel="")
        slant(ax)
    bar = figure.colorbar(ax.collections[0], ax=axes[0, 0], extend="max", location="top")
    bar.set_label("Points behind the pair's best")


def win_matrix(comparisons: pd.DataFrame) -> None:
    """Draw on how many pairs each row's detector beats, ties with and loses to each column's."""
    counts = {
        outcome: pd.crosstab(
            comparisons.a, comparisons.b, comparisons.outcome == outcome, aggfunc="sum"
        )
        for outcome in ("win", "tie", "loss")
    }
    net = (counts["win"] - counts["loss"]).astype(float)
    order = net.sum(axis=1).sort_values(ascending=False).index
    wins, ties, losses = (
        c.loc[order, order].fillna(0).astype(int).astype(str) for c in counts.values()
    )
    most = float(sum(counts.values()).max(axis=None))  # type: ignore[union-attr]
    _, ax = plt.subplots(figsize=(1.7 + 0.39 * len(order), 2 + 0.27 * len(order)))
    sns.heatmap(
        net.loc[order, order].rename(index=title, columns=title),
        annot=wins + "/" + ties + "/" + losses,
        fmt="",
        annot_kws={"size": 6.3},
        cmap="RdBu",
        vmin=-most,
        vmax=most,
        linewidths=0.5,
        cbar=False,
        ax=ax,
    )
    ax.set(xlabel="Against this detector", ylabel="Wins / ties / losses of this detector")
    slant(ax)


def intervals(
    table: pd.DataFrame,
    rows: str = "detector",
    series: str | None = None,
    value: str = "auroc",
    ax: Axes | None = None,
    looks: Mapping[Any, dict[str, Any]] | None = None,
) -> Axes:
    """Draw ``value`` in points, with a line for its interval and a pale band for its seeds' range.

    There is a row for each entry of the column ``rows`` (or for each ``"pair"``), and within it a
    mark for each entry of the column ``series``. ``looks`` may give a series Matplotlib keywords.
    """
    table = table.assign(pair=pair_names(table)) if rows == "pair" else table
    names = list(table[rows].unique())
    groups = list(table.groupby(series, sort=False)) if series else [("", table)]
    if ax is None:
        _, ax = plt.subplots(figsize=(WIDTH, 1.2 + len(names) * (0.13 + 0.09 * len(groups))))
    for place, (name, group) in enumerate(groups):
        look = series_style(name, place, series) | ({} if series else {"color": BLACK})
        look |= (looks or {}).get(name, {})
        y = _heights(group[rows], names, place, len(groups))
        interval_marks(ax, group, value, y, ms=4, **look)
    label_rows(ax, [title(name) for name in names])
    ax.set_xlabel("AUROC (%)" if value == "auroc" else "AUROC difference (points)")
    if value == "difference":
        ax.axvline(0, color=GREY, lw=0.8, zorder=0)
    if series and not ax.figure.legends:
        one_legend(ax.figure)
    return ax


def errors(summary: pd.DataFrame, names: pd.Series) -> Axes:
    """Draw a named bar for each row's error, which is 100 less its AUROC, with its interval."""
    _, ax = plt.subplots(figsize=(WIDTH, 0.7 + 0.32 * len(summary)))
    error, least, most = (100 * (1 - summary[column]) for column in ("auroc", "high", "low"))
    ax.barh(names, error, 0.7, color=SKY)
    ax.hlines(names, least, most, BLACK, lw=1.1)
    for place, (value, end) in enumerate(zip(error, most, strict=True)):
        ax.text(end, place, f" {value:.1f}", va="center")
    ax.margins(x=0.14)
    ax.set(xlabel="Error (100 − AUROC)", xlim=(0, None))
    ax.tick_params(axis="y", length=0)
    ax.invert_yaxis()
    return ax


def runs_by_pair(table: pd.DataFrame) -> Figure:
    """Draw AUROC in a panel for each ``pair``, a row for each detector, a mark for each ``run``."""
    panels, runs = list(table.groupby("pair", sort=False)), list(table["run"].unique())
    across = min(len(panels), 2 if len(panels) < 5 else 3)
    down = math.ceil(len(panels) / across)
    rows = table.groupby("pair")["detector"].nunique().max()
    size = max(7.2, 4.2 * across), 0.4 + down * (0.9 + rows * (0.1 + 0.08 * len(runs)))
    figure = plt.figure(figsize=size, dpi=min(140, 30_000 / size[1]))
    marks = {}
    for number, (pair, panel) in enumerate(panels, 1):
        ax, names = figure.add_subplot(down, across, number), list(panel["detector"].unique())
        for run, group in panel.groupby("run", sort=False):
            place = runs.index(run)
            y = _heights(group["detector"], names, place, len(runs))
            interval_marks(ax, group, "auroc", y, ms=4, **series_style(None, place))
            marks[run] = ax.lines[-1]
        label_rows(ax, names)
        ax.set_title(textwrap.fill(pair, 36))
        ax.set_xlabel("AUROC (%)")
    if len(runs) > 1:
        columns = max(1, 35 * across // (6 + max(map(len, runs))))
        figure.legend([marks[run] for run in runs], runs, loc="outside upper center", ncols=columns)
    return figure
