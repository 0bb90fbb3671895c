"""A suite's score: the geometric mean of its workloads' rates, as written and tuned."""

from collections.abc import Sequence
from statistics import geometric_mean

from trainsweep.analysis.statistics import rate_interval
from trainsweep.errors import OUT_OF_BUDGET
from trainsweep.result.limits import KINDS, Estimate, Score
from trainsweep.result.records import CaseResult, Result


def cases_of(result: Result, kind: str) -> list[CaseResult]:
    return [case for case in result.cases if bool(case.cell) == (kind == "tuned")]


def why_no_score(result: Result) -> str | None:
    """For a run of a suite, as a clause."""
    if any(case.reason == OUT_OF_BUDGET for case in result.cases):
        return "its budget ended before each case had a trial. Give it a larger --budget"
    if missing := [case for case in result.cases if not case.rate or case.checked is False]:
        cause = (
            "trains differently"
            if missing[0].status == "ok"
            else missing[0].status.replace("_", " ")
        )
        return f"{len(missing)} of its cases cannot count, such as {missing[0].id} ({cause})"
    workloads = result.scenario.get("workloads")
    if not (isinstance(workloads, list) and workloads) or any(
        len(cases_of(result, kind)) != len(workloads) for kind in KINDS
    ):
        return "only some of the suite's cases were run"
    return "the run was cut short" if result.partial else None


def score_of(result: Result) -> Score | None:
    """From its trials. The score that a file states is for other programs, and is not trusted."""
    suite = result.scenario.get("suite")
    if not suite or why_no_score(result):
        return None
    if result.pooled > 1:
        return result.pooled_score
    return Score(str(suite), *(_estimate(cases_of(result, kind)) for kind in KINDS))


def _estimate(cases: Sequence[CaseResult]) -> Estimate:
    """The interval is over whole passes, since a machine's drift is shared by a pass's cases."""
    value = geometric_mean([case.rate or 0 for case in cases])
    passes = [
        geometric_mean(times) for times in zip(*(case.trials for case in cases), strict=False)
    ]
    if (interval := rate_interval(passes)) is None:
        return Estimate(value)
    return Estimate(value, min(interval[0], value), max(interval[1], value))


def pooled_score(scores: Sequence[Score | None]) -> Score | None:
    """Their geometric mean, with an interval that holds all of theirs."""
    known = [score for score in scores if score]
    if len({score.suite for score in known}) != 1:
        return None

    def pooled(each: Sequence[Estimate]) -> Estimate:
        ends = [end for own in each for end in (own.low, own.value, own.high) if end]
        has_interval = len(ends) > 1
        value = geometric_mean([own.value for own in each])
        return Estimate(value, min(ends), max(ends)) if has_interval else Estimate(value)

    return Score(known[0].suite, *(pooled([getattr(own, kind) for own in known]) for kind in KINDS))


def joules_per_sample(result: Result) -> float | None:
    """The geometric mean over the tuned cases, if each has it."""
    each = [case.number("energy_joules_per_sample") or 0 for case in cases_of(result, "tuned")]
    return geometric_mean(each) if each and min(each) > 0 else None
