"""Check the timing where it is hard, with real trials. Run on an idle machine. Exits 1 on a miss.

python scripts/check_timing.py busy     beside busy programs: flagged, and never `regressed`
python scripts/check_timing.py alone    by itself, with more workers than cores: not flagged
python scripts/check_timing.py epochs   data that caches, or whose cost grows along the epoch
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import trainsweep

RUNS = 10
CORES = len(os.sched_getaffinity(0))
WORKLOADS = """
import sys, time, torch
from trainsweep import Settings, Workload

class Samples(torch.utils.data.Dataset):
    def __init__(self, size, read): self.size, self.read = size, read
    def __len__(self): return self.size
    def __getitem__(self, index):
        self.read(index)
        return torch.full((8,), index / self.size)

def build(size, read, batch_size=8, shuffle=True):
    torch.set_num_threads(1)
    return Workload(model=torch.nn.Linear(8, 1), dataset=Samples(size, read), shuffle=shuffle,
                    optimizer=torch.optim.SGD, loss=lambda m, x: m(x).square().mean(),
                    baseline=Settings(batch_size=batch_size))

def computes():
    return build(1024, lambda _: sum(n * n for n in range(8000)), batch_size=32)

def caches():
    kept = set()
    return build(640, lambda i: time.sleep(0.001 if i in kept else kept.add(i) or 0.01))

def grows():
    return build(3200, lambda i: time.sleep(0.0005 + 0.009 * (i / 3200) ** 2), shuffle=False)

if __name__ == "__main__":  # a plain loop's second epoch
    job = globals()[sys.argv[1]]()
    optimizer = job.optimizer(job.model.parameters())
    loader = torch.utils.data.DataLoader(job.dataset, 8, job.shuffle, num_workers=int(sys.argv[2]))
    for epoch in range(2):
        began = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            job.loss(job.model, batch).backward()
            optimizer.step()
    print(len(job.dataset) / (time.perf_counter() - began))
"""
SPINNER = """
import sys, time
time.sleep(float(sys.argv[1]))
end = time.monotonic() + float(sys.argv[2])
while time.monotonic() < end: pass
"""


def command(folder: Path, *arguments: str) -> str:
    words = [sys.executable, "-m", "trainsweep", *arguments]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False).stdout


def write_scenario(folder: Path, workload: str, top: str, workers: int) -> None:
    text = f'workload = "w.py:{workload}"\n{top}\n[grid]\nnum_workers = {workers}\n'
    (folder / "s.toml").write_text(text)


def measure(folder: Path, workload: str, top: str, workers: int, out: str = "r.json") -> None:
    write_scenario(folder, workload, top, workers)
    command(folder, "run", "s.toml", "--device=cpu", f"--out={out}")


def run_beside_others(folder: Path, trials: range) -> None:
    """Run the scenario, with busy programs beside these of its trials, counted from 0."""
    words = [sys.executable, "-m", "trainsweep", "run", "s.toml", "--device=cpu", "--out=r.json"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=folder, text=True, **pipes) as run:  # type: ignore[call-overload]
        finished = (line for line in run.stderr if line.startswith("["))
        list(itertools.islice(finished, trials.start))
        with busy_programs(0, 600):
            list(itertools.islice(finished, len(trials)))
        list(finished)


@contextlib.contextmanager
def busy_programs(after: float, seconds: float) -> Iterator[None]:
    words = [sys.executable, "-c", SPINNER, str(after), str(seconds)]
    spinners = [subprocess.Popen(words) for _ in range(CORES)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def verdict(name: str, count: int, of: int, met: bool) -> bool:
    print(f"{name}: {count} of {of}: {'met' if met else 'MISSED'}", flush=True)
    return met


def regressions(folder: Path, *arguments: str) -> bool:
    cases = json.loads(command(folder, "gate", "--format=json", *arguments))["cases"]
    return any(case["verdict"] == "regressed" for case in cases)


def busy(folder: Path) -> list[bool]:
    """Half the runs have busy programs throughout, and half beside one trial of three."""
    top = "min_time = 0.5\nrepeats = 3"
    measure(folder, "computes", top, 0, out="quiet.json")
    flagged = stored = against = 0
    for number in range(RUNS):
        run_beside_others(folder, range(1, 2) if number % 2 else range(3))
        flagged += bool(trainsweep.load(folder / "r.json").disturbed[0])
        stored += regressions(folder, "quiet.json", "r.json")
    identity = ["-c", "user.name=check", "-c", "user.email="]
    for step in (["init", "-q"], ["add", "w.py", "s.toml"], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", *step], cwd=folder, check=True)
    periods = (0, 600), (6, 4), (9, 600)
    for period in periods:
        with busy_programs(*period):
            against += regressions(
                folder, "--against=HEAD", "s.toml", "--device=cpu", "--budget=20"
            )
    return [
        verdict("flagged as disturbed", flagged, RUNS, flagged == RUNS),
        verdict("regressed, against a stored file", stored, RUNS, not stored),
        verdict("regressed, with --against", against, len(periods), not against),
    ]


def alone(folder: Path) -> list[bool]:
    flagged = 0
    for _ in range(RUNS):
        measure(folder, "computes", "min_time = 0.5\nrepeats = 2", 3 * CORES)
        flagged += any(trainsweep.load(folder / "r.json").disturbed)
    return [verdict("flagged as disturbed", flagged, RUNS, flagged <= 1)]


def epochs(folder: Path) -> list[bool]:
    met = []
    for name in ("caches", "grows"):
        measure(folder, name, "repeats = 1", 2)
        ours = trainsweep.load(folder / "r.json").samples_per_second.tolist()
        plain = [
            float(subprocess.check_output([sys.executable, "w.py", name, workers], cwd=folder))
            for workers in "02"
        ]
        ratios = [a / b for a, b in zip(ours, plain, strict=True)]
        same_winner = (ours[0] > ours[1]) == (plain[0] > plain[1])
        met.append(same_winner and all(0.9 <= ratio <= 1.1 for ratio in ratios))
        print(
            f"{name}, 0 and 2 workers, over the plain loop: {ratios[0]:.3f} and {ratios[1]:.3f};"
            f" {'the same' if same_winner else 'another'} winner: {'met' if met[-1] else 'MISSED'}"
        )
    return met


def main() -> None:
    checks = {check.__name__: check for check in (busy, alone, epochs)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    check = checks[parser.parse_args().check]
    with tempfile.TemporaryDirectory() as name:
        Path(name, "w.py").write_text(WORKLOADS)
        sys.exit(not all(check(Path(name))))


if __name__ == "__main__":
    main()
