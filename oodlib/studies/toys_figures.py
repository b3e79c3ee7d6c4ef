"""Figures of problems in the plane. Each is drawn from tables whose column ``id`` names the toy."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from oodlib.plots.marks import one_legend
from oodlib.plots.theme import BLACK, BLUE, GREEN, GREY, INDIGO, OOD, WIDTH, title
from oodlib.plots.trends import trend
from oodlib.results import Results

Tables = Mapping[str, pd.DataFrame] | Results
_CLASSES = ((BLUE, "o"), (GREEN, "s"), (INDIGO, "^"))


def _rows(tables: Tables, name: str, toy: str) -> pd.DataFrame:
    table = tables[name]
    return table[table["id"] == toy]


def setting(tables: Tables, toy: str) -> None:
    """Draw a toy's points and decision regions, beside two detectors' AUROC along its knob."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(5.4, 3.2), width_ratios=(4, 5))
    about = _rows(tables, "settings", toy).iloc[0]
    _data(left, _rows(tables, "points", toy), _rows(tables, "heads", toy), about.reach)
    left.set_title(f"The data, knob at {about.hard:g}")
    summary = _rows(tables, "summary", toy).sort_values("knob", kind="stable")
    predicted = _rows(tables, "predictions", toy)
    shown = summary[summary.detector.isin([about.fails, about.rival, "bayes"])]
    trend(shown, "knob", ax=right, xlabel=about.knob, xscale=about.scale, title="From easy to hard")
    right.axhline(50, color=GREY, lw=0.6, ls=":")
    label = f"Theory for {title(about.fails)}"
    right.plot(predicted.knob, 100 * predicted.auroc, "ok", ms=9, mfc="none", mew=0.7, label=label)
    right.set_xticks(predicted.knob, [f"{knob:g}" for knob in predicted.knob])
    right.minorticks_off()
    right.xaxis.set_inverted(about.hard < about.easy)
    figure.legends.clear()  # one legend serves both panels
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1, handletextpad=0.4)


def _data(ax: Axes, points: pd.DataFrame, head: pd.DataFrame, reach: float) -> None:
    side = np.linspace(-reach, reach, 300)
    logits = np.stack(np.meshgrid(side, side), -1) @ head[["x", "y"]].to_numpy().T
    regions = (logits + head.bias.to_numpy()).argmax(-1)
    tints = ListedColormap([colour for colour, _ in _CLASSES])
    box = (-reach, reach, -reach, reach)
    ax.imshow(regions, tints, vmin=0, vmax=2, alpha=0.13, origin="lower", extent=box)
    _dots(ax, points)
    ax.set(xlim=box[:2], ylim=box[2:], xlabel="Feature x", ylabel="Feature y")


def _dots(ax: Axes, points: pd.DataFrame) -> None:
    known, unknown = points[points.label >= 0], points[points.label < 0]
    size = 7 if len(known) > 30 else 40
    for number, (_, rows) in enumerate(known.groupby("label")):
        colour, marker = _CLASSES[number]
        ax.scatter(rows.x, rows.y, size, colour, marker=marker, lw=0, label=f"Class {number + 1}")
    ax.scatter(unknown.x, unknown.y, 9, OOD, marker="x", lw=0.6, label="OOD")


def duel(tables: Tables, toy: str) -> None:
    """Shade the plane by the score of the detector that fails on a toy, and by its rival's."""
    about, summary = _rows(tables, "settings", toy).iloc[0], _rows(tables, "summary", toy)
    aurocs = summary[summary.knob == about.hard].set_index("detector").auroc
    figure, axes = plt.subplots(1, 2, figsize=(WIDTH, 2.8))
    for ax, name in zip(axes, [about.fails, about.rival], strict=True):
        field = _rows(tables, "fields", toy).pivot(index="y", columns="x", values=name)
        ax.contourf(field.columns, field.index, field, range(0, 101, 10), cmap="Greys", vmax=260)
        _dots(ax, _rows(tables, "points", toy).groupby("label").head(45))
        limits = -about.reach, about.reach
        ax.set(xlim=limits, ylim=limits, xticks=[], yticks=[], aspect="equal")
        ax.set_title(f"{title(name)}: AUROC {100 * aurocs[name]:.0f}", weight="bold")
        ax.spines[:].set(visible=True, color=GREY)
    one_legend(figure)
    figure.supxlabel("The darker the ground, the more OOD the detector finds it", size=9.5)


def cloud_maps(tables: Tables) -> None:
    """Colour each place of the OOD cloud by a detector's AUROC there, under the training points."""
    cloud, points = tables["cloud"], tables["cloud_points"].query("label >= 0")
    figure, axes = plt.subplots(1, 2, figsize=(WIDTH, 2.5), sharey=True)
    for ax, name in zip(axes, ["msp", "mahalanobis"], strict=True):
        field = 100 * cloud[cloud.detector == name].pivot(index="y", columns="x", values="auroc")
        shades = ax.pcolormesh(field.columns, field.index, field, cmap="RdBu", vmin=-15, vmax=115)
        for number, (_, rows) in enumerate(points.groupby("label")):
            ax.scatter(rows.x, rows.y, 5, BLACK, marker=_CLASSES[number][1], lw=0, alpha=0.7)
        ax.set(aspect="equal", xlabel="Cloud's x")
        ax.set_title(title(name))
    axes[0].set_ylabel("Cloud's y")
    bar = figure.colorbar(shades, ax=axes, ticks=[0, 50, 100], label="AUROC (%)", shrink=0.85)
    bar.ax.set_ylim(0, 100)
