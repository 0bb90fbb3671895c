import json

import numpy as np
import pytest

from tests.support.commands import call
from tests.support.results import around, case, save
from trainsweep.analysis.history import analyse
from trainsweep.errors import InputError
from trainsweep.result.series import Point, Series, read_csv_series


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "commit,value\na,1234.5\nb,987\n",
        'Nightly runs\r\n\r\n"Commit","Value"\r\n"a","1,234.5"\r\n\r\n"b","987"\r\n',
        "commit;value\na;1234,5\nb;987\n;\n",
        "commit;VALUE\na;1.234,5\nb;987\n",
        "commit\tvalue\na\t1 234,5\nb\t9,87e2\n",
        "value\n1234,5\n987",
    ],
    ids=range(6),
)
def test_csv_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "é x.csv").write_bytes(text.encode(encoding))
    (series,) = read_csv_series(tmp_path / "é x.csv")
    assert [(point.index, point.value) for point in series.points] == [(0, 1234.5), (1, 987)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;value\nx;1.234\ny;987", 'line 2: "1.234" could be 1.234 or 1234'),
        ("value\n1\nfast", 'line 3: "fast" is not a number'),
        ("value\n1\n-2", "not a number above 0"),
        ("a,value\nx,1,5", "line 2 has more cells"),
        ("speed\n1", 'no column called "value"'),
    ],
)
def test_csv_that_cannot_be_read_for_sure_names_the_line(tmp_path, text, message):
    (tmp_path / "h.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_csv_series(tmp_path / "h.csv")


def test_dates_that_run_backwards_are_refused(tmp_path):
    (tmp_path / "h.csv").write_text("date,value\n2026-02-01,1\n2026-01-01,2")
    with pytest.raises(InputError, match="newest to oldest"):
        read_csv_series(tmp_path / "h.csv")


@pytest.mark.parametrize(("latest", "warned"), [(70, True), (101, False)])
def test_a_drop_in_the_latest_run_is_named_although_it_is_no_step(
    tmp_path, monkeypatch, latest, warned
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "h.csv").write_text("value\n" + "100\n101\n99\n" * 3 + str(latest))
    shown = " ".join(call("history", "h.csv").stdout.split())
    assert ("the latest run is -30%, too recent" in shown) == warned
    assert json.loads(call("history", "h.csv", "--format=json").stdout) == []
