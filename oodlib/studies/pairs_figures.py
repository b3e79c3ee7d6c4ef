"""What the chapter on pairs reads and draws from the stored tables."""

from collections.abc import Mapping
from math import nan

import matplotlib.pyplot as plt
import pandas as pd

from oodlib.plots import intervals
from oodlib.plots.theme import BLACK, GREY, WIDTH, network_name, style, title


def architecture(network: str) -> str:
    """Name a network without the ID set that it was trained on."""
    return network_name(network).partition(",")[0]


def winners(summary: pd.DataFrame) -> pd.DataFrame:
    """Keep the row of the best detector on each pair."""
    return summary.loc[summary.groupby(["id", "ood"], sort=False).auroc.idxmax()]


def flip(summary: pd.DataFrame, titles: Mapping[str, str]) -> None:
    """Draw each detector's AUROC as a bar, in a panel for each OOD set that has a title."""
    _, axes = plt.subplots(1, len(titles), figsize=(WIDTH, 2.4), sharey=True)
    for ax, (ood, words) in zip(axes, titles.items(), strict=True):
        rows = summary[summary.ood == ood]
        auroc, low, high = (100 * rows[column] for column in ("auroc", "low", "high"))
        colours = [style(name)["color"] for name in rows.detector]
        errors = {"yerr": [auroc - low, high - auroc], "ecolor": BLACK}
        bars = ax.bar(rows.detector.map(title), auroc, 0.6, color=colours, **errors)
        ax.bar_label(bars, fmt="%.0f", size=12, weight="bold")
        ax.axhline(50, color=GREY, ls=":", zorder=0)
        ax.set(title=words, ylim=(0, 104))
    axes[0].set_yticks([0, 50, 100], ["0", "guessing 50", "perfect 100"])
    axes[0].set_ylabel("AUROC")


def tally(counts: pd.DataFrame) -> None:
    """Draw on how many pairs ``a`` is ahead of ``b``: in the paper, and for us, tuned or not."""
    plain = {"odin_no_noise": "odin", "odin_tuned": "odin", "mahalanobis_tuned": "mahalanobis"}
    a, b = (counts[side].replace(plain).map(title) for side in "ab")
    tuned = (counts.a + counts.b).str.contains("_tuned")
    mark = tuned.map({False: "Ours, default", True: "Ours, tuned"})
    ours = counts.assign(match=a + "\nover " + b, mark=mark)
    theirs = ours[~tuned].assign(mark="Their draft", ahead=ours.published, low=nan, high=nan)
    rows = pd.concat([theirs, ours])
    rows[["ahead", "low", "high"]] /= 100  # so that a point is one pair
    looks = {"Their draft": {"color": BLACK, "marker": "*"}}
    ax = intervals(rows, "match", "mark", "ahead", looks=looks)
    ax.axvline(counts.pairs.max() / 2, color=GREY, ls=":", zorder=0)
    ax.set_xlabel(f"Pairs, of {counts.pairs.max():.0f}, on which the first is ahead")
