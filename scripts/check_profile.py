"""Check that planted slow-downs are named. Run on an idle machine. Exits 1 on a miss.

python scripts/check_profile.py profile   the planted line is among the first three
python scripts/check_profile.py gate      `gate --against` names it first
python scripts/check_profile.py phases    the phases, against a script with known sleeps
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LEAST_FOUND, MOST_POINTS, MOST_SECONDS = 11, 0.05, 20
# Each `# @name` is where that slow-down goes.
SCRIPT = """
import hashlib, json, sys, time, zlib, torch
from torch import nn
torch.set_num_threads(1)
BLOB = bytes(range(256)) * 4096
class Scale:
    def __call__(self, x):
        # @transform
        return x * 0.5
class Images(torch.utils.data.Dataset):
    images, transform = torch.randn(256, 3, 16, 16), Scale()
    def __len__(self): return 10**6
    def __getitem__(self, index):
        # @getitem
        return self.transform(self.images[index % 256]), index % 10
def collate(samples):
    # @collate
    return torch.utils.data.default_collate(samples)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.ReLU(),
            # @layer
            nn.Conv2d(16, 16, 3, padding=1),
            nn.AvgPool2d(4),
        )
        self.head = nn.Linear(256, 10)
    def forward(self, x):
        x = self.features(x)
        # @forward
        return self.head(x.flatten(1))
def criterion(scores, labels):
    loss = nn.functional.cross_entropy(scores, labels)
    # @loss
    return loss
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Images(), 32, num_workers=int(sys.argv[1]), collate_fn=collate)
for step, (images, labels) in enumerate(loader):
    scores = model(images)
    loss = criterion(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # @loop
"""
PLANTS = {  # its place, the loader's workers, and the line
    "__getitem__": ("getitem", 0, "sum(n * n for n in range(2500))"),
    "__getitem__ in a worker": ("getitem", 1, "sum(n * n for n in range(10000))"),
    "a transform": (
        "transform",
        0,
        "x = x.flatten().sort().values.sort().values.sort().values.view_as(x)",
    ),
    "collate": ("collate", 0, "samples = [(torch.tensor(x.tolist()), y) for x, y in samples]"),
    "forward": (
        "forward",
        0,
        "x = x + 0 * x.flatten(1).repeat(1, 8).softmax(1).sort().values.mean()",
    ),
    "the loss": (
        "loss",
        0,
        "loss = loss + 0 * torch.cdist(scores.repeat(12, 1), scores.repeat(12, 1), 1).mean()",
    ),
    "a metric": (
        "loop",
        0,
        "right = sum(float(scores[n, k] > 0) for n in range(32) for k in [*range(10)] * 2)",
    ),
    "logging": ("loop", 0, "json.dump(images[:4].tolist(), open('log.json', 'w'))"),
    "a checkpoint every 50 steps": (
        "loop",
        0,
        "step % 50 or torch.save([torch.ones(1) for _ in range(4000)], 'last.pt')",
    ),
    "a sleep": ("loop", 0, "time.sleep(0.003)"),
    "a call into C": ("loop", 0, "zlib.compress(BLOB, 6)"),
    "a new layer": ("layer", 0, "nn.Conv2d(16, 16, 3, padding=1, bias=False),"),
}
SLEEPS = {"data": 0.5, "forward": 0.25, "backward": 0.2, "update": 0.15, "other": 0.1}
BETWEEN = {"validation": 0.45, "checkpoint": 0.35}
SLEEPER = """
import os, time, torch
def nap(phase, count=10): time.sleep(SECONDS[phase] / count)
class Back(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: nap("backward") or grad)
class Net(torch.nn.Linear):
    def forward(self, x):
        nap("forward" if self.training else "validation")
        return Back.apply(super().forward(x))
    def __reduce__(self): nap("checkpoint", 1); return int, ()
class Optimizer(torch.optim.SGD):
    def step(self): nap("update"); super().step()
model, samples = Net(2, 1), [torch.ones(2)] * 10
optimizer = Optimizer(model.parameters(), 1e-6)
while True:
    model.train()
    for x in torch.utils.data.DataLoader(samples, collate_fn=lambda s: nap("data") or s[0]):
        model(x).sum().backward(); optimizer.step(); nap("other")
    model.eval()
    with torch.no_grad():
        for x in torch.utils.data.DataLoader(samples): model(x)
    torch.save(model, "last.pt")
"""


def trainsweep(folder: Path, *arguments: str) -> Any:
    words = [sys.executable, "-m", "trainsweep", arguments[0], "--format=json", *arguments[1:]]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    return json.loads(done.stdout or sys.exit(done.stderr))


def planted(folder: Path, only: list[str]) -> Iterator[tuple[str, list[str], int]]:
    """Write each slow-down in turn. Yields its name, the command, and its line's number."""
    for name, (place, workers, code) in PLANTS.items():
        if not only or name in only:
            text = SCRIPT.replace(f"# @{place}\n", f"{code}\n")
            lines = [line for line in text.splitlines() if "# @" not in line]
            (folder / "train.py").write_text("\n".join(lines))
            number = 1 + [line.strip() for line in lines].index(code)
            yield name, ["--", sys.executable, "train.py", str(workers)], number


def counted(found: list[bool]) -> bool:
    print(f"{sum(found)} of {len(found)}")
    return len(found) - sum(found) <= len(PLANTS) - LEAST_FOUND


def profile(folder: Path, only: list[str]) -> bool:
    found, longest = [], 0.0
    for name, command, number in planted(folder, only):
        began = time.monotonic()
        lines = trainsweep(folder, "profile", *command)["lines"]
        longest = max(longest, time.monotonic() - began)
        places = [line["line"] for line in lines]
        found.append(number in places[:3])
        at = places.index(number) if number in places else None
        print(
            f"{name}: "
            + ("absent" if at is None else f"number {at + 1}, at {lines[at]['share']:.0%}"),
            flush=True,
        )
    print(f"The longest took {longest:.1f} s, with the script's start-ups.")
    return counted(found) and longest <= MOST_SECONDS


def gate(folder: Path, only: list[str]) -> bool:
    (folder / "train.py").write_text(re.sub(r".*# @.*\n", "", SCRIPT))
    (folder / "s.toml").write_text("min_time = 1")
    identity = ["-c", "user.name=check", "-c", "user.email="]
    for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", *step], cwd=folder, check=True)
    found = []
    for name, command, number in planted(folder, only):
        (case,) = trainsweep(folder, "gate", "--against=HEAD", "s.toml", *command)["cases"]
        causes = [
            (cause["line"], round(cause["added_share"], 2)) for cause in case.get("causes", ())
        ]
        found.append(bool(causes) and causes[0][0] == number)
        print(
            f"{name}: {case['change']:+.0%}, {case['verdict']}; line {number}, named {causes}",
            flush=True,
        )
    return counted(found)


def phases(folder: Path, only: list[str]) -> bool:
    seconds = SLEEPS | BETWEEN
    (folder / "train.py").write_text(f"SECONDS = {seconds}{SLEEPER}")
    found = trainsweep(folder, "profile", "--", sys.executable, "train.py")["phases"]
    gaps = {
        name: share - seconds.get(name, 0) / sum(seconds.values()) for name, share in found.items()
    }
    print(", ".join(f"{name} {100 * gap:+.1f}" for name, gap in gaps.items()), "points")
    return all(abs(gap) <= MOST_POINTS for gap in gaps.values())


def main() -> None:
    checks = {check.__name__: check for check in (profile, gate, phases)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    parser.add_argument("only", nargs="*", metavar="SLOW-DOWN", help="by default all twelve")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        met = checks[options.check](Path(name), options.only)
    print("met" if met else "MISSED")
    sys.exit(not met)


if __name__ == "__main__":
    main()
