"""The budget that a tuning needs, from what its first trial took."""

import math
from dataclasses import dataclass

from trainsweep.optimizations import BY_SETTING
from trainsweep.tuning.budget import CLOSING_SECONDS, CONFIRMATIONS, MOST_ROUNDS_OF_A_SCRIPT
from trainsweep.tuning.script_search import ScriptSearch
from trainsweep.tuning.search import Search

_LEAST_SECONDS, _MOST_SECONDS = 120, 340
_LEAST_TRIALS = 3  # the likeliest gains, and their check
_LONGEST_READ_SECONDS = 90.0


@dataclass(frozen=True)
class Allowance:
    seconds: float
    for_doubt: float = 0.0
    """Those of them that the search must leave alone, for a gain that needs more rounds to show."""
    is_chosen: bool = True
    """Whether it was made to hold the confirmation, and not given by the user."""


def choose_allowance(search: Search, spent: float, *, resumes: bool) -> Allowance:
    """Enough to try, check and confirm the likeliest gains and, up to a limit, more than that."""
    baseline, is_script = search.baseline, isinstance(search, ScriptSearch)
    one_round = 2 * baseline.fresh_duration
    # A workload's search takes one change at a time, and has two answers to confirm.
    work = (_LEAST_TRIALS * baseline.duration + CONFIRMATIONS * one_round) * (
        1 if is_script else 2.5
    )
    least = max(spent + work + CLOSING_SECONDS, _LEAST_SECONDS)
    if not (isinstance(search, ScriptSearch) or resumes):
        return Allowance(_rounded_up(least))
    changes = search.likeliest(baseline) if isinstance(search, ScriptSearch) else {}
    # Unless the data is what holds a CPU back, compiling may bring as much as all else.
    is_about_data = any(BY_SETTING[key].moves_data for key in changes)
    if resumes or search.trials.plan.hardware.gpus or not is_about_data:
        return Allowance(_rounded_up(max(least, _MOST_SECONDS)))
    epoch = baseline.cost * (baseline.trial.readings.get("epoch_samples") or 0)
    least = max(least, spent + work + 3 * baseline.duration + min(epoch / 3, _LONGEST_READ_SECONDS))
    more_rounds = (MOST_ROUNDS_OF_A_SCRIPT - CONFIRMATIONS) * one_round
    seconds = _rounded_up(max(least, min(least + more_rounds, _MOST_SECONDS)))
    return Allowance(seconds, seconds - least)


def _rounded_up(seconds: float) -> int:
    return 10 * math.ceil(seconds / 10)
