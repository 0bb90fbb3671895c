"""Matching lines across an edit, and the counts that have no noise."""

import pytest

from trainsweep.analysis.causes import causes
from trainsweep.analysis.counts import count_changes
from trainsweep.errors import InputError
from trainsweep.plan.thresholds import read_gate, thresholds_for
from trainsweep.result.records import CaseResult


def found(old, new):
    """Each side is its lines of code, each with its milliseconds."""

    def profile(side):
        whole = sum(side.values())
        return [
            {
                "file": "a.py",
                "line": n,
                "code": code,
                "share": ms / whole,
                "phases": {"other": ms / whole},
            }
            for n, (code, ms) in enumerate(side.items(), start=1)
        ]

    sources = (lambda _: list(old)), (lambda _: list(new))
    grown = causes(profile(old), profile(new), sum(new.values()) / sum(old.values()), sources)
    return [(cause.line, round(cause.added_share, 2)) for cause in grown]


OLD = {"x = read(path, size=32)": 20, "y = model(x)": 70, "log(y)": 10}


def test_a_new_line_is_named_and_not_the_costly_one_that_it_pushed_down():
    assert found(OLD, {"sleep(1)": 25} | OLD) == [(1, 0.25)]


def test_an_edited_line_is_charged_only_what_it_gained():
    new = {"x = read(path, size=64)": 50, "y = model(x)": 70, "log(y)": 10}
    assert found(OLD, new) == [(1, 0.3)]


def test_a_line_that_only_moved_is_not_named():
    new = {"y = model(x)": 70, "log(y)": 40, "x = read(path, size=32)": 20}
    assert found(OLD, new) == [(2, 0.3)]


def counted(*each):
    readings = {"operators_per_step": each[0], "per_trial": {"operators_per_step": list(each)}}
    return CaseResult(id="a", workload="a", seconds=1, trials=(1,) * len(each), readings=readings)


@pytest.mark.parametrize(
    ("table", "fails"),
    [({}, False), ({"operators_threshold": "10%"}, False), ({"operators_threshold": "0%"}, True)],
)
def test_a_count_fails_only_beyond_a_threshold_that_was_set(table, fails):
    limits = thresholds_for("a", read_gate(table, "gate"), None)
    (change,) = count_changes(counted(100, 100), counted(110, 110), limits).values()
    assert (change.before, change.after, change.fails) == (100, 110, fails)


def test_counts_that_vary_must_not_overlap():
    assert count_changes(counted(100, 120), counted(115, 130), {"operators_threshold": 0}) == {}


def test_only_a_count_may_have_a_threshold_of_zero():
    with pytest.raises(InputError, match="above 0"):
        read_gate({"threshold": "0%"}, "gate")
