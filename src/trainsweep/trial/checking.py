"""The job that checks a case against its baseline, outside any clock."""

from dataclasses import replace

from trainsweep.plan.settings import AXES, Settings, from_flat
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Check, Checked
from trainsweep.runtime.checks.finding import CannotTell, Differs
from trainsweep.runtime.datasets import is_stream
from trainsweep.training.checks.batches import compare_batches, compare_stream
from trainsweep.training.checks.updates import compare_updates
from trainsweep.training.loading import build_workload, supplied_arguments
from trainsweep.training.loop import Loop
from trainsweep.training.workload import Workload
from trainsweep.trial.setup import device_for

_DATA_SETTINGS = [key for key, axis in AXES.items() if axis.feeds]


def check(job: Job, task: Check, channel: Channel) -> Checked:
    """Compare the batches if the data comes another way, and the updates if the step differs."""
    ref, device = job.workload, device_for(job)
    assert ref is not None
    case, baseline = from_flat(job.settings), from_flat(task.baseline)

    def build(settings: Settings) -> Workload:
        channel.progress(setup=True)
        return build_workload(ref, settings=settings, data=job.data, device=device, seed=job.seed)

    def make(workload: Workload, settings: Settings) -> Loop:
        return Loop(workload, settings, device, job.seed)

    def data_of(settings: Settings) -> Settings:
        own = {key: getattr(settings, key) for key in _DATA_SETTINGS}
        return Settings(batch_size=baseline.batch_size, **own)

    # A function that is given the settings could build anything from them.
    rebuilt = "settings" in supplied_arguments(ref)
    same_step = replace(case, **{key: getattr(baseline, key) for key in _DATA_SETTINGS}) == baseline
    doubts = []
    try:
        if rebuilt or data_of(case) != data_of(baseline):
            sides = (build(case), data_of(case)), (build(baseline), data_of(baseline))
            try:
                if is_stream(sides[0][0].dataset):
                    compare_stream(*sides, make)
                else:
                    compare_batches(*sides, make, task.samples)
            except CannotTell as doubt:
                doubts.append(str(doubt))
            del sides
        if rebuilt or not same_step:
            compare_updates(build, case, baseline, make)
    except Differs as difference:
        return Checked(False, str(difference))
    except CannotTell as doubt:
        doubts.append(str(doubt))
    return Checked(None, " and ".join(doubts)) if doubts else Checked(True)
