"""Which cases a run with a budget measures again."""

import pytest

from trainsweep import Settings
from trainsweep.plan.cases import Case
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.result.journal import Trial
from trainsweep.run import budget
from trainsweep.run.request import Request, resolve_scenario


def case(workers):
    cell = {"num_workers": workers} if workers else {}
    return Case(WorkloadRef("net.py"), Settings(num_workers=workers), cell)


def trials(*times):
    return [
        Trial(case="", number=n, status="ok", seconds_per_sample=time, wall_seconds=10)
        for n, time in enumerate(times)
    ]


def chosen(seconds_left, *times):
    cases = [case(workers) for workers in range(len(times))]
    done = {c.id: trials(*own) for c, own in zip(cases, times, strict=True)}
    return [c.settings.num_workers for c in budget.next_pass(cases, done, seconds_left)]


@pytest.mark.parametrize(
    ("times", "far"),
    [((28,), True), ((4,), False), ((4, 4), True), ((4, 1.5), False), ((0.01, 0.01), False)],
)
def test_a_case_is_far_slower_only_beyond_doubt(times, far):
    assert budget.is_far_slower(case(1), trials(*times), trials(1, 1.1)) is far


def test_a_larger_model_is_not_cut_short_for_being_slower_than_the_baseline():
    wide = Case(WorkloadRef("net.py"), Settings(args={"width": 8}), {"args.width": 8})
    assert not budget.is_far_slower(wide, trials(28), trials(1))


def test_every_case_gets_two_trials_however_late_it_is():
    assert chosen(-100, [1], [0.5], [0.2]) == [0, 1, 2]


def test_later_trials_go_to_the_open_ranks_and_their_baseline():
    steady, close = [1, 1.01, 1.02], [0.2, 0.21, 0.22]
    assert chosen(100, steady, [0.5, 0.51, 0.52], close, close) == [0, 2, 3]
    assert chosen(30, steady, [0.5, 0.51, 0.52], close, close) == []


def test_the_third_trial_goes_to_all_if_it_fits_and_else_to_the_open_ranks():
    times = [1, 1.01], [0.5, 0.505], [0.2, 0.21], [0.2, 0.21]
    assert (chosen(50, *times), chosen(35, *times)) == ([0, 1, 2, 3], [0, 2, 3])


def test_explicit_repeats_and_other_workloads_have_no_budget():
    assert resolve_scenario(Request(), "cpu").budget
    assert resolve_scenario(Request(repeats=5), "cpu").budget is None
    assert resolve_scenario(Request(scenario="resnet18"), "cpu").budget is None
    assert resolve_scenario(Request(scenario="models/resnet18.py"), "cpu").budget is None
