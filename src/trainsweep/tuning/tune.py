"""A whole tuning: the search, its proof, and the result that records both."""

import math
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainsweep.errors import Edited, InputError
from trainsweep.result.saving import open_journal, save_result
from trainsweep.run.runner import Runner
from trainsweep.textfile import printable
from trainsweep.tuning.budget import Probe, ResourceLimits, TrialBudget
from trainsweep.tuning.proof import Finalist, check_curve, confirm
from trainsweep.tuning.search import Search

_LEAST_TRIALS = 8


@dataclass
class Tuning:
    search: Search
    baseline: Finalist
    winner: Finalist | None = None
    """None where nothing beats the baseline."""
    flags: Finalist | None = None
    notes: list[str] = field(default_factory=list)
    searched: bool = False
    within_limits: bool = True
    """Whether the baseline kept within the resource limits in its fresh trials."""


def tune(
    runner: Runner, *, budget: float, allow: frozenset[str], limits: ResourceLimits, path: Path
) -> Tuning:
    """Search and confirm within `budget` seconds of the runner's start. Saves to `path`."""
    journal = open_journal(path, runner.plan.header([]))
    trials = TrialBudget(runner, journal, runner.began + budget)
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


def _ask_for(seconds: float) -> str:
    return f"Give it --budget {10 * math.ceil(seconds / 10)} or more."


def _confirm_winner(tuning: Tuning, best: Probe) -> None:
    search, trials = tuning.search, tuning.search.trials
    changes = search.flags_alone(best)
    # It goes straight to confirmation, so it needs no trial of its own first.
    case = trials.case(changes)
    flags = trials.probes.get(case.id) or replace(search.baseline, case=case)
    flags = best if flags.case == best.case else replace(flags, changes=changes)
    trials.end_search()
    distinct = {probe.case.id: probe for probe in (best, flags)}
    candidates = [probe for probe in distinct.values() if probe.case != search.baseline.case]
    while candidates:
        same, sentence = check_curve(search, candidates[0])
        tuning.notes.append(
            sentence if same else f"{candidates[0].case.id} was set aside. {sentence}"
        )
        if same:
            break
        candidates.pop(0)
    if not candidates:
        return
    finalists = [tuning.baseline, *map(Finalist, candidates)]
    confirm(search, finalists)

    def within_limits(finalist: Finalist) -> bool:
        probes = (replace(finalist.probe, trial=trial) for trial in finalist.trials)
        excess = sorted(probe.excess(search.limits) for probe in probes)
        return bool(excess) and excess[len(excess) // 2] == 1

    def qualifies(finalist: Finalist) -> bool:
        """Whether it keeps the limits, and either is faster or the baseline breaks them."""
        rescues = finalist.gain(tuning.baseline) is not None and not within_limits(tuning.baseline)
        return within_limits(finalist) and (finalist.beats(tuning.baseline) or rescues)

    qualified = [finalist for finalist in finalists[1:] if qualifies(finalist)]
    tuning.within_limits = within_limits(tuning.baseline) or not tuning.baseline.trials
    tuning.winner = qualified[0] if qualified and qualified[0] is finalists[1] else None
    tuning.flags = next((f for f in qualified if f.probe.case == flags.case), None)
    if tuning.winner is None:
        gain = finalists[1].gain(tuning.baseline)
        if gain is None:
            found = "too few fresh trials fitted, or one failed"
        elif within_limits(finalists[1]):
            found = f"fresh trials gave {gain.value:.2f}×, which proves no gain"
        else:
            cores = max(trial.readings["cpu_cores"] for trial in finalists[1].trials)
            found = f"at {gain.value:.2f}× it goes over the limits, with up to {cores:.2f} cores"
        tuning.notes = [f"{finalists[1].probe.case.id} led the search, but {found}."]
        if tuning.flags and check_curve(search, tuning.flags.probe)[0]:
            tuning.winner = tuning.flags
