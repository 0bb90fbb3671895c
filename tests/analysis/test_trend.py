import math
import random

import pytest

from trainsweep.analysis.trend import Trend
from trainsweep.report.trend import trend_sentences


def run(
    step_seconds=lambda t: 0.01, megabytes=lambda t: 500, seconds=60, seed=0, pause=lambda t: 0
):
    trend, rng = Trend(), random.Random(seed)
    now, steps, phases = 0.0, 0, {"forward": 0.0, "other": 0.0, "validation": 0.0}
    while now < seconds:
        own, beside = 20 * step_seconds(now) * rng.lognormvariate(0, 0.1), pause(now)
        added = {"forward": 0.1, "other": own - 0.1, "validation": beside}
        now, steps = now + own + beside, steps + 20
        phases = {name: phases[name] + added[name] for name in phases}
        trend.add_steps(now, steps, phases)
        trend.add_memory(now, {"main": int(megabytes(now) * 2**20), "GPU": None})
    return trend.findings()


@pytest.mark.parametrize("seconds", [6, 60, 20_000])
def test_a_rate_that_halves_is_named_with_its_phase(seconds):
    found = run(lambda t: 0.01 * (1 + t / seconds), seconds=seconds)
    slow = found["slowdown"]
    assert slow["last_step_seconds"] / slow["first_step_seconds"] == pytest.approx(1.7, rel=0.15)
    assert (slow["phase"], found["memory_growth"]) == ("other", [])
    assert "profile --after" in trend_sentences(found, ["python", "a.py"])["slowdown"]


def test_a_slowdown_that_comes_early_and_levels_off_is_named():
    assert run(lambda t: 0.01 if t < 12 else 0.02)["slowdown"]["phase"] == "other"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"step_seconds": lambda t: 0.2 if 55 < t < 56 else 0.01},
        {"step_seconds": lambda t: 0.05 if t < 10 else 0.01},
        {"pause": lambda t: 0.5 * (t > 30)},
        {"megabytes": lambda t: 500 + 900 * (1 - math.exp(-t / 4))},
        {"megabytes": lambda t: 500 + 300 * (t > 45)},
        {"megabytes": lambda t: 500 + 300 * (t % 5)},
        {"megabytes": lambda t: 580 + 60 * (t > 10) + 40 * (t > 28) + 40 * (t > 46)},
    ],
)
def test_noise_stalls_warm_up_validation_and_a_full_cache_are_no_trend(shape, seed):
    assert trend_sentences(run(seed=seed, **shape)) == {}


def test_memory_that_grows_is_named_although_the_rate_holds():
    found = run(megabytes=lambda t: 500 + 2 * t)
    (growth,) = found["memory_growth"]
    assert (growth["kind"], found["slowdown"]) == ("main", None)
    assert growth["bytes_per_second"] == pytest.approx(2 * 2**20, rel=0.05)
