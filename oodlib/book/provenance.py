"""A Sphinx extension that traces a chapter's numbers to their tables, run record and command.

A cell's tag ``data:TABLE`` or ``data:STUDY/TABLE`` becomes a link to that table, which the site
holds as ``data/STUDY/TABLE.csv``.
"""

import html
import json
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging

from oodlib._utils import project, writing
from oodlib.book import report
from oodlib.results import Results
from oodlib.workflow import parameters

log = logging.getLogger(__name__)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("doctree-read", _annotate)
    app.connect("build-finished", _copy_runs)
    return {"parallel_read_safe": True}


def shown(study: str) -> Results | None:
    """Return the run that the book shows of a study, if it has one."""
    try:
        return report.load(study)
    except FileNotFoundError:
        return None


def cells(page: nodes.document) -> Iterator[tuple[nodes.Element, list[str]]]:
    """Yield a page's code cells, each with its tags."""
    for cell in list(page.findall(nodes.container)):
        if cell.get("nb_element") == "cell_code":
            yield cell, cell["cell_metadata"].get("tags", [])


def raw(markup: str) -> nodes.raw:
    return nodes.raw("", markup, format="html")


def command(run: Results) -> str:
    """Return the command that repeats a run: its profile, and each value that differs from it."""
    study = run.record["study"]
    profile, changes = parameters.to_repeat(study, run.record["profile"], run.parameters)
    words = ["oodlib", "run", study, "--profile", profile]
    for layer in reversed(changes.maps):
        for name, value in layer.items():
            words += ["-p", name, json.dumps(value, ensure_ascii=False)]
    return shlex.join(words)


def cost(run: Results) -> str:
    """Say what a run costs in processor time, counting the work that it found in the cache."""
    seconds, cached = run.record["cpu_seconds"], run.record["cached_cpu_seconds"]
    total = seconds + (cached or 0)
    time = f"{total / 60:,.0f} minutes" if total >= 120 else f"{total:.0f} seconds"
    time += f" of processor time ({run.record['processor']})"
    if cached is None:
        return f"It took {time}, and more from an empty cache if it found work there."
    return f"From an empty cache it takes about {time}, reusing any published checkpoints."


def foot(run: Results) -> str:
    """Return the end of a chapter: its run, the command that repeats it, and every table."""
    study = run.record["study"]
    tables = " ".join(_download(study, f"{name}.csv", "../") for name in run.record["tables"])
    return (
        '<aside class="oodlib-provenance" aria-label="Where the numbers come from">'
        f"<p><strong>Where the numbers come from</strong></p>{report.banner(run).data}"
        f"<p>Its record, {_download(study, 'run.json', '../')}, holds the parameters, package "
        f"versions and digests of the data. {html.escape(cost(run))} "
        'To <a href="../manual/rerun.html">repeat it</a>:</p>'
        f'<div class="highlight"><pre>{html.escape(command(run))}</pre></div>'
        f"<details><summary>All its tables</summary><p>{tables}</p></details></aside>"
    )


def _download(study: str, file: str, root: str) -> str:
    saved_as = html.escape(f"{study}-{file}")
    target = quote(f"{root}data/{study}/{file}")
    return f'<a href="{target}" download="{saved_as}">{html.escape(file)}</a>'


def _annotate(app: Sphinx, page: nodes.document) -> None:
    folder, _, name = app.env.docname.rpartition("/")
    run = shown(name) if folder in ("chapters", "labs") and name in parameters.studies() else None
    for cell, tags in cells(page):
        tables = [tag.removeprefix("data:") for tag in tags if tag.startswith("data:")]
        if folder != "labs" and (links := list(_links(app.env.docname, tables, cell))):
            cell += raw(f'<p class="oodlib-data">Data: {", ".join(links)}</p>')
    if run is None or not (section := page.next_node(nodes.section)):
        return
    if folder == "labs":
        if (project.published() / name).exists():
            _mark_as_quick(page, name)
        return
    warns = not report.is_published(run) or report.outdated(name)
    if warns and not any("oodlib-banner" in node.astext() for node in page.findall(nodes.raw)):
        section.insert(1, raw(report.banner(run).data))
    page += raw(foot(run))


def _links(page: str, tables: list[str], cell: nodes.Element) -> Iterator[str]:
    for table in tables:
        study, _, name = table.rpartition("/")
        run = shown(source := study or page.rpartition("/")[2])
        if run and name in run.record["tables"]:
            link = _download(source, f"{name}.csv", "../" * page.count("/"))
            yield f"{link} of {html.escape(study)}" if study else link
        elif not (run and report.replaces_published(run)):  # a user's run may skip a part
            log.warning("The tag data:%s names no table of %s.", table, source, location=cell)


def _mark_as_quick(page: nodes.document, study: str) -> None:
    """A reader may land in the middle of a lab, and take its figures for the chapter's."""
    for cell, _ in cells(page):
        cell["classes"].append("oodlib-quick")
        if any("run.claims" in code.astext() for code in cell.findall(nodes.literal_block)):
            cell += raw(
                '<p class="oodlib-banner own">These verdicts come from the quick run, and are not '
                f'findings. <a href="../chapters/{quote(study)}.html">The chapter</a> has the '
                "published ones, which may differ.</p>"
            )


def _copy_runs(app: Sphinx, error: Exception | None) -> None:
    for run in filter(None, map(shown, () if error else parameters.studies())):
        run.check_tables()
        (folder := Path(app.outdir, "data", run.record["study"])).mkdir(parents=True, exist_ok=True)
        for name in ["run.json", *(f"{table}.csv" for table in run.record["tables"])]:
            shutil.copyfile(writing.current(run.folder, name), folder / name)
