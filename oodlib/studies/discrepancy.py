"""What the ``discrepancy`` lab calls: one test set for all pools, side analyses and the claims."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import entropy

from oodlib import plots, training
from oodlib._utils.names import check_name
from oodlib.activations import Activations
from oodlib.calibration import p_values
from oodlib.data import IDData, ImageSet, OODData
from oodlib.experiment import Run, Scoreboard, Trial
from oodlib.metrics import Estimate
from oodlib.statistics import judge_mean, outcome, wilson
from oodlib.studies import published

#: What each rung's pool lets a method see.
SEES = dict.fromkeys(["leak", "disjoint", "held_out"], "target")
SEES |= {"other_set": "outliers", "id_only": "id"}
_KEYS = ["id", "ood", "rung", "detector"]
_DIFFERENCE = {"difference": ("low", "high")}
_PARTS = {("leak", "none"): "gain", ("leak", "disjoint"): "leak"}
_PARTS |= {("disjoint", "id_only"): "access", ("id_only", "none"): "method"}


@dataclass(frozen=True, eq=False)
class Case:
    """One fine-tuning: a classifier with its images, the OOD set to detect, a pool and a method."""

    trial: Trial
    ood: str
    rung: str
    pool: ImageSet
    detector: str = "mcd"

    @property
    def labels(self) -> dict[str, Any]:
        """What a table's row says of the case."""
        return {"id": self.trial.id, "ood": self.ood, "rung": self.rung, "detector": self.detector}


def check_parameters(run: Run) -> None:
    """Refuse, before any training, the parameters that cannot work."""
    for rung in run.parameters["exposure_rungs"]:
        check_name("rung", rung, SEES)
    if not all(0 < share < 0.5 for share in run.parameters["shares"]):
        raise ValueError("Each of the shares must be above 0 and below 0.5.")
    if not 0 < (rate := run.parameters["false_alarm_rate"]) < 1:
        raise ValueError(f"false_alarm_rate must be between 0 and 1, not {rate}.")
    if (count := run.parameters["fine_tuning_images"]) < 2:
        raise ValueError(f"fine_tuning_images must be at least 2, not {count}.")


def frozen(trial: Trial, blocks: int, images: int) -> Trial:
    """Return the trial as seen from above its first ``blocks``, with fewer training ``images``."""
    upper, maps = training.freeze(trial.model, blocks)
    data = IDData(*map(maps, [trial.data.train[:images], trial.data.calibration, trial.data.test]))
    oods = {name: OODData(maps(p.tuning), maps(p.test)) for name, p in trial.ood_data.items()}
    return replace(trial, model=upper, data=data, ood_data=oods)


def score(found: Activations) -> torch.Tensor:
    """Return the disagreement of the two heads that these activations came from."""
    assert isinstance(found.model, training.TwoHeads)
    return found.model.discrepancy(found.features)


def count_pools(run: Run, cases: Sequence[Case]) -> pd.DataFrame:
    """Count each pool's images, and those of them that are test images."""
    rows = []
    for case in cases:
        run.used_images(f"pool, {case.rung}", case.pool)
        tested = torch.cat([case.trial.data.test.ids, case.trial.ood_data[case.ood].test.ids])
        leaked = int(torch.isin(case.pool.ids, tested).sum())
        rows.append(case.labels | {"images": len(case.pool), "of_them_tested": leaked})
    return run.table("pools", pd.DataFrame(rows).drop(columns="detector").drop_duplicates())


def cost(
    run: Run, board: Scoreboard, trials: Sequence[Trial], schedule: Callable[[Trial], Any]
) -> pd.DataFrame:
    """Count the images that each method passes forward and backward, beyond the baseline's."""
    rows = []
    for trial in trials:
        plan, images = schedule(trial), len(trial.data.train)
        batches = max(1, images // plan.batch_size) * plan.epochs
        draws = batches * min(images, plan.batch_size)
        blocks = list(trial.model.get_submodule("blocks").children())
        rows.append((3 * draws, draws, 2 * batches, len(blocks)))
    columns = ["training_images", "pool_draws", "updates", "trained_blocks"]
    spent = pd.DataFrame(rows, columns=columns).mean().round().astype(int)
    costs = dict.fromkeys(_baselines(board), 0 * spent) | {"mcd": spent, "pool_exposure": spent}
    return run.table("cost", pd.DataFrame(costs).T.reset_index(names="detector"))


def entropy_gaps(run: Run, tuned: dict[Case, Trial]) -> pd.DataFrame:
    """Return the mean gap on the pool and on the test images. An interval counts an image once."""
    rows = []
    for case, after in tuned.items():
        sets = {"Pool": after.activations(case.pool), "ID test images": after.test}
        for name, found in (sets | {"OOD test images": after.ood[case.ood]}).items():
            gap = training.entropy_gap(*_logits(found)).detach().cpu().numpy()
            rows.append(case.labels | {"images": name, "gap": gap})

    def mean_gap(runs: pd.DataFrame) -> pd.Series:
        each = np.mean(list(runs.gap), axis=0)
        mean = Estimate.normal(each.mean(), each.std(ddof=1) / len(each) ** 0.5)
        return pd.Series(mean, ["gap", "low", "high", "error"])

    keys = [*_KEYS, "images"]
    gaps = pd.DataFrame(rows).groupby(keys, sort=False).apply(mean_gap, include_groups=False)
    return run.table("gaps", gaps.reset_index(), keys, {"gap": ("low", "high")})


def accuracy_lost(run: Run, tuned: dict[Case, Trial]) -> pd.DataFrame:
    """Compare each head with the classifier that it started from, on the spare ID images."""
    rows = []
    for case, after in tuned.items():
        old = _spare(case.trial)
        was = (old.logits.argmax(1) == old.labels).double().numpy()
        for head, logits in enumerate(_logits(_spare(after)), 1):
            lost = was - (logits.argmax(1).cpu() == old.labels).numpy()
            rows.append(case.labels | {"head": head, "before": was.mean(), "lost": lost})

    def mean_loss(runs: pd.DataFrame) -> pd.Series:
        lost = np.stack(runs.lost)  # a row for each seed, and a column for each image
        row = {"before": runs.before.mean()} | judge_mean(lost) | {"images": lost.shape[1]}
        return pd.Series(row).drop("outcome").astype(float)

    keys = [*_KEYS, "head"]
    losses = pd.DataFrame(rows).groupby(keys, sort=False).apply(mean_loss, include_groups=False)
    return run.table("accuracy", losses.reset_index(), keys, _DIFFERENCE)


def thresholds(run: Run, tuned: dict[Case, Trial]) -> pd.DataFrame:
    """Return the shares flagged by the paper's threshold, and by one set on the spare images.

    The seeds share their test images, so their counts are averaged for Wilson's interval.
    """
    rows, keys = [], [*_KEYS, "images", "rule"]
    for case, after in tuned.items():
        held_out = score(_spare(after))
        for kind, scores in {"ID": score(after.test), "OOD": score(after.ood[case.ood])}.items():
            calibrated = p_values(scores, held_out) <= run.parameters["false_alarm_rate"]
            for rule, flagged in {"score above 1": scores > 1, "calibrated": calibrated}.items():
                counts = {"count": int(flagged.sum()), "of": len(flagged)}
                rows.append(case.labels | {"images": kind, "rule": rule} | counts)
    rates = pd.DataFrame(rows).groupby(keys, sort=False, as_index=False).mean()
    rates["rate"] = rates["count"] / rates.of
    rates["low"], rates["high"] = wilson(rates["count"].round() / rates.of, rates.of)
    return run.table("thresholds", rates, keys, {"rate": ("low", "high")})


def _spare(trial: Trial) -> Activations:
    """The calibration images that are in no pool."""
    return trial.calibration[len(trial.data.test) :]


def _logits(found: Activations) -> Sequence[torch.Tensor]:
    if isinstance(found.model, training.TwoHeads):
        return found.model.heads(found.features)
    return [found.logits]


def _baselines(board: Scoreboard) -> list[str]:
    return list(board.only(rung="none").metrics().detector.unique())


def _parts(ladder: Scoreboard, by: list[str]) -> pd.DataFrame:
    """Split MCD's gain over MSP into the steps between rungs."""
    table = ladder.compare(list(_PARTS), by, label="rung")
    table.insert(len(by), "part", [_PARTS[step] for step in zip(table.a, table.b, strict=True)])
    return table.drop(columns=["a", "b"])


def _matches(board: Scoreboard) -> pd.DataFrame:
    """Play each method on each pool against the baselines, and MCD against outlier exposure."""
    tables, baselines = [], _baselines(board)
    for row in board.only(rung=list(SEES)).summary(["id", "ood", "rung"]).itertuples():
        rivals = [*baselines, "pool_exposure"] if row.detector == "mcd" else baselines
        entries = board.only(id=row.id, ood=row.ood, rung=[row.rung, "none"])
        tables.append(entries.compare([(row.detector, rival) for rival in rivals]))
        tables[-1].insert(2, "rung", row.rung)
    return pd.concat(tables)


def record_claims(
    run: Run, board: Scoreboard, diluted: Scoreboard, trial: Trial, costs: pd.DataFrame
) -> None:
    """Judge each claim, as a mean over the pairs unless it names one."""
    given, ladder = run.parameters, board.only(detector=["mcd", "msp"])
    run.table("parts", _parts(ladder, ["id", "ood"]), ["id", "ood", "part"], _DIFFERENCE)
    parts = run.table("mean_parts", _parts(ladder, []), ["part"], _DIFFERENCE).set_index("part")
    run.table("steps", board.only(detector="mcd").compare(label="rung"))
    run.table("matches", _matches(board), ["id", "ood", "rung", "a", "b"], _DIFFERENCE)

    paper, code = published("mcd_results"), published("mcd_code")
    updates, whole = costs.updates.max(), given["frozen_blocks"] == 0
    setup = (
        f"We fine-tune {'the whole network' if whole else 'only the last blocks'} of our "
        f"{given['network']} network for {updates:,} updates, on other OOD sets than the paper's. "
        f"The authors' code makes about {code['updates']:,}, on a whole DenseNet."
    )
    as_theirs = {
        "the whole network is fine-tuned": whole,
        "for at least half of the authors' updates": 2 * updates >= code["updates"],
    }
    images = 2 * len(trial.data.test)
    size = f"Our pools hold up to {images:,} images, and the paper's {code['pool_images']:,}. "

    # "Almost perfect" is read as an AUROC above 99, over the whole interval.
    for row in board.only(detector="mcd", rung="leak").summary().itertuples():
        ends = {"low": row.low - 0.99, "high": row.high - 0.99}
        pair = f"{plots.set_name(row.id)} vs {plots.set_name(row.ood)}"
        run.claim(
            f"With the test set as its pool, MCD is almost perfect on {pair}.",
            f"AUROC of {paper['least_auroc']} to {paper['most_auroc']}, in Yu and Aizawa.",
            "AUROC less 99",
            ends | {"difference": row.auroc - 0.99, "outcome": outcome([*ends.values()])},
            setup,
            source="yu2019",
            conditions=as_theirs,
        )

    # A leak can show only on a pair where MCD gains something, and has room to gain more.
    disjoint = board.only(detector="mcd", rung="disjoint").summary().auroc
    room = disjoint.between(board.only(detector="msp").summary().auroc + 0.02, 0.98)
    review = "No figure. A review of the paper objects to the leak, and asks for these controls."
    gain, leak = 100 * parts.difference[["gain", "leak"]]
    run.claim(
        "Most of MCD's gain over MSP is the leak.",
        review,
        f"The leak ({leak:+.1f}) less half of the gain ({gain:+.1f})",
        ladder.contrast({"rung == 'leak'": 0.5, "rung == 'disjoint'": -1, "rung == 'none'": 0.5}),
        size + "Longer training may memorise more of the pool, and so may a larger network.",
        source="mcd_review",
        conditions={"on some pair MCD gains 2 points and stays under 98": room.any()} | as_theirs,
    )
    run.claim(
        "MCD's gain comes from access to OOD data.",
        review,
        "AUROC with a disjoint pool, less that with an ID-only pool",
        parts.loc["access"],
        setup,
        source="mcd_review",
    )
    if carried := [known for known, oods in given["pairs"].items() if len(oods) > 1]:
        run.claim(
            "MCD still beats MSP when its pool holds another OOD set.",
            "OpenOOD v1.5 has MCD ahead of MSP on CIFAR-10, and behind it on CIFAR-100.",
            "AUROC with another OOD set in the pool, less that of MSP",
            ladder.only(id=carried).compare([("other_set", "none")], [], label="rung").iloc[0],
            "Our other set is the other pair's, so it is unlike the target. " + size,
            source="zhang2023",
        )
    if "disjoint" in given["exposure_rungs"]:
        openood = published("openood_pool_methods")
        run.claim(
            "Given the same disjoint pool, MCD beats outlier exposure.",
            "OpenOOD v1.5 has outlier exposure ahead on CIFAR-10: "
            f"{openood['outlier_exposure_near']:.1f} against {openood['mcd_near']:.1f} "
            "on near OOD.",
            "AUROC of MCD less that of outlier exposure",
            board.only(rung="disjoint").compare([("mcd", "pool_exposure")], []).iloc[0],
            "Outlier exposure is meant for a pool of outliers only, and half of this one is ID.",
            source="ours",
        )
    if least := min(given["shares"], default=0):
        run.claim(
            "MCD still works when few of the pool's images are OOD.",
            f"It works with {paper['few_ood']:,} OOD images among {paper['among_id']:,} ID ones, "
            "in Yu and Aizawa.",
            f"AUROC with a disjoint pool that is {least:.0%} OOD, less that of MSP, on one seed",
            diluted.contrast({f"share == {least}": 1, "detector == 'msp'": -1}),
            "The paper's pool is its test set. " + size + "So the same share is far fewer images.",
            source="yu2019",
        )


def pool_loss(first: np.ndarray, second: np.ndarray, margin: float) -> float:
    """Return how far the mean gap in entropy falls short of the margin."""
    return max(0, margin - np.mean(entropy(first, axis=1) - entropy(second, axis=1)))


def draw_heads(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, float]:
    """Return two heads' probabilities, and a margin."""
    first, second = random.dirichlet(np.ones(3), size=(2, random.integers(2, 6)))
    return first, second, round(random.uniform(0, 1.2), 2)
