"""Which stretch of a command's ticks to time. It begins and ends at like points of the loop."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from trainsweep.hook.link import COUNTED_STEP, PHASES, STEPS_TO_KNOW, Tick

LONGEST_WHOLE_EPOCH_SECONDS = 4.0
_WARM_UP_SECONDS = 0.5
_LEAST_STEPS, _LEAST_SECONDS = 3, 0.2  # of a script that ends by itself
_LONE_STEP_SECONDS = 2.0
_WINDOW_DEPTHS = 2  # the least length of a window, in prefetch queues
_PAUSES_THAT_MATTER = 0.03  # as a share of the time
_MOST_UNFED_STEPS = 16
_DATA = PHASES.index("data")


@dataclass(frozen=True, kw_only=True)
class SpanRules:
    min_time: float
    patience: float
    """The most seconds to wait for a validation or a pause to come round again."""
    timeout: float = 0.0
    """The same for the `awaited` cycle."""
    between: bool
    """Whether to count what lies between epochs, and validations."""
    awaited: str | None = None
    """A cycle to wait for, even if there is no sign of it yet. See `Span.cycle`."""
    epoch_samples: int | None = None
    queued_samples: int = 0
    """What workers hold ready, which the loop takes faster than they can make it."""
    worker_seconds: float = 0.0
    """The most that the workers together need for a sample."""
    is_uniform: bool = False
    """Whether an epoch has no start, and any part of it is like any other."""
    is_sped_up: bool = False
    """Whether a change may let the script end long before the baseline does."""
    is_brief: bool = False
    """Whether a rough figure will do, for which one long step may stand for all."""

    def least_seconds(self, *, ended: bool) -> float:
        return min(_LEAST_SECONDS / (8 if ended and self.is_sped_up else 1), self.min_time)


@dataclass(frozen=True)
class Span:
    ticks: Sequence[Tick]
    weights: list[float]
    """For each segment between two ticks, 1 if it counts and 0 if not."""
    cycle: str | None
    """What it spans whole ones of: `epoch`, `resume` (between validations) or `pause`."""
    has_lone_pause: bool = False

    def total(self, name: str) -> float:
        segments = zip(self.weights, itertools.pairwise(self.ticks), strict=True)
        return sum(w * float(getattr(b, name) - getattr(a, name)) for w, (a, b) in segments)

    def phases(self) -> dict[str, float]:
        """Seconds in each phase, on the host."""
        segments = list(zip(self.weights, itertools.pairwise(self.ticks), strict=True))
        return {
            name: max(sum(w * (b.phases[n] - a.phases[n]) for w, (a, b) in segments), 0.0)
            for n, name in enumerate(PHASES)
        }

    @property
    def is_whole_epochs(self) -> bool:
        at_starts = self.ticks[0].kind == self.ticks[-1].kind == "epoch"
        return self.cycle == "epoch" or (self.cycle == "resume" and at_starts)

    @property
    def is_fed(self) -> bool:
        """Whether a loader feeds these steps. None does once `itertools.cycle` has read it."""
        return bool(self.total("samples")) and self.ticks[-1].steps_unfed <= _MOST_UNFED_STEPS


def warm_ticks(ticks: Sequence[Tick], plan: SpanRules, *, ended: bool = False) -> Sequence[Tick]:
    """The ticks from which on nothing happens that happens only once."""
    cold = STEPS_TO_KNOW if plan.is_brief else COUNTED_STEP
    counted = [tick for tick in ticks if tick.steps >= cold and tick.graphs == ticks[-1].graphs]
    if not counted:
        return []
    first, last = counted[0], counted[-1]
    seconds = _WARM_UP_SECONDS - (first.seconds - next(t for t in ticks if t.steps).seconds)
    seconds = min(seconds, (last.seconds - first.seconds) / 4) if ended else seconds
    drained = _queued(counted, plan)
    for number, tick in enumerate(counted):
        if tick.seconds - first.seconds >= seconds and (
            tick.samples >= drained or tick.kind == "epoch"
        ):
            return counted[number:]
    return []


def choose(ticks: Sequence[Tick], plan: SpanRules, *, ended: bool) -> Span | None:
    """The span to time, or None while more ticks are needed. `ended` says that none will come."""
    ticks = warm_ticks(ticks, plan, ended=ended)
    if len(ticks) < 2:
        return None
    seconds = ticks[-1].seconds - ticks[0].seconds
    window = _window(ticks, plan.between, None)
    for cycle in _cycles(ticks, window, plan):
        patience = max(plan.patience, plan.timeout if cycle == plan.awaited else 0)
        patient = not ended and seconds < patience
        found = _whole_cycles(ticks, plan, cycle)
        # Two stalls that happen to be close together are no cycle.
        least = plan.min_time if patient else min(plan.min_time, window.total("seconds") / 3)
        if found and found.total("seconds") >= max(least, plan.least_seconds(ended=ended)):
            return found
        if patient:
            return None
    if not (steps := window.total("steps")):
        return None
    least_samples = _WINDOW_DEPTHS * _queued(ticks, plan)
    if ended:
        enough = steps >= _LEAST_STEPS and window.total("seconds") >= plan.least_seconds(ended=True)
    else:
        enough = (
            (steps > 1 or (plan.is_brief and window.total("seconds") >= _LONE_STEP_SECONDS))
            and window.total("seconds") >= plan.min_time
            and window.total("samples") >= least_samples
        )
    return Span(window.ticks, window.weights, None, _pauses_matter(window)) if enough else None


def _cycles(ticks: Sequence[Tick], window: Span, plan: SpanRules) -> list[str]:
    """The kinds of cycle that are worth waiting for, the longest first."""
    kinds = {tick.kind for tick in ticks}
    # A validation may follow each epoch, only every tenth, or every so many steps.
    validates = plan.between and (kinds & {"validation", "resume"} or plan.awaited == "resume")
    cycles = ["resume"] if validates else []
    if plan.epoch_samples and window.is_fed:
        steady = _window(window.ticks, False, None)
        epoch = plan.epoch_samples * steady.total("seconds") / max(steady.total("samples"), 1)
        short = epoch <= LONGEST_WHOLE_EPOCH_SECONDS and (plan.between or not plan.is_uniform)
        cycles += ["epoch"] if short or plan.awaited == "epoch" else []
    elif "epoch" in kinds or (plan.awaited == "epoch" and window.is_fed):
        cycles.append("epoch")
    return [*cycles, *(["pause"] if _pauses_matter(window) else [])]


def _whole_cycles(ticks: Sequence[Tick], plan: SpanRules, cycle: str) -> Span | None:
    after_validation = {n + 1 for n, tick in enumerate(ticks) if tick.kind == "validation"}
    starts = [
        number
        for number, tick in enumerate(ticks)
        if tick.kind == cycle
        or (cycle == "resume" and tick.kind == "epoch" and number in after_validation)
    ]
    ends = starts[1:]
    if starts and cycle == "epoch" and not plan.between:  # there is no need to wait for the next
        pairs = enumerate(itertools.pairwise(ticks), start=1)
        ends += [n for n, pair in pairs if pair[1].kind == "spent" or _is_after_epoch(*pair)]
    if not starts or max(ends, default=0) <= starts[0]:
        return None
    span = _window(ticks[starts[0] : max(ends) + 1], plan.between, cycle, trimmed=False)
    return span if span.total("steps") else None


def _window(ticks: Sequence[Tick], between: bool, cycle: str | None, trimmed: bool = True) -> Span:
    while trimmed and len(ticks) > 1 and ticks[-1].steps == ticks[-2].steps:  # end on a step
        ticks = ticks[:-1]
    gaps = [
        b.kind in ("epoch", "resume") or _is_after_epoch(a, b) for a, b in itertools.pairwise(ticks)
    ]
    span = Span(ticks, [float(between or not gap) for gap in gaps], cycle)
    # A loop that breaks off its epochs after a few steps has nothing but gaps.
    return span if span.total("steps") else Span(ticks, [1.0] * len(gaps), cycle)


def _is_after_epoch(start: Tick, end: Tick) -> bool:
    return end.kind == "validation" and start.kind in ("last", "spent")


def _queued(ticks: Sequence[Tick], plan: SpanRules) -> int:
    """The samples that workers hold ready, or 0 where they surely keep up with the loop."""
    first, last = ticks[0], ticks[-1]
    busy = last.seconds - first.seconds - (last.phases[_DATA] - first.phases[_DATA])
    keeps_up = 2 * plan.worker_seconds * (last.samples - first.samples) < busy
    return 0 if keeps_up else plan.queued_samples


def _pauses_matter(window: Span) -> bool:
    """Whether steps that took far longer than the others make up enough to move the figure."""
    segments = [
        (b.kind, b.seconds - a.seconds, b.steps - a.steps)
        for weight, (a, b) in zip(window.weights, itertools.pairwise(window.ticks), strict=True)
        if weight and b.steps > a.steps
    ]
    paces = [seconds / steps for kind, seconds, steps in segments if kind != "pause"]
    usual = statistics.median(paces) if paces else 0.0
    excess = sum(seconds - steps * usual for kind, seconds, steps in segments if kind == "pause")
    return excess > _PAUSES_THAT_MATTER * window.total("seconds")
