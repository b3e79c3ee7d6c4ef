"""Name a claim's source from the bibliography, with its link."""

import html
from functools import cache
from pathlib import Path

from pybtex.database import BibliographyData, parse_file
from pybtex.richtext import Text

from oodlib._utils import project


def link(key: str) -> str:
    """Return ``Li et al. (2025)`` as HTML. A key that the bibliography lacks stays as it is."""
    path = project.root() / "book" / "references.bib"
    if not path.exists() or not (entry := _read(path).entries.get(key)):
        return html.escape(key)
    names = [" ".join(person.last_names) for person in entry.persons.get("author", ())]
    many = len(names) > 2 or "others" in names
    who = f"{names[0]} et al." if many else " and ".join(names) or entry.fields.get("title", key)
    year = f" ({entry.fields['year']})" if "year" in entry.fields else ""
    name, url = html.escape(str(Text.from_latex(who)) + year), entry.fields.get("url", "")
    return f'<a href="{html.escape(url)}">{name}</a>' if url.startswith("http") else name


@cache
def _read(path: Path) -> BibliographyData:
    return parse_file(str(path), "bibtex", encoding="utf-8")
