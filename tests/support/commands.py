"""Running the command line, in this process or in one of its own."""

import contextlib
import io
import os
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import psutil

from trainsweep import suite
from trainsweep.cli.app import main

COMMAND = [sys.executable, "-P", "-m", "trainsweep"]
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")} | {
    "PYTHONPATH": os.pathsep.join(
        [str(suite.ROOT / "src"), *filter(None, [os.getenv("PYTHONPATH")])]
    )
}
GPU_WORKLOAD = suite.ROOT / "tests" / "support" / "gpu_workload.py"


def on_own_gpus(*command, gpus=1, gib=16):
    """The command, on simulated GPUs that no other test uses."""
    simcard = suite.ROOT / "tests" / "simcard" / "simcard"
    return [str(simcard), "--cards", str(gpus), "--memory", str(gib), *map(str, command)]


def words(text):
    """Output as one line, so that a phrase is found wherever it was wrapped."""
    return " ".join(text.split())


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


def start(*arguments, cwd, **options):
    """A command that the test then disturbs. `leftovers(cwd)` finds what it started."""
    command = [*COMMAND, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, cwd=cwd, env=ENVIRONMENT | options.pop("env", {}), **pipes, **options
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def leftovers(folder):
    """The processes that still run in a test's folder, after a moment to end."""

    def running():
        processes = psutil.process_iter(["cwd", "status"])
        return [
            p
            for p in processes
            if p.info["cwd"] == str(folder)
            and p.pid != os.getpid()
            and p.info["status"] != "zombie"
        ]

    wait_until(lambda: not running(), 10)
    return running()
