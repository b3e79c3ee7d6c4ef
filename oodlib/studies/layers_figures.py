"""Figures of the ``layers`` study: what a score does along the depth of a network."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.ticker import MaxNLocator

from oodlib.plots import intervals, network_name
from oodlib.plots.marks import one_legend, series_style
from oodlib.plots.theme import BLACK, BLUE, GREEN, GREY, OOD, set_name, style, title
from oodlib.plots.trends import trend

#: The columns that name a network, over its seeds.
NETWORK = ["weights", "backbone", "id"]
#: What each value of ``weights`` is called, nearest to the source first.
GROUPS = {
    "published": "Published CIFAR networks",
    "pretrained": "ImageNet backbones",
    "trained": "Baseline classifiers",
}
KINDS = {
    "near": {"color": OOD, "marker": "o", "label": "Near OOD"},
    "far": {"color": BLUE, "marker": "s", "label": "Far OOD"},
    "corrupted": {"color": GREEN, "marker": "^", "label": "Corrupted ID"},
}
_GAIN = "Gain over the final energy (AUROC points)"


def _name(backbone: object, known: object) -> str:
    """Name a network with its ID set, for a figure. A dollar sign in a name stays text."""
    network = network_name(str(backbone)).partition(",")[0]
    return f"{network}, {set_name(str(known))}".replace("$", r"\$")


def correlations(summary: pd.DataFrame) -> pd.DataFrame:
    """Correlate each two detectors' AUROCs over the pairs."""
    return summary.pivot_table("auroc", ["id", "ood"], "detector").corr()


def readings_diagram() -> None:
    """Draw the three ways from a block's activations to its energy."""
    _, ax = plt.subplots(figsize=(7.4, 4.3))
    ax.set(xlim=(0, 100), ylim=(0, 100))
    ax.axis("off")

    def box(x: float, y: float, text: str, colour: str = GREY, fitted: bool = False) -> object:
        frame = {"boxstyle": "round,pad=0.45", "ec": colour, "fc": (colour, 0.2 * fitted)}
        return ax.text(x, y, text, ha="center", va="center", size=8.5, bbox=frame).get_bbox_patch()

    def chain(y: float, boxes: Mapping[float, object]) -> None:
        for (x, a), (to, b) in zip(boxes.items(), list(boxes.items())[1:], strict=False):
            arrow((x, y), (to, y), a, b)

    def arrow(start: tuple, end: tuple, a: object, b: object, bend: str = "arc3") -> None:
        look = {"arrowstyle": "-|>", "color": BLACK, "connectionstyle": bend}
        ax.annotate("", end, start, arrowprops=look | {"patchA": a, "patchB": b}, zorder=4)

    top: dict[float, str] = {
        5: "Image",
        19: "Block b",
        31: "…",
        44: "Last block",
        60: "Average",
        74: "Head",
    }
    network = {x: box(x, 93, text) for x, text in (top | {91: "Final energy"}).items()}
    chain(93, network)
    source = box(19, 76, "Activations: channels × positions")
    arrow((19, 93), (19, 76), network[19], source)
    average, energy = "Average over\npositions", "−logsumexp\nof the logits"
    routes: dict[str, dict[float, str]] = {
        "probe": {33: average, 61: "A new linear head,\nfitted for block b", 91: energy},
        "shared": {
            33: average,
            53: "Ridge map, if the\nwidths differ",
            72.5: "The network's\nown head",
            91: energy,
        },
        "raw": {33: "Flatten", 91: "−logsumexp of\nthe activations"},
    }
    for y, (reading, steps) in zip((55, 32, 9), routes.items(), strict=True):
        colour = style(f"{reading}_energy")["color"]
        boxes = {x: box(x, y, text, colour, fitted=x in (53, 61)) for x, text in steps.items()}
        chain(y, boxes)
        arrow((6, 76), (33, y), source, boxes[33], "angle,angleA=-90,angleB=180")
        ax.text(8, y + 2, title(f"{reading}_energy"), weight="bold", size=9, va="bottom")


def probe_accuracy(probes: pd.DataFrame) -> None:
    """Draw each network's probe accuracy against its depth, as a share of its blocks."""
    _, ax = plt.subplots(figsize=(6.4, 3.6))
    for place, (labels, rows) in enumerate(probes.groupby(NETWORK, sort=False)):
        line = 100 * rows.groupby("block").accuracy.mean()
        look = series_style(None, place)
        look["label"] = _name(*labels[1:])
        ax.plot(100 * line.index / line.index.max(), line, lw=1.2, ms=3.5, **look)
    ax.set(xlabel="Depth (% of the blocks read)", ylabel="Probe accuracy (%)", ylim=(0, 101))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def evidence_by_depth(depth: pd.DataFrame) -> None:
    """Draw AUROC against ``block``, in a row for each network and a column for each ``kind``."""
    rows = list(depth.groupby(NETWORK, sort=False))
    kinds = [kind for kind in KINDS if kind in set(depth.kind)]
    size = 7.2, 0.9 + 1.8 * len(rows)
    figure, axes = plt.subplots(len(rows), len(kinds), figsize=size, sharey=True, squeeze=False)
    for row, (labels, table) in zip(axes, rows, strict=True):
        for ax, kind in zip(row, kinds, strict=True):
            heading = f"{_name(*labels[1:])}: {kind} OOD"
            trend(
                table[table.kind == kind], "block", ax=ax, title=heading, ylabel="", ylim=(0, 102)
            )
            ax.axhline(50, color=GREY, lw=0.8, ls=":")
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.supxlabel("Block", size=10)
    figure.supylabel("AUROC (%)", size=10)


def by_group(table: pd.DataFrame, rows: str, value: str = "auroc") -> None:
    """Draw ``value`` on each ``kind`` of shift, in a panel for each group of ``weights``."""
    groups = [key for key in GROUPS if key in set(table.weights)]
    size = 6.4, 0.8 + len(groups) * (0.35 + 0.25 * table[rows].nunique())
    figure, axes = plt.subplots(len(groups), figsize=size, sharex=True, squeeze=False)
    for ax, key in zip(axes[:, 0], groups, strict=True):
        intervals(table[table.weights == key], rows, "kind", value, ax, KINDS)
        ax.set(title=GROUPS[key], xlabel="")
    ax.set_xlabel("Mean AUROC (%)" if value == "auroc" else _GAIN)
    one_legend(figure)


def answer(gains: pd.DataFrame) -> None:
    """Draw one detector's gain over the final energy, in a row for each group of ``weights``."""
    table = pd.concat(gains[gains.weights == key].assign(group=GROUPS[key]) for key in GROUPS)
    intervals(table, "group", "kind", "difference", looks=KINDS).set_xlabel(_GAIN)
