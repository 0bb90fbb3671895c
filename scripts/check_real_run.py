"""Check what `watch` and `train` cost a real run. Run on an idle machine. Exits 1 on a miss.

python scripts/check_real_run.py watch                      a loop of short steps on every core
python scripts/check_real_run.py guards DATA                the looks for changed data
python scripts/check_real_run.py gain SCRIPT BY_HAND DATA   a tuned script against its yardstick

DATA holds CIFAR-10 as train/ and test/, each with a folder for each class. Both scripts take DATA
and --epochs, and end each epoch's line with "N samples/s".
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

MOST_COST, LEAST_OF_BY_HAND = 0.02, 0.9
TRAINSWEEP = [sys.executable, "-m", "trainsweep"]
TUNED = ("data_on=device", "transform_on=device", "channels_last=true", "fused_optimizer=true")
# Two processes differ by some percent, so one takes turns with and without the hook's wrappers.
TURNS = """
import statistics, sys, time, torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter
hooks = sys.modules["torch.optim.optimizer"]
wrapped = (nn.Module, "__call__"), (torch.autograd, "backward"), (_BaseDataLoaderIter, "__next__")
bare = {place: getattr(*place).__wrapped__ for place in wrapped}
bare |= {(hooks, f"_global_optimizer_{when}_hooks"): {} for when in ("pre", "post")}
watched = {place: getattr(*place) for place in bare}
width = int(sys.argv[1])
model = nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(width, width), nn.ReLU())])
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
batches = iter(torch.utils.data.DataLoader([torch.randn(256, width)] * 10**6, batch_size=None))
def turn(side):
    for place, value in side.items(): setattr(*place, value)
    for number in range(7):
        if number == 2: began = time.perf_counter()
        optimizer.zero_grad(); model(next(batches)).square().mean().backward(); optimizer.step()
    return (time.perf_counter() - began) / 5
pairs = [(turn(watched), turn(bare)) for _ in range(600)]
print(statistics.median(b for _, b in pairs), statistics.median(a / b for a, b in pairs) - 1)
"""
GUARDED = """
import sys, time, pandas, torch
from torch import nn
from torchvision import datasets, transforms as T
from trainsweep.runtime.keeping import DataGuard
from trainsweep.runtime.kept_workers import KeptWorkers
spent = depth = 0
def timed(method):
    def call(*arguments):
        global spent, depth
        began, depth = time.perf_counter(), depth + 1
        try: return method(*arguments)
        finally:
            depth -= 1
            spent += 0 if depth else time.perf_counter() - began
    return call
for name in "changed", "changed_lately": setattr(DataGuard, name, timed(getattr(DataGuard, name)))
for name in "may_stay", "renew": setattr(KeptWorkers, name, timed(getattr(KeptWorkers, name)))
class Table(torch.utils.data.Dataset):
    def __init__(self):
        self.pixels = torch.randn(50_000, 3, 32, 32)
        self.rows = [{"row": n, "name": f"sample {n}"} for n in range(50_000)]
        self.frame = pandas.DataFrame({"label": [n % 10 for n in range(50_000)]})
    def __len__(self): return len(self.rows)
    def __getitem__(self, n): return self.pixels[self.rows[n]["row"]], self.frame.label.iat[n]
steps = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor()])
data = Table() if sys.argv[1] == "table" else datasets.ImageFolder(sys.argv[1], steps)
loader = torch.utils.data.DataLoader(data, 128, shuffle=True, num_workers=int(sys.argv[2]))
model = nn.Sequential(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5),
                      nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 10))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(2):
    if epoch == 1: began, spent = time.perf_counter(), 0
    for x, y in loader:
        optimizer.zero_grad(); nn.functional.cross_entropy(model(x), y).backward(); optimizer.step()
print(spent, time.perf_counter() - began)
"""


def watch(args: argparse.Namespace) -> bool:
    """Whenever the watching process runs, one thread waits, and all the others wait for that."""
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        script = sys.executable, "-c", TURNS, str(args.width)
        command = [*TRAINSWEEP, "watch", "--out", file.name, "--", *script]
        printed = subprocess.check_output(command, stderr=subprocess.DEVNULL)
        beside = json.loads(Path(file.name).read_text())["watch_cores"]
    step, inside = map(float, printed.split())
    print(f"steps of {1000 * step:.1f} ms: {inside:.2%} in the hook, and {beside:.2%} beside it")
    return bool(inside + beside < MOST_COST)


def train(settings: tuple[str, ...], *arguments: object) -> str:
    """What a script prints under `train`, or alone if there are no settings."""
    before = [*TRAINSWEEP, "train", *(f"--set={each}" for each in settings), "--"]
    command = [*(before if settings else []), sys.executable, "-W", "ignore", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode or re.search("did not take effect|is off from here", done.stderr):
        sys.exit(done.stderr)
    return done.stdout


def guards(args: argparse.Namespace) -> bool:
    images, shares = args.data.resolve() / "train", []
    for name, data, workers, settings in (
        ("50,000 files, held", images, 2, TUNED),
        ("the same, with no workers", images, 0, TUNED),
        ("the same files, with kept workers", images, 2, ("persistent_workers=true",)),
        ("600 MB of tensors, 50,000 dicts and a DataFrame, held", "table", 0, TUNED[:1]),
    ):
        spent, epoch = map(float, train(settings, "-c", GUARDED, data, workers).split())
        shares.append(spent / epoch)
        print(f"{name}: {1000 * spent:.0f} ms of {epoch:.1f} s, or {shares[-1]:.2%}", flush=True)
    return max(shares) < MOST_COST


def gain(args: argparse.Namespace) -> bool:
    def rate(settings: tuple[str, ...], script: Path) -> float:
        printed = train(settings, script.resolve(), args.data.resolve(), "--epochs=4")
        return median(map(float, re.findall(r"(\d+) samples/s", printed)[1:]))

    ratios = []
    for _ in range(args.pairs):
        ours, theirs = rate(TUNED, args.script), rate((), args.by_hand)
        ratios.append(ours / theirs)
        print(f"{ours:,.0f} samples/s against {theirs:,.0f} by hand", flush=True)
    print(f"{median(ratios):.3f} of by hand ({min(ratios):.2f} to {max(ratios):.2f})")
    return median(ratios) >= LEAST_OF_BY_HAND


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pairs", type=int, default=3, help="of runs, for `gain`")
    parser.add_argument("--width", type=int, default=280, help="of `watch`'s model: aim at 3 ms")
    checks = parser.add_subparsers(required=True)
    for check, paths in ((watch, ()), (guards, ("data",)), (gain, ("script", "by_hand", "data"))):
        own = checks.add_parser(check.__name__)
        own.set_defaults(check=check)
        for name in paths:
            own.add_argument(name, type=Path)
    args = parser.parse_args()
    met = args.check(args)
    print("met" if met else "MISSED")
    sys.exit(not met)


if __name__ == "__main__":
    main()
