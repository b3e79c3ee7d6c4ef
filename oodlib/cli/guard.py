"""The ``oodlib guard`` commands. Each imports what it needs, so that help comes at once."""

from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

from oodlib._utils.names import check_name
from oodlib.cli.options import force_option
from oodlib.guarding import DEFAULT_DETECTOR, DEFAULT_MODEL

NEW_FILE = click.Path(dir_okay=False, path_type=Path)
GUARD_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
model_option = click.option(
    "--model",
    default=DEFAULT_MODEL,
    show_default=True,
    help="A timm name, such as the faster resnet18; a published network; a Hub id; or a folder.",
)

moved_option = click.option("--model", help="Where the guard's model is now, if it has moved.")
own_detector_option = click.option(
    "--detector", help="The module:Class of your own detector, if the guard uses one."
)


def column_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of ``read_embeddings``."""
    roles = {"ignore": "to leave out", "logits": "of logits", "features": "of features"}
    for role, what in roles.items():
        text = f"Embeddings: a column {what}, or a pattern such as 'a*'. It may be repeated."
        command = click.option(f"--{role}", multiple=True, metavar="NAME", help=text)(command)
    text = "Embeddings: the column of classes, or a file of them.  [default: label]"
    return click.option("--labels", metavar="NAME", help=text)(command)


def _detector(text: str) -> Any:
    """Read a detector's name, or its name and settings as ``{knn: {k: 5}}``."""
    import yaml

    try:
        return yaml.safe_load(text) if text.lstrip().startswith("{") else text
    except yaml.YAMLError as error:
        raise ValueError(f"--detector is not valid YAML: {error}") from error


def _load(path: Path, model: str | None, detector: str | None) -> Any:
    """Open a guard, after importing the module of any ``detector`` of the user's."""
    from oodlib import detectors
    from oodlib.guarding.guard import Guard

    if detector:
        detectors.create(_detector(detector))
    return Guard.load(path, model)


def _refuse(names: list[str], inputs: str) -> None:
    """Refuse an option that was typed, and would do nothing."""
    source = click.get_current_context().get_parameter_source
    if typed := [name for name in names if source(name) is not click.core.ParameterSource.DEFAULT]:
        raise ValueError(f"--{typed[0]} does not apply to {inputs}.")


def _given(roles: dict[str, Any]) -> dict[str, Any]:
    return {role: names for role, names in roles.items() if names}


def _job(command: str, *inputs: Path) -> str:
    """Say what a file is made from. Only the same command on the same paths may replace it."""
    return repr(["guard", command, *(str(path.resolve()) for path in inputs)])


def _name_the_device() -> None:
    from oodlib._utils import hardware

    click.echo(f"The model runs on {hardware.device()}: {hardware.describe()}.", err=True)


@click.group()
def guard() -> None:
    """Fit a guard on images or embeddings, and check or screen new ones with it."""


@guard.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@model_option
@click.option(
    "-o", "--output", type=NEW_FILE, help="The guard's file.  [default: FOLDER.guard, here]"
)
@click.option(
    "--false-alarm-rate",
    default=0.05,
    show_default=True,
    help="The share of known images that may be flagged.",
)
@click.option(
    "--confidence",
    type=float,
    help="Make the rate hold for this very guard, with a probability such as 0.95.",
)
@click.option(
    "--detector",
    default=DEFAULT_DETECTOR,
    show_default=True,
    help="A name, module:Class, or one with settings: '{knn: {k: 5}}'.",
)
@column_options
@force_option
def fit(
    folder: Path,
    model: str,
    output: Path | None,
    false_alarm_rate: float,
    confidence: float | None,
    detector: str,
    force: bool,
    **roles: Any,
) -> None:
    """Fit a guard on FOLDER, which holds known images, or a folder of them for each class.

    FOLDER may also be a .npy, .npz, .csv, .tsv, .txt or .parquet file of embeddings.
    """
    from oodlib import detectors
    from oodlib._utils import writing
    from oodlib.guarding import fitting, pipeline, reports
    from oodlib.guarding.guard import Guard

    plan = fitting.Plan(detectors.create(_detector(detector)), false_alarm_rate, confidence)
    output = output or Path(f"{folder.resolve().name if folder.is_dir() else folder.stem}.guard")
    writing.check(output, job := _job("fit", folder), force)
    material = _material(folder, model, plan, roles)
    made = Guard.of(fitted := pipeline.fit(material, plan), plan)
    writing.write(output, made.to_bytes(), job, force)
    click.echo("\n".join(reports.fitted(fitted, made, material.unreadable)))
    click.echo(f"The guard is in {click.format_filename(output)}")


def _material(known: Path, model: str, plan: Any, roles: dict[str, Any]) -> Any:
    """Read a folder of known images, or a file of embeddings."""
    from oodlib import read_embeddings
    from oodlib.guarding import embedding_adapter, image_adapter

    if not known.is_dir():
        _refuse(["model"], "embeddings")
        return embedding_adapter.prepare(read_embeddings(known, **_given(roles)))
    _refuse(list(roles), "images")
    _name_the_device()
    return image_adapter.prepare(model, known, plan)


@guard.command()
@click.argument("known", type=click.Path(exists=True, path_type=Path))
@model_option
@click.option("-o", "--output", type=NEW_FILE, help="Write the findings to a .csv file.")
@click.option("--sheet", type=NEW_FILE, help="Write a .html page of them.")
@own_detector_option
@column_options
@force_option
def audit(
    known: Path,
    model: str,
    output: Path | None,
    sheet: Path | None,
    detector: str | None,
    force: bool,
    **roles: Any,
) -> None:
    """List the strays, likely wrong labels and near copies among the KNOWN inputs.

    KNOWN is what fit takes or, to save time, a .guard file that it wrote.
    """
    _check_endings(output, [".csv"], sheet)

    from oodlib import detectors
    from oodlib._utils import tables, writing
    from oodlib.guarding import fitting, pipeline, reports, sheets
    from oodlib.guarding.guard import Guard

    for path in filter(None, (output, sheet)):
        writing.check(path, _job("audit", known), force)
    if known.suffix.lower() == ".guard" and known.is_file():
        _refuse(list(roles), "a guard")
        audited = _load(known, None if model == DEFAULT_MODEL else model, detector)
    else:
        _refuse(["detector"], "an audit, except that of a guard")
        plan = fitting.Plan(detectors.create(DEFAULT_DETECTOR), 0.25, None)
        audited = Guard.of(pipeline.fit(_material(known, model, plan, roles), plan), plan)
    if audited.model is None:
        _refuse(["sheet"], "embeddings")
    found = audited.audit()
    if output:
        text = tables.as_csv(found.map(reports.printable, na_action="ignore"))
        writing.write(output, text.encode("utf-8-sig"), _job("audit", known), force)
    else:
        for row in found.itertuples():
            click.echo(reports.printable(f"{row.name}  {row.finding}. {row.message}"))
    if sheet:
        page = sheets.audit_sheet(found, audited.album)
        writing.write(sheet, page.encode(), _job("audit", known), force)
    click.echo(reports.audited(found, len(audited.album.names), audited.adapter.noun), err=True)


@guard.command()
@click.argument("guard_files", metavar="GUARD...", nargs=-1, required=True, type=GUARD_FILE)
@click.option(
    "--new",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A folder of images that should be flagged, or a file of embeddings. It may be repeated.",
)
@moved_option
@own_detector_option
@column_options
def evaluate(
    guard_files: tuple[Path, ...],
    new: tuple[Path, ...],
    model: str | None,
    detector: str | None,
    **roles: Any,
) -> None:
    """Measure how much of some new inputs each GUARD catches.

    Without --new, estimate it from the known classes.
    """
    import pandas as pd

    from oodlib.guarding import evaluation, reports

    rows, errors = [], []
    for path in guard_files:
        loaded = _load(path, model, detector)
        if not new:
            words = reports.estimated(loaded.evaluate(), loaded.adapter.noun)
            click.echo(f"{click.format_filename(path)}: {words}")
        for inputs in new:
            table = _verdicts(loaded, [inputs], None, roles)
            errors += table.message[table.flagged.isna()].tolist()
            if len(read := table.dropna(subset="flagged")):
                labels = {"guard": path, "new": inputs, "rate": loaded.false_alarm_rate}
                rows.append(labels | evaluation.measure(loaded.known.scores, read).to_dict())
    if rows:
        click.echo(reports.comparison(pd.DataFrame(rows)))
    if errors:
        raise click.ClickException(click.format_filename("\n".join(dict.fromkeys(errors))))


def _check_endings(output: Path | None, endings: Collection[str], sheet: Path | None) -> None:
    """The endings also keep a slip from overwriting an image or the guard."""
    if output:
        check_name("ending of --output", output.suffix.lower(), endings)
    if sheet:
        check_name("ending of --sheet", sheet.suffix.lower(), [".html", ".htm"])


def _verdicts(loaded: Any, paths: Sequence[Path], rate: float | None, roles: dict[str, Any]) -> Any:
    """Screen the inputs if there is a false discovery rate, and else check each alone."""
    from oodlib.guarding import file_verdicts

    each = loaded._check if rate is None else partial(loaded._screen, rate=rate)
    judge = partial(loaded._by_input, judge=each)
    if loaded.model is None:
        return file_verdicts.of_embeddings(loaded.adapter, paths, judge, **_given(roles))
    _refuse(list(roles), "images")
    _name_the_device()
    return file_verdicts.of_images(loaded.adapter, paths, judge, together=rate is not None)


def judging_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add what ``check`` and ``screen`` both take."""
    options: list[Callable[[Any], Any]] = [
        click.argument("guard_file", metavar="GUARD", type=GUARD_FILE),
        click.argument(
            "images", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
        ),
        click.option(
            "--format",
            "form",
            type=click.Choice(["table", "csv", "json"], case_sensitive=False),
            help="[default: table, or as the output's name ends]",
        ),
        click.option(
            "-o",
            "--output",
            type=NEW_FILE,
            help="Write the verdicts to a .csv, .json or .txt file.",
        ),
        click.option("--sheet", type=NEW_FILE, help="Write a .html page of the flagged images."),
        moved_option,
        own_detector_option,
        column_options,
        force_option,
    ]
    return reduce(lambda inner, option: option(inner), reversed(options), command)


@guard.command()
@click.option("--false-alarm-rate", type=float, help="Use another rate than the guard's own.")
@judging_options
def check(**options: Any) -> None:
    """Judge IMAGES, which are files or folders, or files of embeddings for a guard of those.

    The exit status is 1 if any could not be read.
    """
    _judge(**options)


@guard.command()
@click.option(
    "--false-discovery-rate",
    default=0.1,
    show_default=True,
    help="The share of the flags that may be false, on average.",
)
@judging_options
def screen(**options: Any) -> None:
    """Judge IMAGES together, group the flagged ones that look alike, and test for drift.

    It learns from the batch what its unknown images have in common. IMAGES and the exit status are
    as for check.
    """
    _judge(**options)


def _judge(
    guard_file: Path,
    images: tuple[Path, ...],
    form: str | None,
    output: Path | None,
    sheet: Path | None,
    model: str | None,
    detector: str | None,
    force: bool,
    false_alarm_rate: float | None = None,
    false_discovery_rate: float | None = None,
    **roles: Any,
) -> None:
    forms = {".csv": "csv", ".json": "json", ".txt": "table"}
    _check_endings(output, forms, sheet)
    if output:
        form = form or forms[output.suffix.lower()]

    from oodlib import detectors
    from oodlib._utils import writing
    from oodlib.guarding import messages, reports, sheets

    rate = false_discovery_rate
    job = _job("check" if rate is None else "screen", guard_file, *images)
    for path in filter(None, (output, sheet)):
        writing.check(path, job, force)
    loaded = _load(guard_file, model, detector)
    if detector and type(detectors.create(_detector(detector))) is not type(loaded.detector):
        raise ValueError(f"This guard uses {loaded.detector}. For another detector, fit a new one.")
    if false_alarm_rate is not None:
        loaded = loaded.with_rate(false_alarm_rate)
    if loaded.model is None:
        _refuse(["sheet"], "embeddings")
    table = _verdicts(loaded, images, rate, roles)
    table["prediction"] = table.prediction.map(dict(enumerate(loaded.classes)))
    text = reports.render(table, form or "table")
    if output:
        # Without a byte-order mark, Excel garbles every name that is not ASCII.
        writing.write(output, text.encode("utf-8-sig" if form == "csv" else "utf-8"), job, force)
    else:
        click.echo(text, nl=False)
    if sheet and rate is not None:
        writing.write(sheet, sheets.grouped_sheet(table, rate, loaded.album).encode(), job, force)
    elif sheet:
        promise = messages.promise(loaded.false_alarm_rate, loaded.confidence)
        page = sheets.contact_sheet(table, promise, loaded.album)
        writing.write(sheet, page.encode(), job, force)
    noun = loaded.adapter.noun
    lines = [reports.summary(table, noun)] if rate is None else reports.findings(table, rate, noun)
    click.echo("\n".join(lines), err=True)
    if errors := table.message[table.flagged.isna()].tolist():
        raise click.ClickException(click.format_filename("\n".join(errors)))
