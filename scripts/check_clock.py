"""Check trainsweep's figures against ones that it did not produce. Run on an idle machine.

    python scripts/check_clock.py plain     against plain_loop.py, which shares no code with us
    python scripts/check_clock.py sleep     against a rate that can be calculated
    python scripts/check_clock.py sensors   what the sensors cost

Each figure is the median of interleaved pairs. Exits 1 on a miss.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from trainsweep.plan.cases import Case
from trainsweep.plan.settings import Settings, effective
from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import TimeTrial
from trainsweep.result.journal import Trial
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner

TUTORIAL = Settings(batch_size=64, num_workers=4)
ON_DEVICE = Settings(batch_size=64, data_on="device", transform_on="device", fused_optimizer=True)
TUNED = replace(ON_DEVICE, cuda_graph=True, sleep_on_sync=True)
TUNED_BF16 = replace(TUNED, amp="bf16", channels_last=True, cudnn_benchmark=True)

# The plain loop's case, our settings for it, and the range that the ratio must be in.
PLAIN_CASES = {
    "tutorial": (TUTORIAL, 0.95, 1.05),
    "many-workers": (Settings(batch_size=512, num_workers=14, pin_memory=True), 0.90, 1.10),
    "tuned": (TUNED, 1.0, np.inf),
    "tuned-bf16": (TUNED_BF16, 1.0, np.inf),
    "tuned-compiled": (replace(TUNED_BF16, compile=True), 1.0, np.inf),
}

# A sleep overruns by about 0.2 ms on a virtual machine, which would be 4% of a 5 ms one.
SLEEP_SECONDS = 0.02
SLEEPER = f"""
import time, torch
from trainsweep import Workload

class Sleeper(torch.utils.data.Dataset):
    def __init__(self, size): self.size = size
    def __len__(self): return self.size
    def __getitem__(self, index):
        time.sleep({SLEEP_SECONDS})
        return torch.ones(4)

def workload(size=1):
    torch.set_num_threads(1)
    return Workload(model=torch.nn.Linear(4, 1), dataset=Sleeper(size),
                    loss=lambda model, x: model(x).square().mean(), optimizer=torch.optim.Adam)
"""


def measure(runner: Runner, settings: Settings, number: int) -> tuple[float, Trial]:
    trial = runner.trial(case_for(runner, settings), number)
    if trial.seconds_per_sample is None:
        sys.exit(f"{trial.case}: {trial.status}: {trial.reason}")
    return 1 / trial.seconds_per_sample, trial


def case_for(runner: Runner, settings: Settings) -> Case:
    return Case(runner.plan.scenario.workloads[0], effective(settings))


def verdict(name: str, values: list[float], low: float, high: float) -> bool:
    met = low <= median(values) <= high
    print(
        f"{name}: {median(values):.3f} (from {min(values):.3f} to {max(values):.3f});"
        f" target {low:g} to {high:g}: {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met


def against_plain(options: Any, folder: Path) -> list[bool]:
    records = np.random.default_rng(0).integers(0, 256, (options.samples, 3073), dtype=np.uint8)
    records[:, 0] %= 10
    records.tofile(folder / "data_batch_1.bin")
    met = []
    with Runner(Request(scenario="small_cnn", data=folder)) as runner:
        for name in options.cases:
            settings, low, high = PLAIN_CASES[name]
            if not runner.plan.hardware.gpus:  # the plain loop's pinning is then dropped too
                settings = replace(settings, pin_memory=False)
            if reason := runner.plan.skip_reason(case_for(runner, settings)):
                print(f"{name}: not measured. {reason}")
                continue
            command = [sys.executable, options.program, name, f"--samples={options.samples}"]
            ratios, cores = [], []
            for number in range(options.pairs):
                printed = subprocess.check_output(
                    [*command, f"--epochs={options.epochs}"], stderr=subprocess.DEVNULL
                )
                rate, trial = measure(runner, settings, number)
                ratios.append(rate / json.loads(printed)["samples_per_second"])
                cores.append(trial.readings["cpu_cores"])
            met.append(verdict(f"{name}, trainsweep / plain loop", ratios, low, high))
            print(f"  the plain loop's last run: {printed.decode().strip()}")
            if name.startswith("tuned"):
                met.append(verdict(f"{name}, CPU cores", cores, 0, 0.2))
    return met


def against_sleep(options: Any, folder: Path) -> list[bool]:
    (folder / "sleeper.py").write_text(SLEEPER)
    met = []
    with Runner(Request(scenario=str(folder / "sleeper.py"))) as runner:
        for workers in (0, 2, 4):
            calculated = max(workers, 1) / SLEEP_SECONDS
            for epoch_seconds in (4, 60):  # timed whole, and by a window
                size = round(calculated * epoch_seconds)
                settings = Settings(batch_size=10, num_workers=workers, args={"size": size})
                trials = [measure(runner, settings, n) for n in range(options.pairs)]
                ratios = [rate / calculated for rate, _ in trials]
                name = f"{workers} workers, epochs of {epoch_seconds} s, measured / calculated"
                met.append(verdict(name, ratios, 0.95, 1.05))
            start = median(trial.readings["epoch_start_seconds"] for _, trial in trials)
            print(f"  an epoch's start, which the calculated rate leaves out: {start:.2f} s")
    return met


def sensor_cost(options: Any, folder: Path) -> list[bool]:
    ratios, cores = [], []
    with Runner(Request(scenario="small_cnn")) as runner:
        settings = TUNED if runner.plan.hardware.gpus else ON_DEVICE
        for number in range(options.pairs):
            task = TimeTrial(number, 0.0, runner.plan.scenario.min_time)
            unwatched = runner.ask(case_for(runner, settings), task)
            if isinstance(unwatched, Failure):
                sys.exit(unwatched.reason)
            rate, trial = measure(runner, settings, number)
            ratios.append(rate * unwatched.seconds_per_sample)
            cores.append(trial.readings["sensor_cores"])
    return [
        verdict("sensors, CPU cores", cores, 0, 0.03),
        verdict("throughput with sensors / without", ratios, 0.99, np.inf),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pairs", type=int, default=5)
    checks = parser.add_subparsers(required=True)
    plain = checks.add_parser("plain")
    plain.add_argument("program", nargs="?", default=Path(__file__).with_name("plain_loop.py"))
    plain.add_argument("--cases", nargs="+", choices=PLAIN_CASES, default=list(PLAIN_CASES))
    plain.add_argument("--samples", type=int, default=50_000)
    plain.add_argument("--epochs", type=int, default=3)
    plain.set_defaults(check=against_plain)
    checks.add_parser("sleep").set_defaults(check=against_sleep)
    checks.add_parser("sensors").set_defaults(check=sensor_cost)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not all(options.check(options, Path(folder))))


if __name__ == "__main__":
    main()
