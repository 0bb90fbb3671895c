"""Which cases get another trial, in a scenario that has a `budget` of seconds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from trainsweep.analysis.gaps import pooled_gap, sample_of
from trainsweep.plan.cases import Case
from trainsweep.result.journal import Trial

FAR_SLOWER = "It is far slower than the baseline, so it got no more trials."
LEAST_TRIALS = 2  # the fewest that give an interval
_USUAL_TRIALS = 3
# How many times the baseline's slowest trial each of a case's must take, by how many it has had.
_FAR = {1: 8.0, 2: 2.0}
# Far below the table's 5%, so that stopping at the first clear look adds few false differences.
_CLEAR_P_VALUE = 0.002
_MARGIN = 1.1

Trials = Mapping[str, Sequence[Trial]]


def far_slower_from(case: Case, baseline: Sequence[Trial], count: int) -> float:
    """The seconds for a sample that put a case with `count` trials beyond doubt."""
    times = _times(baseline)
    comparable = times and case.cell and not any(key.startswith("args.") for key in case.cell)
    return _FAR[min(count, 2)] * max(times) if comparable else math.inf


def is_far_slower(case: Case, trials: Sequence[Trial], baseline: Sequence[Trial]) -> bool:
    times = _times(trials)
    return len(times) == len(trials) and min(times) > far_slower_from(case, baseline, len(times))


def next_pass(due: Sequence[Case], trials: Trials, seconds_left: float) -> list[Case]:
    """The cases to measure next, of those that all have had the same number of trials."""
    count = len(trials[due[0].id])
    cases = [case for case in due if not count or FAR_SLOWER not in trials[case.id][-1].notes]
    if count < LEAST_TRIALS:
        return cases
    unclear = _with_open_rank(cases, trials)
    for choice in (cases, unclear) if count < _USUAL_TRIALS else (unclear,):
        if _MARGIN * sum(trials[case.id][-1].wall_seconds for case in choice) <= seconds_left:
            return choice
    return []


def _with_open_rank(cases: Sequence[Case], trials: Trials) -> list[Case]:
    """The cases that cannot yet be told from the next faster or slower one, and their baselines."""
    times = {case.id: _times(trials[case.id]) for case in cases}
    by_workload = defaultdict(list)
    for case in sorted(cases, key=lambda case: median(times[case.id])):
        by_workload[case.workload].append(case)
    unclear: set[Case] = set()
    for ranked in by_workload.values():
        for pair in itertools.pairwise(ranked):
            gap = pooled_gap(*(sample_of(tuple(times[case.id])) for case in pair))
            if gap.p_value > _CLEAR_P_VALUE:
                unclear.update(pair)
    workloads = {case.workload for case in unclear}
    return [c for c in cases if c in unclear or (not c.cell and c.workload in workloads)]


def _times(trials: Sequence[Trial]) -> list[float]:
    return [trial.seconds_per_sample for trial in trials if trial.seconds_per_sample]
