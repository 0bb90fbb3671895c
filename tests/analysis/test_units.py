"""A rate counts samples, tokens or steps, and unlike units are never compared."""

import pytest

import trainsweep
from tests.support.commands import call
from tests.support.results import around, case, result, save, save_foreign
from tests.support.sentences import opening, terminal
from trainsweep.analysis.pooling import columns
from trainsweep.report.all_cases import all_cases

WORKERS = {"num_workers": 8}


def test_the_long_table_has_the_unit_and_no_speed_up_across_units(tmp_path):
    cases = case(around(100)), case(around(900), WORKERS, unit="token")
    table = trainsweep.load(
        save(tmp_path / "r.json", *cases), save_foreign(tmp_path / "f.json", a=1)
    )
    assert table.unit.fillna("null").tolist() == ["sample", "token", "null"]
    assert table[["speedup", "speedup_low", "speedup_high"]].iloc[1].isna().all()


@pytest.mark.parametrize("unit", ["token", "step"])
def test_tables_say_what_is_counted(unit):
    def run(label):
        faster = case(around(200), WORKERS, unit=unit, tokens_per_sample=1)
        return result(
            case(around(100), unit=unit), faster, case("failed", {"tf32": True}), label=label
        )

    for text in (terminal(run("A"), A=1.0), terminal(run("A"), run("B"), A=1.0, B=2.0)):
        assert f"200 {unit}s/s" in text
        assert f"{unit.capitalize()}s/s" in text
        assert f"a million {unit}s cost" in text
        assert "sample" not in text.lower()
    titles, _ = all_cases([run("A")], {})
    assert [title for title in titles if title.endswith("/s")] == [f"{unit.capitalize()}s/s"]


def test_one_runs_cases_are_ranked_apart_by_unit():
    text = terminal(result(case(around(100)), case(around(900), WORKERS, unit="token")))
    assert (
        "net, counted in tokens on test - No speed-up is given: the baseline counts samples."
        in text
    )
    assert "9.00×" not in text
    assert "best case" not in text


def test_machines_with_unlike_units_get_no_ratio_winner_or_cheapest():
    idle = {"gpu_utilization": 20, "data_wait_share": 0.5}
    a = result(case(around(100), **idle), label="A")
    b = result(case(around(900), unit="token", gpu_utilization=95), label="B")
    for text in (opening(a, b, A=1.0, B=1.0), terminal(a, b, A=1.0, B=1.0)):
        assert "Left out: B (counts tokens)" in text
        assert "Left out: A (counts samples)" in text
        assert not [w for w in ("×", "is the fastest", "cheapest", "of the speed") if w in text]
    assert "baseline 100 samples/s 900 tokens/s" in terminal(a, b)
    titles, lines = all_cases([a, b], {})
    assert [line.cells[titles.index("Samples/s")][1] for line in lines] == [
        pytest.approx(100),
        None,
    ]


def test_files_with_unlike_units_are_not_pooled():
    found = columns([result(case(around(100))), result(case(around(900), unit="token"))])
    assert [column.name for column in found] == ["test (Unit sample)", "test (Unit token)"]


@pytest.mark.parametrize("baseline", [{"batch_size": 64, "num_workers": 4}, {"batch_size": 32}])
def test_the_gate_refuses_unlike_units(tmp_path, baseline):
    old = save(tmp_path / "old.json", case(around(100)))
    new = save(tmp_path / "new.json", case(around(900), unit="token"), baseline=baseline)
    done = call("gate", old, new, "--allow", "data")
    assert done.returncode == 2
    assert f"counts samples in {old}, and tokens in {new}." in done.stderr


def test_the_gate_refuses_unlike_units_on_one_side_but_not_a_case_that_failed(tmp_path):
    save(tmp_path / "old" / "1.json", case(around(100), unit="step"))
    failed = save(tmp_path / "failed.json", case("failed"))
    assert call("gate", tmp_path / "old", failed).returncode == 1
    save(tmp_path / "old" / "2.json", case(around(101)))
    assert call("gate", tmp_path / "old", failed).returncode == 2
