"""Which cases the gate profiles."""

from dataclasses import replace

import pytest

from trainsweep.against import blame
from trainsweep.analysis.gate import CaseVerdict, Gate
from trainsweep.analysis.verdict import Judgement
from trainsweep.result.records import CaseResult


@pytest.mark.parametrize(
    ("verdict", "of_time", "change", "profiled"),
    [
        ("regressed", "regressed", 0.3, True),
        ("regressed", "unclear", 2.0, True),  # by its CPU time
        ("regressed", "unchanged", 0.0, False),  # by its memory
        ("unclear", "unclear", 0.3, False),
    ],
)
def test_only_a_failing_case_that_got_slower_is_profiled(
    monkeypatch, verdict, of_time, change, profiled
):
    monkeypatch.setattr(blame, "_blamed", lambda finding, _: replace(finding, remarks=["seen"]))
    case = CaseResult(id="a")
    finding = CaseVerdict(case, case, verdict, {"seconds": Judgement(of_time, change, 0.05)})
    (found,) = blame.with_causes(Gate([finding], "trial", [], stored=False), []).findings
    assert (found.verdict, bool(found.remarks)) == (verdict, profiled)
