"""What the chapter on pairs reads and draws from the stored tables."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import pandas as pd

from oodlib.plots.theme import BLACK, GREY, WIDTH, style, title


def architecture(network: str) -> str:
    """Name a network's architecture for a reader."""
    names = {"densenet": "DenseNet", "resnet56": "ResNet-56"}
    return names.get(network.partition("_cifar")[0], f"{network} network")


def classifiers(models: pd.DataFrame) -> pd.DataFrame:
    """Average the classifiers over their seeds, and add their training images for each feature."""
    keys = [key for key in ("network", "id", "data") if key in models]
    table = models.drop(columns="seed").groupby(keys, sort=False, as_index=False).mean()
    return table.assign(per_feature=table.train_images / table.features)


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
