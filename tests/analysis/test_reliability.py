"""What tables and reports say of cases that were disturbed, or are too unsteady."""

import pytest

from tests.support.results import around, case, result
from tests.support.sentences import opening, terminal
from trainsweep.analysis.table import long_table
from trainsweep.report.watch import verdict

STARVED = {"data_wait_share": 0.02, "cpu_cores": 0.3, "gpu_utilization": 20}
DISTURBED = STARVED | {"disturbed": [False, True, False], "disturbance": "other processes ran"}
FASTER = {"num_workers": 8}


@pytest.mark.parametrize(
    ("cases", "start"),
    [
        ([case(around(100), **DISTURBED), case(around(300), FASTER)], "Disturbed: 1 of 2"),
        (
            [case([40, 100, 170], **STARVED), case([60, 90, 250], FASTER, **STARVED)],
            "Too unsteady to rank",
        ),
    ],
)
def test_the_doubt_comes_first_and_no_winner_or_bottleneck_is_named(cases, start):
    found = result(*cases)
    for text in (terminal(found), opening(found)):
        assert text.startswith(start)
        assert "could not tell" in text
        assert not any(words in text for words in ("nothing beats", "Python code", "as fast"))
    assert long_table([found], {})[1][0]["bottleneck"] is None
    assert terminal(result(case(around(9)), label="other"), found).startswith(f"test: {start}")


@pytest.mark.parametrize(("rate", "in_doubt"), [(10, False), (90, True)])
def test_a_disturbed_case_leaves_the_answer_open_unless_it_is_far_slower(rate, in_doubt):
    found = result(case(around(100)), case(around(rate), FASTER, **DISTURBED))
    assert ("could not tell" in terminal(found)) is in_doubt


def test_an_interval_wider_than_the_figure_is_a_range():
    assert "14.3–542" in terminal(result(case([40, 100, 170])))


def test_steady_cases_that_are_equal_still_say_that_nothing_beats_the_baseline():
    text = terminal(result(case(around(100), disturbed=False), case(around(100), FASTER)))
    assert "nothing beats the baseline" in text
    assert "Disturbed" not in text


def test_the_long_table_says_whether_a_case_was_disturbed_or_that_it_is_unknown():
    cases = (
        case(around(100), **DISTURBED),
        case(around(100), FASTER, disturbed=False),
        case(around(100), {"tf32": True}),
        case(around(100), {"compile": True}, other_gpu_processes=1),
    )
    assert [row["disturbed"] for row in long_table([result(*cases)], {})[1]] == [
        True,
        False,
        None,
        True,
    ]


def test_watch_names_no_bottleneck_for_a_disturbed_command():
    found = verdict({"training_seconds": 9, "disturbance": "other processes ran"}, 2)
    assert (found["bottleneck"], found["advice"]) == (None, None)
    assert "other processes ran" in found["evidence"]
