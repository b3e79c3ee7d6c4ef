"""The ``oodlib guard`` commands. Each imports what it needs, so that help comes at once."""

import math
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

from oodlib._utils.names import check_name
from oodlib.cli.options import force_option
from oodlib.guarding import DEFAULT_DETECTOR

NEW_FILE = click.Path(dir_okay=False, path_type=Path)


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
@click.option(
    "--model",
    default="resnet18",
    show_default=True,
    help="A timm name, a published network, a Hub id such as OWNER/NAME, or a folder.",
)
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

    FOLDER may also be a .npy, .npz, .csv, .tsv or .parquet file of embeddings.
    """
    from oodlib import detectors, read_embeddings
    from oodlib._utils import writing
    from oodlib.guarding import embedding_adapter, image_adapter, messages, pipeline
    from oodlib.guarding.guard import Guard

    images, job = folder.is_dir(), _job("fit", folder)
    _refuse(*(list(roles), "images") if images else (["model"], "embeddings"))
    plan = pipeline.Plan(detectors.create(_detector(detector)), false_alarm_rate, confidence)
    output = output or Path(f"{folder.resolve().name if images else folder.stem}.guard")
    writing.check(output, job, force)
    if images:
        _name_the_device()
        material = image_adapter.prepare(model, folder, plan)
    else:
        material = embedding_adapter.prepare(read_embeddings(folder, **_given(roles)))
    fitted = pipeline.fit(material, plan)
    writing.write(output, Guard.of(fitted, plan).to_bytes(), job, force)

    noun, count, unreadable = fitted.adapter.noun, len(fitted.known.scores), material.unreadable
    broken = f" Left out {unreadable:,} that could not be read." if unreadable else ""
    how = f"on {count:,} others" if fitted.training else "by leaving each out in turn"
    head = "a new linear head" if fitted.new_head else "the model's own head"
    model = model if images else "the guard"
    if not fitted.classes:
        naming = f"The {noun} are of one class, or have no labels, so the guard names none."
    elif not (fitted.new_head or images):
        naming = "The file's own logits name the class."
    elif math.isnan(fitted.accuracy):
        naming = f"With {head}, {model} names the class. There are too few {noun} to test it."
    else:
        naming = (
            f"With {head} for the {len(fitted.classes)} classes, {model} classifies "
            f"{fitted.accuracy:.1%} of held-out {noun} correctly."
        )
    click.echo(
        f"Fitted {detectors.label(_detector(detector))} on {fitted.training or count:,} {noun}, "
        f"and set its threshold {how}.{broken}\n{naming}\n"
        f"The promise: {messages.promise(false_alarm_rate, confidence, noun)}.\n"
        f"The guard is in {click.format_filename(output)}"
    )


def judging_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add what ``check`` and ``screen`` both take."""
    options: list[Callable[[Any], Any]] = [
        click.argument(
            "guard_file",
            metavar="GUARD",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
        ),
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
        click.option("--model", help="Where the guard's model is now, if it has moved."),
        click.option(
            "--detector", help="The module:Class of your own detector, if the guard uses one."
        ),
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
    """Screen the images if there is a false discovery rate, and else check each alone."""
    forms = {".csv": "csv", ".json": "json", ".txt": "table"}
    # The endings also keep a slip from overwriting an image or the guard.
    if output:
        check_name("ending of --output", output.suffix.lower(), forms)
        form = form or forms[output.suffix.lower()]
    if sheet:
        check_name("ending of --sheet", sheet.suffix.lower(), [".html", ".htm"])

    from oodlib import detectors
    from oodlib._utils import writing
    from oodlib.guarding import file_verdicts, messages, reports
    from oodlib.guarding.guard import Guard

    rate = false_discovery_rate
    job = _job("check" if rate is None else "screen", guard_file, *images)
    for path in filter(None, (output, sheet)):
        writing.check(path, job, force)
    named = detectors.create(_detector(detector)) if detector else None  # imports its module
    loaded = Guard.load(guard_file, model)
    if named is not None and type(named) is not type(loaded.detector):
        raise ValueError(f"This guard uses {loaded.detector}. For another detector, fit a new one.")
    if false_alarm_rate is not None:
        loaded = loaded.with_rate(false_alarm_rate)
    adapter: Any = loaded.adapter
    judge = loaded.check if rate is None else partial(loaded._screen, rate=rate)
    if loaded.model is None:
        _refuse(["sheet"], "embeddings")
        table = file_verdicts.of_embeddings(adapter, images, judge, **_given(roles))
    else:
        _refuse(list(roles), "images")
        _name_the_device()
        table = file_verdicts.of_images(adapter, images, judge, together=rate is not None)
    table["prediction"] = table.prediction.map(dict(enumerate(loaded.classes)))
    text = reports.render(table, form or "table")
    if output:
        # Without a byte-order mark, Excel garbles every name that is not ASCII.
        writing.write(output, text.encode("utf-8-sig" if form == "csv" else "utf-8"), job, force)
    else:
        click.echo(text, nl=False)
    if sheet and rate is not None:
        writing.write(sheet, reports.grouped_sheet(table, rate).encode(), job, force)
    elif sheet:
        promise = messages.promise(loaded.false_alarm_rate, loaded.confidence)
        writing.write(sheet, reports.contact_sheet(table, promise).encode(), job, force)
    noun = adapter.noun
    lines = [reports.summary(table, noun)] if rate is None else reports.findings(table, rate, noun)
    click.echo("\n".join(lines), err=True)
    if errors := table.message[table.flagged.isna()].tolist():
        raise click.ClickException(click.format_filename("\n".join(errors)))
