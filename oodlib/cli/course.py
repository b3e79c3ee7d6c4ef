"""The ``oodlib course`` commands."""

from pathlib import Path

import click

from oodlib.cli.options import FOLDER, NEW_FOLDER, require


@click.group()
def course() -> None:
    """Hand out a week's assignment, and mark it."""
    require("book", "course")


@course.command("hand-out")
@click.argument("assignment")
@click.argument("roster", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--column", default="name", help="The roster's column of students.  [default: name]")
@click.option(
    "-o",
    "--output",
    type=NEW_FOLDER,
    help="The folder for the copies and their keys.  [default: runs/course/ASSIGNMENT]",
)
def hand_out(assignment: str, roster: Path, column: str, output: Path | None) -> None:
    """Make a copy of an assignment, such as week1, for each student in a CSV file.

    Each copy has its own setting. Copies that exist are kept, so run it again for a latecomer.
    """
    from oodlib._utils import project
    from oodlib.book.course import roster as rosters

    names = rosters.read(roster, column)
    from oodlib.book.course.hand_out import hand_out as copies

    folder = project.run_folder(output, "course", assignment)
    for name, path in copies(assignment, names, folder):
        click.echo(f"{name}: {path.name}")
    click.echo(
        f"Send each student their file from {folder / 'copies'}, and keep keys/ to yourself."
    )
    click.echo(f"Put what they return in {folder / 'handed_in'}")


@course.command()
@click.argument("folder", type=FOLDER)
@click.option(
    "--timeout", type=click.IntRange(1), default=30, help="Seconds for each cell.  [default: 30]"
)
def mark(folder: Path, timeout: int) -> None:
    """Mark the notebooks in FOLDER/handed_in into a CSV file.

    This runs the students' code with your permissions. Use an account or a machine on which it
    can do no harm.
    """
    from oodlib.book.course import marking

    click.echo(f"The marks are in {marking.mark(folder, timeout, click.echo)}")
