"""A comparison of runs as a table in LaTeX, Markdown or CSV, and as a figure."""

import io
from contextlib import suppress
from shlex import quote
from typing import Any

import pandas as pd

from oodlib import plots
from oodlib._utils import markup
from oodlib._utils.tables import as_csv
from oodlib.results import Results
from oodlib.workflow.compare import FIGURES, RUN, method_labels, metrics_of

SUFFIXES = {"markdown": "md", "latex": "tex", "csv": "csv"}


def text(table: pd.DataFrame, form: str, caption: str) -> str:
    """Lay a comparison out with a column for each run or, if there is one run, for each pair."""
    if form == "csv":
        return as_csv(table)
    latex = form == "latex"
    escape = markup.latex if latex else markup.markdown
    caption = escape(caption)
    shown = _named(table)
    shown["cell"] = [_cell(row, latex) for row in table.itertuples()]
    *down, across = ["Pair", "Detector", RUN] if shown[RUN].nunique() > 1 else ["Detector", "Pair"]
    grid = shown.pivot_table("cell", down, across, "first", fill_value="n/a", sort=False)
    grid = grid[shown[across].unique()].reset_index(allow_duplicates=True)
    head = [*map(escape, grid)]
    body = [[*map(escape, row[: len(down)]), *row[len(down) :]] for row in grid.to_numpy()]
    sides = "l" * len(down) + "r" * (len(head) - len(down))
    if not latex:
        rule = ["---" if side == "l" else "--:" for side in sides]
        return "".join(f"| {' | '.join(row)} |\n" for row in [head, rule, *body]) + f"\n{caption}\n"
    top, *rest = (" & ".join(row) + r" \\" for row in [head, *body])
    lines = [
        *(r"% Needs \usepackage{booktabs}.", r"\begin{table}", r"\centering"),
        *(rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{sides}}}"),
        *(r"\toprule", top, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"


def figures(table: pd.DataFrame) -> dict[str, bytes]:
    """Draw a comparison, and return the files' contents by name."""
    import matplotlib.pyplot as plt

    plots.use_theme()
    named = _named(table).replace(r"\$", r"\\$", regex=True)
    figure = plots.runs_by_pair(
        table.assign(pair=named["Pair"], detector=named["Detector"], run=named[RUN])
    )
    files = {}
    for kind in ("pdf", "png"):
        figure.savefig(buffer := io.BytesIO(), format=kind)
        figure.set_layout_engine("none")  # laying it out once is slow enough
        files[f"auroc.{kind}"] = buffer.getvalue()
    plt.close(figure)
    return files


def main_result(run: Results) -> str:
    """Lay out a run's mean AUROCs and its verdicts for a terminal, as far as it has them."""
    parts = []
    with suppress(ValueError):  # a study need not score detectors on pairs
        table, keys = metrics_of(run)
        means = table.groupby(keys, sort=False, dropna=False, as_index=False)["auroc"].mean()
        shown = _named(means.assign(**{RUN: ""})).assign(auroc=100 * means["auroc"])
        grid = shown.pivot_table("auroc", "Detector", "Pair", sort=False)
        grid = grid.rename_axis(index=None, columns=None)
        figures = grid.to_string(na_rep="", float_format="{:.1f}".format)
        if len(grid) <= 50 and len(figures.splitlines()[0]) <= 120:  # a larger one cannot be read
            parts.append(f"AUROC in percent, as a mean over seeds:\n{figures}")
        parts.append(f"Every figure, with its interval: oodlib compare {quote(str(run.folder))}\n")
    claims = run["claims"] if "claims" in run.record["tables"] else pd.DataFrame()
    for row in claims.to_dict("records") if {"claim", "verdict"} <= {*claims} else []:
        parts.append(f"{row['verdict']:>14}: {row['claim']}")
    return "".join(f"{part}\n" for part in parts)


def _named(table: pd.DataFrame) -> pd.DataFrame:
    """Name each row's run, pair and detector. A label that varies on a pair joins the detector."""
    labels = table.drop(columns=FIGURES, errors="ignore")
    of_method = method_labels(labels)[1:]
    usual = RUN, "id", "ood", "detector", "sees", *of_method
    of_pair = [n for n in labels if n not in usual and labels[n].nunique(dropna=False) > 1]
    rows = []
    for row in labels.to_dict("records"):
        sees = "" if row.get("sees", "id") == "id" else f" (sees {row['sees']})"
        pair = f"{row['id']} vs {row['ood']}{_notes(row, of_pair)}"
        rows.append((row[RUN], pair, plots.title(row["detector"]) + _notes(row, of_method) + sees))
    return pd.DataFrame(rows, columns=[RUN, "Pair", "Detector"])


def _notes(row: dict[str, Any], labels: list[str]) -> str:
    return "".join(f", {name}={row[name]}" for name in labels if pd.notna(row[name]))


def _cell(row: Any, latex: bool) -> str:
    value = f"{100 * row.auroc:.1f}"
    if row.best:
        value = rf"\textbf{{{value}}}" if latex else f"**{value}**"
    if pd.isna(row.low):
        return value
    interval = f"[{100 * row.low:.1f}, {100 * row.high:.1f}]"
    return rf"{value} {{\scriptsize {interval}}}" if latex else f"{value} {interval}"
