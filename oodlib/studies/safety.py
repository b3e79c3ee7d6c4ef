"""What the ``safety`` lab calls: the laws of false alarms, precision, risk, and the claims."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import beta, betabinom

from oodlib import plots
from oodlib.calibration import least_held_out
from oodlib.detectors.fusion import LEAST_CALIBRATION
from oodlib.experiment import Run, Scoreboard, Trial
from oodlib.experiment.claims import MARGIN, OURS, against
from oodlib.metrics import Estimate
from oodlib.statistics import judge_mean, share
from oodlib.studies.safety_figures import precision

AVERAGE, THIS_SET = "On average", "For this set"
#: The columns that say how a threshold was drawn and measured.
DESIGN = ["promise", "images", "rank", "tested"]


def for_fusion(trial: Trial, rate: float) -> int:
    """Return how many calibration images fusion gets. The rest must suffice for a threshold."""
    count, least = len(trial.calibration), least_held_out(rate)
    if count - (taken := max(LEAST_CALIBRATION, count // 2)) < least:
        raise ValueError(
            f"{trial.id} has {count} calibration images. Fusion takes {taken}, and this "
            f"false_alarm_rate needs {least} more. Add images, or raise the rate."
        )
    return taken


def promises(drawn: pd.DataFrame, rate: float) -> pd.DataFrame:
    """Set the draws' mean rate, and how often it is over ``rate``, beside what the laws predict."""
    table = drawn.groupby(DESIGN, sort=False)[["rate", "over"]].mean()
    table["caught"] = drawn[drawn.detector == "fusion"].groupby(DESIGN).caught.mean()
    table, tested = table.reset_index(), drawn.tested.iloc[0]
    law = table["rank"], table.images + 1 - table["rank"]
    allowed = (np.arange(1, tested + 1) / tested <= rate).sum()
    over = {"law_over": betabinom.sf(allowed, tested, *law), "true_over": beta.sf(rate, *law)}
    return table.assign(law_rate=beta.mean(*law), **over)


def risk_at(coverages: Any, scores: Any, wrong: Any, weights: Any) -> np.ndarray:
    """Return the share of answers that are wrong, when only the lowest scores are answered.

    Args:
        coverages: The shares of the inputs to answer, each above 0 and at most 1.
        scores: One for each image. Images that tie are answered in equal part.
        wrong: Whether each image's answer is wrong.
        weights: How often each image comes, on any scale.
    """
    coverages = np.asarray(coverages, dtype=np.float64)
    if not ((coverages > 0) & (coverages <= 1)).all():
        raise ValueError(f"Each coverage must be above 0 and at most 1, but they are {coverages}.")
    weights = np.asarray(weights) / np.sum(weights)
    _, level = np.unique(scores, return_inverse=True)
    answered = np.r_[0, np.bincount(level, weights).cumsum()]
    failed = np.r_[0, np.bincount(level, weights * np.asarray(wrong)).cumsum()]
    return np.interp(coverages, answered, failed) / coverages


def measured_precision(caught: Any, alarms: Any, ood_share: float) -> dict[str, float]:
    """Return the precision of ``(seeds, images)`` flags. Its interval joins the worst ends."""
    by_seed = precision(caught.mean(1), alarms.mean(1), ood_share)
    caught, alarms = share(caught), share(alarms)
    ends = {"share": "share", "low": "high", "high": "low"}
    found = {end: precision(caught[end], alarms[other], ood_share) for end, other in ends.items()}
    return found | {"seed_min": by_seed.min(), "seed_max": by_seed.max()}


def record_claims(
    run: Run, drawn: pd.DataFrame, suspects: Sequence[np.ndarray], board: Scoreboard
) -> None:
    """Judge the two promises, the flags of the suspect classes, and MSP on the model's mistakes."""
    rate = run.parameters["false_alarm_rate"]
    shuffled = "Shuffling makes the images exchangeable, so this tests our code and not the data."
    if len(average := drawn[drawn.promise == AVERAGE]):
        run.claim(
            "A conformal threshold keeps the promised false-alarm rate, on average.",
            "Bates et al.: a theorem, for exchangeable images.",
            f"The mean false-alarm rate, where {100 * rate:g} was promised",
            _below(average.rate, rate),
            shuffled,
            source="bates2023",
        )
    laws = promises(drawn, rate)[[*DESIGN, "law_over"]]
    if len(strict := drawn[drawn.promise == THIS_SET].merge(laws)):
        run.claim(
            "The stricter threshold is over the promised rate no more often than its law predicts.",
            "Vovk: a theorem, for independent images from one distribution.",
            "The share of draws that are over, less the predicted share (one point is allowed)",
            _below(strict.over - strict.law_over, 0.01),
            shuffled,
            source="vovk2012",
        )
    run.claim(
        "The promise does not hold class by class.",
        "",
        "Fusion's false-alarm rate on each ID set's suspect class, less the promised rate",
        judge_mean(np.hstack(suspects) - rate),
        "The suspect is picked on calibration images, and measured on test images. The interval "
        "takes each threshold as given.",
        source=OURS,
    )
    board = board.over("network", "id")
    if len(mistakes := board.only(task="Own mistakes")):
        aurocs = board.only(task="OOD images").summary([]).set_index("detector").auroc
        best = str(aurocs.drop("msp").idxmax())
        run.claim(
            "Plain MSP catches the model's own mistakes better than the best OOD detector does.",
            "Jaeger et al.: a softmax baseline is the best failure detector overall.",
            f"MSP's mean AUROC for mistakes over networks, less that of {plots.title(best)}",
            mistakes.compare([("msp", best)], []).iloc[0],
            "They compare other methods, and count failures under shift too. "
            "We count clean ID images.",
            source="jaeger2023",
            margin=MARGIN,
        )


def _below(values: pd.Series, bound: float) -> dict[str, Any]:
    """A promise is kept if the interval over the independent draws lies below its bound."""
    mean = Estimate.normal(values.mean(), values.sem())
    return against(mean.value, mean.low, mean.high, bound, sign=-1)


def class_p_value(
    score: int, prediction: int, scores: np.ndarray, predictions: np.ndarray
) -> float:
    """The exercise's reference: the p-value among the held images with the same prediction."""
    return float(np.mean(np.append(scores[predictions == prediction], score) >= score))


def draw_scores(random: np.random.Generator) -> tuple[int, int, np.ndarray, np.ndarray]:
    """Return whole scores, so that some tie."""
    scores, predictions = random.integers(8, size=13), random.integers(3, size=13)
    return int(scores[0]), int(predictions[0]), scores[1:], predictions[1:]
