"""What the ``addition`` lab calls: cached training, a comparison of rankings, and the claims."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from oodlib._utils import cache
from oodlib._utils.fingerprint import fingerprint
from oodlib.experiment import Run, Scoreboard
from oodlib.experiment.claims import MARGIN, OURS
from oodlib.metrics import Estimate, auroc
from oodlib.statistics import judge


def check_parameters(run: Run) -> None:
    """Refuse the parameters that cannot work."""
    sizes = tuple(run.parameters[name] for name in ("modulus", "width", "steps"))
    if min(sizes) < 2:
        raise ValueError(f"modulus, width and steps must be 2 or more, not {sizes}.")
    base, limit = run.parameters["base"], run.parameters["limit"]
    if not base * (base - 1) < limit < base**2:
        raise ValueError(
            f"limit must be from {base * (base - 1) + 1} to {base**2 - 1}, not {limit}: "
            "training must see every digit in both places, but not every two-digit number."
        )


def train(
    model: torch.nn.Module, data: tuple[torch.Tensor, ...], steps: int, rate: float, decay: float
) -> dict[int, torch.Tensor]:
    """Return the weights at 16 steps of AdamW on ``(inputs, answers)``. The result is cached.

    The batches are drawn from a copy of torch's random state. ``model`` is used up.
    """
    checkpoints = sorted({round(step) for step in np.geomspace(max(1, steps / 100), steps, 16)})
    (inputs, answers), state = data, torch.get_rng_state()

    def compute() -> cache.Tensors:
        kept, generator = {}, torch.Generator().set_state(state)
        adam = torch.optim.AdamW(model.parameters(), 0, (0.9, 0.98), weight_decay=decay, fused=True)
        for step in range(1, steps + 1):
            adam.param_groups[0]["lr"] = rate * min(1, 2 * (1 - (step - 1) / steps))
            batch = torch.randint(len(inputs), (256,), generator=generator)
            adam.zero_grad()
            cross_entropy(model(inputs[batch]), answers[batch]).backward()
            adam.step()
            if step in checkpoints:
                kept[str(step)] = parameters_to_vector(model.parameters()).detach()
        return kept

    key = fingerprint((train, model, data, steps, rate, decay, state))
    found = cache.tensors("addition", key, compute)
    return {step: found[str(step)] for step in checkpoints}


def summarise(run: Run, name: str, board: Scoreboard, by: list[str]) -> pd.DataFrame:
    """Keep a table of the mean AUROCs for which every seed has an answer."""
    keys = [*by, "detector"]
    table = board.summary(by).join(board.metrics().groupby(keys).size().rename("runs"), on=keys)
    table = table[table.runs == len(run.parameters["seeds"])]
    columns = [*keys, "auroc", "low", "high", "seed_min", "seed_max"]
    return run.table(name, table[columns], keys, {"auroc": ("low", "high")})


def _agreement(ours: pd.DataFrame, theirs: pd.DataFrame) -> float:
    first, second = (table.groupby("detector").auroc.mean() for table in (ours, theirs))
    return first.corr(second, method="spearman")


def _by_seed(board: Scoreboard, images: pd.DataFrame) -> pd.Series:
    return pd.Series([_agreement(rows, images) for _, rows in board.metrics().groupby("seed")])


def agreements(
    run: Run, board: Scoreboard, summary: pd.DataFrame, standings: pd.DataFrame
) -> pd.DataFrame:
    """Correlate each ranking with that on images. The last row sets images against images."""
    images, rows = standings[standings.group == "trained"], []
    for model, question in summary[["model", "question"]].drop_duplicates().to_numpy():
        own = board.only(model=model, question=question)
        each = _by_seed(own, images)
        rows.append((model, question, _agreement(own.metrics(), images), each.min(), each.max()))
    halves = [standings[standings.group == group] for group in ("design pairs", "other ID sets")]
    rows.append(("images", "other images", _agreement(*halves), np.nan, np.nan))
    columns = ["model", "question", "spearman", "seed_min", "seed_max"]
    return run.table("agreements", pd.DataFrame(rows, columns=columns))


def record_claims(
    run: Run, board: Scoreboard, summary: pd.DataFrame, models: pd.DataFrame, images: pd.DataFrame
) -> None:
    """Judge four guesses of our own. Two need networks that deserve their names, on every seed."""
    unseen = models[models.part == "unseen"].groupby("model").accuracy
    learnt = {
        "each memoriser gets most unseen pairs wrong": unseen.max()["memoriser"] < 0.5,
        "each generaliser gets most of them right": unseen.min()["generaliser"] > 0.5,
    }
    caveat = "One small network on one task, with one split of the pairs."
    both = board.only(question="unseen", detector=["energy", "mahalanobis_pp"])
    run.claim(
        "Energy and distance tell a network that memorises from one that generalises, without "
        "labels.",
        "",
        "Their mean AUROC for unseen against seen pairs: the memoriser's less the generaliser's",
        both.compare([("memoriser", "generaliser")], [], label="model").iloc[0],
        caveat + " It needs inputs that the network is known to have been trained on.",
        source=OURS,
        conditions=learnt,
        margin=MARGIN,
    )

    def duel(question: str, a: str, b: str) -> Any:
        if question not in set(summary.question[summary.model == "halfway"]):
            return "On some seed, the halfway network has under ten pairs in a group."
        return board.only(model="halfway", question=question).compare([(a, b)], []).iloc[0]

    run.claim(
        "Energy is better than distance at telling a wrong sum from a right one.",
        "",
        "Energy's AUROC less that of Mahalanobis++, on unseen pairs, halfway to generalising",
        duel("wrong answer", "energy", "mahalanobis_pp"),
        caveat,
        source=OURS,
        margin=MARGIN,
    )
    run.claim(
        "Distance is better than energy at telling an unseen sum from a seen one.",
        "",
        "The AUROC of Mahalanobis++ less energy's, on right answers, halfway to generalising",
        duel("unseen but right", "mahalanobis_pp", "energy"),
        caveat,
        source=OURS,
        margin=MARGIN,
    )
    own = board.only(model="generaliser", question="out of range")
    margins = _by_seed(own, images).to_numpy() - 0.5
    run.claim(
        "The ranking of detectors on images carries over to operands out of range.",
        "",
        "Spearman's correlation of a generaliser's ranking with that on images, times 100, less 50",
        judge(Estimate.normal(margins.mean(), 0), margins),
        caveat + " The interval takes the detectors, the pairs and the ranking on images as given.",
        source=OURS,
        conditions=learnt | {"there are several seeds": len(run.parameters["seeds"]) > 1},
    )


def novelty_and_error(
    seen: np.ndarray, unseen: np.ndarray, right: np.ndarray
) -> tuple[float, float]:
    """Return the AUROCs of "unseen but right" and of "wrong answer"."""
    return auroc(seen, unseen[right]), auroc(unseen[right], unseen[~right])


def draw_scores(random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return arguments with both right and wrong answers."""
    right = random.permutation(8) < random.integers(2, 7)
    return random.normal(size=5), random.normal(size=8), right
