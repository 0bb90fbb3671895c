import itertools
import json

import numpy as np
import pytest

from tests.support.commands import call
from tests.support.results import around, case, save
from trainsweep.analysis.history import analyse
from trainsweep.analysis.segments import best_cuts
from trainsweep.result.series import Point, Series


def history_of(levels, noise=0.01, seed=0):
    values = np.array(levels) * np.random.default_rng(seed).lognormal(0, noise, len(levels))
    return analyse(Series("", "value", [Point(i, v) for i, v in enumerate(values)]), 0.05)


def test_a_lasting_step_is_found_and_lone_outliers_are_not():
    found = history_of([100] * 7 + [50] + [100] * 12 + [80] * 10 + [200])
    assert [(s.after.index, round(s.change, 1)) for s in found.steps] == [(20, -0.2)]
    assert [point.index for point in found.outliers] == [7, 30]


def test_slow_drift_is_drift_and_no_step():
    found = history_of(np.linspace(100, 80, 60))
    assert not found.steps
    assert [drift.change for drift in found.drifts] == [pytest.approx(-0.2, abs=0.02)]


@pytest.mark.parametrize(
    ("levels", "first", "last", "change"),
    [
        ([100] * 30 + [96.5] * 5 + [93] * 40, 30, 35, -0.07),
        ([100] * 30 + [96] * 25 + [92] * 30, 30, 55, -0.08),
        ([100] * 30 + [103] * 4 + [106] * 4 + [109] * 30, 30, 38, 0.09),
        ([101.5] * 30 + [100] * 30 + [96.5] * 5 + [93] * 30, 60, 65, -0.07),
    ],
)
def test_a_change_that_came_in_parts_is_one_step_between_its_runs(levels, first, last, change):
    found = history_of(levels, noise=0.003)
    (step,) = found.steps
    assert (step.first_part.index, step.after.index, step.before.index) == (first, last, first - 1)
    assert (step.change, found.drifts) == (pytest.approx(change, abs=0.005), [])


def test_a_step_in_parts_shows_both_its_ends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    levels = [100, 100.2] * 10 + [96, 96.2] * 2 + [92, 92.2] * 10
    rows = "".join(f"c{run},{level}\n" for run, level in enumerate(levels))
    (tmp_path / "h.csv").write_text(f"commit,value\n{rows}")
    assert "h step 20 to 24 -8.0% c19 to c24" in " ".join(call("history", "h.csv").stdout.split())
    (step,) = json.loads(call("history", "h.csv", "--format=json").stdout)
    assert (step["first_index"], step["index"]) == (20, 24)


def test_a_slope_between_two_levels_is_drift_over_its_own_runs():
    found = history_of([100] * 60 + [*np.linspace(100, 88, 30)] + [88] * 60, noise=0.003)
    (drift,) = found.drifts
    assert (drift.before.index, drift.after.index) == pytest.approx((60, 89), abs=4)
    assert (drift.change, found.steps) == (pytest.approx(-0.12, abs=0.01), [])


def test_steady_drift_is_seldom_taken_for_a_step_in_parts():
    found = [history_of(np.linspace(100, 88, 80), seed=seed) for seed in range(50)]
    assert sum(bool(history.steps) for history in found) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_the_cuts_are_the_best_of_all_that_are_possible(seed):
    values = np.random.default_rng(seed).normal(size=13) + np.repeat([0, 2, -1], [4, 5, 4])

    def cost(cuts):
        return sum(part.var() * len(part) for part in np.split(values, cuts)) + 1.5 * len(cuts)

    every = (list(c) for n in range(4) for c in itertools.combinations(range(1, 13), n))
    allowed = (cuts for cuts in every if min(np.diff([0, *cuts, 13])) >= 3)
    assert best_cuts(values, 1.5, 3) == min(allowed, key=cost)


def test_noise_alone_shows_nothing():
    found = [history_of([100] * 40, 0.05, seed) for seed in range(100)]
    assert sum(bool(history.steps or history.drifts) for history in found) <= 2
    assert not history_of([100] * 20, noise=0).steps


def test_a_folder_is_read_in_time_order_and_a_step_names_its_commits(tmp_path, monkeypatch):
    for day in range(10):
        save(
            tmp_path / "runs" / f"{9 - day}.json",
            case(around((100 if day < 6 else 70) + day % 2)),
            commit=str(day) * 40,
            datetime=f"2026-01-1{day}T00:00:00+00:00",
            machine={"torch": "2" if day < 6 else "3"},
        )
    (step,) = json.loads(call("history", tmp_path / "runs", "--format=json").stdout)
    assert (step["index"], step["commit_before"][0], step["commit_after"][0]) == (6, "5", "6")
    assert step["change"] == pytest.approx(-0.3, abs=0.01)
    monkeypatch.chdir(tmp_path)
    assert "torch (2 to 3) changed too" in call("history", "runs").stdout
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "steps"), [("tigerbeetle", [15, 71]), ("tensordict-gpu-items-nested", [])]
)
def test_real_histories(shared_data, name, steps):
    found = call("history", shared_data / "histories" / f"{name}.csv", "--format=json")
    assert [step["index"] for step in json.loads(found.stdout)] == steps


@pytest.mark.parametrize(("latest", "warned"), [(70, True), (101, False)])
def test_a_drop_in_the_latest_run_is_named_although_it_is_no_step(
    tmp_path, monkeypatch, latest, warned
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "h.csv").write_text("value\n" + "100\n101\n99\n" * 3 + str(latest))
    shown = " ".join(call("history", "h.csv").stdout.split())
    assert ("the latest run is -30%, too recent" in shown) == warned
    assert json.loads(call("history", "h.csv", "--format=json").stdout) == []
