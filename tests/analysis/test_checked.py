"""What tables say of a case whose check against the baseline failed, or could not be done."""

from tests.support.results import around, case, result
from tests.support.sentences import opening
from trainsweep.analysis.table import long_table
from trainsweep.report.blocks import plain_text
from trainsweep.report.ranked import ranked_blocks

FOUND = result(
    case(around(100), gpu_utilization=20, data_wait_share=0.9),
    case(around(900), {"num_workers": 8}, checked=[False, None, None], check="Its labels differ."),
    case(around(200), {"pin_memory": True}, checked=True),
    case(around(90), {"amp": "bf16"}, check="it ran out of memory"),
    case(around(999), {"reuse_batch": True}),
)


def test_the_long_table_says_what_each_case_changes_and_whether_that_was_checked():
    assert [(row["changes"], row["checked"]) for row in long_table([FOUND], {})[1]] == [
        ("speed", None),
        ("learning", False),
        ("speed", True),
        ("precision", None),
        ("learning", None),
    ]


def test_a_case_that_differs_is_explained_and_never_advised():
    text = " ".join(plain_text(ranked_blocks(FOUND)).split())
    assert "It does not train as the baseline does. Its labels differ." in text
    assert "could not be checked against the baseline: it ran out of memory." in text
    assert "The best case is #1 (pin_memory)" in text
    assert "9.00× as fast" not in text
    assert "9.00×" not in opening(FOUND)
    assert "Its labels differ." in opening(FOUND)
