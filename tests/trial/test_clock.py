"""The clock against a simulated loader, on simulated time, where the true epoch is known."""

import heapq
from types import SimpleNamespace

import pytest
import torch

from trainsweep import Settings
from trainsweep.training.group import Group
from trainsweep.training.order import Order, Pass
from trainsweep.trial import clock


class SimulatedLoop:
    """Workers take `start` seconds to start and `load` a sample; a step takes `step` seconds."""

    def __init__(self, size, workers, *, load, step, start=0.5, accumulation=1, known=True):
        self.now, self.samples, self.epochs = 0.0, 0, []
        self.costs = load, step, start
        self.settings = Settings(
            batch_size=32, num_workers=workers, accumulation_steps=accumulation
        )
        self.order = Order(
            size=size,
            batch_size=32,
            accumulation=accumulation,
            shuffle=False,
            drop_last=False,
            seed=0,
        )
        self.feed = SimpleNamespace(depth=2 * workers, wait_seconds=0.0)
        self.source = SimpleNamespace(
            device=torch.device("cpu"), epoch_samples=size if known else None
        )
        self.waits, self.group = [], Group()
        self.pacer = SimpleNamespace(wait=lambda: self.waits.append(self.samples))

    def batches(self, plan):
        self.epochs.append(plan.epoch)
        load, _, start = self.costs
        spans, queue = self.order.spans(plan), []
        free = [self.now + start] * max(self.settings.num_workers, 1)

        def request():
            if span := next(spans, None):
                ready = max(heapq.heappop(free), self.now) + load * (span[1] - span[0])
                heapq.heappush(free, ready)
                queue.append((ready, span[1] - span[0]))

        for _ in range(self.feed.depth):
            request()
        while request() or queue:
            ready, count = queue.pop(0)
            self.feed.wait_seconds += max(ready - self.now, 0)
            self.now = max(self.now, ready)
            yield count

    def step(self, count, keep_loss=True):
        self.now += self.costs[1]
        self.samples += count


def timed(monkeypatch, loop, min_time=2):
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: loop.now))
    channel = SimpleNamespace(leads=True, send=lambda *args, **fields: None)
    tree = SimpleNamespace(cpu_seconds=lambda: 3 * loop.now)
    return clock.Clock(loop, channel, tree, lambda loss: None).time(7, 0.0, min_time)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("workers", [0, 2, 14])
@pytest.mark.parametrize(("load", "step"), [(0.005, 0.001), (0.0001, 0.02), (0.002, 0.03)])
def test_a_window_gives_the_whole_epochs_time(monkeypatch, workers, load, step, accumulation):
    costs = {"load": load, "step": step, "accumulation": accumulation}
    truth = SimulatedLoop(50_000, workers, **costs)
    for batch in truth.batches(Pass(0)):
        truth.step(batch)
    loop = SimulatedLoop(50_000, workers, **costs)
    timing = timed(monkeypatch, loop)
    assert timing.total("samples") == pytest.approx(50_000)
    assert timing.total("seconds") == pytest.approx(truth.now, rel=0.005)
    assert timing.total("wait_seconds") == pytest.approx(truth.feed.wait_seconds, rel=0.01)
    assert timing.total("cpu_seconds") == pytest.approx(3 * timing.total("seconds"))
    assert timing.epoch_share == loop.samples / 50_000 < 0.3
    assert timing.epoch_start_seconds > 0.45
    assert loop.waits == [0, loop.samples]  # and never in between


def test_short_epochs_are_run_whole_until_min_time(monkeypatch):
    loop = SimulatedLoop(1000, 4, load=0.001, step=0.001)
    timing = timed(monkeypatch, loop)
    assert (timing.total("samples"), timing.epoch_share, loop.epochs) == (3000, 1, [7, 8, 9])
    assert timing.total("seconds") == pytest.approx(loop.now)


def test_an_epoch_under_5_seconds_is_finished(monkeypatch):
    loop = SimulatedLoop(16_000, 4, load=0.001, step=0.001)
    assert (timed(monkeypatch, loop).epoch_share, loop.samples) == (1, 16_000)


def test_a_stream_of_unknown_length_gives_its_steady_rate(monkeypatch):
    timing = timed(monkeypatch, SimulatedLoop(10**6, 4, load=0.005, step=0.001, known=False))
    assert timing.total("samples") / timing.total("seconds") == pytest.approx(800)
    assert timing.epoch_share is None
