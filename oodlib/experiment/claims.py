"""A claim's record, and the rule that gives its verdict. Chapters use it, so no torch."""

from collections.abc import Mapping
from math import nan
from typing import Any

import pandas as pd

from oodlib.results import Results
from oodlib.statistics import outcome

#: The rules behind a run's intervals and verdicts. Under 1, intervals leave out the seeds, and a
#: verdict has no source, published size or conditions. Under 2, a precise null is inconclusive.
PROTOCOL = 3
#: The book's margin for every difference in AUROC or accuracy: less than a point is no effect.
MARGIN = 0.01
#: The source of a prediction that nobody has published.
OURS = "ours"
NOT_TESTED = "not tested"
VERDICTS = {"win": "reproduced", "loss": "not reproduced", "tie": "inconclusive"}
_OUR_VERDICTS = {"reproduced": "held", "not reproduced": "failed", "no effect": "failed"}


def judged(
    found: Mapping[str, Any] | None,
    source: str | None,
    size: float | None,
    conditions: Mapping[str, Any],
    margin: float | None = None,
    toy: bool = False,
) -> dict[str, Any]:
    """Return a claim's figures and its verdict. :meth:`Run.claim` describes the arguments."""
    for name, share in {"size": size, "margin": margin}.items():
        if share is not None and not 0 < share <= 1:
            raise ValueError(
                f"{name} is a share above 0, such as 0.028 for 2.8 points, but is {share}."
            )
    if margin and size:  # what would reproduce the claim cannot also be no effect
        margin = min(margin, size / 2)
    unmet = [name for name, met in conditions.items() if pd.isna(met) or not met]
    if found is None:
        found, verdict = {"difference": nan, "low": nan, "high": nan}, NOT_TESTED
    elif unmet:
        verdict = NOT_TESTED
    elif margin and -margin < found["low"] and found["high"] < margin:
        verdict = "no effect"
    elif found["outcome"] == "win" and toy:
        verdict = "illustrated"
    elif found["outcome"] == "win" and size is not None and found["difference"] < size / 2:
        verdict = "weaker"
    elif found["outcome"] == "tie" and size is not None and found["high"] < size / 2:
        verdict = "not reproduced"
    else:
        verdict = VERDICTS[found["outcome"]]
    return {
        "value": found["difference"],
        "low": found["low"],
        "high": found["high"],
        "verdict": _OUR_VERDICTS.get(verdict, verdict) if source == OURS else verdict,
        "source": source,
        "published_value": size,
        "seeds_vary": found["seed_min"] < found["seed_max"] if "seed_min" in found else None,
        "conditions_met": "; ".join(name for name in conditions if name not in unmet),
        "conditions_failed": "; ".join(unmet),
        "margin": margin,
    }


def against(value: float, low: float, high: float, bound: float, sign: int = 1) -> dict[str, Any]:
    """Judge that a figure is above a bound, or below it if ``sign`` is -1."""
    margins = [sign * (low - bound), sign * (high - bound)]
    return {"difference": value, "low": low, "high": high, "outcome": outcome(margins)}


def least_defeat(duels: pd.DataFrame, stretch: float = 1.0) -> Any:
    """Judge "each detector loses somewhere" by the largest defeat of the one that loses least.

    ``duels`` comes from ``Scoreboard.compare``. The ``outcome`` of the row that is returned is a
    win if every detector is beaten somewhere, and a loss if one beats all the others always.
    ``stretch`` widens a defeat's interval, since a detector has many chances to lose by luck.
    """
    one_wins_all = duels.groupby("a").low.min().max() > 0
    ends = duels[["low", "high"]].sub(duels.difference, axis=0) * stretch
    ends = ends.add(duels.difference, axis=0)
    duels = duels.assign(**ends, won=ends.low > 0)
    defeat = duels.sort_values(["won", "difference"]).groupby("b").tail(1).iloc[0].copy()
    defeat["outcome"] = "win" if defeat.won else "loss" if one_wins_all else "tie"
    return defeat


def read(run: Results) -> pd.DataFrame:
    """Return a run's claims with their words as text: a CSV file gives empty text back as NaN."""
    rows = run["claims"]
    texts = ["claim", "published", "measure", "caveat"]
    texts += ["source", "conditions_met", "conditions_failed"]
    rows[texts] = rows[texts].astype("string").fillna("")
    return rows
