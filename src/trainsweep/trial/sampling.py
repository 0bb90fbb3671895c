"""How much to time, so that the figure is that of whole epochs after the first."""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from trainsweep.process.tasks import TimeTrial
from trainsweep.training.group import Group
from trainsweep.trial.clock import CLOSER_LOOK, TREND, WINDOWS, Timing, disagree

_MOST_ERROR = 0.04
_UNLIKE_EPOCHS = 1.1
_MOST_EPOCHS = 5
_LEAST_SAVING_SHARE = 0.05
# The longest epochs that are run whole unasked.
_LONGEST_UNEVEN_SECONDS, _LONGEST_CACHING_SECONDS = 30.0, 60.0
_REMEDY = "Use --whole-epochs."

Time = Callable[[int, float, float, int, bool], Timing]
"""`Clock.time`."""


@dataclass
class Sampled:
    timing: Timing
    first_epoch_seconds_per_sample: float | None = None
    """Only where the first epoch was timed, and differs from the later ones."""
    notes: list[str] = field(default_factory=list)


def time_epochs(time: Time, task: TimeTrial, group: Group, saving: float) -> Sampled:
    """Sample the epoch, and time more of it where the sample cannot stand for later epochs.

    `saving` is the seconds that a second read of a sample saves.
    """
    epochs = itertools.count(task.number)

    def timed(windows: int, times: int = 1, repeat: bool = True) -> tuple[Timing, Timing]:
        """This rank's timing, and the first rank's, by which all ranks decide."""
        timing = time(next(epochs), task.start, times * task.min_time, times * windows, repeat)
        return timing, group.gather(timing.without_events())[0]

    def later_epochs(first: float) -> Sampled:
        previous = first
        for _ in range(_MOST_EPOCHS):  # each worker's own cache takes several epochs to fill
            timing, agreed = timed(0)
            if previous < _UNLIKE_EPOCHS * agreed.seconds_per_sample:
                break
            previous = agreed.seconds_per_sample
        differs = abs(math.log(first / agreed.seconds_per_sample)) > math.log(_UNLIKE_EPOCHS)
        return Sampled(timing, first if differs else None)

    if task.whole_epochs:
        return later_epochs(timed(0, repeat=False)[1].seconds_per_sample)
    saving = group.gather(saving)[0]
    timing, agreed = timed(WINDOWS, repeat=not saving)
    caches = saving > _LEAST_SAVING_SHARE * agreed.seconds_per_sample
    if caches and agreed.total("seconds") < _LONGEST_CACHING_SECONDS:
        if agreed.paces:  # so some samples have not been read yet
            timed(0, repeat=False)
        return later_epochs(agreed.seconds_per_sample)
    if saving and not agreed.paces and agreed.total("seconds") < task.min_time:
        timing, agreed = timed(0)
    notes = []
    if agreed.extended or (agreed.seconds_per_sample < task.far_slower and disagree(agreed.paces)):
        if agreed.extended:
            doubtful = _is_doubtful(agreed)
        elif agreed.total("seconds") > 2 * CLOSER_LOOK * task.min_time or not agreed.epoch_share:
            timing, agreed = timed(WINDOWS, CLOSER_LOOK)
            doubtful = _is_doubtful(agreed)
        else:
            doubtful = True
        if doubtful and agreed.epoch_share and agreed.total("seconds") < _LONGEST_UNEVEN_SECONDS:
            timing, _ = timed(0)
        elif doubtful:
            notes.append(f"Its pace varies along the epoch, which was only sampled. {_REMEDY}")
    if caches:
        notes.append(
            "Its samples are much quicker to read a second time, and this figure is the first"
            f" epoch's. Later ones are faster if the cache holds the whole set. {_REMEDY}"
        )
    return Sampled(timing, notes=notes)


def _is_doubtful(timing: Timing) -> bool:
    """Whether the windows leave the epoch's mean pace in doubt."""
    if (count := len(paces := timing.paces)) < 2:
        return False
    # From the steps between neighbours, since windows spread over the epoch do follow a trend.
    variance = statistics.fmean((b - a) ** 2 / 2 for a, b in itertools.pairwise(paces))
    early, late = statistics.fmean(paces[: count // 2]), statistics.fmean(paces[count // 2 :])
    goes_on = not timing.spread_out and max(early, late) > TREND * min(early, late)
    return goes_on or math.sqrt(variance / count) > _MOST_ERROR * statistics.fmean(paces)
