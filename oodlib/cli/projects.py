"""The commands that lay out a project, add a study to it and build its book."""

from pathlib import Path

import click

from oodlib.cli.options import FOLDER, NEW_FOLDER, BookCommand, force_option

student_option = click.option(
    "--student",
    is_flag=True,
    help="Leave out the solutions, the links to them and the assignments.",
)


@click.command(cls=BookCommand)
@click.argument("folder", type=NEW_FOLDER)
@student_option
def init(folder: Path, student: bool) -> None:
    """Lay out the notebooks and the book in a new folder, to work on them there."""
    from oodlib.workflow import scaffold

    scaffold.lay_out(folder, student)
    click.echo(f"Laid out in {folder}. In there, try `oodlib list` or `oodlib book`.")


@click.command(cls=BookCommand)
@click.argument("name")
def new(name: str) -> None:
    """Start a study: a notebook that runs, its chapter, and an entry in the standard profile."""
    from oodlib.workflow import scaffold

    for path in scaffold.add_study(name):
        click.echo(f"Wrote {path}")
    click.echo(f"Try `oodlib run {name}` or `oodlib book`.")


@click.command(cls=BookCommand)
@click.option("--results", type=FOLDER, help="Draw the chapters from this run or folder of runs.")
@click.option("--reuse-labs", is_flag=True, help="Keep the labs as they were last executed.")
@student_option
@force_option
def book(results: Path | None, reuse_labs: bool, student: bool, force: bool) -> None:
    """Run the labs and render the book as HTML."""
    from oodlib.book.builder import build

    click.echo(f"Open {build(results, run_labs=not reuse_labs, force=force, student=student)}")
