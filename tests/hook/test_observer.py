"""What the hook finds in loops of many shapes. One Python runs them all, each in a fork."""

import json
import subprocess
import sys

import pytest

from tests.support.commands import ENVIRONMENT
from trainsweep.hook.link import HookConfig, Link

LOOPS = """
import itertools, json, os, time, torch, torch._dynamo
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from trainsweep.hook import patches
from trainsweep.hook.link import PHASES

torch.set_num_threads(1)

def loader(size, batch=4, **options):
    return DataLoader(TensorDataset(torch.randn(size, 2)), batch, **options)

def step(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()

def parts():
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.01)

def validates_first_and_without_no_grad():
    (model, optimizer), train, check = parts(), loader(10), loader(40)
    for _ in range(2):
        model.eval()
        for (x,) in check: model(x)
        model.train()
        for (x,) in train: step(model, optimizer, x)

def scores_its_training_loader():
    (model, optimizer), train = parts(), loader(10)
    for _ in range(2):
        model.train()
        for (x,) in train: step(model, optimizer, x)
        model.eval()
        for (x,) in train:
            with torch.no_grad(): model(x)

def reads_the_mean_first():
    model, optimizer = parts()
    sum(x.mean() for (x,) in loader(400))
    for (x,) in loader(10): step(model, optimizer, x)

def accumulates():
    model, optimizer = parts()
    for number, (x,) in enumerate(loader(24)):
        model(x).sum().backward()
        if number % 3 == 2: optimizer.step()

def gan():
    (critic, first), (maker, second) = parts(), parts()
    for (x,) in loader(12):
        critic(x).sum().backward()
        critic(maker(x).detach().expand(-1, 2)).sum().backward()
        first.step()
        critic(maker(x).expand(-1, 2)).sum().backward()
        second.step()

def has_a_teacher():
    (model, optimizer), teacher = parts(), nn.Linear(2, 2).eval()
    for (x,) in loader(12):
        with torch.no_grad(): y = teacher(x)
        step(model, optimizer, y)

def zips_two_loaders():
    model, optimizer = parts()
    for (x,), (y,) in zip(loader(12), loader(6, 2)): step(model, optimizer, torch.cat([x, y]))

def uses_a_closure():
    model, optimizer = parts()
    for (x,) in loader(12): optimizer.step(lambda: model(x).sum().backward())

def by_hand_on_tokens():
    model = nn.Embedding(9, 2)
    for _ in range(3):
        tokens = torch.ones(5, 4, dtype=torch.long)
        (model(tokens) + model(tokens)).sum().backward()
        model.weight.data -= model.weight.grad

def by_autograd_grad():
    weight = torch.ones(2, requires_grad=True)
    for _ in range(3): torch.autograd.grad(weight.sum(), weight)

def time_major():
    model, optimizer = parts()
    data = DataLoader([torch.randn(7, 2)] * 10, 4, collate_fn=lambda s: torch.stack(s, 1))
    for x in data: step(model, optimizer, x)

def stream():
    class Stream(IterableDataset):
        def __iter__(self): return iter(torch.randn(10, 2))
    model, optimizer = parts()
    for x in DataLoader(Stream(), 4): step(model, optimizer, x)

def new_optimizer_each_epoch():
    model, kept = nn.Linear(2, 1), []
    for _ in range(2):
        kept.append(torch.optim.SGD(model.parameters(), 0.01))
        for (x,) in loader(12): step(model, kept[-1], x)

def two_loaders_on_one_line():
    model, optimizer = parts()
    train, check = [loader(8) for _ in range(2)]
    for (x,) in train: step(model, optimizer, x)
    with torch.no_grad():
        for (x,) in check: model(x)

def compiles_its_step():
    model, optimizer = parts()
    compiled = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
    for (x,) in loader(12):
        compiled(x).backward()
        optimizer.step()

def sleeps_in_each_phase():
    class Slow(nn.Linear):
        def forward(self, x): time.sleep(0.02); return super().forward(x)
        def __reduce__(self): time.sleep(0.3); return int, ()
    model = Slow(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    collate = lambda samples: time.sleep(0.04) or torch.stack(samples)
    for x in DataLoader([torch.ones(2)] * 5, collate_fn=collate): step(model, optimizer, x)
    model.eval()
    with torch.no_grad():
        for x in DataLoader([torch.ones(2)] * 10, collate_fn=collate): model(x)
    torch.save(model, os.devnull)

def goes_on_steadily():
    (model, optimizer), (critic, second) = parts(), parts()
    model.register_forward_hook(lambda *_: time.sleep(0.001))
    model.weight.register_hook(lambda _: time.sleep(0.001))
    optimizer.register_step_pre_hook(lambda *_: time.sleep(0.001))
    train = DataLoader([torch.ones(2)] * 40, collate_fn=lambda s: time.sleep(0.002) or s[0][None])
    check = loader(40)
    for epoch in range(3):
        for number, x in enumerate(train):
            step(model, optimizer, x)
            step(critic, second, x)
            if number % 20 == 9:
                with torch.no_grad():
                    for (x,) in check: model(x)

for name in NAMES:
    if not (pid := os.fork()):
        globals()[name]()
        seen = patches.observer
        loaders = [[r.batches, r.trains] for r in seen.loaders.records.values()]
        phases = dict(zip(PHASES, seen.phases.totals()))
        counts = [seen.steps, seen.samples, seen.tokens]
        print(json.dumps([name, counts, loaders, phases, patches._off]), flush=True)
        os._exit(0)
    assert not os.waitpid(pid, 0)[1], name
"""
# Steps, samples and tokens; then each loader's batches, and whether it is the training's.
EXPECTED = {
    "validates_first_and_without_no_grad": ([6, 20, 0], [[20, False], [6, True]]),
    "scores_its_training_loader": ([6, 20, 0], [[12, True]]),
    "reads_the_mean_first": ([3, 10, 0], [[100, False], [3, True]]),
    "accumulates": ([2, 24, 0], [[6, True]]),
    "gan": ([3, 12, 0], [[3, True]]),
    "has_a_teacher": ([3, 12, 0], [[3, True]]),
    "zips_two_loaders": ([3, 18, 0], [[3, True], [3, True]]),
    "uses_a_closure": ([3, 12, 0], [[3, True]]),
    "by_hand_on_tokens": ([3, 0, 60], []),
    "by_autograd_grad": ([3, 0, 0], []),
    "time_major": ([3, 10, 0], [[3, True]]),
    "stream": ([3, 10, 0], [[3, True]]),
    "new_optimizer_each_epoch": ([6, 24, 0], [[6, True]]),
    "two_loaders_on_one_line": ([2, 8, 0], [[2, True], [2, False]]),
    "compiles_its_step": ([3, 12, 0], [[3, True]]),
    "goes_on_steadily": ([120, 120, 0], [[120, True], [60, False]]),
    "sleeps_in_each_phase": ([5, 5, 0], [[5, True], [10, False]]),
}


def observe(folder, purpose):
    (folder / "loops.py").write_text(LOOPS.replace("NAMES", repr(list(EXPECTED))))
    link = Link.create(folder / "link", HookConfig(purpose))
    environment = link.environment(ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""})
    command = [sys.executable, "loops.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    link.close()
    assert done.returncode == 0, done.stderr
    return {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("loops"), "train")


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("loops"), "watch")


@pytest.mark.parametrize("name", EXPECTED)
def test_the_short_cuts_of_watch_lose_no_step_and_no_batch(watched, name):
    counts, loaders, _, failed = watched[name]
    assert (counts[0], loaders, failed) == (EXPECTED[name][0][0], EXPECTED[name][1], False)


def test_the_short_cuts_are_taken_and_keep_each_phase(watched, found):
    assert watched["goes_on_steadily"][0][1] < found["goes_on_steadily"][0][1] / 2
    phases = watched["goes_on_steadily"][2]
    slept = {"data": 0.24, "forward": 0.12, "backward": 0.12, "update": 0.12, "validation": 0.06}
    assert all(phases[name] >= seconds for name, seconds in slept.items()), phases


@pytest.mark.parametrize("name", EXPECTED)
def test_steps_samples_and_the_training_loader_are_found(found, name):
    counts, loaders, _, failed = found[name]
    assert (counts, loaders, failed) == (*EXPECTED[name], False)


def test_each_sleep_falls_in_its_own_phase(found):
    phases = found["sleeps_in_each_phase"][2]
    slept = {"data": 0.2, "forward": 0.1, "validation": 0.6, "checkpoint": 0.3}
    assert all(phases[name] >= seconds for name, seconds in slept.items()), phases
