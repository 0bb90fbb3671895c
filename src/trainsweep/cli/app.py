"""The `trainsweep` command."""

import signal
import sys
from typing import Annotated

import typer

from trainsweep.cli.after_dashes import TakesCommand
from trainsweep.cli.compare import compare
from trainsweep.cli.doctor import doctor
from trainsweep.cli.fetch import fetch
from trainsweep.cli.gate import gate
from trainsweep.cli.history import history
from trainsweep.cli.merge import merge
from trainsweep.cli.needs import missing_package, on_linux
from trainsweep.cli.output import guarded_output
from trainsweep.cli.profile import profile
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
app.command(cls=TakesCommand, epilog=f"\b\nSettings, for --set:\n{_SETTINGS}")(on_linux(run))
for reads in (compare, report):
    app.command()(reads)
app.command(cls=TakesCommand)(on_linux(gate, only_with="against"))
for command in (history, on_linux(doctor)):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(on_linux(watch))
for trains in (tune, profile, train):
    app.command(cls=TakesCommand)(on_linux(trains))
for other in (on_linux(show), fetch, merge):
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
    try:
        with guarded_output():
            status = _run_command()
    except InputError as error:
        with guarded_output():
            print(f"error: {printable(error)}", file=sys.stderr)
        status = 2
    sys.exit(status)


def _run_command() -> int | str | None:
    """Run the command, and return its exit status. Python's own, 1, would mean a regression."""
    try:
        with sigterm_interrupts():
            app(prog_name="trainsweep")
    except SystemExit as ending:
        # typer turns every interruption into 130.
        cause: BaseException | None = ending
        while cause is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__context__
        if cause is None:
            return ending.code
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a further one ends it, with no traceback
        return exit_status(cause)
    except ModuleNotFoundError as error:
        if message := missing_package(error):
            raise InputError(message) from None
        raise
    except OSError as error:
        if error.filename:
            raise InputError(f"{error.filename}: {error.strerror}.") from None
        raise
    return 0
