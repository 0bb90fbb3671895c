"""Measure the gate's error rates, through the gate's own code. Exits 1 on a miss.

    python scripts/check_gate.py simulate [--noise FILE.csv]   seeded; on any machine
    python scripts/check_gate.py live                          real trials; on an idle machine

The noise file has a row for each trial, with `case`, `samples_per_second` and
`cpu_seconds_per_1000`. By default it is `noise-h100.csv`: four cases, ten processes each.
"""

import argparse
import functools
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from trainsweep.analysis.gate import Gate, Rules, gate
from trainsweep.analysis.sequential import next_pair
from trainsweep.analysis.statistics import speedup
from trainsweep.analysis.verdict import FIRST_REPEATS
from trainsweep.result.records import CaseResult, Result

CASES = 20
H100_NOISE = Path(__file__).with_name("noise-h100.csv")
AGAINST_PAIRS = 150  # a budget of 600 s, at 2 s a trial
Spreads = list[tuple[float, float]]


# The trials and the noise of the baseline, and then those of the candidate.
UNLIKE = [(8, 0.01, 3, 0.05), (8, 0.03, 3, 0.15), (3, 0.01, 3, 0.15), (8, 0.01, 8, 0.15)]


@dataclass
class World:
    """Case 0 of the candidate is `slower`; one trial in `1 / outliers` is slowed by 30%."""

    rng: np.random.Generator
    spreads: Spreads
    slower: float = 0.0
    outliers: float = 0.0
    noisier: float = 1.0
    """The candidate's noise, as a multiple of the baseline's."""
    stall: float = 1.0
    """What the time of the candidate's first trial of case 0 is multiplied by."""
    drift: float = 0.0
    """The spread of a factor that both trials of a pair share."""

    def __post_init__(self) -> None:
        self.trials: list[list[list[tuple[float, float]]]] = [
            [[] for _ in range(CASES)] for _ in "ab"
        ]
        self.cases: list[dict[int, CaseResult]] = [{}, {}]

    def measure(self, case: int, counts: tuple[int, int] = (1, 1)) -> None:
        shared = self.rng.normal(0, self.drift, (max(counts), 1))
        for side, count in enumerate(counts):
            spread = np.multiply(self.spreads[case % len(self.spreads)], self.noisier**side)
            values = np.exp(self.rng.normal(0, spread, (count, 2)) + shared[:count])
            values[self.rng.random(count) < self.outliers] *= 1.3
            trials = self.trials[side][case]
            if (side, case) == (1, 0):
                values[:, 0] *= 1 + self.slower
                values[0] *= 1 if trials else self.stall
            trials += map(tuple, values.tolist())
            self.cases[side][case] = as_case(case, trials)

    def gate(self, *, sequential: bool = False) -> Gate:
        results = [
            Result(
                file="",
                label="",
                machine={},
                commit={},
                datetime=None,
                cases=tuple(cases.values()),
            )
            for cases in self.cases
        ]
        return gate(results[:1], results[1:], Rules(sequential=sequential))

    def plain_rule_fails(self) -> bool:
        old, new = ([median(t for t, _ in trials) for trials in cases] for cases in self.trials)
        return any(after > 1.05 * before for before, after in zip(old, new, strict=True))


def as_case(number: int, trials: list[tuple[float, float]]) -> CaseResult:
    times, cpu = zip(*trials, strict=True)
    readings = {"peak_memory_bytes": 2**30, "per_trial": {"cpu_seconds_per_sample": list(cpu)}}
    return CaseResult(
        id=str(number), workload="w", seconds=median(times), trials=times, readings=readings
    )


def stored(repeats: int, candidate_repeats: int | None = None) -> Callable[[World], Gate]:
    def run(world: World) -> Gate:
        for case in range(CASES):
            world.measure(case, (repeats, candidate_repeats or repeats))
        return world.gate()

    return run


def against(world: World) -> Gate:
    for case in range(CASES):
        world.measure(case, (FIRST_REPEATS, FIRST_REPEATS))
    for _ in range(AGAINST_PAIRS - CASES * FIRST_REPEATS):
        finding = next_pair(world.gate(sequential=True))
        if finding is None:
            break
        world.measure(int(finding.id))
    return world.gate(sequential=True)


@functools.cache
def read_spreads(file: Path | str) -> Spreads:
    logs = (
        pd.read_csv(file)
        .set_index("case")[["samples_per_second", "cpu_seconds_per_1000"]]
        .map(math.log)
    )
    return [(time, cpu) for time, cpu in logs.groupby("case").std().to_numpy()]


def simulate(options: argparse.Namespace) -> list[bool]:
    return [*gate_rates(options), *coverages(10 * options.runs)]


def gate_rates(options: argparse.Namespace) -> list[bool]:
    def noise(spread: float, **rest: Any) -> functools.partial[World]:
        return functools.partial(World, spreads=[(spread, spread)], **rest)

    real = functools.partial(World, spreads=read_spreads(options.noise))
    outliers = functools.partial(real, outliers=0.02)
    # Each has its target: the most false alarms, or the least slow-downs caught.
    studies = [
        ("Identical code, 3 repeats", stored(3), real, 0.01),
        ("Identical code, 8 repeats", stored(8), real, 0.01),
        ("Identical code, 3 repeats, outliers", stored(3), outliers, 0.01),
        ("Identical code, 8 repeats, outliers", stored(8), outliers, 0.01),
        ("Identical code, --against", against, real, 0.01),
        ("Identical code, --against, outliers", against, outliers, 0.01),
        *(
            (f"Identical code, {sides(n, a, m, b)}", stored(n, m), noise(a, noisier=b / a), 0.015)
            for n, a, m, b in UNLIKE
        ),
        ("10% slower, 3% noise, --against", against, noise(0.03, slower=0.1), 0.95),
        (
            "10% slower, 1% noise, 15% drift, --against",
            against,
            noise(0.01, slower=0.1, drift=0.15),
            0.95,
        ),
        ("15% slower, 3% noise, 8 repeats", stored(8), noise(0.03, slower=0.15), 0.95),
        ("8% slower, 0.4% noise, 3 repeats", stored(3), noise(0.004, slower=0.08), 0.95),
        (
            "30% slower, 3% noise, 1 of 8 stalled",
            stored(8),
            noise(0.03, slower=0.3, stall=10),
            0.95,
        ),
    ]
    met = []
    for seed, (name, run, make_world, target) in enumerate(studies):
        runs = options.runs // 10 if run is against else options.runs
        rng, ours, plain = np.random.default_rng(seed), 0, 0
        for _ in range(runs):
            world = make_world(rng)
            findings = run(world).findings
            ours += any(f.verdict == "regressed" for f in findings[: 1 if world.slower else None])
            plain += world.plain_rule_fails()
        met.append(ours / runs >= target if world.slower else ours / runs <= target)
        print(
            f"{name}: the gate fails {ours / runs:.2%} of {runs} runs"
            f" ({'met' if met[-1] else 'MISSED'}); the plain 5% rule {plain / runs:.0%}",
            flush=True,
        )
    return met


def coverages(runs: int) -> list[bool]:
    met = []
    for row in (*UNLIKE, (3, 0.03, 3, 0.03), (8, 0.03, 8, 0.03)):
        apart, paired = (coverage(*row, runs=runs, paired=paired) for paired in (False, True))
        met.append(min(apart, paired) >= 0.93)
        print(
            f"Speed-up, {sides(*row)}: the 95% interval covers {apart:.1%} of {runs} runs, and"
            f" {paired:.1%} within one run ({'met' if met[-1] else 'MISSED'})",
            flush=True,
        )
    return met


def coverage(n: int, a: float, m: int, b: float, *, runs: int, paired: bool) -> float:
    """The share of intervals that hold the true speed-up, which is 1."""
    rng = np.random.default_rng(0)
    old, new = (np.exp(rng.normal(0, s, (runs, count))).tolist() for count, s in ((n, a), (m, b)))
    ratios = (speedup(*pair, paired=paired) for pair in zip(new, old, strict=True))
    return sum((ratio.low or 0) <= 1 <= (ratio.high or 0) for ratio in ratios) / runs


def sides(n: int, a: float, m: int, b: float) -> str:
    return f"{n} trials at {a:.0%} against {m} at {b:.0%}"


WORKLOAD = """
import torch
from trainsweep import Settings, Workload

class Samples(torch.utils.data.Dataset):
    def __len__(self): return 512
    def __getitem__(self, index):
        return torch.full((8,), sum(n * n for n in range({work})) % 7.0)

def workload():
    torch.set_num_threads(1)
    return Workload(model=torch.nn.Linear(8, 1), dataset=Samples(), optimizer=torch.optim.Adam,
                    loss=lambda m, x: m(x).square().mean(), baseline=Settings(batch_size=64))
"""


def live(options: argparse.Namespace) -> list[bool]:
    """Nearly all its time is a Python loop, which the planted change lengthens by 25%."""
    met = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "w.py").write_text(WORKLOAD.format(work=8000))
        (folder / "s.toml").write_text('workload = "w.py"\nmin_time = 0.3\n')
        identity = ["-c", "user.name=check", "-c", "user.email="]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
            subprocess.run(["git", *step], cwd=folder, check=True)
        command = [
            sys.executable,
            "-m",
            "trainsweep",
            "gate",
            "--against=HEAD",
            "s.toml",
            "--device=cpu",
        ]
        for title, work, runs, wanted in (
            ("unchanged", 8000, 10, 0),
            ("planted", 10_000, 5, 1),
        ):
            if options.only not in (None, title):
                continue
            (folder / "w.py").write_text(WORKLOAD.format(work=work))
            statuses = [
                subprocess.run(
                    [*command, f"--budget={options.budget}"],
                    cwd=folder,
                    capture_output=True,
                    check=False,
                ).returncode
                for _ in range(runs)
            ]
            met.append(set(statuses) == {wanted})
            print(
                f"{title}: exit statuses {statuses}: {'met' if met[-1] else 'MISSED'}", flush=True
            )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    checks = parser.add_subparsers(required=True)
    simulated = checks.add_parser("simulate")
    simulated.add_argument("--noise", default=H100_NOISE)
    simulated.add_argument("--runs", type=int, default=2000)
    simulated.set_defaults(check=simulate)
    real = checks.add_parser("live")
    real.add_argument("--budget", type=float, default=600)
    real.add_argument("--only", choices=["unchanged", "planted"])
    real.set_defaults(check=live)
    options = parser.parse_args()
    sys.exit(not all(options.check(options)))


if __name__ == "__main__":
    main()
