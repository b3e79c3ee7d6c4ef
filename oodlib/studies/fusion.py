"""The ``fusion`` study: the networks that it scores, its side analyses and its claims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from oodlib import models, plots
from oodlib._utils import hardware
from oodlib._utils.timing import race
from oodlib.activations import Activations
from oodlib.data import STRENGTHS, IDData, ImageSet, OODData, corrupt, load, load_ood
from oodlib.detectors import Detector, create
from oodlib.experiment import Run, Scoreboard, Trial
from oodlib.experiment.claims import MARGIN, OURS
from oodlib.extraction import extract
from oodlib.statistics import outcome

_PAIR = ["network", "id", "ood"]
_LEAD = "Its mean AUROC over networks, less that of the best single detector"
_UNTUNED = " No single detector is tuned, and on the backbones they are fitted on few images."
_CAVEAT = "This is our own design. The held-out pairs share data sets with the design pairs."


@dataclass(frozen=True, eq=False, repr=False)
class Case(Trial):
    """A trial with the name of its network, whose model must not be changed afterwards.

    A trial checks its model at every look at the activations, which for a large network costs more
    than most detectors do. A case looks once.
    """

    source: Trial
    network: str

    @classmethod
    def of(cls, trial: Trial, network: str) -> Self:
        """Name a trial's network."""
        return cls(trial.id, trial.seed, trial.model, trial.data, trial.ood_data, trial, network)

    train = cached_property(lambda self: self.source.train)
    calibration = cached_property(lambda self: self.source.calibration)
    test = cached_property(lambda self: self.source.test)
    accuracy = cached_property(lambda self: self.source.accuracy)

    @cached_property
    def ood(self) -> dict[str, Activations]:
        """Activations of each OOD set's test part."""
        return {name: self.activations(parts.test) for name, parts in self.ood_data.items()}

    def activations(self, images: ImageSet) -> Activations:
        return self.source.activations(images)

    def corrupted(self, count: int, severity: int) -> Self:
        """Put damaged copies of the first ``count`` ID test images in the OOD sets' place."""
        copies = {kind: corrupt(self.data.test[:count], kind, severity) for kind in STRENGTHS}
        return replace(self, ood_data={k: OODData(v[:0], v) for k, v in copies.items()})


def record_imagenet(run: Run, oods: Sequence[str], size: int) -> pd.DataFrame:
    """Score torchvision's first ResNet-50, which most papers use, with ImageNet-1k as ID.

    A fifth of the validation images fit the detectors, and are not scored. That is too few to
    estimate anything class by class. ASH also runs at its authors' percentile for this network.
    """
    train, test = load("imagenet_val", "test", size).split(0.2)
    data, network = IDData(train, train[:0], test), "resnet50.tv_in1k"
    model, ood_data = hardware.place(models.load(network)), {n: load_ood(n, data) for n in oods}
    case, board = Case.of(Trial("imagenet_val", 0, model, data, ood_data), network), Scoreboard()
    run.used(case)
    names = ["msp", "max_logit", "energy", "entropy", "gen", "gradnorm", "react", "dice"]
    for name in [*names, "ash", "ash(percentile=90)", "scale"]:
        board.record(case, name, create(name).fit(case.train).score, network=case.network)
    return run.table("imagenet", board.summary(_PAIR))


def cost(case: Case, detectors: Mapping[str, Detector]) -> pd.DataFrame:
    """Return each fitted detector's processor time from images to scores, in forward passes."""
    test = case.test[:256]
    work = {name: partial(one.score, test) for name, one in detectors.items()}
    forward = {"forward pass": partial(extract, case.model, case.data.test[:256])}
    seconds = race({**forward, **work}, rounds=3, clock="cpu")[0].seconds.to_numpy()
    return pd.DataFrame({"detector": list(detectors), "passes": 1 + seconds[1:] / seconds[0]})


def record_claims(
    run: Run, board: Scoreboard, standings: pd.DataFrame, pools: Mapping[str, list[str]]
) -> None:
    """Judge the targets, which were set before any held-out pair was scored, saturated or not."""
    judged = "held out" if "held out" in pools else "design pairs"
    unseen = board.only(group=pools[judged])
    run.claim(
        "Fusion has the best mean AUROC of the ID-only detectors, on pairs it was not designed on.",
        "",
        *_lead(unseen),
        _CAVEAT + _UNTUNED,
        source=OURS,
        margin=MARGIN,
    )
    parts = {
        "that others trained in full": board.only(group="published networks"),
        "that it met only after every earlier run": board.only(
            network=run.parameters["added_last"]
        ),
    }
    for which, part in parts.items():
        caveat = "Several of these networks share an author and a recipe." + _UNTUNED
        claim = f"Fusion keeps that lead on networks {which}."
        run.claim(claim, "", *_lead(part), caveat, source=OURS, margin=MARGIN)
    rival = _strongest(unseen)
    run.table("leads", unseen.compare([("fusion", rival)], ["network", "id"]))
    singles = standings[standings.detector != "fusion"].set_index("detector")
    # A maximum over pairs has no DeLong interval, so the mean and every seed must agree.
    safest = singles[singles.group == judged].worst_regret.idxmin()
    entries = unseen.metrics()
    rooms = [_room(entries, safest), *(_room(one, safest) for _, one in entries.groupby("seed"))]
    run.claim(
        "On the held-out pairs, fusion's worst regret is under half that of any single detector.",
        "",
        f"Half the worst regret of the safest single detector, {plots.title(safest)}, "
        "less fusion's",
        {"difference": rooms[0], "low": None, "high": None, "outcome": outcome(rooms)},
        _CAVEAT + " A worst case rests on one pair, so it is less certain than a mean.",
        source=OURS,
    )


def _strongest(board: Scoreboard) -> str:
    """Name the single detector with the best mean over networks, of those that ran on them all."""
    entries = board.metrics().detector.value_counts()
    singles = list(entries.index[entries == entries.max()].drop("fusion"))
    means = board.only(detector=singles).over("network", "id").summary([])
    return str(means.detector[means.auroc.idxmax()])


def _lead(board: Scoreboard) -> tuple[str, Any]:
    if not len(board):
        return _LEAD, "No such network was run."
    rival = _strongest(board)
    found = board.over("network", "id").compare([("fusion", rival)], by=[])
    return f"{_LEAD}, {plots.title(rival)}", found.iloc[0]


def _room(entries: pd.DataFrame, rival: str) -> float:
    """Return how far fusion's worst regret is below half of the rival's."""
    aurocs = entries.pivot_table("auroc", _PAIR, "detector")
    best = aurocs.drop(columns="fusion").max(axis=1)
    return (best - aurocs[rival]).max() / 2 - (best - aurocs["fusion"]).max()


# What the exercises are checked against.


def fuse(meaning: np.ndarray, look: np.ndarray, margin: float) -> np.ndarray:
    """Return fusion's rule, on ``(images, scores)`` and ``(images, blocks)`` p-values."""
    return -np.log(meaning).mean(1) + np.maximum(0, -np.log(look).mean(1) - margin)


def draw_p_values(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, float]:
    """Draw the arguments of :func:`fuse`."""
    images = random.integers(2, 4)
    meaning, look = (random.uniform(0.01, 1, (images, random.integers(3, 6))) for _ in range(2))
    return meaning.round(2), look.round(2), round(random.uniform(0.3, 1.5), 1)


def worst_regret(own: np.ndarray, rivals: np.ndarray) -> float:
    """Return the largest gap to the best of the ``(detectors, pairs)`` AUROCs."""
    return float((rivals.max(0) - own).max())


def draw_aurocs(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw the arguments of :func:`worst_regret`."""
    table = random.integers(50, 100, random.integers(3, 6, 2))
    return table[0], table[1:]
