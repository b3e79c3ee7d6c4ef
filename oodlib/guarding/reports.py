"""The verdicts on some files: as a table, CSV or JSON, and as a page of the flagged images."""

import base64
import html
import io
from pathlib import Path

import click
import pandas as pd

from oodlib._utils.tables import write_table
from oodlib.data.folders import open_image

#: The most images on a contact sheet.
SHEET_LIMIT = 500
#: A group shows this many of its images at first.
GROUP_PREVIEW = 24
_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Flagged images</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; margin: 1.5rem; overflow-wrap: anywhere }}
main {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(210px, 1fr)); gap: 1.2rem }}
figure {{ margin: 0; font-size: 13px }}
img {{ width: 100%; height: 180px; object-fit: contain; background: #f2f2f2 }}
</style>
<h1>Flagged images</h1>
<p>{summary}</p>
{unreadable}
<main>
{figures}
</main>
</html>
"""
_GROUPED_STYLE = """<style>
main { display: block }
h2 { font-size: 1.15rem; margin: 1.6rem 0 .5rem }
section div { display: grid; grid-template-columns: repeat(auto-fill, minmax(72px, 1fr)); gap: 6px }
img { display: block; height: auto; aspect-ratio: 1 }
figure summary { list-style: none; margin: 0 }
summary { cursor: pointer; margin: .5rem 0 }
figure:has([open]) { grid-area: span 4 / span 3 }
</style>"""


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
        name: table[name].map(_text, na_action="ignore")
        for name in ("file", "prediction", "message")
    }
    table = table.assign(**words)
    if form == "json":
        return table.to_json(orient="records", force_ascii=False, indent=1) + "\n"
    if form == "csv":
        write_table(buffer := io.StringIO(), table)
        return buffer.getvalue()
    width = max(len("file"), table.file.str.len().max())
    lines = [f"{'file':{width}}  p-value  verdict"]
    for row in table.itertuples():
        p_value = "" if pd.isna(row.p_value) else f"{row.p_value:.4f}"
        group = "" if pd.isna(number := getattr(row, "group", None)) else f"Group {number}. "
        lines.append(f"{row.file:{width}}  {p_value:7}  {group}{row.message}")
    return "\n".join(lines) + "\n"


def contact_sheet(table: pd.DataFrame, promise: str) -> str:
    """Return one self-contained page of the flagged images, the most unusual first."""
    flagged = table[table.flagged.fillna(False)].sort_values("score", ascending=False)
    figures = [
        f'<figure><img alt="{_escape(row.file)}" src="{_thumbnail(row.file)}"><figcaption>'
        f"<strong>{_escape(row.file)}</strong><br>{_escape(row.message)}</figcaption></figure>"
        for row in flagged.head(SHEET_LIMIT).itertuples()
    ]
    shown = (
        f"The {SHEET_LIMIT} most unusual are shown"
        if len(flagged) > SHEET_LIMIT
        else "The most unusual come first"
    )
    return _PAGE.format(
        summary=f"{summary(table)} {shown}. The threshold is set so that {promise}.",
        unreadable=_unreadable(table),
        figures="\n".join(figures),
    )


def grouped_sheet(table: pd.DataFrame, rate: float) -> str:
    """Return one self-contained page of a screening's flagged images, look-alikes together."""
    flagged = table[table.flagged.fillna(False)].sort_values(
        "score", ascending=False, kind="stable"
    )
    groups = list(flagged.groupby("group", dropna=False)) if len(flagged) else []
    # Every group gets its turn, so that a large one does not crowd the others off the page.
    turns = flagged.groupby("group", dropna=False).cumcount() if groups else pd.Series()
    shown = turns.sort_values(kind="stable").index[:SHEET_LIMIT]
    sections = [_GROUPED_STYLE]
    for number, members in groups:
        title = f"Group {number}: {len(members):,} images that look alike"
        figures = [
            f'<figure><details><summary><img alt="{_escape(row.file)}" title="{_escape(row.file)}" '
            f'src="{_thumbnail(row.file)}"></summary><strong>{_escape(row.file)}</strong><br>'
            f"{_escape(row.message)}</details></figure>"
            for row in members[members.index.isin(shown)].itertuples()
        ]
        first, more = (
            "\n".join(part) for part in (figures[:GROUP_PREVIEW], figures[GROUP_PREVIEW:])
        )
        if more:
            count = len(figures) - GROUP_PREVIEW
            more = f"<details><summary>Show {count} more</summary><div>{more}</div></details>"
        heading = f"In no group: {len(members):,}" if pd.isna(number) else title
        sections += [f"<section><h2>{heading}</h2><div>{first}</div>{more}</section>"]
    lines = findings(table, rate) + ["Click or tap an image for its name."] * bool(groups)
    if len(flagged) > SHEET_LIMIT:
        lines += [f"{SHEET_LIMIT} are shown: the most unusual of each group."]
    text = "<br>".join(map(_escape, lines))
    return _PAGE.format(summary=text, unreadable=_unreadable(table), figures="\n".join(sections))


def _unreadable(table: pd.DataFrame) -> str:
    errors = "".join(f"<li>{_escape(text)}</li>" for text in table.message[table.flagged.isna()])
    return f"<ul>{errors}</ul>" if errors else ""


def _text(value: object) -> str:
    """Make printable a name whose bytes are not valid text."""
    return click.format_filename(str(value))


def _escape(value: object) -> str:
    return html.escape(_text(value))


def _thumbnail(path: Path) -> str:
    image = open_image(path)
    image.thumbnail((256, 256))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
