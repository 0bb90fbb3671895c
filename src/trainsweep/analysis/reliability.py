"""Why a case cannot be relied on: it was disturbed, its trials disagree, or its check did."""

import math
from collections.abc import Sequence

from trainsweep.analysis.gaps import moments
from trainsweep.result.records import CaseResult

REMEDY = "Measure again when nothing else runs on the machine."
_UNSTEADY_SPREAD = 0.22  # of the logarithms. A quiet shared machine stays under 0.1.


def is_unsteady(seconds: Sequence[float]) -> bool:
    """Whether a case's trials differ by so much that their median says little."""
    if len(seconds) < 2 or max(seconds) < 1.3 * min(seconds):
        return False
    _, variance = moments([math.log(time) for time in seconds])
    return variance > _UNSTEADY_SPREAD**2


def doubt_about(case: CaseResult) -> str | None:
    """Why its readings cannot be trusted, as a clause. None if they can."""
    if case.disturbed:
        return f"it was disturbed, as {case.disturbance}"
    if is_unsteady(case.trials):
        return f"its slowest trial took {max(case.trials) / min(case.trials):.1f} times its fastest"
    return None


def check_note(case: CaseResult) -> str | None:
    """What the check against the baseline found, unless it found that they agree."""
    return check_sentence(case.checked, case.readings.get("check")) if case.workload else None


def check_sentence(checked: bool | None, text: object) -> str | None:
    if checked is False:
        return f"It does not train as the baseline does. {text}"
    if checked is None and text:
        return f"It could not be checked against the baseline: {str(text).removesuffix('.')}."
    return None


def warning_for(cases: Sequence[CaseResult]) -> str | None:
    """What to say before anything else about these cases, with the remedy."""
    measured = [case for case in cases if case.workload and case.seconds]
    disturbed = [case for case in measured if case.disturbed]
    unsteady = [case for case in measured if not case.disturbed and is_unsteady(case.trials)]
    sentences = []
    if disturbed:
        sentences.append(
            f"Disturbed: {len(disturbed)} of {len(measured)} cases cannot be ranked, as"
            f" {disturbed[0].disturbance}."
        )
    if unsteady:
        worst = max(max(case.trials) / min(case.trials) for case in unsteady)
        sentences.append(
            f"Too unsteady to rank: in {len(unsteady)} of {len(measured)} cases, trials of the same"
            f" settings differ by up to {worst:.1f} times. The usual cause is a busy machine."
        )
    more = " If it was idle, use --repeats 10 or a longer min_time." if unsteady else ""
    return " ".join([*sentences, REMEDY + more]) if sentences else None
