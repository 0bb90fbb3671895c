"""The life of one child process: do the job, report how it went, and exit."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from trainsweep.against import redirect
from trainsweep.errors import RankFailed
from trainsweep.process import ranks
from trainsweep.process.failures import explain
from trainsweep.process.jobs import Channel, Job, Outcome, python_command
from trainsweep.trial import epochs, probes, setup
from trainsweep.trial import timing as trial

_RANK_VARIABLE = "TRAINSWEEP_RANK"
_KINDS: dict[str, Callable[..., dict[str, Any]]] = {
    "machine": probes.describe_device,
    "workload": probes.describe_workload,
    "trial": trial.measure,
    "fit": setup.try_fit,
    "learn": epochs.learn,
    "curve": epochs.loss_curve,
}


def execute(job: Job, channel: Channel) -> NoReturn:
    own_pid, status = os.getpid(), 1
    try:
        faulthandler.enable()
        with contextlib.suppress(OSError):  # if memory runs out, this is the process to kill
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.environ.update(job.environment)
        sys.argv = [job.workload.file if job.workload else "trainsweep"]  # for users' argparse
        try:
            outcome = Outcome(status="ok", value=_do(job, channel))
        except BaseException as error:  # sys.exit in a workload, too
            outcome = _explained(error, job)
        if os.getpid() == own_pid and (channel.leads or outcome.status != "ok"):
            channel.send("outcome", **asdict(outcome))
        # A rank that failed must say so to torchrun too, which then ends the others.
        status = int(outcome.status != "ok" and _is_rank(job))
        with contextlib.suppress(Exception):
            sys.stdout.flush()
    finally:
        os._exit(status)


def _do(job: Job, channel: Channel) -> dict[str, Any]:
    if job.ranks and not _is_rank(job):
        # torchrun passes no descriptors on, so the ranks open this process's end of the pipe.
        pipe = f"/proc/{os.getpid()}/fd/{channel.descriptor}"
        os.environ[_RANK_VARIABLE] = "1"
        try:
            ranks.launch(job.ranks, python_command(__name__, pipe, job.to_json()))
        finally:
            del os.environ[_RANK_VARIABLE]
        raise RankFailed(0, 0)  # seen only if no rank has reported
    if job.tree is None:
        return _KINDS[job.kind](job, channel, **job.options)
    value = _KINDS[job.kind](redirect.enter(job), channel, **job.options)
    imports = redirect.imported_from(job.tree)
    if "readings" in value:
        value["readings"]["imports"] = imports
    return value


def _is_rank(job: Job) -> bool:
    return job.ranks is not None and _RANK_VARIABLE in os.environ


def _explained(error: BaseException, job: Job) -> Outcome:
    outcome = explain(error)
    if not _is_rank(job) or outcome.status in ("skipped", "invalid", "diverged"):
        return outcome
    ranks.wait_if_peer_failed(error)
    return replace(outcome, reason=f"Rank {os.environ['RANK']}: {outcome.reason}")


def main() -> None:
    """The entry of a rank, and of any child where forking is unsafe."""
    job = Job.from_json(sys.argv[2])
    if not _is_rank(job):
        execute(job, Channel(int(sys.argv[1])))
    ranks.tie_to_launcher()
    channel = Channel(os.open(sys.argv[1], os.O_WRONLY), leads=os.environ["LOCAL_RANK"] == "0")
    ranks.report_stalls(channel, int(os.environ["RANK"]))
    execute(job, channel)
