"""The clock against a simulated loader, on simulated time, where the true epoch is known."""

import heapq
from types import SimpleNamespace

import pytest
import torch

from trainsweep import Settings
from trainsweep.process.tasks import TimeTrial
from trainsweep.training.group import Group
from trainsweep.training.order import Order, Pass
from trainsweep.trial import clock
from trainsweep.trial.sampling import time_epochs


class SimulatedLoop:
    """Workers take `start` seconds to start and `load` a sample; a step takes `step` seconds."""

    def __init__(
        self, size, workers, *, load, step, start=0.5, accumulation=1, known=True, shuffled=True
    ):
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
            device=torch.device("cpu"),
            epoch_samples=size if known else None,
            batch_size=32,
            dataset=None,
            is_shuffled=shuffled,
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
                cost = load(span[0]) if callable(load) else load
                ready = max(heapq.heappop(free), self.now) + cost * (span[1] - span[0])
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
        self.now += self.costs[1](self.samples // 32) if callable(self.costs[1]) else self.costs[1]
        self.samples += count


def clock_for(monkeypatch, loop):
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: loop.now))
    monkeypatch.setattr(clock, "is_stream", lambda _: loop.source.epoch_samples is None)
    channel = SimpleNamespace(leads=True, send=lambda *args, **fields: None)

    def memory_bytes():
        loop.now += 0.3
        return 2**20

    tree = SimpleNamespace(cpu_seconds=lambda: 3 * loop.now, memory_bytes=memory_bytes)
    return clock.Clock(loop, channel, tree, lambda loss: None)


def timed(monkeypatch, loop):
    return clock_for(monkeypatch, loop).time(7, 0.0, 2, windows=4, repeat=True)


def sampled(monkeypatch, loop, saving=0.0, **task):
    time = clock_for(monkeypatch, loop).time
    return time_epochs(time, TimeTrial(0, 0.3, 2, **task), Group(), saving)


def whole_epoch(loop):
    began = loop.now
    for batch in loop.batches(Pass(0)):
        loop.step(batch)
    return loop.now - began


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
    assert set(loop.waits) == {0, loop.samples}  # and never in between


def test_short_epochs_are_run_whole_until_min_time(monkeypatch):
    loop = SimulatedLoop(1000, 4, load=0.001, step=0.001)
    timing = timed(monkeypatch, loop)
    assert (timing.total("samples"), timing.epoch_share, loop.epochs) == (3000, 1, [7, 8, 9])
    assert timing.total("seconds") == pytest.approx(loop.now - 0.3)  # without the memory's reading


def test_an_epoch_under_5_seconds_is_finished(monkeypatch):
    loop = SimulatedLoop(16_000, 4, load=0.001, step=0.001)
    assert (timed(monkeypatch, loop).epoch_share, loop.samples) == (1, 16_000)


def test_a_stream_of_unknown_length_gives_its_steady_rate(monkeypatch):
    timing = timed(monkeypatch, SimulatedLoop(10**6, 4, load=0.005, step=0.001, known=False))
    assert timing.total("samples") / timing.total("seconds") == pytest.approx(800)
    assert timing.epoch_share is None


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("size", [8_000, 200_000])
@pytest.mark.parametrize(
    "shape",
    [
        lambda at: 1 + 9 * at,
        lambda at: 10 - 9 * at,
        lambda at: 1 + 20 * at**2,
        lambda at: 1 + 5 * (at > 0.7),
    ],
    ids=["rises", "falls", "square", "step"],
)
def test_a_cost_that_changes_along_the_epoch_is_timed_as_the_whole_epoch(
    monkeypatch, shape, size, workers
):
    def loop():
        costs = {"load": lambda index: 0.001 * shape(index / size), "step": 0.001}
        return SimulatedLoop(size, workers, shuffled=False, **costs)

    found = sampled(monkeypatch, loop())
    assert found.timing.total("seconds") == pytest.approx(whole_epoch(loop()), rel=0.1)


def caching(size, workers=0):
    read = set()

    def load(index):
        cost = 0.0001 if index in read and not workers else 0.01
        read.add(index)
        return cost

    return SimulatedLoop(size, workers, load=load, step=0.001, start=0)


@pytest.mark.parametrize("size", [96, 320, 3200])
def test_data_that_caches_is_ranked_by_its_later_epochs(monkeypatch, size):
    found = sampled(monkeypatch, caching(size), saving=0.01)
    assert found.timing.seconds_per_sample == pytest.approx(0.0001 + 0.001 / 32)
    assert found.first_epoch_seconds_per_sample == pytest.approx(0.01, rel=0.01)


def test_workers_that_lose_their_cache_have_no_first_epoch_apart(monkeypatch):
    found = sampled(monkeypatch, caching(3200, workers=2), saving=0.01)
    assert found.timing.seconds_per_sample == pytest.approx(0.005, rel=0.01)
    assert found.first_epoch_seconds_per_sample is None


def test_a_first_epoch_too_long_to_run_is_named_as_such(monkeypatch):
    (note,) = sampled(monkeypatch, caching(100_000), saving=0.01).notes
    assert "this figure is the first epoch's" in note


def test_whole_epochs_see_a_pause_that_no_window_does(monkeypatch):
    def loop():
        return SimulatedLoop(
            28_800, 0, load=0, step=lambda n: 0.01 + 10 * (n % 300 == 299), start=0
        )

    assert sampled(monkeypatch, loop()).timing.epoch_share < 0.3
    timing = sampled(monkeypatch, loop(), whole_epochs=True).timing
    assert (timing.total("seconds"), timing.epoch_share) == (pytest.approx(39), 1)


def test_windows_that_disagree_are_added_to_and_not_thrown_away(monkeypatch):
    loop = SimulatedLoop(200_000, 0, load=0, step=lambda n: 0.01 + (n == 70), start=0)
    timing = sampled(monkeypatch, loop).timing
    assert loop.epochs == [0]
    assert timing.clocked_seconds == pytest.approx(loop.now)
    assert 8 < loop.now < 9
