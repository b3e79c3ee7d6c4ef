"""Self-contained pages of images: those that were flagged, and known ones worth a look."""

import base64
import html
import io
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from oodlib.data import decoding
from oodlib.guarding import album, reports

#: The most images on a sheet.
SHEET_LIMIT = 500
#: A group shows this many of its images at first.
GROUP_PREVIEW = 24
_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; margin: 1.5rem; overflow-wrap: anywhere }}
h2 {{ font-size: 1.15rem; margin: 1.6rem 0 .5rem }}
figure {{ margin: 0; font-size: 13px }}
img {{ display: block; width: 100%; object-fit: contain; background: #f2f2f2 }}
summary {{ cursor: pointer; margin: .5rem 0 }}
.cards, .tiles, .like {{ display: grid; gap: 6px }}
.cards {{ grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 1.6rem }}
.cards > figure > img {{ height: 200px }}
.like {{ grid-template-columns: repeat(3, 1fr); margin-top: 6px; font-size: 12px }}
.tiles {{ grid-template-columns: repeat(auto-fill, minmax(72px, 1fr)) }}
.tiles img {{ aspect-ratio: 1 }}
.tiles figure summary {{ list-style: none; margin: 0 }}
.tiles > figure:has([open]) {{ grid-area: span 6 / span 3 }}
</style>
<h1>{title}</h1>
<p>{summary}</p>
{body}
</html>
"""
_FINDINGS = {
    album.STRAY: "Strays: remove any that do not belong",
    album.LABEL: "Likely wrong labels: move any that are misfiled",
    album.COPY: "Near copies: they do no harm, and add little",
}


class _Known:
    """The small pictures of an album, by name."""

    def __init__(self, kept: album.Album) -> None:
        self.thumbnails = kept.thumbnails
        self.rows = {name: row for row, name in enumerate(kept.names)}
        self.rows |= {copy: self.rows[first] for copy, first in kept.copies}

    def figures(self, names: Iterable[str]) -> str:
        if self.thumbnails is None:
            return ""
        shown = (
            f"<figure>{_image(name, Image.fromarray(self.thumbnails[self.rows[name]].numpy()))}"
            f"<figcaption>{_escape(name)}</figcaption></figure>"
            for name in names
        )
        return f'<div class="like">{"".join(shown)}</div>'

    def caption(self, row: Any) -> str:
        like = self.figures(row.nearest)
        words = f"<strong>{_escape(row.file)}</strong><br>{_escape(row.message)}"
        return f"{words}<br><em>The nearest known images:</em>{like}" if like else words


def contact_sheet(table: pd.DataFrame, promise: str, kept: album.Album) -> str:
    """Show the flagged images, the most unusual first, each with its nearest known ones."""
    flagged, known = _flagged(table), _Known(kept)
    figures = "\n".join(
        f"<figure>{_judged(row)}<figcaption>{known.caption(row)}</figcaption></figure>"
        for row in flagged.head(SHEET_LIMIT).itertuples()
    )
    many = len(flagged) > SHEET_LIMIT
    shown = f"The {SHEET_LIMIT} most unusual are shown" if many else "The most unusual come first"
    return _PAGE.format(
        title="Flagged images",
        summary=f"{reports.summary(table)} {shown}. The threshold is set so that {promise}.",
        body=f'{_unreadable(table)}<div class="cards">{figures}</div>',
    )


def grouped_sheet(table: pd.DataFrame, rate: float, kept: album.Album) -> str:
    """Show a screening's flagged images, look-alikes together."""
    flagged, known = _flagged(table), _Known(kept)
    groups = list(flagged.groupby("group", dropna=False)) if len(flagged) else []
    # Every group gets its turn, so that a large one does not crowd the others off the page.
    turns = flagged.groupby("group", dropna=False).cumcount() if groups else pd.Series()
    shown = turns.sort_values(kind="stable").index[:SHEET_LIMIT]
    sections = [_unreadable(table)]
    for number, members in groups:
        figures = [
            f"<figure><details><summary>{_judged(row)}</summary>{known.caption(row)}</details>"
            "</figure>"
            for row in members[members.index.isin(shown)].itertuples()
        ]
        title = f"Group {number}: {len(members):,} images that look alike"
        heading = f"In no group: {len(members):,}" if pd.isna(number) else title
        sections += [f"<h2>{heading}</h2>", _tiles(figures[:GROUP_PREVIEW])]
        if more := figures[GROUP_PREVIEW:]:
            sections += [
                f"<details><summary>Show {len(more)} more</summary>{_tiles(more)}</details>"
            ]
    lines = reports.findings(table, rate) + ["Click or tap an image for more."] * bool(groups)
    if len(flagged) > SHEET_LIMIT:
        lines += [f"{SHEET_LIMIT} are shown: the most unusual of each group."]
    summary = "<br>".join(map(_escape, lines))
    return _PAGE.format(title="Flagged images", summary=summary, body="\n".join(sections))


def audit_sheet(findings: pd.DataFrame, kept: album.Album) -> str:
    """Show what an audit found, with each near copy beside its twin."""
    known, sections = _Known(kept), []
    for finding, heading in _FINDINGS.items():
        figures = "\n".join(
            f"<div>{known.figures([row.name, row.like] if finding == album.COPY else [row.name])}"
            f"{_escape(row.message)}</div>"
            for row in findings[findings.finding == finding].head(SHEET_LIMIT).itertuples()
        )
        sections += [f'<h2>{heading}</h2><div class="cards">{figures}</div>'] * bool(figures)
    summary = _escape(reports.audited(findings, len(kept.names), "images"))
    return _PAGE.format(title="Known images", summary=summary, body="\n".join(sections))


def _flagged(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.flagged.fillna(False)].sort_values("score", ascending=False, kind="stable")


def _tiles(figures: list[str]) -> str:
    return '<div class="tiles">' + "\n".join(figures) + "</div>"


def _unreadable(table: pd.DataFrame) -> str:
    errors = "".join(f"<li>{_escape(text)}</li>" for text in table.message[table.flagged.isna()])
    return f"<ul>{errors}</ul>" if errors else ""


def _escape(value: object) -> str:
    return html.escape(reports.printable(value))


def _judged(row: Any) -> str:
    number = 1 if pd.isna(page := getattr(row, "page", 1)) else int(page)
    [image] = islice(decoding.file_pages(Path(row.file), side=320), number - 1, number)
    image.thumbnail((320, 320))
    return _image(row.file, image)


def _image(name: object, image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img alt="{_escape(name)}" title="{_escape(name)}" src="{source}">'
