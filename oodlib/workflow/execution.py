"""Run a study's notebook through papermill, and publish a finished run."""

import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from nbclient.exceptions import DeadKernelError

from oodlib import results
from oodlib._utils import project, score_file, writing
from oodlib._utils.names import check_name
from oodlib.experiment.validation import check_values
from oodlib.results import Results
from oodlib.training.checkpoints import find
from oodlib.workflow import parameters
from oodlib.workflow.kernels import LocalKernel

#: The studies whose published runs keep scores: those that score fixed sets of test images.
SCORED = (
    *("fusion", "pairs", "toys", "layers", "irreducible"),
    *("cures", "discrepancy", "ranks", "foundation"),
)
#: The most that all published scores may take. They are in the repository, and in the wheel.
SCORE_BYTES = 28_000_000
#: The notebook of a run that failed. The next run that finishes removes it.
FAILED = "failed.ipynb"
#: The job in the receipt of a text twin that agreed with its notebook.
TWIN = "twin"


def run(
    study: str,
    profile: str,
    changes: Mapping[str, Any],
    output: Path | None = None,
    force: bool = False,
) -> Path:
    """Run a notebook into ``output`` (by default ``runs/<profile>/<study>``), and return it.

    The folder's earlier run is replaced only when the new one has finished. Files that no
    run of this study wrote, or that have changed since, are replaced only with ``force``.
    """
    values, folder = prepare(study, profile, changes, output, force)
    with results.replacing(folder, study, force) as staged:
        notebook = staged / f"{study}.ipynb"
        try:
            executed = papermill.execute_notebook(
                _literal(parameters.notebook(study)),
                _literal(notebook),
                values | {"output_dir": str(staged)},
                progress_bar=False,
                request_save_on_cell_execute=False,
                kernel_manager_class=LocalKernel,
                stderr_file=sys.stderr,
            )
        except papermill.PapermillExecutionError as error:
            failed = _detached(nbformat.read(notebook, as_version=4))
            writing.write(folder / FAILED, failed, results.job(study), force)
            raise RuntimeError(
                f"{study} failed in cell In [{error.exec_count}]:\n\n{error.source}\n\n"
                f"{error.ename}: {error.evalue}\n\n"
                f"The traceback is in {folder / FAILED}. Earlier results are untouched."
            ) from error
        except DeadKernelError as error:
            raise RuntimeError(
                f"The process that ran {study} was killed, perhaps for want of memory. "
                "Earlier results are untouched. Run it again to resume."
            ) from error
        notebook.write_bytes(_detached(executed))
        changed = [name for name in changes if name != "output_dir"]
        record = Results(staged).record | {"profile": profile, "changed": changed}
        results.write_record(staged, record)
    return folder


def prepare(
    study: str, profile: str, changes: Mapping[str, Any], output: Path | None, force: bool
) -> tuple[dict[str, Any], Path]:
    """Return a run's values and its folder, having checked both."""
    _check_twin(parameters.notebook(study))
    values = parameters.resolve(study, profile, changes)
    named = values.pop("output_dir", None)
    folder = project.run_folder(output or named, profile, study)
    results.check_replaceable(folder, study, [f"{study}.ipynb", FAILED], force)
    if values:
        check_values(parameters.defaults(study) | values)
    return values, folder


def _check_twin(notebook: Path) -> None:
    """Refuse a notebook whose text twin has other code, unless only the notebook has been edited.

    Not every editor keeps the two in step, and times cannot show which was edited. A twin is
    known to be unedited if it has a receipt, which it gets whenever it agrees with its notebook.
    """
    if not (twin := notebook.with_suffix(".py")).exists():
        return
    ours, theirs = (
        [cell.source.strip() for cell in jupytext.read(path).cells if cell.cell_type == "code"]
        for path in (notebook, twin)
    )
    newer = twin.stat().st_mtime > notebook.stat().st_mtime
    if ours == theirs:
        with suppress(OSError):  # the notebooks may be read-only
            digest = writing.checksum(twin.read_bytes())
            writing.add_receipts(twin.parent, TWIN, {twin.name: digest})
    elif newer or not writing.untouched(twin.parent, [twin.name], TWIN):
        raise ValueError(
            f"{twin.name} and {notebook.name} have different code, and it is the notebook that "
            f"runs. Bring your edits into one, and save it last. Then copy it over the other "
            f"with: jupytext --sync {shlex.quote(str(twin))}"
        )


def _detached(executed: nbformat.NotebookNode) -> bytes:
    """Whoever runs the executed notebook again must not write to the folder that it was made in."""
    for cell in executed.cells:
        if "injected-parameters" in cell.metadata.tags:
            cell.source = re.sub(r"(?m)^output_dir = .*$", "output_dir = None", cell.source)
    return f"{nbformat.writes(executed)}\n".encode()


def publish(folder: Path, with_models: bool = False, force: bool = False) -> Path:
    """Copy a run's tables, record and some scores to ``book/results/<study>``, and return that.

    ``with_models`` also adds the checkpoints that it kept to ``book/results/models``. ``force``
    replaces a published run that had other settings, and files that have changed.
    """
    made = Results(folder)
    check_name("study", study := made.record["study"], parameters.studies())
    tables = {f"{name}.csv": made.read(f"{name}.csv") for name in made.record["tables"]}
    target, models = project.published() / study, project.published() / "models"
    checkpoints = _new_checkpoints(made, models) if with_models else {}
    writing.check_all(models, checkpoints, results.job(study), force)
    results.check_replaceable(target, study, tables, force)
    if not force and writing.current(target, "run.json").exists():
        _check_same_settings(Results(target).record, made.record)
    with results.replacing(target, study, force) as staged:
        for name, data in tables.items():
            (staged / name).write_bytes(data)
        note = _publish_scores(made, staged / score_file.NAME)
        results.write_record(staged, made.record | {"scores_note": note})
        writing.sweep(models)
        for name, data in checkpoints.items():
            writing.write(models / name, data, results.job(study), force)
    return target


def _publish_scores(made: Results, path: Path) -> str:
    """Write the scores that the book keeps of this run, and say which those are."""
    study = made.record["study"]
    if score_file.NAME not in made.record["files"]:
        return made.record["scores_note"]
    table = {"pairs": None, "toys": "real"}.get(study, "metrics")
    note = "The book keeps no scores of this study."
    if study in SCORED and (rows := _first_seed(made, table)):
        score_file.write(path, rows)
        others = project.published().glob(f"*/{path.name}")
        size = sum(p.stat().st_size for p in [path, *(p for p in others if p.parent.name != study)])
        if size <= SCORE_BYTES:
            which = f" of the table {table}" if table else ""
            note = f"The book keeps the scores{which} for the first seed only."
        else:
            path.unlink()
            note = (
                f"The scores were not published: with them the book's would take {size / 1e6:.1f} "
                f"MB, and the limit is {SCORE_BYTES / 1e6:g} MB."
            )
    return f"{note} A run of your own has them all."


def _first_seed(made: Results, table: str | None) -> list[score_file.Scored]:
    """Return each entry on the study's first seed or, as for a pretrained network, its only one."""
    file, seeds = made.score_file, made.record["seeds"] or []
    chosen: dict[str, int] = {}
    for n in file.find(table, {}).index:
        case = repr([file.tables[n], file.entries[n] | {"seed": None}])
        if case not in chosen or file.entries[n]["seed"] in seeds[:1]:
            chosen[case] = n
    return [file[n] for n in sorted(chosen.values())]


def _check_same_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Anything may replace a quick run, and a profile's own values may replace its earlier ones."""
    was, now = old["profile"], new["profile"]
    if was == parameters.DEFAULT_PROFILE or (now == was and new["changed"] == []):
        return
    names = dict.fromkeys([*old["parameters"], *(new["changed"] or [])])
    if other := [n for n in names if old["parameters"].get(n) != new["parameters"].get(n)]:
        raise FileExistsError(
            f"This {now} run of {new['study']} differs from the published {was} run in "
            f"{', '.join(other)}. Pass --force to replace it."
        )


def _new_checkpoints(made: Results, models: Path) -> dict[str, bytes]:
    """Return the checkpoints that a run kept, by name, but for those that are published as is."""
    names = [f"models/{name}.safetensors" for name in made.record["checkpoints"]]
    kept = {Path(name).name: made.read(name) for name in names if name in made.record["files"]}
    if not kept:
        raise FileNotFoundError(f"{made.folder} kept no checkpoints to publish.")
    return {
        name: data
        for name, data in kept.items()
        if data not in map(Path.read_bytes, find(models, name))
    }


def _literal(path: Path) -> str:
    """Papermill takes a path for a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")
