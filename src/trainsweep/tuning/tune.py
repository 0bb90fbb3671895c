"""A whole tuning: the search, its proof, and the result that records both."""

import math
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainsweep.errors import Edited, InputError
from trainsweep.measure.bench import Bench
from trainsweep.result.saving import open_journal, save_result
from trainsweep.textfile import printable
from trainsweep.tuning.lab import CONFIRMATIONS, Lab, Limits, Probe
from trainsweep.tuning.proof import Arm, check_curve, confirm
from trainsweep.tuning.search import Search

_LEAST_TRIALS = 8


@dataclass
class Tuning:
    search: Search
    baseline: Arm
    winner: Arm | None = None
    """None where nothing beats the baseline."""
    flags: Arm | None = None
    notes: list[str] = field(default_factory=list)
    searched: bool = False
    within_limits: bool = True
    """Whether the baseline was, in its fresh trials."""


def tune(
    bench: Bench, *, began: float, budget: float, allow: frozenset[str], limits: Limits, path: Path
) -> Tuning:
    lab, arms = Lab(bench, began + budget), list[Arm]()
    ready = time.monotonic() - began
    try:
        baseline = lab.start()
        if baseline.trial.status == "invalid":
            lab.probes.clear()
            raise InputError(f"{lab.workload.name}: {baseline.trial.reason}")
        tuning = Tuning(Search(lab, baseline, limits, allow), Arm(baseline))
        # With room to spare: other cases may start more slowly, and so may the next try.
        needed = 1.5 * (ready + _LEAST_TRIALS * max(baseline.duration, 2) + lab.reserve(baseline))
        advice = _ask_for(needed)
        if baseline.trial.status == "timeout" and lab.seconds_left() <= 3:
            tuning.notes.append(f"The budget ran out during the baseline's first trial. {advice}")
        elif baseline.trial.status != "ok":
            tuning.notes.append(f"The baseline did not run: {baseline.trial.reason}")
        elif lab.reserve(baseline) + 2 * baseline.duration > lab.deadline - time.monotonic():
            tuning.notes.append(
                f"The budget is too small: a trial takes {baseline.duration:.1f} s. {advice}"
            )
        else:
            tuning.searched = True
            _prove(tuning, tuning.search.run(), arms)
            if lab.dropped:
                untried = "; ".join(dict.fromkeys(lab.dropped.values()))
                more = _ask_for(max(budget + 1.5 * lab.lacking_seconds, needed))
                tuning.notes.append(f"The budget had no room to try: {untried}. {more}")
        return tuning
    except (Edited, KeyboardInterrupt) as error:
        bench.scenario = replace(bench.scenario, repeats=CONFIRMATIONS)  # so the result is partial
        if isinstance(error, Edited):
            raise InputError(
                f"{error} Run tune again. The finished trials are in {path}."
            ) from None
        print(f"Interrupted. The finished trials are in {printable(path)}.", file=sys.stderr)
        raise
    finally:
        _save(lab, arms, path)


def _ask_for(seconds: float) -> str:
    return f"Give it --budget {10 * math.ceil(seconds / 10)} or more."


def _prove(tuning: Tuning, best: Probe, arms: list[Arm]) -> None:
    search, lab = tuning.search, tuning.search.lab
    changes = search.flags_alone(best)
    # It goes straight to confirmation, so it needs no trial of its own first.
    flags = lab.probes.get(lab.case(changes).id) or replace(search.baseline, case=lab.case(changes))
    flags = best if flags.case == best.case else replace(flags, changes=changes)
    lab.bench.deadline = lab.deadline
    candidates = list(
        {p.case.id: p for p in (best, flags) if p.case != search.baseline.case}.values()
    )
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
    arms += [tuning.baseline, *map(Arm, candidates)]
    confirm(search, arms)

    def within_limits(arm: Arm) -> bool:
        excess = sorted(
            replace(arm.probe, trial=trial).excess(search.limits) for trial in arm.trials
        )
        return bool(excess) and excess[len(excess) // 2] == 1

    def stands(arm: Arm) -> bool:
        """Where the baseline breaks the limits, keeping them is gain enough."""
        rescues = arm.gain(tuning.baseline) is not None and not within_limits(tuning.baseline)
        return within_limits(arm) and (arm.beats(tuning.baseline) or rescues)

    standing = [arm for arm in arms[1:] if stands(arm)]
    tuning.within_limits = within_limits(tuning.baseline) or not tuning.baseline.trials
    tuning.winner = standing[0] if standing and standing[0] is arms[1] else None
    tuning.flags = next((arm for arm in standing if arm.probe.case == flags.case), None)
    if tuning.winner is None:
        gain = arms[1].gain(tuning.baseline)
        if gain is None:
            found = "too few fresh trials fitted, or one failed"
        elif within_limits(arms[1]):
            found = f"fresh trials gave {gain.value:.2f}×, which proves no gain"
        else:
            cores = max(trial.readings["cpu_cores"] for trial in arms[1].trials)
            found = f"at {gain.value:.2f}× it goes over the limits, with up to {cores:.2f} cores"
        tuning.notes = [f"{arms[1].probe.case.id} led the search, but {found}."]
        if tuning.flags and check_curve(search, tuning.flags.probe)[0]:
            tuning.winner = tuning.flags


def _save(lab: Lab, arms: list[Arm], path: Path) -> None:
    """A confirmed case has its fresh trials alone, and every other its one from the search."""
    cases = {name: (probe.case, [probe.trial]) for name, probe in lab.probes.items()}
    cases |= {arm.probe.case.id: (arm.probe.case, arm.trials) for arm in arms if arm.trials}
    journal = open_journal(path, lab.bench.header([case for case, _ in cases.values()]))
    for trial in (trial for _, trials in cases.values() for trial in trials):
        journal.append(trial.as_recorded())
    save_result(journal, path)
