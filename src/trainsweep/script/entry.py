"""Where a command's jobs begin. The process that does one starts the command, and follows it."""

from typing import Any

from trainsweep.process import tasks
from trainsweep.process.jobs import Channel, Failure, Job
from trainsweep.script import checking, profiling, timing
from trainsweep.script.endings import Stopped


def do(job: Job, channel: Channel) -> Any:
    """Do the job's task, and return its answer."""
    assert job.launch is not None
    try:
        match task := job.task:
            case tasks.DescribeCommand():
                return timing.describe(job, job.launch, task, channel)
            case tasks.TimeTrial():
                return timing.measure(job, job.launch, task, channel)
            case tasks.Check():
                return checking.check(job, job.launch, task, channel)
            case tasks.TakeProfile():
                return profiling.take_profile(job, job.launch, task, channel)
    except Stopped as stop:
        return Failure(stop.status, stop.reason)
    return Failure("skipped", "This needs a workload, and cannot be done to a command.")
