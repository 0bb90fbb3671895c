"""Running the command line, in this process or in one of its own."""

import contextlib
import io
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

from trainsweep import suite
from trainsweep.cli.app import main

COMMAND = [sys.executable, "-P", "-m", "trainsweep"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(suite.ROOT / "src")}


def call(*arguments):
    """In this process, for commands that start no pytest."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["trainsweep", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
    return SimpleNamespace(returncode=status, stdout=out.getvalue(), stderr=err.getvalue())


def spawn(*arguments, cwd, command=COMMAND, **variables):
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env=ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
