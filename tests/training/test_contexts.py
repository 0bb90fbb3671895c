"""Each rank opens a context on its own GPU alone."""

import sys

import pytest
import torch

from tests.support.commands import spawn

SCRIPT = """
import os, sys, torch
from trainsweep import Settings, Trainer, Workload

def report(*_):
    gpus = [gpu for gpu in (0, 1) if torch._C._cuda_hasPrimaryContext(gpu)]
    os.write(1, f"{os.environ.get('RANK', 'launcher')} {gpus}\\n".encode())
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
        os._exit(0)

def workload():
    return Workload(model=torch.nn.Linear(1, 1), dataset=torch.rand(8, 1), optimizer=report,
                    loss=lambda model, batch: model(batch).mean(),
                    baseline=Settings(batch_size=4, parallel="ddp"))

if __name__ == "__main__":
    from trainsweep.process.jobs import Job, Ranks
    from trainsweep.process.ranks import launch
    from trainsweep.trial.setup import loop_for, with_baseline
    from trainsweep.plan.workloads import WorkloadRef

    job = Job(task=None, workload=WorkloadRef(os.path.abspath(__file__)))
    if "RANK" not in os.environ:
        with_baseline(job)
        launch(Ranks(each_node=2), [sys.executable, *sys.argv])
        report()
    elif sys.argv[1] == "Trainer":
        Trainer(workload())
    else:
        loop_for(with_baseline(job))
"""


@pytest.mark.cuda
@pytest.mark.parametrize("entry", ["Trainer", "job"])
def test_a_rank_opens_its_own_gpu_alone_and_the_launcher_none(tmp_path, entry):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = spawn("script.py", entry, cwd=tmp_path, command=[sys.executable])
    assert sorted(done.stdout.splitlines()) == ["0 [0]", "1 [1]", "launcher []"], done.stderr
