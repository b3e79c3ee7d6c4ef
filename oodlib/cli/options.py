"""What several commands share: options, and the check that an extra is installed."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
NEW_FOLDER = click.Path(file_okay=False, path_type=Path)
#: For each extra, modules that it brings and the base install lacks.
_EXTRAS = {"book": ["jupyter_book", "jupytext", "papermill", "seaborn"], "course": ["nbgrader"]}

force_option = click.option(
    "--force", is_flag=True, help="Replace files that oodlib did not write, or that have changed."
)


def require(*extras: str) -> None:
    """Stop a command unless these extras are installed, and say how to get them."""
    missing = [extra for extra in extras if not all(map(find_spec, _EXTRAS[extra]))]
    if missing:
        names = ",".join(missing)
        raise click.ClickException(
            f"This command needs more than the base install. In your clone of oodlib, run: "
            f'pip install ".[{names}]"'
        )


class BookCommand(click.Command):
    """A command that needs the ``book`` extra."""

    def invoke(self, ctx: click.Context) -> Any:
        require("book")
        return super().invoke(ctx)
