"""Which cases a run with a budget measures, in which order, and which it leaves out."""

import math
from collections import Counter

import pytest

from scripts.check_budget import play
from trainsweep import Settings
from trainsweep.plan.cases import Case
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.result.journal import Trial
from trainsweep.run import progress
from trainsweep.run.budget import Schedule, expected_seconds
from trainsweep.run.request import Request, resolve_scenario

TUNED = {"data_on": "device", "fused_optimizer": True}
SETTINGS = {
    "baseline": {},
    "workers": {"num_workers": 2},
    "batch": {"batch_size": 8},
    "tuned": TUNED,
    "bf16": {**TUNED, "amp": "bf16"},
    "compiled": {**TUNED, "channels_last": True, "compile": True},
    "wide": {"args": {"width": 8}},
    "wide_tuned": {**TUNED, "args": {"width": 8}},
}
CASES = {name: Case(WorkloadRef("net.py"), Settings(**own)) for name, own in SETTINGS.items()}
NAMES = {case.id: name for name, case in CASES.items()}


def run(budget, noise=0.0, most=10, **gains):
    """The cases in the order of their trials, which take a second each, and those left out."""
    gains = {"baseline": 1, **gains}

    def measure(case, number):
        return (1 + noise * (-1) ** number) / gains[NAMES[case.id]], 1.0

    journal = play([CASES[name] for name in gains], measure, budget, most)
    order = [NAMES[trial.case] for trial in journal if trial.status == "ok"]
    return order, {NAMES[trial.case]: trial.reason for trial in journal if trial.status != "ok"}


def test_the_baseline_and_the_likely_best_go_first_and_compiling_last():
    order, _ = run(100, workers=1, compiled=3, bf16=2.5, tuned=2)
    assert order[:5] == ["baseline", "tuned", "bf16", "workers", "compiled"]
    assert order[5:10] == ["baseline", "compiled", "bf16", "tuned", "workers"]


@pytest.mark.parametrize("budget", range(11, 40, 2))
@pytest.mark.parametrize("noise", [0, 0.1])
def test_each_case_has_five_trials_or_is_left_out_and_the_budget_holds(budget, noise):
    order, left_out = run(budget, noise, workers=1.05, batch=1.5, tuned=2, bf16=0.9)
    counts = Counter(order)
    assert len(order) <= budget
    assert {"baseline", "tuned"}.isdisjoint(left_out)
    for name in ("baseline", "workers", "batch", "tuned", "bf16"):
        assert (counts[name] >= 5) != (name in left_out)


def test_a_gain_is_kept_before_a_case_that_was_tried_earlier():
    order, left_out = run(19, bf16=0.9, tuned=2, batch=1.5)
    assert Counter(order) == {"baseline": 5, "tuned": 5, "batch": 5, "bf16": 1}
    assert left_out == {
        "bf16": "The budget had no time for 5 trials of it. One trial gave about 0.90×, too few"
        " to rank it."
    }


def test_the_baseline_and_the_best_get_two_trials_however_late_it_is():
    order, left_out = run(0.1, workers=1, tuned=2)
    assert (order, list(left_out)) == (["baseline", "tuned"] * 2, ["workers"])


@pytest.mark.parametrize(("gain", "trials"), [(0.05, 1), (0.3, 5)])
def test_only_a_far_slower_case_is_given_up_with_time_to_spare(gain, trials):
    order, left_out = run(100, tuned=2, bf16=gain)
    assert order.count("bf16") == trials
    assert ("far slower" in left_out.get("bf16", "")) == (trials == 1)


def test_a_larger_model_is_held_against_its_own_baseline():
    order, left_out = run(100, wide=0.01, wide_tuned=0.02)
    assert (Counter(order), left_out) == ({"baseline": 5, "wide": 5, "wide_tuned": 5}, {})


def test_later_trials_go_to_the_open_cases_and_their_baseline():
    order, _ = run(100, 0.08, workers=1.02, batch=3, tuned=2)
    assert Counter(order) == {"baseline": 10, "workers": 10, "batch": 5, "tuned": 5}
    order, _ = run(100, 0.08, compiled=2.02, batch=3, tuned=2)
    assert Counter(order) == {"baseline": 10, "compiled": 10, "batch": 5, "tuned": 10}


def test_a_case_whose_own_trials_agree_by_luck_does_not_stop():
    def measure(case, number):
        return 1 + (0.15 * (-1) ** number if NAMES[case.id] == "batch" else 0), 1.0

    journal = play([CASES[name] for name in ("baseline", "workers", "batch")], measure, 100)
    assert sum(NAMES[trial.case] == "workers" for trial in journal) == 10


def test_fewer_repeats_than_five_are_enough_where_the_scenario_says_so():
    order, left_out = run(100, 0.1, most=2, workers=1, tuned=2)
    assert (Counter(order), left_out) == ({"baseline": 2, "workers": 2, "tuned": 2}, {})


def ok(wall, **readings):
    return Trial(
        case="", number=0, status="ok", seconds_per_sample=1, wall_seconds=wall, readings=readings
    )


def test_a_trial_may_not_take_the_time_of_the_cases_before_it():
    cases = [CASES[name] for name in ("baseline", "tuned", "compiled")]
    trials = {cases[0].id: [ok(10)], cases[1].id: [ok(10)], cases[2].id: []}
    step = Schedule(cases, {cases[0].workload: cases[0]}, trials, 10).next_step(200)
    assert step.case == cases[2]
    assert 10 < step.seconds <= 200 - 3 * 4 * 10 < math.inf


def test_what_a_first_trial_pays_once_is_not_expected_again():
    first = ok(60, setup_seconds=1, timed_seconds=2, compile_seconds=40)
    assert expected_seconds([first]) == pytest.approx(3.4)
    assert expected_seconds([first, ok(4), ok(30)]) == 4


def test_the_time_left_is_never_more_than_the_budgets(monkeypatch, capsys):
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.TimedProgress(end=1090) as bar:
        for seconds in (25, 70):
            now[0] += seconds
            bar.finished(ok(seconds))
    tags = [line.partition("]")[0] for line in capsys.readouterr().err.splitlines()]
    assert tags == ["[1, at most 1:05 left", "[2, over the budget"]


def test_explicit_repeats_and_other_workloads_have_no_budget():
    assert resolve_scenario(Request(), "cpu").budget
    assert resolve_scenario(Request(repeats=5), "cpu").budget is None
    assert resolve_scenario(Request(scenario="resnet18"), "cpu").budget is None
    assert resolve_scenario(Request(scenario="models/resnet18.py"), "cpu").budget is None


@pytest.mark.parametrize(("repeats", "most"), [(None, 10), (6, 6)])
def test_the_budget_option_applies_to_any_scenario(repeats, most):
    scenario = resolve_scenario(Request(scenario="amp", budget=60, repeats=repeats), "cpu")
    assert (scenario.budget, scenario.max_repeats) == (60, most)
