"""The ``foundation`` study: its tasks, its side experiments, and the predictions that it judges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp
from torch import nn

from oodlib._utils import hardware
from oodlib._utils.tables import declaring
from oodlib.activations import Activations
from oodlib.data import IDData, load, load_ood
from oodlib.experiment import Run, Scoreboard, Trial
from oodlib.experiment.claims import MARGIN, OURS, least_defeat
from oodlib.experiment.discriminators import discriminator
from oodlib.experiment.protocol import limit_tests
from oodlib.experiment.tasks import Task, TaskTrial
from oodlib.models import load as load_model
from oodlib.statistics import outcome
from oodlib.studies import published

#: The groups of pairs. No mean goes across them.
SMALL, DOMAINS = "Small images", "Everyday domains"
NEAR, FAR = "Many classes, near OOD", "Many classes, far OOD"
#: The labelled images of each class, and the AUROC, that two of the predictions name.
FEW, SOLVED = 4, 0.9
_FEW_IMAGES = "The detectors are fitted on a few hundred images, or fewer."


def on_device(name: str) -> nn.Module:
    """Load a model, and put it where networks run."""
    return hardware.place(load_model(name))


def wide_task(name: str, training: str, far: str, size: int, test_images: int | None) -> Task:
    """Know half of a set's many classes, against its other classes and the set ``far``."""
    task = Task.of_halves(load(name, "ood", size), 0, test_images, load(training, "ood", size))
    _, others = limit_tests(task.data, {far: load_ood(far, task.data)}, test_images)
    return replace(task, ood_data={**task.ood_data, **others})


def renamed(task: Task, names: Mapping[str, Mapping[str, str]]) -> Task:
    """Give the task's classes the words that ``names`` has for them, which CLIP will read."""
    words = names.get(task.id, {})
    classes = tuple(words.get(name, name) for name in task.data.train.classes)
    parts = (replace(images, classes=classes) for images in vars(task.data).values())
    return replace(task, data=IDData(*parts))


def describe(name: str, model: nn.Module, trial: Trial) -> dict[str, Any]:
    """Return a model's size. CLIP's leaves out its text encoder."""
    count = sum(weights.numel() for weights in model.parameters())
    return {"network": name, "parameters": count, "features": trial.test.features.shape[1]}


def accuracies(cases: Sequence[tuple[TaskTrial, str, Mapping[str, str]]]) -> pd.DataFrame:
    """Return how often a model that reads text is right by its prompts, and by its linear head."""
    rows = []
    for trial, network in dict.fromkeys((trial, labels["network"]) for trial, _, labels in cases):
        if trial.text_encoder:
            answers = (trial.test.features @ trial.text_encoder.prompts().T).argmax(1)
            right = float((answers == trial.test.labels).double().mean())
            rows.append([network, trial.id, right, trial.accuracy])
    table = pd.DataFrame(rows, columns=["network", "id", "zero_shot", "linear_head"])
    return table.groupby(["network", "id"], sort=False, as_index=False).mean()


def enter_oracle(board: Scoreboard, known: Trial, unknown: Trial, **labels: Any) -> None:
    """Fit the tuned oracle on two ID sets' unscored images, and score their test images."""
    one, other = (Activations.concatenate([t.train, t.calibration]) for t in (known, unknown))
    score = discriminator(one, other, "tuned")
    ids = np.concatenate([known.test.ids, unknown.test.ids])
    labels |= {"id": known.id, "ood": unknown.id, "detector": "tuned_oracle", "seed": 0}
    board.add(score(known.test), score(unknown.test), ids, sees="target", **labels)


def most_shots(tasks: Sequence[Task], name: str) -> int:
    """Return how many training images an average class has, in every task on this ID set."""
    trains = [task.data.train for task in tasks if task.id == name]
    return min(len(train) // len(train.classes) for train in trains)


def few_of_each_class(train: Activations, count: int, seed: int) -> Activations:
    """Draw ``count`` images of each class, or all of a class that has fewer."""
    rows = torch.from_numpy(np.random.default_rng(seed).permutation(len(train)))
    member = nn.functional.one_hot(train.labels[rows])
    return train[rows[(member * member.cumsum(0)).sum(1) <= count]]


def against_zero_shot(few: Scoreboard, by: Sequence[str]) -> pd.DataFrame:
    """Set each number of labelled images against the zero-shot detector that is best there."""
    entries = few.metrics()
    methods = entries.drop_duplicates("method").set_index("method")
    zero_shot, labelled = (methods.index[(methods.shots == 0) == side] for side in (True, False))
    duels = few.compare([(a, b) for a in labelled for b in zero_shot], by, label="method")
    duels = duels.join(methods[["network", "shots"]], on="a")
    hardest = duels.groupby([*by, "a"], sort=False).difference.idxmin()
    keys = [*by, "network", "shots"]
    return declaring(duels.loc[hardest].drop(columns="a"), keys, difference=("low", "high"))


def spreads(means: pd.DataFrame) -> pd.DataFrame:
    """Return how far the best network's mean is above the worst's, and the best detector's.

    Only the detectors that ran on every network of a group count.
    """
    rows = []
    for group, own in means.groupby("group", sort=False):
        grid = own.pivot_table("auroc", "network", "detector").dropna(axis=1)
        by_network, by_detector = np.ptp(grid.mean(axis=1)), np.ptp(grid.mean(axis=0))
        rows.append({"group": group, "networks": by_network, "detectors": by_detector})
    return pd.DataFrame(rows)


def flips(board: Scoreboard) -> pd.DataFrame:
    """Return, for each network, the worst defeat of the detector whose worst defeat is least.

    A detector has many chances to lose by luck, so Bonferroni's rule widens the intervals.
    """
    rows = []
    for _, duels in board.compare(by=["network", "id", "ood"]).groupby("network", sort=False):
        chances, normal = len(duels) / duels.b.nunique(), NormalDist()
        stretch = normal.inv_cdf(1 - 0.025 / chances) / normal.inv_cdf(0.975)
        rows.append(least_defeat(duels, stretch))
    return pd.DataFrame(rows).drop(columns=["seed_min", "seed_max"])


def record_claims(
    run: Run, board: Scoreboard, oracles: Scoreboard, few: Scoreboard, defeats: pd.DataFrame
) -> None:
    """Judge the predictions, which were written down before any image was scored."""
    given, entries = run.parameters, board.metrics()
    supervised, smaller, larger = (given[f"{k}_model"] for k in ("supervised", "smaller", "larger"))

    def predict(claim: str, measure: str, found: Any, caveat: str, theirs: str = "") -> None:
        found = "The run lacks a model or a set that this needs." if found is None else found
        run.claim(claim, theirs, measure, found, caveat, source=OURS, margin=MARGIN)

    closest = defeats.assign(won=defeats.outcome == "win").sort_values(["won", "difference"])
    predict(
        "On every pretrained model, every detector is still beaten on one of the small pairs.",
        "The worst defeat of the detector and model that come closest to winning everywhere",
        closest.iloc[0],
        _FEW_IMAGES + " The interval allows for the many chances to lose by luck.",
    )
    predict(
        "Pretraining lowers the oracle's error.",
        "The oracle's AUROC on the larger DINOv2, less that on our own classifier",
        _lead(oracles, {"network": larger}, {"network": given["network"]}),
        "Our classifier is far smaller too, and has one training seed.",
    )
    predict(
        "A larger model of the same kind lowers it further.",
        "The oracle's AUROC on the larger DINOv2, less that on the smaller",
        _lead(oracles, {"network": larger}, {"network": smaller}),
        "These are two sizes, on one pair. Both were distilled from one far larger model.",
    )
    for group, where in {SMALL: "the small images", DOMAINS: "the everyday domains"}.items():
        rivals = entries[(entries.group == group) & (entries.network == supervised)]
        best = rivals.groupby("detector").auroc.mean().nlargest(1).index.tolist()
        sides = {"network": larger, "detector": "msp"}, {"network": supervised, "detector": best}
        predict(
            f"On {where}, the features matter more than the detector.",
            "MSP's AUROC on the larger DINOv2, less that of the best detector on ResNet-50",
            _lead(board.only(group=group), *sides),
            _FEW_IMAGES + " ResNet-50's detector is chosen in hindsight, which favours it.",
        )
    _predict_zero_shot(predict, board, few, given["wide_ood_set"])
    shortfall = None
    if DOMAINS in set(entries.group):
        means = board.only(group=DOMAINS).summary(["network"])
        top = means.loc[means.auroc.idxmax(), ["auroc", "low", "high"]] - SOLVED
        shortfall = _negated(top.rename({"auroc": "difference"}))
    predict(
        f"On the everyday domains, no model and detector reach an AUROC of {100 * SOLVED:.0f}.",
        "How far the best of them, chosen in hindsight, falls short",
        shortfall,
        _FEW_IMAGES + " The interval covers the images and the known classes, not other domains.",
    )


def _predict_zero_shot(predict: Any, board: Scoreboard, few: Scoreboard, far: str) -> None:
    predict(
        f"On the everyday domains, {FEW} labelled images of each class beat zero-shot detection.",
        "The AUROC of the nearest neighbour on CLIP, less that of the better zero-shot detector",
        _images_against_words(few, DOMAINS, FEW),
        "We wrote the classes' names once, and tried no others.",
    )
    predict(
        "Against ImageNet's other classes, zero-shot detection beats one labelled image of each.",
        "The AUROC of the better zero-shot detector, less that of the nearest neighbour on CLIP",
        _negated(_images_against_words(few, NEAR, 1)),
        "The better of two detectors is chosen in hindsight.",
    )
    names, theirs = set(board.metrics().detector), published("zero_shot_imagenet")
    neglabel = [name for name in names if name.startswith("neglabel")][:1]
    predict(
        "With ImageNet as ID, NegLabel beats MCM on far OOD, as its authors report.",
        "NegLabel's AUROC less MCM's",
        _lead(board.only(group=FAR), {"detector": neglabel}, {"detector": "mcm"}),
        f"We have a smaller CLIP, half of the classes, fewer negative words, and only {far}.",
        f"{theirs['neglabel']} against {theirs['mcm']}, over four far sets (Jiang et al.)",
    )


def _images_against_words(few: Scoreboard, group: str, shots: int) -> Any:
    """Return the lead of so many labelled images on CLIP's own features, if the run has them."""
    if not len(few):
        return None
    entries = few.metrics()
    clip = list(entries.network[entries.shots == 0][:1])
    rows = entries[(entries.group == group) & entries.network.isin(clip) & (entries.shots == shots)]
    if rows.empty:
        return None
    part = few.only(group=group, network=clip, shots=[0, shots], id=list(rows.id))
    return against_zero_shot(part, ["group"]).iloc[0]


def _negated(found: Any) -> dict[str, Any] | None:
    """Turn a lead and its interval into those of the other side."""
    if found is None:
        return None
    ends = {"low": -found["high"], "high": -found["low"]}
    return {"difference": -found["difference"], **ends, "outcome": outcome([*ends.values()])}


def _lead(board: Scoreboard, ahead: Mapping[str, Any], behind: Mapping[str, Any]) -> Any:
    """Judge the entries with some labels against those with others, if the run has both."""
    if not (len(board) and len(board.only(**ahead)) and len(board.only(**behind))):
        return None
    first, second = (
        " and ".join(f"{name} == {value!r}" for name, value in side.items())
        for side in (ahead, behind)
    )
    return board.contrast({first: 1, second: -1})


# What the exercise is checked against.


def negative_mass(known: np.ndarray, negative: np.ndarray, temperature: float) -> np.ndarray:
    """Return the share of each row's softmax that falls on the negative words."""
    both = np.concatenate([known, negative], axis=1) / temperature
    return np.exp(logsumexp(negative / temperature, axis=1) - logsumexp(both, axis=1))


def draw_cosines(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, float]:
    """Draw the arguments of :func:`negative_mass`."""
    images = random.integers(2, 4)
    known, negative = (random.uniform(0.1, 0.3, (images, random.integers(2, 5))) for _ in range(2))
    return known.round(2), negative.round(2), float(random.choice([0.02, 0.05, 0.1]))
