"""Intervals and wins for a mean over images and seeds, and a method's regret on each pair."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from oodlib.metrics import Estimate


def student_margin(error: Any, count: Any, level: float = 0.95) -> Any:
    """Return half of Student's interval for a mean of ``count`` draws with this standard error."""
    return error * stdtrit(count - 1, (1 + level) / 2)


def wilson(value: Any, count: Any) -> tuple[Any, Any]:
    """Return Wilson's 95% interval for a share of ``count`` draws. SciPy's takes no fractions."""
    pull = NormalDist().inv_cdf(0.975) ** 2 / count
    margin = np.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return (value + pull / 2 - margin) / (1 + pull), (value + pull / 2 + margin) / (1 + pull)


def with_seeds(value: float, low: float, high: float, seeds: Any) -> tuple[float, float]:
    """Widen a 95% interval over test images, so that it covers the training seeds too.

    ``seeds`` has the figure on each seed, and one seed widens nothing. Their margin is Student's,
    and the two margins add in squares. It is taken at 97%, because AUROCs over seeds are skewed: at
    95%, three seeds that lie far apart cover the truth only 92% of the time. At 97% it is 94.7%
    to 99.4% over five kinds of simulated study, three of which chose that level
    (``pytest -s tests/experiment/test_coverage.py``). No interval from three seeds can allow for a
    rare failure of training that none of them met.
    """
    figures = np.asarray(seeds, dtype=np.float64)
    if (count := len(figures)) < 2:
        return low, high
    margin = student_margin(figures.std(ddof=1) / np.sqrt(count), count, level=0.97)
    return value - np.hypot(value - low, margin), value + np.hypot(high - value, margin)


def auroc_bounds(auroc: float, influence: np.ndarray, seeds: Any = ()) -> tuple[float, float]:
    """Return the 95% interval, within 0 to 1: DeLong's, widened by the AUROCs of any ``seeds``."""
    low, high = with_seeds(*Estimate.normal(auroc, float(np.linalg.norm(influence)))[:3], seeds)
    return max(low, 0.0), min(high, 1.0)


def judge_mean(values: Any) -> dict[str, Any]:
    """Average ``(seeds, images)`` values, and judge the mean against zero as a scoreboard does.

    Every seed must have the same images in the same order: an image counts as one draw. The
    result is like a row of :meth:`~oodlib.experiment.scoreboard.Scoreboard.compare`.
    """
    table = np.asarray(values, dtype=np.float64)
    if table.ndim != 2 or table.shape[1] < 2:
        raise ValueError(f"Expected (seeds, two images or more), but got the shape {table.shape}.")
    seeds, images = table.mean(1), table.mean(0)
    mean = Estimate.normal(images.mean(), images.std(ddof=1) / np.sqrt(len(images)))
    return judge(mean, seeds)


def judge(mean: Estimate, seeds: np.ndarray) -> dict[str, Any]:
    """The rule for a win: the interval, widened by the figure on each seed, lies above zero."""
    low, high = with_seeds(*mean[:3], seeds)
    return {
        "difference": mean.value,
        "low": low,
        "high": high,
        "seed_min": seeds.min(),
        "seed_max": seeds.max(),
        "outcome": outcome([low, high]),
    }


def outcome(margins: Any) -> str:
    """Return ``"win"`` if all margins are above zero, ``"loss"`` if all are below, else a tie."""
    values = np.asarray(margins, dtype=np.float64)
    return "win" if values.min() > 0 else "loss" if values.max() < 0 else "tie"


def tally(comparisons: pd.DataFrame, by: Sequence[str] = ("a", "b")) -> pd.DataFrame:
    """Count each ``win``, ``tie`` and ``loss`` of ``a``, in the rows that agree on ``by``."""
    outcomes = {name: comparisons.outcome == name for name in ("win", "tie", "loss")}
    table = comparisons[list(by)].assign(**outcomes)
    return table.groupby(list(by), sort=False, as_index=False).sum()


def with_regret(table: pd.DataFrame, rivals: pd.DataFrame) -> pd.DataFrame:
    """Add to each row the ``best`` AUROC of any rival on its pair, and its ``regret`` behind that.

    Both tables have the columns ``id``, ``ood`` and ``auroc``. A row that is ahead of every rival
    has a regret below zero. One whose pair no rival ran is kept, with NaN.
    """
    best = rivals.groupby(["id", "ood"])["auroc"].max().rename("best")
    joined = table.join(best, on=["id", "ood"])
    return joined.assign(regret=joined["best"] - joined["auroc"])


def share(hits: Any, among: Any = True) -> dict[str, float]:
    """Return the share of ``(seeds, images)`` that are hits, with a 95% interval.

    It is Wilson's, widened by the seeds. An image counts as one draw however many seeds scored it.

    Args:
        hits: True or false for each seed and image. Every seed has the same images. An image may
            also have a share of hits, from 0 to 1. The interval then errs on the wide side.
        among: Which images to count: one mask for all seeds, or one for each. If it leaves a seed
            with no image, the share is NaN.
    """
    hits = np.asarray(hits, dtype=np.float64)
    if hits.ndim != 2:
        raise ValueError(f"Expected (seeds, images), but got the shape {hits.shape}.")
    among = np.broadcast_to(np.asarray(among, dtype=bool), hits.shape)
    counts = among.sum(1)
    counts = np.where(counts, counts, np.nan)
    seeds = (hits * among).sum(1) / counts
    value = seeds.mean()
    low, high = np.clip(with_seeds(value, *wilson(value, counts.mean()), seeds), 0, 1)
    return {
        "share": value,
        "low": low,
        "high": high,
        "seed_min": seeds.min(),
        "seed_max": seeds.max(),
        "count": counts.mean(),
    }
