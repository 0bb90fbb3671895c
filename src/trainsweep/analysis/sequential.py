"""Where `gate --against` spends its next pair of trials."""

from trainsweep.analysis.evidence import disturbed_pairs
from trainsweep.analysis.gate import CaseVerdict, Gate

MOST_REPEATS = 200  # a shared runner with 15% of noise needs about 50 to show 25%


def next_pair(gate: Gate) -> CaseVerdict | None:
    """Choose the unclear case to measure next: a likely regression, or else the least measured."""

    def pairs(case: CaseVerdict) -> list[bool]:
        return disturbed_pairs(case.before, case.after) if case.before and case.after else []

    def urgency(case: CaseVerdict) -> tuple[bool, int, float]:
        worst = max(j.change / j.threshold for j in case.readings.values())
        return worst > 1 and not case.disturbed, -len(pairs(case)), worst

    unclear = (case for case in gate.findings if case.verdict == "unclear")
    unfinished = (case for case in unclear if pairs(case).count(False) < MOST_REPEATS)
    return max(unfinished, key=urgency, default=None)
