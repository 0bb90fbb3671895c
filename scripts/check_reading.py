"""Time the commands that read results. Run on an idle machine. Exits 1 on a miss.

The large files repeat a real result's cases under other batch sizes, so they have its bulk.
"""

import copy
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = ROOT / "results" / "reference" / "cpu.json"


def write_large(path: Path, label: str, cases: int = 1000) -> None:
    document = json.loads(REFERENCE.read_text())
    real, rng = document["benchmarks"], random.Random(path.name)
    document["benchmarks"] = entries = [copy.deepcopy(real[n % len(real)]) for n in range(cases)]
    for number, entry in enumerate(entries):
        if number >= len(real):
            entry["name"] = entry["name"].replace("batch_size=", f"batch_size={number}")
            entry["params"]["batch_size"] = int(f"{number}{entry['params']['batch_size']}")
        times = [seconds * rng.gauss(1, 0.02) for seconds in entry["stats"]["data"]]
        entry["stats"] |= {"data": times, "median": median(times)}
    plan = [{"name": entry["name"], "cell": {}} for entry in entries]
    document["trainsweep"] |= {"label": label, "plan": plan}
    path.write_text(json.dumps(document, indent=1))


def cost(*arguments: object, runs: int = 3) -> tuple[float, float]:
    """The median seconds, and the peak megabytes."""
    found = []
    for _ in range(runs):
        began = time.perf_counter()
        command = [sys.executable, "-m", "trainsweep", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        found.append((time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6))
    return median(seconds for seconds, _ in found), max(size for _, size in found)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = [folder / f"{number}.json" for number in range(10)]
        for file in files:
            write_large(file, file.stem)
        one, ten = cost("compare", files[0]), cost("compare", *files)
        figures = [
            ("gate, 2 files of 1,000 cases, s", cost("gate", *files[:2])[0], 3),
            ("--help, s", cost("--help", runs=9)[0], 0.3),
            ("compare, 10 files of 1,000 cases, s", ten[0], 3),
            ("the same, MB", ten[1], 500),
            ("10 files / 1 file, time", ten[0] / one[0], 10),
            ("10 files / 1 file, memory", ten[1] / one[1], 10),
            (
                "report on the reference result, s",
                cost("report", REFERENCE, "--out", folder / "r")[0],
                15,
            ),
            (
                "the same with its plots, MB",
                sum(f.stat().st_size for f in (folder / "r").iterdir()) / 1e6,
                3,
            ),
        ]
    for title, value, limit in figures:
        print(f"{title}: {value:.3g}; target {limit}: {'met' if value <= limit else 'MISSED'}")
    sys.exit(any(value > limit for _, value, limit in figures))


if __name__ == "__main__":
    main()
