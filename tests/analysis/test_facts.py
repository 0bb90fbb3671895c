"""Every recorded difference that moves a figure is named."""

import pytest

from tests.support.commands import call
from tests.support.results import around, case, result, save
from trainsweep.analysis.facts import differing_facts

SCENARIO = {"repeats": 3, "min_time": 2.0}


def write(path, rate, options):
    header = {key: options[key] for key in options.keys() & {"machine", "scenario", "version"}}
    readings = {key: value for key, value in options.items() if key not in header}
    return save(path, case(around(rate), **readings), **header)


@pytest.mark.parametrize(
    ("title", "old", "new", "before", "after"),
    [
        ("Threads", "16", "1", {"threads": 16}, {"threads": 1}),
        ("Start method", "fork", "spawn", {"start_method": "fork"}, {"start_method": "spawn"}),
        ("TF32 in matrix products", "on", "off", {"tf32_matmul": True}, {"tf32_matmul": False}),
        ("Epoch size", "512", "64", {"epoch_samples": 512}, {"epoch_samples": 64}),
        ("CPU quota", "2", "1.5", {"machine": {"cpu_quota": 2.0}}, {"machine": {"cpu_quota": 1.5}}),
        ("min_time", "2", "1", {"scenario": SCENARIO}, {"scenario": SCENARIO | {"min_time": 1}}),
        ("whole_epochs", "off", "on", {}, {"scenario": SCENARIO | {"whole_epochs": True}}),
        ("trainsweep", "1.0", "2.0", {"version": "1.0"}, {"version": "2.0"}),
    ],
)
def test_gate_compare_and_history_name_it(tmp_path, title, old, new, before, after):
    files = [
        write(
            tmp_path / f"{n:02}.json",
            (100 if n < 6 else 50) + n % 3 / 10,
            before if n < 6 else after,
        )
        for n in range(12)
    ]

    def text(*arguments):
        return " ".join(call(*arguments).stdout.split())

    assert f"{title} changed from {old} to {new}." in text("gate", files[0], files[-1])
    assert f"{title}: {new}" in text("compare", files[0], files[-1])
    assert f"{title} ({old} to {new}) changed too" in text(
        "history", tmp_path, "--plot", tmp_path / "plot.png"
    )


def test_cases_are_compared_with_themselves_and_an_unknown_value_is_no_difference():
    plain = case(around(100), tf32_matmul=False, threads=2)
    more = result(plain, case(around(100), {"tf32": True}, tf32_matmul=True, threads=1))
    assert differing_facts([result(plain), more, result(case(around(100)))]) == {}


def test_files_of_one_side_that_differ_are_named(tmp_path):
    for n, threads in enumerate((1, 16)):
        write(tmp_path / "old" / f"{n}.json", 100 + n, {"threads": threads})
    done = call("gate", tmp_path / "old", write(tmp_path / "new.json", 100, {"threads": 1}))
    assert "The baseline's files differ among themselves in: Threads." in done.stdout
