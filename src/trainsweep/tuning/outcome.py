"""What a tuning comes to: which of the search's cases are confirmed, and which is the answer."""

import math
from dataclasses import dataclass, field, replace
from statistics import median

from trainsweep.analysis.ranking import differences
from trainsweep.process.tasks import Profiled
from trainsweep.tuning.budget import CONFIRMATIONS, MOST_ROUNDS_OF_A_SCRIPT
from trainsweep.tuning.probe import Probe
from trainsweep.tuning.proof import Finalist, confirm
from trainsweep.tuning.search import Search

_FEWEST_ROUNDS = 2  # where the budget is too small anyway, one is kept for `--resume`
_LIKELY_GAIN = 1.15
_SMALL_LEAD, _ROUNDS_FOR_A_SMALL_LEAD = 1.1, 5


@dataclass
class Tuning:
    search: Search
    baseline: Finalist
    winner: Finalist | None = None
    """None where nothing beats the baseline."""
    flags: Finalist | None = None
    finalists: list[Finalist] = field(default_factory=list)
    unconfirmed: Probe | None = None
    """The best case of the search that there was no time to confirm."""
    notes: list[str] = field(default_factory=list)
    left: Profiled | None = None
    """The profile of the winner, or else of the baseline."""
    searched: bool = False
    is_cut_short: bool = False
    """Whether `--resume` has more to do."""
    within_limits: bool = True
    """Whether the baseline kept within the resource limits in its fresh trials."""

    @property
    def answer(self) -> Probe:
        """What to train with."""
        return self.winner.probe if self.winner else self.unconfirmed or self.baseline.probe


def confirm_winner(tuning: Tuning, best: Probe) -> None:
    """Confirm the best case and the flags alone. If the best fails, try its runner-up."""
    search, trials = tuning.search, tuning.search.trials
    changes = search.flags_alone(best)
    # It goes straight to confirmation, so it needs no trial of its own first.
    case = trials.case(changes)
    flags = trials.probes.get(case.id) or replace(search.baseline, case=case)
    flags = best if flags.case == best.case else replace(flags, changes=changes)
    trials.end_search()
    queue = [best, *search.runners_up(best)] if best.case != search.baseline.case else []
    first = _next_finalist(tuning, queue, search.baseline)
    finalists = [first] if first else []
    is_new = flags.case not in (search.baseline.case, first and first.probe.case)
    if is_new and not trials.target.is_script:
        others = [search.baseline, *(finalist.probe for finalist in finalists)]
        finalists += filter(None, [_next_finalist(tuning, [flags], *others)])
    if not finalists:
        return
    confirm(search, [tuning.baseline, *finalists])
    tuning.within_limits = _within_limits(search, tuning.baseline) or not tuning.baseline.trials
    if first and _is_unfinished(tuning, first):
        tuning.unconfirmed = tuning.unconfirmed or first.probe
    elif first and not _qualifies(tuning, first):
        tuning.notes.append(f"{first.probe.case.id} led the search, but {_failing(tuning, first)}.")
        queue = [probe for probe in queue if probe.case != flags.case]
        if queue and trials.rounds(queue[:1]) >= CONFIRMATIONS:
            for second in filter(None, [_next_finalist(tuning, queue[:1])]):
                confirm(search, [second])
                finalists.append(second)
    tuning.finalists = finalists
    qualified = [finalist for finalist in finalists if _qualifies(tuning, finalist)]
    tuning.flags = next((f for f in qualified if f.probe.case == flags.case), None)
    tuning.winner = (
        first if first in qualified else min(qualified, key=lambda f: median(f.costs), default=None)
    )


def _next_finalist(tuning: Tuning, queue: list[Probe], *beside: Probe) -> Finalist | None:
    """Take from the queue the first case that there is time to confirm, and whose check passes."""
    trials = tuning.search.trials
    while queue:
        probe = queue.pop(0)
        if _is_too_close(tuning, probe) or trials.check(probe).get("checked") is False:
            continue
        if trials.rounds([*beside, probe]) >= (_FEWEST_ROUNDS if trials.keeps_reserve else 1):
            return Finalist(probe)
        if probe.case.id in trials.probes:  # the flags alone have had no trial
            tuning.unconfirmed = tuning.unconfirmed or probe
        if beside and trials.rounds(beside) < 2 * _FEWEST_ROUNDS:  # nor is there time for another
            break
    return None


def _is_too_close(tuning: Tuning, probe: Probe) -> bool:
    """Whether a script's lead is so small that the few rounds which fit could never prove it."""
    search, trials = tuning.search, tuning.search.trials
    lead = search.baseline.cost / probe.cost
    is_small = lead < _SMALL_LEAD and search.baseline.excess(search.limits) == 1
    are_few = trials.rounds([search.baseline, probe]) < _ROUNDS_FOR_A_SMALL_LEAD
    if found := trials.target.is_script and trials.keeps_reserve and is_small and are_few:
        words = differences(probe.settings, search.baseline.settings)
        tuning.notes.append(f"With {words}, the search gave {lead:.2f}×: too little to prove here.")
    return found


def _is_unfinished(tuning: Tuning, finalist: Finalist) -> bool:
    """Whether time ran out before its trials could prove anything, or a script's likely gain."""
    trials, gain = tuning.search.trials, finalist.gain(tuning.baseline)
    enough = _FEWEST_ROUNDS if trials.keeps_reserve else CONFIRMATIONS
    if trials.target.is_script and gain and gain.value > _LIKELY_GAIN:
        enough = MOST_ROUNDS_OF_A_SCRIPT if _within_limits(tuning.search, finalist) else 0
    are_good = all(map(math.isfinite, finalist.costs)) and len(finalist.costs) < enough
    return are_good and not _qualifies(tuning, finalist)


def _within_limits(search: Search, finalist: Finalist) -> bool:
    probes = (replace(finalist.probe, trial=trial) for trial in finalist.trials)
    excess = sorted(probe.excess(search.limits) for probe in probes)
    return bool(excess) and excess[len(excess) // 2] == 1


def _qualifies(tuning: Tuning, finalist: Finalist) -> bool:
    """Whether it keeps the limits, and either is faster or the baseline breaks them."""
    rescues = finalist.gain(tuning.baseline) is not None and not tuning.within_limits
    return _within_limits(tuning.search, finalist) and (finalist.beats(tuning.baseline) or rescues)


def _failing(tuning: Tuning, finalist: Finalist) -> str:
    if (gain := finalist.gain(tuning.baseline)) is None:
        return "too few fresh trials fitted, or one failed"
    if _within_limits(tuning.search, finalist):
        interval = f"95%: {gain.low or 0:.2f}× to {gain.high or 0:.2f}×"
        return f"fresh trials gave {gain.value:.2f}× ({interval}), which proves no gain"
    cores = max(trial.readings["cpu_cores"] for trial in finalist.trials)
    return f"at {gain.value:.2f}× it goes over the limits, with up to {cores:.2f} cores"
