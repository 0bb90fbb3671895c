"""The life of one child process: do the job, report how it went, and exit."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from trainsweep.measure import epochs, probes, redirect, setup, trial
from trainsweep.measure.failures import explain
from trainsweep.measure.jobs import Channel, Job, Outcome

_KINDS: dict[str, Callable[..., dict[str, Any]]] = {
    "machine": probes.describe_device,
    "workload": probes.describe_workload,
    "trial": trial.measure,
    "fit": setup.try_fit,
    "learn": epochs.learn,
    "curve": epochs.loss_curve,
}


def execute(job: Job, channel: Channel) -> NoReturn:
    own_pid = os.getpid()
    try:
        faulthandler.enable()
        with contextlib.suppress(OSError):  # if memory runs out, this is the process to kill
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.environ.update(job.environment)
        sys.argv = [job.workload.file if job.workload else "trainsweep"]  # for users' argparse
        try:
            outcome = Outcome(status="ok", value=_do(job, channel))
        except BaseException as error:  # sys.exit in a workload, too
            outcome = explain(error)
        if os.getpid() == own_pid:
            channel.send("outcome", **asdict(outcome))
        with contextlib.suppress(Exception):
            sys.stdout.flush()
    finally:
        os._exit(0)


def _do(job: Job, channel: Channel) -> dict[str, Any]:
    if job.tree is None:
        return _KINDS[job.kind](job, channel, **job.options)
    value = _KINDS[job.kind](redirect.enter(job), channel, **job.options)
    imports = redirect.imported_from(job.tree)
    if "readings" in value:
        value["readings"]["imports"] = imports
    return value


def main() -> None:
    """The entry where forking is unsafe."""
    execute(Job.from_json(sys.argv[2]), Channel(int(sys.argv[1])))
