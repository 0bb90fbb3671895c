"""The budget that a tuning needs, from what its first trial took."""

import math

from trainsweep.optimizations import BY_SETTING
from trainsweep.tuning.budget import CLOSING_SECONDS, CONFIRMATIONS
from trainsweep.tuning.script_search import ScriptSearch
from trainsweep.tuning.search import Search

_LEAST_SECONDS, _MOST_SECONDS = 120, 330
_LEAST_TRIALS, _MORE_TRIALS = 5, 6
_LONGEST_READ_SECONDS, _COMPILE_SECONDS = 90.0, 120.0


def choose_budget(search: Search, spent: float) -> int:
    """Enough to try, check and confirm the likeliest gains and, up to a limit, more than that."""
    baseline, trials = search.baseline, search.trials
    one_round = 2 * baseline.fresh_duration
    least = spent + _LEAST_TRIALS * baseline.duration + CONFIRMATIONS * one_round + CLOSING_SECONDS
    more = _MORE_TRIALS * baseline.duration + CONFIRMATIONS * one_round
    if not isinstance(search, ScriptSearch):
        least += more  # its search takes one change at a time, and has two answers to confirm
    elif any(BY_SETTING[key].moves_data for key in search.likeliest(baseline)):
        epoch = baseline.cost * (baseline.trial.readings.get("epoch_samples") or 0)
        least += min(epoch / 2, _LONGEST_READ_SECONDS)
        # That gain is large enough for few trials to show. A GPU has other large ones.
        more = (more + _COMPILE_SECONDS) * bool(trials.plan.hardware.gpus)
    else:
        more += _COMPILE_SECONDS
    wanted = least + more * isinstance(search, ScriptSearch)
    return 10 * math.ceil(max(_LEAST_SECONDS, least, min(wanted, _MOST_SECONDS)) / 10)
