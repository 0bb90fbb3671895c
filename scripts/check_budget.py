"""Measure what a budget's choices do to the statistics, on generated noise. Exits 1 on a miss.

The run's own schedule decides which case gets each trial, and the table's own tests read them.
"""

import argparse
import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from trainsweep import Settings
from trainsweep.analysis.statistics import ALPHA, rate_interval, significant_after_fdr, speedup
from trainsweep.plan.cases import Case
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.result.journal import Trial
from trainsweep.run.budget import Schedule

GAINS = (1.0, 1.0, 1.0, 1.05, 1.1, 1.2, 1.4, 1.5, 1.6)  # the first is the baseline
TRIAL_SECONDS = 4.0
LEAST_COVERAGE = 0.93


def play(
    cases: Sequence[Case],
    measure: Callable[[Case, int], tuple[float, float]],
    budget: float,
    most_trials: int = 10,
) -> list[Trial]:
    """A run's journal, where `measure` gives a trial's seconds for a sample and its duration."""
    trials: dict[str, list[Trial]] = defaultdict(list)
    schedule, journal = Schedule(cases, {cases[0].workload: cases[0]}, trials, most_trials), []

    def record(case: Case, **fields: object) -> None:
        journal.append(Trial(case=case.id, number=len(trials[case.id]), **fields))  # type: ignore[arg-type]
        trials[case.id].append(journal[-1])

    while True:
        step = schedule.next_step(budget)
        for case, reason in step.left_out.items():
            record(case, status="not_run", reason=reason)
        if step.case is None:
            return journal
        seconds, wall = measure(step.case, len(trials[step.case.id]))
        record(step.case, status="ok", seconds_per_sample=seconds, wall_seconds=wall)
        budget -= wall


def one_run(
    rng: random.Random, gains: Sequence[float], noise: float, drift: float, budget: float
) -> dict[str, list[bool]]:
    """For each figure that the table shows, whether it came out right."""
    cases = [Case(WorkloadRef("net.py"), Settings(num_workers=n)) for n in range(len(gains))]
    truth = {case.id: gain for case, gain in zip(cases, gains, strict=True)}
    passes = [rng.gauss(0, drift) for _ in range(10)]

    def measure(case: Case, number: int) -> tuple[float, float]:
        return math.exp(rng.gauss(passes[number], noise)) / truth[case.id], TRIAL_SECONDS

    journal = play(cases, measure, budget)
    times: dict[str, list[float]] = {case.id: [] for case in cases}
    for trial in journal:
        if trial.seconds_per_sample:
            times[trial.case].append(trial.seconds_per_sample)
        else:
            del times[trial.case]
    intervals = {case: rate_interval(own) or (0, 0) for case, own in times.items()}
    baseline = times.pop(cases[0].id)
    ratios = {case: speedup(own, baseline, paired=True) for case, own in times.items()}
    differs = dict(zip(ratios, significant_after_fdr(list(ratios.values())), strict=True))
    return {
        "rates": [low <= truth[case] <= high for case, (low, high) in intervals.items()],
        "speed-ups": [(r.low or 0) <= truth[case] <= (r.high or 0) for case, r in ratios.items()],
        "shown": [differs.get(case, False) for case, gain in truth.items() if gain >= 1.4],
        "any": [any(differs.values())],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs, rng, met = parser.parse_args().runs, random.Random(0), True
    print("budget  noise  drift   rates  speed-ups  gains of 1.4 shown  false tables")
    for budget in (130, 270):
        for noise, drift in ((0.02, 0), (0.05, 0), (0.05, 0.1), (0.1, 0)):
            found = [one_run(rng, GAINS, noise, drift, budget) for _ in range(runs)]
            share = {key: fmean(x for run in found for x in run[key]) for key in found[0]}
            equal = (one_run(rng, [1.0] * len(GAINS), noise, drift, budget) for _ in range(runs))
            false = fmean(run["any"][0] for run in equal)
            good = min(share["rates"], share["speed-ups"]) >= LEAST_COVERAGE
            good = good and false <= ALPHA + 2 * math.sqrt(ALPHA / runs)  # the count has noise too
            met = met and good
            print(
                f"{budget:4} s {noise:6.0%} {drift:6.0%} {share['rates']:7.1%}"
                f" {share['speed-ups']:10.1%} {share['shown']:19.1%} {false:13.1%}",
                "" if good else "MISSED",
                flush=True,
            )
    sys.exit(not met)


if __name__ == "__main__":
    main()
