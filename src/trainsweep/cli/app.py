"""The `trainsweep` command."""

import io
import os
import sys
from typing import Annotated

import typer

from trainsweep.cli.compare import compare
from trainsweep.cli.doctor import doctor
from trainsweep.cli.fetch import fetch
from trainsweep.cli.gate import gate
from trainsweep.cli.history import history
from trainsweep.cli.merge import merge
from trainsweep.cli.report import report
from trainsweep.cli.run import run
from trainsweep.cli.show import show
from trainsweep.cli.train import train
from trainsweep.cli.tune import tune
from trainsweep.cli.watch import watch
from trainsweep.errors import InputError
from trainsweep.plan.settings import AXES
from trainsweep.signals import exit_status, sigterm_interrupts
from trainsweep.textfile import printable
from trainsweep.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_SETTINGS = "\n".join(f"{key:<20}{axis.help}" for key, axis in AXES.items())
app.command(epilog=f"\b\nSettings, for --set:\n{_SETTINGS}")(run)
for command in (compare, report, gate, history, doctor):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(watch)
for other in (tune, train, show, fetch, merge):
    app.command()(other)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trainsweep {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Run the same PyTorch training across a grid of settings, and see which are fastest."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with sigterm_interrupts():
            app(prog_name="trainsweep")
    except InputError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except SystemExit as ending:
        # typer turns every interruption into 130.
        cause: BaseException | None = ending
        while cause is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__context__
        sys.exit(exit_status(cause) if cause else ending.code)
