"""What the chapter on pairs reads from the stored tables."""

import pandas as pd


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
