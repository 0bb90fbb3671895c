"""Where a workload's jobs begin. The fork server imports this once, so no trial pays for torch."""

import torchvision  # noqa: F401 - most workloads import it, and that takes a second

from trainsweep.against import redirect
from trainsweep.process import ranks, tasks  # noqa: F401 - for jobs that have ranks
from trainsweep.process.jobs import Channel, Job
from trainsweep.trial import checking, epochs, limits, probes, setup, timing


def do(job: Job, channel: Channel) -> object:
    """Do the job's task, and return its answer."""
    if job.repo_copy is None:
        return _answer(job, channel)
    answer = _answer(redirect.enter(job), channel)
    imports = redirect.imported_from(job.repo_copy)
    if isinstance(answer, tasks.Timed):
        answer.readings["imports"] = imports
    return answer


def _answer(job: Job, channel: Channel) -> object:
    match task := job.task:
        case tasks.DescribeDevice():
            return probes.describe_device(job.device)
        case tasks.MeasureLimits():
            return limits.measure(job, task, channel)
        case tasks.DescribeWorkload():
            return probes.describe_workload(job, task, channel)
        case tasks.TimeTrial():
            return timing.measure(job, task, channel)
        case tasks.Learn():
            return epochs.learn(job, task, channel)
        case tasks.Check():
            return checking.check(job, task, channel)
        case tasks.TryFit():
            setup.warm_up(setup.loop_for(job), channel)
            return tasks.Done()
    raise NotImplementedError(task)
