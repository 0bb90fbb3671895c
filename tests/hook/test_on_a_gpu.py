"""A program's own CUDA graphs, and its forked children."""

import pytest

from tests.support.hooked import under_hook

pytestmark = pytest.mark.cuda

LOOPS = """
import gc, sys, torch, torch._dynamo
from torch.utils.data import DataLoader

def parts():
    model = torch.nn.Linear(2, 1).cuda()
    return model, torch.optim.SGD(model.parameters(), 0.01, fused=True), torch.ones(4, 2).cuda()

def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): function()
    return graph.replay

def warm_up(function, stream):
    with torch.cuda.stream(stream):
        for _ in range(3): function()
    torch.cuda.synchronize()

def graphed(shape):
    model, optimizer, x = parts()
    scaler = torch.amp.GradScaler(enabled=shape == "scaled", init_scale=1.0)
    def backward(): scaler.scale(model(x).sum()).backward()
    def update():
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
    def step(): backward(), update()
    warm_up(step, torch.cuda.current_stream() if shape == "main_stream" else torch.cuda.Stream())
    if shape == "eager_update": turn = [captured(backward), update]
    elif shape == "accumulates": turn = [captured(backward), captured(update)]
    elif shape == "two_steps": turn = [captured(lambda: (step(), step()))]
    else: turn = [captured(step)]
    with torch.no_grad(): score = captured(lambda: model.eval()(x))
    model.train()
    for number, batch in enumerate(DataLoader(torch.ones(40, 2), 4)):
        x.copy_(batch * (torch.inf if shape == "scaled" and number < 3 else 1))
        for run in turn[: 1 if shape == "accumulates" and number % 2 == 0 else 2]: run()
    for batch in DataLoader(torch.ones(8, 2), 4): score()
    seen = patches.observer
    seen.callback.now_and_then()
    return seen.steps, seen.samples, [record.trains for record in seen.loaders.records.values()]

def forks():
    model, optimizer, x = parts()
    for _ in range(4):
        model(x).sum().backward()
        optimizer.step()
    cycle = [iter(DataLoader(range(9)))]
    cycle.append(cycle)
    gc.disable()
    del cycle
    kept = iter(DataLoader(range(9)))
    patches.observer.ticks.add(patches.observer.stamp("step"))
    if not (pid := os.fork()):
        gc.collect()
        sys.exit(0)
    return os.waitpid(pid, 0)[1]
"""
# Steps, and the passes in each.
SHAPES = {
    "whole": (10, 1),
    "scaled": (10, 1),
    "eager_update": (10, 1),
    "accumulates": (5, 2),
    "two_steps": (20, 1),
    "main_stream": (13, 1),
}


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    calls = [f"graphed({shape!r})" for shape in SHAPES]
    return under_hook(tmp_path_factory.mktemp("timed"), "time", LOOPS, [*calls, "forks()"])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_replay_counts_for_what_was_captured(timed, shape):
    found, (steps, passes) = timed[f"graphed({shape!r})"], SHAPES[shape]
    assert found["value"] == [steps, 40, [True, False]]
    settings = found["settled"]["settings"]
    assert (settings["batch_size"], settings["accumulation_steps"]) == (4, passes)
    assert found["finished"]["counts"] == {}


def test_the_check_follows_replays_and_their_skips(tmp_path):
    (found,) = under_hook(tmp_path, "check", LOOPS, ["graphed('scaled')"]).values()
    first, second, third = found["finished"]["losses"]
    assert (first > second > third, len(found["finished"]["skipped"])) == (True, 3)


def test_a_forked_child_collects_and_exits_without_touching_cuda(timed):
    assert timed["forks()"]["value"] == 0
