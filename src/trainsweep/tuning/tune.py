"""A whole tuning: the search, its proof, and the result that records both."""

import math
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from trainsweep.errors import Edited, InputError
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import Profiled
from trainsweep.result.saving import open_journal, save_result
from trainsweep.run.runner import Runner
from trainsweep.textfile import printable
from trainsweep.tuning.budget import Probe, ResourceLimits, TrialBudget
from trainsweep.tuning.proof import Finalist, confirm
from trainsweep.tuning.search import Search

_LEAST_TRIALS = 8
_PROFILE_SHARE, _MOST_PROFILE_SECONDS, _LEAST_BUDGET_TO_PROFILE = 0.1, 20.0, 60.0


@dataclass
class Tuning:
    search: Search
    baseline: Finalist
    winner: Finalist | None = None
    """None where nothing beats the baseline."""
    flags: Finalist | None = None
    finalists: list[Finalist] = field(default_factory=list)
    unconfirmed: list[Probe] = field(default_factory=list)
    """Cases that did well in the search, and that there was no time to confirm."""
    notes: list[str] = field(default_factory=list)
    left: Profiled | None = None
    """The profile of the winner, or else of the baseline."""
    searched: bool = False
    within_limits: bool = True
    """Whether the baseline kept within the resource limits in its fresh trials."""


def tune(
    runner: Runner, *, budget: float, allow: frozenset[str], limits: ResourceLimits, path: Path
) -> Tuning:
    """Search and confirm within `budget` seconds of the runner's start. Saves to `path`."""
    journal = open_journal(path, runner.plan.header([]))
    for_profile = min(_PROFILE_SHARE * budget, _MOST_PROFILE_SECONDS) * (
        budget >= _LEAST_BUDGET_TO_PROFILE
    )
    trials = TrialBudget(runner, journal, runner.began + budget - for_profile)
    ready = time.monotonic() - runner.began
    try:
        baseline = trials.start()
        tuning = Tuning(Search(trials, baseline, limits, allow), Finalist(baseline))
        # With room to spare: other cases may start more slowly, and so may the next try.
        search_seconds = _LEAST_TRIALS * max(baseline.duration, 2)
        needed = 1.5 * (ready + search_seconds + trials.reserve(baseline))
        advice = _ask_for(needed)
        if baseline.trial.status == "timeout" and trials.seconds_left() <= 3:
            tuning.notes.append(f"The budget ran out during the baseline's first trial. {advice}")
        elif baseline.trial.status != "ok":
            tuning.notes.append(f"The baseline did not run: {baseline.trial.reason}")
        elif trials.reserve(baseline) + 2 * baseline.duration > trials.deadline - time.monotonic():
            tuning.notes.append(
                f"The budget is too small: a trial takes {baseline.duration:.1f} s. {advice}"
            )
        else:
            tuning.searched = True
            _confirm_winner(tuning, tuning.search.run())
            _profile_winner(tuning, runner.began + budget - 3)
            if trials.dropped:
                untried = "; ".join(dict.fromkeys(trials.dropped.values()))
                more = _ask_for(max(budget + 1.5 * trials.lacking_seconds, needed))
                tuning.notes.append(f"The budget had no room to try: {untried}. {more}")
        journal.finished = True
        return tuning
    except Edited as error:
        raise InputError(f"{error} Run tune again. The finished trials are in {path}.") from None
    except KeyboardInterrupt:
        print(f"Interrupted. The finished trials are in {printable(path)}.", file=sys.stderr)
        raise
    finally:
        save_result(journal, path)


def _profile_winner(tuning: Tuning, deadline: float) -> None:
    probe = (tuning.winner or tuning.baseline).probe
    found: Profiled | Failure = Failure("timeout", "Give a larger --budget.")
    if time.monotonic() + probe.duration + 3 < deadline:
        print("Profiling what is left.", file=sys.stderr)
        found = tuning.search.trials.profile(probe.case, deadline)
    if isinstance(found, Failure):
        tuning.notes.append(f"Its costliest lines were not found. {found.reason}")
    else:
        tuning.left = found


def _ask_for(seconds: float) -> str:
    return f"Give it --budget {10 * math.ceil(seconds / 10)} or more."


def _confirm_winner(tuning: Tuning, best: Probe) -> None:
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
    if flags.case not in (search.baseline.case, first and first.probe.case):
        others = [search.baseline, *(finalist.probe for finalist in finalists)]
        finalists += filter(None, [_next_finalist(tuning, [flags], *others)])
    if not finalists:
        return
    confirm(search, [tuning.baseline, *finalists])
    tuning.within_limits = _within_limits(search, tuning.baseline) or not tuning.baseline.trials
    if first and not _qualifies(tuning, first):
        tuning.notes.append(f"{first.probe.case.id} led the search, but {_failing(tuning, first)}.")
        queue = [probe for probe in queue if probe.case != flags.case]
        if second := _next_finalist(tuning, queue[:1]):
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
        if not trials.can_confirm(probe, *beside, rounds=2):
            tuning.unconfirmed.append(probe)
        elif trials.check(probe).get("checked") is not False:
            return Finalist(probe)
    return None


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
        return f"fresh trials gave {gain.value:.2f}×, which proves no gain"
    cores = max(trial.readings["cpu_cores"] for trial in finalist.trials)
    return f"at {gain.value:.2f}× it goes over the limits, with up to {cores:.2f} cores"
