"""One test for each case of the scenario. One round is one trial, in seconds per sample."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from trainsweep.result.journal import Trial
from trainsweep.result.records import FAILURES

_now = [0.0]


def replayed_clock() -> float:
    """Trials run in processes of their own, so pytest-benchmark reads their times from here."""
    return _now[0]


@pytest.mark.benchmark(timer=replayed_clock)
def test_training(benchmark: BenchmarkFixture, trials: list[Trial]) -> None:
    if not trials:
        pytest.skip("it belongs to another shard")
    last = trials[-1]
    if last.status in FAILURES:
        pytest.fail(f"{last.status}: {last.reason}", pytrace=False)
    if last.status != "ok":
        pytest.skip(f"{last.status}: {last.reason}")
    times = iter([trial.seconds_per_sample or 0.0 for trial in trials])

    def replay() -> None:
        _now[0] += next(times, 0.0)  # --benchmark-cprofile calls once more

    _now[0] = 0.0
    benchmark.group = last.case.partition("[")[0]
    benchmark.pedantic(replay, rounds=len(trials))
