"""A paper's table as text: LaTeX, Markdown or CSV."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import pandas as pd

from oodlib._utils import markup
from oodlib._utils.tables import as_csv
from oodlib.paper.gathering import FPRS

_CSV = [
    *("id", "method", "mine", "saw", "group", "ood", "is_mean", "seeds"),
    *("auroc", "auroc_low", "auroc_high", "auroc_sd", "bold", *FPRS.values(), "accuracy"),
]
_FPR_MEANS = {
    "ood": "the share of ID images flagged when 95% of OOD images are, as in OpenOOD",
    "id": "the share of OOD images accepted when 95% of ID images are, which is not OpenOOD's",
}


def text(cells: pd.DataFrame, form: str, positive: str) -> str:
    """Lay out the table of each ID set."""
    if form == "csv":
        return as_csv(cells[_CSV])
    lay_out = _latex if form == "latex" else _markdown
    tables = cells.assign(fpr=cells[FPRS[positive]]).groupby("table")
    return "\n".join("\n".join(lay_out(t, _caption(t, positive))) + "\n" for _, t in tables)


def columns(cells: pd.DataFrame) -> pd.DataFrame:
    """Return a table's columns: the ``group``, the ``ood`` set, and both as a ``title``."""
    found = cells.groupby("column")[["group", "ood"]].first()
    return found.assign(title=[": ".join(filter(None, names)) for names in found.to_numpy()])


def _caption(cells: pd.DataFrame, positive: str) -> str:
    known, seeds = cells["id"].iloc[0], cells["seeds"]
    parts = [
        "OOD detection" + ("" if known == "id" else f" with {known} as ID") + ", in percent.",
        f"FPR@95 is {_FPR_MEANS[positive]}.",
    ]
    if seeds.max() > 1:
        count = seeds.max() if seeds.nunique() == 1 else f"up to {seeds.max()}"
        parts.append(f"Figures are means over {count} seeds, with AUROC's standard deviation.")
    if cells["level"].any():
        parts.append("Saw is the OOD data that a method was tuned or trained on.")
    rival = "method that saw no more data" if cells["level"].nunique() > 1 else "method"
    luck = "test images and seeds" if seeds.max() > 1 else "test images"
    parts.append(
        f"An AUROC is bold if it leads every other {rival}, and at least one, by a paired 95% "
        f"interval over {luck}. FPR@95 is not tested."
    )
    if not cells["scored"].all():
        parts.append("Some scores were not kept, and no lead that rests on them is bold.")
    return " ".join(parts)


def _percent(share: float) -> str:
    return "n/a" if pd.isna(share) else f"{100 * share:.1f}"


def _sides(cells: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Name the columns before and after the sets'."""
    before = ["Method", "Saw"] if cells["level"].any() else ["Method"]
    return before, ["ID acc."] if cells["accuracy"].notna().any() else []


def _body(
    cells: pd.DataFrame, escape: Callable[[str], str], bold: str, spread: str, between: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's level of seen data, and its cells. The last three are the format's marks."""

    def pair(cell: Any) -> str:
        auroc = (bold if cell.bold else "%s") % _percent(cell.auroc)
        auroc += spread % _percent(cell.auroc_sd) if cell.seeds > 1 else ""
        return auroc + between + _percent(cell.fpr)

    (before, after), places = _sides(cells), columns(cells).index
    for _, row in cells.groupby("row"):
        first, pairs = row.iloc[0], {cell.column: pair(cell) for cell in row.itertuples()}
        head = [escape(first[name.lower()]) for name in before]
        figures = [pairs.get(place, f"n/a{between}n/a") for place in places]
        yield first["level"], [*head, *figures, *(_percent(first["accuracy"]) for _ in after)]


def _markdown(cells: pd.DataFrame, caption: str) -> list[str]:
    before, after = _sides(cells)
    head = [*before, *map(markup.markdown, columns(cells)["title"]), *after]
    rule = ["---"] * len(before) + ["--:"] * (len(head) - len(before))
    body = [row for _, row in _body(cells, markup.markdown, "**%s**", " ± %s", " / ")]
    lines = [f"| {' | '.join(row)} |" for row in [head, rule, *body]]
    return [*lines, "", f"Each cell is AUROC / FPR@95. {markup.markdown(caption)}"]


def _latex(cells: pd.DataFrame, caption: str) -> list[str]:
    (before, after), sets = _sides(cells), columns(cells)
    groups = [(name, len(list(run))) for name, run in groupby(sets["group"])]
    head = _spans(groups, len(before)) if any(sets["group"]) else []
    head += _spans([(name, 1) for name in sets["ood"]], len(before))
    head.append(_line([*before, *[r"AUROC$\uparrow$ & FPR@95$\downarrow$"] * len(sets), *after]))
    rows = _body(cells, markup.latex, r"\textbf{%s}", r"{\scriptsize$\,\pm$%s}", " & ")
    body = []
    for _, alike in groupby(rows, lambda row: row[0]):
        body += [r"\midrule", *(_line(row) for _, row in alike)]
    return [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{markup.latex(caption)}}}",
        r"\smallskip\setlength{\tabcolsep}{3pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(before)}{'c' * (2 * len(sets) + len(after))}}}",
        *(r"\toprule", *head, *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]


def _spans(titles: list[tuple[str, int]], skipped: int) -> list[str]:
    """Write a heading over each run of so many sets, and a rule under it."""
    cells, rules, start = [""] * skipped, "", skipped + 1
    for title, count in titles:
        cells.append(rf"\multicolumn{{{2 * count}}}{{c}}{{{markup.latex(title)}}}")
        rules += rf"\cmidrule(lr){{{start}-{start + 2 * count - 1}}}" if title else ""
        start += 2 * count
    return [_line(cells), rules]


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
