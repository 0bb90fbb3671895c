"""Check `tune` and `watch` on planted cases. Run on an idle machine. Exits 1 on a miss.

python scripts/check_tuning.py starved               a data set that sleeps 5 ms a sample
python scripts/check_tuning.py best                  a workload that is already at its best
python scripts/check_tuning.py watch                 its cost, and planted bottlenecks
python scripts/check_tuning.py gpu PLAIN_LOOP.py     the built-in workloads; needs a GPU
python scripts/check_tuning.py forks PAIRS COMMAND... a forked trial's rate against a fresh one's
"""

import argparse
import contextlib
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import trainsweep
from trainsweep.run.request import Request, single_scenario
from trainsweep.run.runner import Runner

WORKLOAD = """
import time, torch
from trainsweep import Settings, Workload

class Samples(torch.utils.data.Dataset):
    def __len__(self): return 4000
    def __getitem__(self, index):
        time.sleep({sleep})
        return torch.full((256,), index / 4000)

def workload():
    torch.set_num_threads(1)
    return Workload(model=torch.nn.Linear(256, {width}), dataset=Samples(), baseline={baseline},
                    optimizer=torch.optim.Adam, loss=lambda m, x: m(x).square().mean())
"""
PLANTED = """
import sys, time, torch
kind, device = sys.argv[1], "cuda" if torch.cuda.is_available() else "cpu"
class Samples(torch.utils.data.Dataset):
    def __len__(self): return 10**6
    def __getitem__(self, index):
        time.sleep(0.005 * (kind == "input"))
        return index
size = (4096 if device == "cuda" else 768) if kind == "device" else 8
x, end = torch.rand(size, size, device=device), time.time() + 10
for batch in torch.utils.data.DataLoader(Samples(), 4):
    (x @ x @ x).sum().item()
    time.sleep(0.02 * (kind == "host"))
    if time.time() > end: break
"""


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "trainsweep", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


def gain_of(folder: Path, budget: int, **fields: object) -> float | None:
    (folder / "w.py").write_text(WORKLOAD.format(**fields))
    printed = command(
        "tune", folder / "w.py", "--device=cpu", f"--budget={budget}", "--out", folder
    )
    found = re.search(r"Full gain: ([\d.,]+)×", printed)
    return float(found[1].replace(",", "")) if found else None


def verdict(text: str, met: bool) -> bool:
    print(f"{text}: {'met' if met else 'MISSED'}", flush=True)
    return met


def starved(options: Any, folder: Path) -> list[bool]:
    gain = gain_of(folder, 120, sleep=0.005, width=1, baseline="Settings(batch_size=16)")
    return [verdict(f"confirmed gain {gain}; target 3", (gain or 0) >= 3)]


def best(options: Any, folder: Path) -> list[bool]:
    baseline = 'Settings(batch_size=256, data_on="device", fused_optimizer=True)'
    gains = [gain_of(folder, 45, sleep=0, width=256, baseline=baseline) for _ in range(10)]
    return [
        verdict(f"no gain claimed in {gains.count(None)} of 10; target 9", gains.count(None) >= 9)
    ]


def watch(options: Any, folder: Path) -> list[bool]:
    met = []
    for kind in ("input", "host", "device"):
        command("watch", "--out", folder / "w.json", "--", sys.executable, "-c", PLANTED, kind)
        found = json.loads((folder / "w.json").read_text())
        text = (
            f"planted {kind}: named {found['bottleneck']}, on {found['watch_cores']:.1%} of a core"
        )
        met.append(verdict(text, found["bottleneck"] == kind and found["watch_cores"] < 0.03))
    return met


def gpu(options: Any, folder: Path) -> list[bool]:
    def winner(workload: str, *flags: str) -> Any:
        command("tune", workload, "--device=cuda", "--out", folder, *flags)
        command("run", folder / "best.toml", "--out", folder / "best.json")
        return trainsweep.load(folder / "best.json").iloc[0]

    def plain(case: str) -> float:
        printed = subprocess.check_output([sys.executable, options.program, case])
        return float(json.loads(printed)["samples_per_second"])

    row = winner("small_cnn")
    shares = {"small_cnn": row.samples_per_second / plain("tuned")}
    met = [verdict(f"small_cnn: {row.cpu_cores:.2f} cores; target 0.2", row.cpu_cores <= 0.2)]
    row = winner("small_cnn", "--allow=precision", "--budget=180")
    shares["small_cnn, any precision"] = row.samples_per_second / plain("tuned-compiled")
    for name in ("resnet18", "resnet50", "transformer"):
        command("run", name, "--out", folder / "grid.json")
        grid = trainsweep.load(folder / "grid.json").query(
            "amp == 'off' and not tf32 and not reuse_batch"
        )
        shares[name] = (
            winner(name, "--budget=300").samples_per_second / grid.samples_per_second.max()
        )
    return met + [
        verdict(f"{name}: {share:.0%}; target 95%", share >= 0.95) for name, share in shares.items()
    ]


def forks(options: argparse.Namespace, folder: Path) -> list[bool]:
    scenario = replace(single_scenario("forks", None, options.command, ()), min_time=2)
    logs = []
    with Runner(Request(scenario=scenario), exploring=True, forks=True) as runner:
        if not runner.forker.has_copy:
            return [verdict("it cannot be forked", False)]
        for number in range(1, options.pairs + 1):
            seconds = {}
            for is_fresh in (True, False)[:: 1 if number % 2 else -1]:
                with runner.forker.afresh() if is_fresh else contextlib.nullcontext():
                    seconds[is_fresh] = runner.trial(
                        runner.plan.cases[0], number
                    ).seconds_per_sample
            logs.append(math.log((seconds[True] or math.nan) / (seconds[False] or math.nan)))
    ratio, error = math.exp(statistics.fmean(logs)), statistics.stdev(logs) / len(logs) ** 0.5
    text = f"forked / fresh: {ratio:.3f}, standard error {error:.3f}; target 0.95 to 1.05"
    return [verdict(text, abs(ratio - 1) <= 0.05)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    checks = parser.add_subparsers(required=True)
    for check in (starved, best, watch, gpu):
        own = checks.add_parser(check.__name__)
        own.set_defaults(check=check)
    own.add_argument("program")
    own = checks.add_parser("forks")
    own.set_defaults(check=forks)
    own.add_argument("pairs", type=int)
    own.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not all(options.check(options, Path(folder))))


if __name__ == "__main__":
    main()
