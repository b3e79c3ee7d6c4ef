"""Figures of the ``layers`` study: what a score does along the depth of a network."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from oodlib.plots.marks import interval_marks, label_rows, series_style
from oodlib.plots.theme import BLACK, BLUE, GREEN, GREY, OOD, set_name, style, title

#: The columns that name a network, over its seeds.
NETWORK = ["weights", "backbone", "id"]
#: What each value of ``weights`` is called, nearest to the source first.
GROUPS = {
    "published": "Published CIFAR networks",
    "pretrained": "ImageNet backbones",
    "trained": "Baseline classifiers",
}
_NAMES = {
    "small": "Baseline",
    "densenet_cifar10": "DenseNet",
    "densenet_cifar100": "DenseNet",
    "resnet56_cifar10": "ResNet-56",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "vit_base": "ViT-B",
    "vit_base_128px": "ViT-B",
    "dinov2_small": "DINOv2",
}
KINDS = {
    "near": {"color": OOD, "marker": "o", "label": "Near OOD"},
    "far": {"color": BLUE, "marker": "s", "label": "Far OOD"},
    "corrupted": {"color": GREEN, "marker": "^", "label": "Corrupted ID"},
}


def network_name(backbone: object, known: object) -> str:
    """Name a network with its ID set, for a figure. A dollar sign in a name stays text."""
    return f"{_NAMES.get(str(backbone), backbone)}, {set_name(str(known))}".replace("$", r"\$")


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
        look["label"] = network_name(*labels[1:])
        ax.plot(100 * line.index / line.index.max(), line, lw=1.2, ms=3.5, **look)
    ax.set(xlabel="Depth (% of the blocks read)", ylabel="Probe accuracy (%)", ylim=(0, 101))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def evidence_by_depth(depth: pd.DataFrame) -> None:
    """Draw AUROC against ``block``, in a row for each network and a column for each ``kind``."""
    rows = list(depth.groupby(NETWORK, sort=False))
    kinds = [kind for kind in KINDS if kind in set(depth.kind)]
    size = 6.4, 0.9 + 1.8 * len(rows)
    figure, axes = plt.subplots(len(rows), len(kinds), figsize=size, sharey=True, squeeze=False)
    for row, (labels, table) in zip(axes, rows, strict=True):
        for ax, kind in zip(row, kinds, strict=True):
            for name, line in table[table.kind == kind].groupby("detector", sort=False):
                look = style(str(name))
                band = 100 * line.low, 100 * line.high
                ax.fill_between(line.block, *band, color=look["color"], alpha=0.2, lw=0)
                ax.plot(line.block, 100 * line.auroc, lw=1.2, ms=3.5, clip_on=False, **look)
            ax.axhline(50, color=GREY, lw=0.8, ls=":")
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            ax.set(title=f"{network_name(*labels[1:])}: {kind} OOD", ylim=(0, 100))
    figure.supxlabel("Block", size=10)
    figure.supylabel("AUROC (%)", size=10)
    lines = {line.get_label(): line for ax in axes.flat for line in ax.lines[:-1]}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=3)


def by_group(table: pd.DataFrame, rows: str, value: str = "auroc") -> None:
    """Draw ``value`` on each ``kind`` of shift, in a panel for each group of ``weights``."""
    panels = [
        (name, part) for key, name in GROUPS.items() if len(part := table[table.weights == key])
    ]
    size = 6.4, 0.8 + len(panels) * (0.35 + 0.25 * table[rows].nunique())
    figure, axes = plt.subplots(len(panels), figsize=size, sharex=True, squeeze=False)
    for ax, (name, part) in zip(axes[:, 0], panels, strict=True):
        _by_kind(ax, part, part[rows].map(title), value)
        ax.set_title(name)
    _finish(figure, value)


def answer(gains: pd.DataFrame) -> None:
    """Draw one detector's gain over the final energy, in a row for each group of ``weights``."""
    figure, ax = plt.subplots(figsize=(4.8, 2.8))
    table = pd.concat(gains[gains.weights == key] for key in GROUPS)
    _by_kind(ax, table, table.weights.map(GROUPS).str.replace(" ", "\n", n=1), "difference")
    _finish(figure, "difference")


def _by_kind(ax: Axes, table: pd.DataFrame, labels: pd.Series, value: str) -> None:
    names = list(labels.unique())
    for place, (kind, look) in enumerate(KINDS.items()):
        if (chosen := table.kind == kind).any():
            y = labels[chosen].map(names.index).astype(float) + 0.24 * (place - 1)
            interval_marks(ax, table[chosen], value, y, ms=4.5, **look)
    label_rows(ax, names)
    if value == "difference":
        ax.axvline(0, color=GREY, lw=0.8, zorder=0)


def _finish(figure: Figure, value: str) -> None:
    gain = "Gain over the final energy (AUROC points)"
    figure.axes[-1].set_xlabel("Mean AUROC (%)" if value == "auroc" else gain)
    marks = {
        k: v for ax in figure.axes for v, k in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=3)
