"""The ``oodlib`` command. Each subcommand imports what it needs, so that help comes at once."""

import atexit
import gc
import signal
from typing import Any

import click

from oodlib import __version__
from oodlib.cli import course, download, guard, projects, runs


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # SIGTERM acts as Ctrl-C does, so that a command stops its kernels and clears its scratch.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, usual))
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (ValueError, OSError, RuntimeError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Rerun the book's studies of out-of-distribution detection, or guard your own model."""
    # Importing torch makes a million objects that live for good. Looking for garbage among them,
    # then and at the exit, would take a quarter of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


main.add_command(course.course)
main.add_command(download.download)
main.add_command(guard.guard)
main.add_command(projects.book)
main.add_command(projects.init)
main.add_command(projects.new)
main.add_command(runs.compare_runs)
main.add_command(runs.list_studies)
main.add_command(runs.publish)
main.add_command(runs.run)
main.add_command(runs.verify_study)
