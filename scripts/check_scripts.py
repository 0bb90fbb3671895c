"""Check the measuring of users' own scripts. Run on an idle machine. Exits 1 on a miss.

python scripts/check_scripts.py rate       a trial's figure against the script's own stopwatch
python scripts/check_scripts.py overhead   what the hook adds to a step of 5 ms
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median

import trainsweep
from trainsweep.hook.limits import Limits
from trainsweep.hook.link import HookConfig, Link

MOST_ERROR, MOST_OVERHEAD, STEP_SECONDS = 0.05, 0.01, 0.005
SCRIPT = """
import sys, time, torch
size, workers, read, pause, validated, seconds = map(float, sys.argv[1:])
class Samples(torch.utils.data.Dataset):
    def __init__(self, size): self.size = int(size)
    def __len__(self): return self.size
    def __getitem__(self, index):
        if read: time.sleep(read)
        return torch.ones(8)
def batches(size):
    return torch.utils.data.DataLoader(Samples(size), 16, num_workers=int(workers))
torch.set_num_threads(1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
began, samples, step = None, 0, 0
while began is None or time.perf_counter() - began < seconds:
    model.train()
    for x in batches(size):
        model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
        time.sleep(0.005)
        step, samples = step + 1, samples + len(x)
        if step % 50 == 0: time.sleep(pause)
        if step == 50 and not validated: began, samples = time.perf_counter(), 0
        if began and not validated and step % 50 == 0 and time.perf_counter() - began > seconds:
            break
    if validated:
        model.eval()
        with torch.no_grad():
            for x in batches(validated): model(x); time.sleep(0.01)
        if began is None: began, samples = time.perf_counter(), 0
print(samples / (time.perf_counter() - began))
"""
SHAPES = {  # samples, workers, a read's seconds, a pause's seconds, validation's samples
    "steps of 5 ms": (10**6, 0, 0, 0, 0),
    "starved by four workers": (10**6, 4, 0.005, 0, 0),
    "a pause every 50 steps": (10**6, 0, 0, 0.4, 0),
    "short epochs, with validation": (1600, 2, 0, 0, 320),
}
# With nothing to compute, the hook's time is not lost in the noise of a real step.
BARE = """
import time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(2, 1), *[torch.nn.Identity() for _ in range(18)])
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
moments = []
for x in torch.utils.data.DataLoader([torch.ones(2)] * 8000):
    model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
    moments.append(time.perf_counter())
print(min(b - a for a, b in zip(moments[::200], moments[200::200])) / 200)
"""


def rate(folder: Path) -> bool:
    (folder / "train.py").write_text(SCRIPT)
    met = True
    for name, shape in SHAPES.items():
        command = [sys.executable, "train.py", *map(str, shape)]
        own = float(subprocess.check_output([*command, "6"], cwd=folder, stderr=subprocess.DEVNULL))
        run = [sys.executable, "-m", "trainsweep", "run", "--repeats=2", "--out=r.json", "--"]
        subprocess.run([*run, *command, "1e6"], cwd=folder, capture_output=True, check=True)
        ratio = trainsweep.load(folder / "r.json").samples_per_second[0] / own
        met &= abs(ratio - 1) <= MOST_ERROR
        print(f"{name}: {ratio:.3f} of its own stopwatch", flush=True)
    return met


def overhead(folder: Path) -> bool:
    link = Link.create(
        folder, HookConfig("time", limits=asdict(Limits(["/"], [], [], 0.0, os.getpid())))
    )
    sides = dict(os.environ), link.environment(dict(os.environ))
    pairs = [
        [float(subprocess.check_output([sys.executable, "-c", BARE], env=side)) for side in sides]
        for _ in range(5)
    ]
    plain, hooked = map(median, zip(*pairs, strict=True))
    added = hooked - plain
    print(f"{1e6 * added:.0f} µs for a step with 20 modules: {added / STEP_SECONDS:.2%} of 5 ms")
    return bool(added / STEP_SECONDS < MOST_OVERHEAD)


def main() -> None:
    checks = {check.__name__: check for check in (rate, overhead)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    check = checks[parser.parse_args().check]
    with tempfile.TemporaryDirectory() as name:
        met = check(Path(name))
    print("met" if met else "MISSED")
    sys.exit(not met)


if __name__ == "__main__":
    main()
