"""Loader workers: data that is on the GPU, and workers from a fork server."""

import json
import multiprocessing
import sys

import pytest
import torch
from torch.utils.data import StackDataset, TensorDataset, default_collate

from tests.support.commands import leftovers, spawn
from tests.support.workloads import classify, images, train
from trainsweep.errors import Unsupported


def collate_on_gpu(samples):
    return [column.cuda() for column in default_collate(samples)]


def on_gpu(kind):
    pixels, labels = torch.rand(32, 3, 6, 6).cuda(), torch.zeros(32).long()
    return {
        "tensors": {"dataset": TensorDataset(pixels, labels.cuda())},
        "nested": {"dataset": StackDataset(pixels.cpu(), labels, StackDataset(extra=pixels))},
        "collate": {"collate": collate_on_gpu},
    }[kind]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["tensors", "nested", "collate"])
@pytest.mark.parametrize("settings", [{"num_workers": 1}, {"pin_memory": True}], ids=str)
def test_data_on_the_gpu_is_refused_with_the_remedy(kind, settings):
    with pytest.raises(Unsupported, match=r"^The data set or collate uses the GPU.*on the CPU"):
        train(images(**on_gpu(kind)), "cuda", **settings)


@pytest.mark.cuda
def test_a_validation_set_on_the_gpu_is_read_without_workers():
    def score(model, batches):
        return sum(classify(model, batch) for batch in batches)

    validation = on_gpu("tensors")["dataset"]
    scores = [
        train(images(validation=validation, score=score), "cuda", num_workers=n)[0].validate()
        for n in (0, 1)
    ]
    assert scores[0] == pytest.approx(scores[1])


SCRIPT = """
import json, multiprocessing, os, signal, sys, time
AT_START = [name for name in ("torch", "scipy.special", "wave") if name in sys.modules]
import scipy.special, torch
from trainsweep import Settings, Trainer, Workload
from trainsweep.sensors.processes import ProcessTree

class Data:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        end = time.process_time() + 0.25
        while time.process_time() < end:
            pass
        return torch.tensor([float(len(AT_START))])

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["wave"])
    workload = Workload(
        model=torch.nn.Linear(1, 1), dataset=Data(), validation=Data(),
        loss=lambda model, batch: model(batch).mean(), optimizer=torch.optim.SGD,
        score=lambda model, batches: min(batches),
    )
    trainer = Trainer(workload, Settings(num_workers=1), device="cpu")
    found = [trainer.validate()]
    tree = ProcessTree(os.getpid())
    before = tree.cpu_seconds()
    found += [batch.item() for batch in trainer.batches()]
    print(json.dumps([found, tree.cpu_seconds() - before]), flush=True)
    batches = trainer.batches()
    next(batches)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_fork_servers_workers_import_nothing_heavy_count_as_load_and_end_with_us(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = spawn("script.py", cwd=tmp_path, command=[sys.executable])
    assert done.stdout, done.stderr
    preloaded, cpu_seconds = json.loads(done.stdout)
    assert (preloaded, cpu_seconds > 0.45) == ([3, 3, 3], True)
    assert not leftovers(tmp_path)


def test_a_trainer_that_is_dropped_ends_its_workers_at_once():
    train(images(), epochs=1)  # torch keeps the frames of some first calls
    others = set(multiprocessing.active_children())
    trainer, _ = train(images(), num_workers=1, persistent_workers=True)
    assert len(set(multiprocessing.active_children()) - others) == 1
    del trainer
    assert set(multiprocessing.active_children()) <= others
