"""Check distributed timing, and the cost of very large grids. Run on an idle machine.

    python scripts/check_scale.py ddp      against a plain torchrun script; median of pairs
    python scripts/check_scale.py grid     planning and merging 10,000 trials

Exits 1 on a miss.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from trainsweep.plan.cases import expand
from trainsweep.result.build import build_result
from trainsweep.result.header import Shard
from trainsweep.result.journal import Journal
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner

PAIRS = 15  # the median of five can stray by more than the 5% that is being checked
TRAINING = """
import os, time, torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def network(): return nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
def samples(): return TensorDataset(torch.randn(65536, 256), torch.randint(10, (65536,)))
def loss(model, batch): return nn.functional.cross_entropy(model(batch[0]), batch[1])

def workload():
    from trainsweep import Settings, Workload
    return Workload(model=network(), dataset=samples(), loss=loss, optimizer=torch.optim.Adam,
                    baseline=Settings(batch_size=512))

if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    model, data = nn.parallel.DistributedDataParallel(network().to(device)), samples()
    optimizer, sampler = torch.optim.Adam(model.parameters()), DistributedSampler(data)
    times = []
    for epoch in range(4):
        sampler.set_epoch(epoch)
        times.append(time.perf_counter())
        for batch in DataLoader(data, 256, sampler=sampler):
            optimizer.zero_grad()
            last = loss(model, [part.to(device) for part in batch])
            last.backward()
            optimizer.step()
        last.item()
    if distributed.get_rank() == 0:
        print(3 * len(data) / (time.perf_counter() - times[1]))
    distributed.destroy_process_group()
"""


def ddp(folder: Path) -> bool:
    (folder / "s.toml").write_text('workload = "w.py"\n[baseline]\nparallel = "ddp"\ndevices = 2')
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    ratios = []
    with Runner(Request(scenario=str(folder / "s.toml"))) as runner:
        for number in range(PAIRS):
            plain = subprocess.check_output(
                [*torchrun, "--nproc-per-node=2", str(folder / "w.py")], stderr=subprocess.DEVNULL
            )
            trial = runner.trial(runner.plan.cases[0], number)
            if trial.seconds_per_sample is None:
                sys.exit(f"{trial.status}: {trial.reason}")
            ratios.append(1 / trial.seconds_per_sample / float(plain))
    print(f"trainsweep / plain: {median(ratios):.3f} (from {min(ratios):.3f} to {max(ratios):.3f})")
    return 0.95 <= median(ratios) <= 1.05


def grid(folder: Path) -> bool:
    """One real trial stands in for all 10,000, so that the files have their real size."""
    sizes = list(range(1, 2501))
    (folder / "s.toml").write_text(f'workload = "w.py"\nrepeats = 4\n[grid]\nbatch_size = {sizes}')
    with Runner(Request(scenario=str(folder / "s.toml"))) as runner:
        real = runner.trial(runner.plan.cases[0], 0)
        began = time.perf_counter()
        facts = {ref.name: target.facts for ref, target in runner.plan.targets.items()}
        header = runner.plan.header(expand(runner.plan.scenario, facts))
        planning = time.perf_counter() - began
    for index in range(10):
        own = header.cases[index::10]
        shard = Shard(index + 1, 10, header.cases)
        trials = [replace(real, case=case.name, number=n) for case in own for n in range(4)]
        journal = Journal(folder, replace(header, cases=own, shard=shard), trials)
        (folder / f"{index}.json").write_text(json.dumps(build_result(journal), indent=1))
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "trainsweep", "merge", folder, "--out", folder / "whole"], check=True
    )
    merging = time.perf_counter() - began
    print(f"planning {planning:.1f} s, merging {merging:.1f} s; target 10 s in all")
    return planning + merging <= 10


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=["ddp", "grid"])
    check = {"ddp": ddp, "grid": grid}[parser.parse_args().check]
    with tempfile.TemporaryDirectory() as name:
        Path(name, "w.py").write_text(TRAINING)
        sys.exit(not check(Path(name)))


if __name__ == "__main__":
    main()
