"""Count the false flags of the check against the baseline, on cases that do train the same.

Each run has another seed. The machine need not be idle. Exits 1 if any case is flagged, or could
not be checked.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from trainsweep.plan.cases import make_case
from trainsweep.plan.support import lacking
from trainsweep.process.jobs import Failure
from trainsweep.process.launcher import TimeLimits
from trainsweep.run.checking import check_for
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner

AUGMENTED = """
import numpy as np, random, torch
from torchvision import datasets, transforms as T
from trainsweep import Settings, Workload

def workload():
    steps = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4),
             T.RandomGrayscale(0.05), T.ToTensor(), T.RandomErasing(0.25),
             T.Lambda(lambda x: x * np.random.uniform(0.9, 1.1) + random.gauss(0, 0.02))]
    images = datasets.FakeData(500, (3, 32, 32))
    class Augmented(torch.utils.data.Dataset):
        def __len__(self): return len(images)
        def __getitem__(self, index):
            image, label = images[index]
            return T.Compose(steps)(image), label
    return Workload(model=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1728, 10)),
                    dataset=Augmented(), optimizer=torch.optim.Adam,
                    baseline=Settings(batch_size=32),
                    loss=lambda m, b: torch.nn.functional.cross_entropy(m(b[0]), b[1]))
"""
STEP = {"fused_optimizer": True, "cuda_graph": True, "sleep_on_sync": True}
CONVOLUTIONS = STEP | {"channels_last": True, "cudnn_benchmark": True, "transform_on": "device"}
TUNED: dict[str, dict[str, Any]] = {
    "small_cnn": CONVOLUTIONS | {"data_on": "device"},
    "resnet18": CONVOLUTIONS | {"data_on": "device"},
    "resnet50": CONVOLUTIONS | {"num_workers": 2, "pin_memory": True},
    "transformer": STEP | {"data_on": "device"},
    "augmented.py": {"num_workers": 3},
}


def count(name: str, runs: int) -> bool:
    right = True
    with Runner(Request(scenario=name)) as runner:
        plan = runner.plan
        (workload,) = plan.scenario.workloads
        facts, baseline = plan.facts(workload), plan.baseline(workload)
        second = {"persistent_workers": True} if name.endswith(".py") else {"amp": "bf16"}
        for cell in (TUNED[name], TUNED[name] | second):
            absent = lacking(cell, plan.hardware)
            case = make_case(
                workload, facts, {}, {k: v for k, v in cell.items() if k not in absent}
            )
            task = check_for(case, baseline, int(case.settings.batch_size), 1e-3)
            assert task is not None
            outcomes: Counter[str] = Counter()
            for seed in range(runs):
                found = runner.ask(case, task, seed_offset=seed)
                text = found.reason if isinstance(found, Failure) else found.text
                outcomes[text or "agreed"] += 1
            right &= outcomes["agreed"] == runs
            print(f"{case.id}: {dict(outcomes)}", flush=True)
    return right


def time_of_checks(data: Path | None) -> None:
    """Print what the checks of `make bench` take. For this, the machine must be idle."""
    with Runner(Request(data=data)) as runner:
        cases, began = (
            [c for c in runner.plan.cases if not runner.plan.skip_reason(c)],
            time.monotonic(),
        )
        checked = [runner.check(case, 1e-3, TimeLimits()) for case in cases]
        print(f"{sum(map(bool, checked))} checks: {time.monotonic() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TUNED))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--time", action="store_true", help="only time the checks of make bench")
    parser.add_argument("--data", type=Path, help="with --time")
    options = parser.parse_args()
    if options.time:
        time_of_checks(options.data)
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("augmented.py").write_text(AUGMENTED)
        met = [count(name, options.runs) for name in options.workloads]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
