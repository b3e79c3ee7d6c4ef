"""The ``leaderboard`` study: the tables of unlike runs in one form, so that they can be joined."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from oodlib._utils import project
from oodlib.results import Results

#: What a study calls the label that names its network.
NETWORK_LABELS = ("network", "backbone", "model")
#: Labels that only describe a pair or a network, and so tell no methods apart.
DESCRIPTIONS = ("group", "kind", "saturated", "weights", "family", "designed")
FIGURES = ["auroc", "fpr95_id_positive", "accuracy"]
_ENTRY = ["id", "ood", "detector", "seed"]


def published_run(study: str) -> Results:
    """Open the run of a study that the book shows."""
    return Results(project.published() / study)


def networks(results: Results, table: pd.DataFrame) -> pd.Series:
    """Name each row's network. A user's ``model`` has the start of its digest after its name."""
    given = results.parameters
    names = pd.Series(given.get("network", "unnamed"), table.index, dtype=object)
    if label := next((label for label in NETWORK_LABELS if label in table), None):
        names = table[label].fillna(names)
    if not (given.get("model") and (model := results.record.get("model"))):
        return names
    # The backbones beside it are still ours. Version 0.1 has their name in that of the ID set.
    ours = names.isin(given.get("backbones", [])) | (names == "all")
    ours |= table.reindex(columns=["group"])["group"] == "pretrained backbones"
    return names.where(ours, f"{model['name']} {model['digest'][:8]}")


def entries(results: Results, usual: Mapping[str, Any], strict: bool = False) -> pd.DataFrame:
    """Return a run's ``metrics``, with the columns ``network``, ``variant`` and ``usual``.

    Args:
        results: The run.
        usual: The value that each of these labels has in the study's usual setting.
        strict: Refuse any further label. Otherwise their values make up a row's variant.
    """
    table = results["metrics"]
    keys = results.record.get("declarations", {}).get("metrics", {}).get("keys", [])
    others = [key for key in keys if key not in {*_ENTRY, *NETWORK_LABELS, *DESCRIPTIONS, *usual}]
    if strict and others:
        raise ValueError(
            f"The table metrics of {results.folder} has the label {others[0]!r}, which the "
            "leaderboard does not know. In its notebook, add it to USUAL."
        )
    if missing := [name for name in [*_ENTRY, "auroc"] if name not in table]:
        raise ValueError(f"The table metrics of {results.folder} has no column {missing[0]!r}.")
    settings = {label: value for label, value in usual.items() if label in table}
    # Under its ImageNet head, a backbone is another classifier than under the ID set's head.
    names, family = networks(results, table), table.reindex(columns=["family"]).family
    names = names.mask(family == "Backbones, own head", names + " (own head)")
    return table.reindex(columns=[*_ENTRY, "sees", *FIGURES, "n_id", "n_ood"]).assign(
        sees=table.get("sees", "unknown"),
        network=names,
        variant=[", ".join(map(str, row.dropna())) for _, row in table[others].iterrows()],
        usual=(table[list(settings)] == pd.Series(settings, dtype=object)).all(axis=1),
    )


def by_pair(fusion: Results) -> pd.DataFrame:
    """Return each detector's mean AUROC on each pair of a fusion run, the corrupted ones too."""
    names = [name for name in ("summary", "corrupted") if name in fusion.record["tables"]]
    table = pd.concat([fusion[name] for name in names], ignore_index=True)
    # A run of version 0.1 does not sort its pairs.
    defaults = {"kind": "near and far", "saturated": False}
    table = table.assign(**{k: v for k, v in defaults.items() if k not in table})
    columns = ["id", "ood", *defaults, "detector", "auroc"]
    return table[columns].assign(network=networks(fusion, table))


def by_model(foundation: Results) -> pd.DataFrame:
    """Rank the detectors of a foundation run on each pretrained model and group of pairs."""
    keys, summary = ["network", "group", "detector"], foundation["summary"]
    singles = summary.auroc.where(summary.detector != "fusion")
    best = singles.groupby([summary[key] for key in ("network", "group", "id", "ood")])
    regrets = summary.assign(regret=best.transform("max") - summary.auroc).groupby(keys).regret
    table = foundation["means"][[*keys, "auroc", "low", "high", "fpr95_id_positive"]]
    table = table.join(regrets.agg(mean_regret="mean", worst_regret="max", pairs="size"), on=keys)
    table = table[table.network != foundation.parameters["network"]]
    table = table.sort_values("auroc", ascending=False, kind="stable")
    return table.rename(columns={"group": "kind"}).round(4)


# What the exercise is checked against.


def gain(own: np.ndarray, msp: np.ndarray) -> float:
    """Return the mean lead over MSP, on the pairs where ``own`` is not NaN."""
    return float(np.nanmean(own - msp))


def draw_aurocs(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a method's AUROCs, with some pairs missing, and MSP's."""
    own, msp = random.uniform(50, 100, (2, random.integers(4, 8))).round()
    own[random.choice(len(own), random.integers(len(own) - 2), replace=False)] = np.nan
    return own, msp
