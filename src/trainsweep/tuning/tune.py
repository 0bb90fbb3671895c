"""A whole tuning: the search, its proof, and the result that records both."""

import math
import sys
import time
from pathlib import Path

from trainsweep.errors import OUT_OF_BUDGET, Edited, InputError
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import Profiled
from trainsweep.result.saving import open_journal, save_result
from trainsweep.run.runner import Runner
from trainsweep.textfile import printable
from trainsweep.tuning.allowance import Allowance, choose_allowance
from trainsweep.tuning.budget import TrialBudget
from trainsweep.tuning.outcome import Tuning, confirm_winner
from trainsweep.tuning.probe import ResourceLimits
from trainsweep.tuning.progress import Progress
from trainsweep.tuning.proof import Finalist
from trainsweep.tuning.script_search import ScriptSearch
from trainsweep.tuning.search import Search

_FIRST_TRIALS = 2  # for the likeliest gains, which come before any time for confirming
_PROFILE_SHARE, _MOST_PROFILE_SECONDS, _LEAST_BUDGET_TO_PROFILE = 0.1, 20.0, 60.0


def tune(
    runner: Runner,
    progress: Progress,
    *,
    budget: float | None,
    allow: frozenset[str],
    limits: ResourceLimits,
    path: Path,
) -> Tuning:
    """Search and confirm within `budget` seconds of the runner's start. Saves to `path`."""
    journal = open_journal(path, runner.plan.header([]))
    trials = TrialBudget(runner, journal, progress, runner.began + (budget or math.inf))
    try:
        baseline = trials.start()
        kind = ScriptSearch if trials.target.is_script else Search
        tuning = Tuning(kind(trials, baseline, limits, allow), Finalist(baseline))
        if baseline.trial.reason == OUT_OF_BUDGET:
            tuning.is_cut_short = True
        elif baseline.trial.status != "ok":
            tuning.notes.append(f"The baseline did not run: {baseline.trial.reason}")
        else:
            allowance = (
                Allowance(budget, is_chosen=False)
                if budget
                else _choose(tuning.search, runner.began, progress)
            )
            spends_all = trials.target.is_script and bool(budget or progress.resumes)
            _search_and_confirm(tuning, runner.began, allowance, spends_all=spends_all)
        journal.finished = True
        return tuning
    except Edited as error:
        raise InputError(f"{error} Run tune again. The finished trials are in {path}.") from None
    except KeyboardInterrupt:
        kept = f" The finished trials are in {printable(path)}, and --resume goes on from them."
        print(f"Interrupted.{kept * bool(journal.trials)}", file=sys.stderr)
        raise
    finally:
        save_result(journal, path)


def _choose(search: Search, began: float, progress: Progress) -> Allowance:
    allowance = choose_allowance(search, time.monotonic() - began, resumes=progress.resumes)
    took = f"A trial takes {search.baseline.duration:.1f} s"
    print(f"{took}, so the budget is {allowance.seconds} s at most.", file=sys.stderr)
    return allowance


def _search_and_confirm(
    tuning: Tuning, began: float, allowance: Allowance, *, spends_all: bool
) -> None:
    search, trials = tuning.search, tuning.search.trials
    baseline, budget = search.baseline, allowance.seconds - allowance.for_doubt
    end = began + budget
    spare = end - time.monotonic() - trials.reserve(baseline) - _FIRST_TRIALS * baseline.duration
    for_profile = min(_PROFILE_SHARE * budget, _MOST_PROFILE_SECONDS, 2 * baseline.duration + 3)
    has_room = (
        budget >= _LEAST_BUDGET_TO_PROFILE and spare > 3 * for_profile > 3 * baseline.duration
    )
    trials.deadline, trials.keeps_reserve = (
        end - for_profile * has_room,
        spare > 0 or allowance.is_chosen,
    )
    tuning.searched = True
    best = search.run()
    if best.case == baseline.case and trials.dropped and spends_all:  # nothing needs confirming
        trials.keeps_reserve, trials.dropped = False, {}
        best = search.run()
    trials.deadline += allowance.for_doubt
    confirm_winner(tuning, best)
    _profile_winner(tuning, began + allowance.seconds - 3)
    tuning.is_cut_short = bool(trials.dropped or tuning.unconfirmed)
    if untried := "; ".join(dict.fromkeys(trials.dropped.values())):
        tuning.notes.append(f"The budget had no room to try: {untried}.")


def _profile_winner(tuning: Tuning, deadline: float) -> None:
    probe = tuning.answer
    found: Profiled | Failure = Failure("timeout", OUT_OF_BUDGET)
    if time.monotonic() + 2 * probe.duration < deadline:
        print("Profiling what is left.", file=sys.stderr)
        found = tuning.search.trials.profile(probe.case, deadline)
    if isinstance(found, Failure):
        tuning.notes.append(f"The profile of its costliest lines is missing. {found.reason}")
    else:
        tuning.left = found
