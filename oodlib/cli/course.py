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
@click.option(
    "--rename", nargs=2, multiple=True, metavar="OLD NEW", help="A student whose name has changed."
)
def hand_out(
    assignment: str, roster: Path, column: str, output: Path | None, rename: list[tuple[str, str]]
) -> None:
    """Make a copy of an assignment, such as week1, for each student in a CSV file.

    Each copy has its own setting. Copies that exist are kept, so run it again for a latecomer, or
    after you correct a name.
    """
    from oodlib._utils import project
    from oodlib.book.course import roster as rosters

    students = rosters.read(roster, column)
    from oodlib.book.course.hand_out import hand_out as copies

    folder = project.run_folder(output, "course", assignment)
    copies(assignment, students, folder, dict(rename), click.echo)
    click.echo(
        f"Send each student their file from {folder / 'copies'}, and keep keys/ to yourself."
    )
    click.echo(f"Put what they return in {folder / 'handed_in'}")


@course.command()
@click.argument("folder", type=FOLDER)
@click.option(
    "--timeout", type=click.IntRange(1), default=30, help="Seconds for each cell.  [default: 30]"
)
@click.option(
    "--memory",
    type=click.FloatRange(0, min_open=True),
    default=2,
    help="Gigabytes for each hand-in in the sandbox.  [default: 2]",
)
@click.option("--no-sandbox", is_flag=True, help="Run the students' code with your permissions.")
def mark(folder: Path, timeout: int, memory: float, no_sandbox: bool) -> None:
    """Mark the notebooks in FOLDER/handed_in into a new CSV file, each in a sandbox.

    What you typed into the earlier ones is carried over.
    """
    from oodlib.book.course import marking
    from oodlib.book.course.sandbox import Sandbox

    sandbox = None if no_sandbox else Sandbox(folder, memory)
    click.echo(f"The marks are in {marking.mark(folder, sandbox, timeout, click.echo)}")
