"""The life of one child process: do the job, report how it went, and exit."""

import contextlib
import faulthandler
import os
import pkgutil
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from trainsweep.errors import RankFailed
from trainsweep.process.jobs import Channel, Failure, Job, python_command

_RANK_VARIABLE = "TRAINSWEEP_RANK"


def execute(job: Job, channel: Channel) -> NoReturn:
    own_pid, status = os.getpid(), 1
    try:
        faulthandler.enable()
        with contextlib.suppress(OSError):  # if memory runs out, this is the process to kill
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.environ.update(job.environment)
        sys.argv = [job.workload.file if job.workload else "trainsweep"]  # for users' argparse
        try:
            answer = _do(job, channel)
        except BaseException as error:  # sys.exit in a workload, too
            answer = _explained(error, job)
        failed = isinstance(answer, Failure)
        if os.getpid() == own_pid and (channel.leads or failed):
            channel.send("failure" if failed else "answer", **asdict(answer))
        # A rank that failed must say so to torchrun too, which then ends the others.
        status = int(failed and _is_rank(job))
        with contextlib.suppress(Exception):
            sys.stdout.flush()
    finally:
        os._exit(status)


def _do(job: Job, channel: Channel) -> Any:
    if job.ranks and not _is_rank(job):
        from trainsweep.process import ranks

        # torchrun passes no descriptors on, so the ranks open this process's end of the pipe.
        pipe = f"/proc/{os.getpid()}/fd/{channel.descriptor}"
        os.environ[_RANK_VARIABLE] = "1"
        try:
            ranks.launch(job.ranks, python_command(__name__, pipe, job.to_text()))
        finally:
            del os.environ[_RANK_VARIABLE]
        raise RankFailed(0, 0)  # seen only if no rank has reported
    return pkgutil.resolve_name(job.entry)(job, channel)


def _is_rank(job: Job) -> bool:
    return job.ranks is not None and _RANK_VARIABLE in os.environ


def _explained(error: BaseException, job: Job) -> Failure:
    # Only now, since they import torch, which a command's jobs do without.
    from trainsweep.process import failures, ranks

    failure = failures.explain(error)
    if not _is_rank(job) or failure.status in ("skipped", "invalid", "diverged"):
        return failure
    ranks.wait_if_peer_failed(error)
    return replace(failure, reason=f"Rank {os.environ['RANK']}: {failure.reason}")


def main() -> None:
    """The entry of a rank, and of any child where forking is unsafe."""
    job = Job.from_text(sys.argv[2])
    if not _is_rank(job):
        execute(job, Channel(int(sys.argv[1])))
    from trainsweep.process import ranks

    ranks.tie_to_launcher()
    channel = Channel(os.open(sys.argv[1], os.O_WRONLY), leads=os.environ["LOCAL_RANK"] == "0")
    ranks.report_stalls(channel, int(os.environ["RANK"]))
    execute(job, channel)
