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

import numpy as np
import pandas as pd

from trainsweep.analysis.gate import Gate, Rules, gate
from trainsweep.analysis.sequential import FIRST_REPEATS, next_pair
from trainsweep.result.records import CaseResult, Result

CASES = 20
H100_NOISE = Path(__file__).with_name("noise-h100.csv")
AGAINST_PAIRS = 150  # a budget of 600 s, at 2 s a trial
Spreads = list[tuple[float, float]]


@dataclass
class World:
    """Case 0 of the candidate is `slower`; one trial in `1 / outliers` is slowed by 30%."""

    rng: np.random.Generator
    spreads: Spreads
    slower: float = 0.0
    outliers: float = 0.0

    def __post_init__(self) -> None:
        self.trials: list[list[list[tuple[float, float]]]] = [
            [[] for _ in range(CASES)] for _ in "ab"
        ]

    def measure(self, case: int, count: int = 1) -> None:
        for side, cases in enumerate(self.trials):
            for _ in range(count):
                time, cpu = np.exp(self.rng.normal(0, self.spreads[case % len(self.spreads)]))
                factor = 1.3 if self.rng.random() < self.outliers else 1.0
                planted = 1 + self.slower if (side, case) == (1, 0) else 1.0
                cases[case].append((float(time * factor * planted), float(cpu * factor)))

    def gate(self, *, sequential: bool = False) -> Gate:
        sides = [
            Result(
                file="",
                label="",
                machine={},
                commit={},
                datetime=None,
                cases=tuple(map(as_case, enumerate(cases))),
            )
            for cases in self.trials
        ]
        return gate(sides[:1], sides[1:], Rules(sequential=sequential))

    def plain_rule_fails(self) -> bool:
        old, new = ([median(t for t, _ in trials) for trials in cases] for cases in self.trials)
        return any(after > 1.05 * before for before, after in zip(old, new, strict=True))


def as_case(numbered: tuple[int, list[tuple[float, float]]]) -> CaseResult:
    times, cpu = zip(*numbered[1], strict=True)
    readings = {"peak_memory_bytes": 2**30, "per_trial": {"cpu_seconds_per_sample": list(cpu)}}
    return CaseResult(
        id=str(numbered[0]), workload="w", seconds=median(times), trials=times, readings=readings
    )


def stored(repeats: int) -> Callable[[World], Gate]:
    def run(world: World) -> Gate:
        for case in range(CASES):
            world.measure(case, repeats)
        return world.gate()

    return run


def against(world: World) -> Gate:
    for case in range(CASES):
        world.measure(case, FIRST_REPEATS)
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
    real, three, quiet = read_spreads(options.noise), [(0.03, 0.03)], [(0.004, 0.004)]
    studies = [
        ("Identical code, 3 repeats", stored(3), real, 0.0, 0.0),
        ("Identical code, 8 repeats", stored(8), real, 0.0, 0.0),
        ("Identical code, 3 repeats, outliers", stored(3), real, 0.0, 0.02),
        ("Identical code, 8 repeats, outliers", stored(8), real, 0.0, 0.02),
        ("Identical code, --against", against, real, 0.0, 0.0),
        ("Identical code, --against, outliers", against, real, 0.0, 0.02),
        ("10% slower, 3% noise, --against", against, three, 0.10, 0.0),
        ("15% slower, 3% noise, 8 repeats", stored(8), three, 0.15, 0.0),
        ("8% slower, 0.4% noise, 3 repeats", stored(3), quiet, 0.08, 0.0),
    ]
    met = []
    for seed, (name, run, spreads, slower, outliers) in enumerate(studies):
        runs = options.runs // 10 if run is against else options.runs
        rng, ours, plain = np.random.default_rng(seed), 0, 0
        for _ in range(runs):
            world = World(rng, spreads, slower, outliers)
            found = run(world)
            ours += (
                found.findings[0].verdict == "regressed" if slower else found.count("regressed") > 0
            )
            plain += world.plain_rule_fails()
        met.append(ours / runs >= 0.95 if slower else ours / runs <= 0.01)
        print(
            f"{name}: the gate fails {ours / runs:.2%} of {runs} runs"
            f" ({'met' if met[-1] else 'MISSED'}); the plain 5% rule {plain / runs:.0%}",
            flush=True,
        )
    return met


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
    simulated.add_argument("--runs", type=int, default=4000)
    simulated.set_defaults(check=simulate)
    real = checks.add_parser("live")
    real.add_argument("--budget", type=float, default=600)
    real.add_argument("--only", choices=["unchanged", "planted"])
    real.set_defaults(check=live)
    options = parser.parse_args()
    sys.exit(not all(options.check(options)))


if __name__ == "__main__":
    main()
