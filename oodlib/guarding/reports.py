"""What the guard's commands print: verdicts as a table, CSV or JSON, and summaries in words."""

import click
import pandas as pd

from oodlib import detectors, statistics
from oodlib._utils.tables import as_csv
from oodlib.guarding import messages
from oodlib.guarding.guard import Guard
from oodlib.guarding.pipeline import Fit


def fitted(fit: Fit, guard: Guard, unreadable: int) -> list[str]:
    """Say how a guard was made, what it promises, and how good it seems."""
    noun, count = fit.adapter.noun, len(fit.known.scores)
    how = f"on {count:,} others" if fit.training else "by leaving each out in turn"
    broken = f" Left out {unreadable:,} that could not be read." if unreadable else ""
    lines = [
        f"Fitted {detectors.label(fit.detector)} on {fit.training or count:,} {noun}, and set its "
        f"threshold {how}.{broken}",
        _naming(fit),
        f"The promise: {messages.promise(guard.false_alarm_rate, guard.confidence, noun)}.",
    ]
    if guard.album.names:
        lines += [estimated(guard.evaluate(), noun)]
        if len(found := guard.audit()):
            lines += [f"{audited(found, len(guard.album.names), noun)} See `oodlib guard audit`."]
    return lines


def _naming(fit: Fit) -> str:
    noun, head = fit.adapter.noun, "a new linear head" if fit.new_head else "the model's own head"
    if not fit.classes:
        return f"The {noun} are of one class, or have no labels, so the guard names none."
    if not fit.new_head and fit.adapter.model is None:
        return "The file's own logits name the class."
    if not len(fit.right):
        return f"With {head}, the guard names the class. There are too few {noun} to test it."
    accuracy = float(fit.right.double().mean())
    low, high = statistics.wilson(accuracy, len(fit.right))
    return (
        f"With {head} for the {len(fit.classes)} classes, it classifies {accuracy:.0%} of "
        f"{len(fit.right):,} held-out {noun} correctly (95% interval: {low:.0%} to {high:.0%})."
    )


def estimated(caught: pd.Series, noun: str) -> str:
    """Put in words what ``Guard.evaluate`` estimates."""
    if caught.empty:
        return (
            f"There is no estimate of what it catches, which needs several classes of {noun} and a "
            "detector that learns from them. Measure it with `oodlib guard evaluate --new`."
        )
    return (
        f"Expect it to catch about {caught.mean():.0%} of the {noun} of a new class like yours. "
        f"With {len(caught)} of your classes treated as new in turn, it caught from "
        f"{caught.min():.0%} to {caught.max():.0%}, and least of {printable(caught.idxmin())!r}."
    )


def audited(findings: pd.DataFrame, count: int, noun: str) -> str:
    """Count an audit's findings in a sentence."""
    kinds = findings.finding.value_counts(sort=False)
    found = ", ".join(f"{kind}: {number:,}" for kind, number in kinds.items())
    start = f"Among the {count:,} different known {noun}"
    return f"{start}, some are worth a look ({found})." if found else f"{start}, none looks wrong."


def comparison(figures: pd.DataFrame) -> str:
    """Lay out what ``Guard.evaluate`` measured, a row for each guard and set, in per cent."""
    shown = figures[["guard", "new"]].map(printable).assign(inputs=figures.inputs.astype(int))
    shown["false alarms"] = [f"{100 * rate:g}" for rate in figures.rate]
    for name, title in {"caught": "caught", "auroc": "AUROC"}.items():
        values = 100 * figures[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        shown[title] = [f"{value:.0f} [{low:.0f}, {high:.0f}]" for value, low, high in values]
    legend = "In per cent, with 95% intervals. The false alarms are those that were promised."
    return f"{shown.to_string(index=False)}\n{legend}"


def summary(table: pd.DataFrame, noun: str = "images") -> str:
    """Count the verdicts in a sentence or two."""
    checked, flagged = int(table.flagged.count()), int(table.flagged.sum())
    share = f" ({flagged / checked:.1%})" if checked else ""
    broken = f" Could not read {len(table) - checked:,} more." if checked < len(table) else ""
    return f"Flagged {flagged:,} of {checked:,} {noun}{share}.{broken}"


def findings(table: pd.DataFrame, rate: float, noun: str = "images") -> list[str]:
    """Say what screening found, and what limits it."""
    lines = [f"{summary(table, noun)} On average, at most {100 * rate:g}% of the flags are false."]
    if "group" not in table:  # nothing could be read
        return lines
    if sizes := table.group.value_counts().sort_index().map("{:,}".format).tolist():
        more = ", ..." if len(sizes) > 10 else "."
        lines += [f"Groups that look alike, by size: {', '.join(sizes[:10])}{more}"]
    drift = table.attrs["drift"]
    lines += [f"The p-value for 'this batch is like the known {noun}' is {drift:.2g}."]
    if drift > 0.05:
        lines[-1] += " That does not show that it is: the test can miss a difference."
    return lines + table.attrs["notes"]


def render(table: pd.DataFrame, form: str) -> str:
    """Return the verdicts as ``"table"``, ``"csv"`` or ``"json"``."""
    words = {
        name: table[name].map(printable, na_action="ignore")
        for name in ("file", "prediction", "message")
    }
    nearest = table.nearest.map(lambda names: list(map(printable, names)), na_action="ignore")
    table = table.assign(**words, nearest=nearest)
    if form == "json":
        return table.to_json(orient="records", force_ascii=False, indent=1) + "\n"
    if form == "csv":
        return as_csv(table.assign(nearest=table.nearest.map("; ".join, na_action="ignore")))
    width = max(len("file"), table.file.str.len().max())
    lines = [f"{'file':{width}}  p-value  verdict"]
    for row in table.itertuples():
        p_value = "" if pd.isna(row.p_value) else f"{row.p_value:.4f}"
        group = "" if pd.isna(number := getattr(row, "group", None)) else f"Group {number}. "
        lines.append(f"{row.file:{width}}  {p_value:7}  {group}{row.message}")
    return "\n".join(lines) + "\n"


def printable(value: object) -> str:
    """Make printable a name whose bytes are not valid text."""
    return click.format_filename(str(value))
