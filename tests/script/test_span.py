"""Which stretch of a command is timed, on ticks with known times."""

import pytest

from trainsweep.hook.link import PHASES, Tick
from trainsweep.script.span import SpanRules, choose
from trainsweep.script.timing import counted

BATCH = 10


def ticks_of(*parts):
    """Each part is a tick's kind, the seconds since the last one, and the steps in them."""
    seconds = steps = 0
    for kind, more_seconds, more_steps in parts:
        seconds, steps = seconds + more_seconds, steps + more_steps
        yield Tick(kind, seconds, steps, BATCH * steps, BATCH * steps, 0, 0, 0, [0.0] * len(PHASES))


def first_span(parts, **plan):
    ticks, plan = list(ticks_of(*parts)), SpanRules(**{"min_time": 1, "patience": 10, **plan})
    spans = (choose(ticks[:count], plan, ended=False) for count in range(1, len(ticks) + 1))
    return next(filter(None, spans), None) or choose(ticks, plan, ended=True)


def seconds_per_step(span):
    return span.total("seconds") / span.total("steps")


STEPS = [("step", 0.2, 20)]
EPOCH = [("epoch", 0.5, 0), *STEPS * 4, ("last", 0.2, 20), ("spent", 0.1, 0), ("validation", 0, 0)]


def test_a_slow_start_is_left_out():
    span = first_span([("step", 9, 1), ("step", 3, 2), *STEPS * 20], between=False)
    assert (seconds_per_step(span), span.cycle) == (pytest.approx(0.01), None)


@pytest.mark.parametrize(("between", "seconds"), [(True, 1.6), (False, 1.1)])
def test_short_epochs_are_timed_whole_with_or_without_what_lies_between(between, seconds):
    span = first_span(EPOCH * 5, between=between, epoch_samples=100 * BATCH)
    assert (span.total("seconds"), span.total("steps")) == (pytest.approx(seconds), 100)


@pytest.mark.parametrize("phase", range(4))
def test_a_pause_counts_by_how_often_it_comes_wherever_the_window_begins(phase):
    cycle = [*STEPS * 3, ("pause", 0.5, 20)]
    span = first_span((cycle * 9)[phase:], between=False, min_time=2)
    assert (seconds_per_step(span), span.cycle) == (pytest.approx(1.1 / 80), "pause")


def test_a_pause_that_never_comes_again_is_reported_as_such():
    span = first_span([*STEPS * 5, ("pause", 1.2, 20), *STEPS * 100], between=False)
    assert (span.cycle, span.has_lone_pause) == (None, True)


def test_two_stalls_in_a_row_are_no_cycle():
    span = first_span([*STEPS * 5, *[("pause", 0.3, 1)] * 2, *STEPS * 100], between=False)
    assert seconds_per_step(span) == pytest.approx(0.01, rel=0.1)


def test_a_validation_between_steps_counts_only_if_the_baseline_counts_it():
    cycle = [*STEPS * 3, ("validation", 0.01, 1), ("resume", 0.39, 0)]
    assert seconds_per_step(first_span(cycle * 9, between=False)) == pytest.approx(0.01)
    assert seconds_per_step(first_span(cycle * 9, between=True)) == pytest.approx(1 / 61)


def test_a_case_waits_for_the_validations_that_its_baseline_had_and_not_for_its_epochs():
    cycle = [*STEPS * 30, ("validation", 0.01, 1), ("resume", 1, 0)]
    plan = {"between": True, "awaited": "resume", "timeout": 300, "epoch_samples": 10**9}
    span = first_span(cycle * 9, **plan)
    assert (span.cycle, span.total("steps")) == ("resume", 601)


@pytest.mark.parametrize("phase", [0, 9, 18])
def test_a_validation_after_every_fifth_epoch_counts_by_that(phase):
    epoch = [("step", 0.2, 20), ("last", 0.1, 10), ("spent", 0.001, 0)]
    cycle = [("epoch", 1, 0), *epoch, *[("epoch", 0.001, 0), *epoch] * 4, ("validation", 0.001, 0)]
    plan = {"between": True, "awaited": "resume", "epoch_samples": 30 * BATCH}
    span = first_span((cycle * 9)[phase:], **plan)
    assert (seconds_per_step(span), span.is_whole_epochs) == (pytest.approx(2.51 / 150), True)


def test_the_batches_that_workers_had_ready_are_left_out():
    plan = {"between": False, "queued_samples": 40 * BATCH, "worker_seconds": 0.1}
    parts = [("step", 1, 1), ("step", 0.3, 3), *[("step", 0.3, 6)] * 6, *[("step", 1, 4)] * 40]
    assert seconds_per_step(first_span(parts, **plan)) == pytest.approx(0.25)


def test_a_compilation_starts_the_window_again():
    ticks = list(ticks_of(*STEPS * 5, ("pause", 30, 1), *STEPS * 9))
    ticks[5:] = [tick._replace(graphs=2) for tick in ticks[5:]]
    span = choose(ticks, SpanRules(min_time=1, patience=10, between=False), ended=False)
    assert seconds_per_step(span) == pytest.approx(0.01)


def test_a_script_that_ends_at_once_gives_no_span():
    assert first_span([("step", 1, 1), ("last", 0.01, 4)], between=False) is None


def test_the_unit_is_what_can_be_counted():
    def unit(has_loader, **totals):
        ticks = [
            tick._replace(**{name: each * tick.steps for name, each in totals.items()})
            for tick in ticks_of(*STEPS * 20)
        ]
        span = choose(ticks, SpanRules(min_time=1, patience=10, between=False), ended=True)
        name, count = counted(span, has_loader=has_loader)
        return name, count / span.total("steps")

    assert unit(True, tokens=70) == ("sample", BATCH)
    assert unit(True, samples=0, rows=4, tokens=70) == ("sample", 4)  # after itertools.cycle
    assert unit(False, samples=0, tokens=70) == ("token", 70)
    assert unit(False, samples=0, rows=0) == ("step", 1)
