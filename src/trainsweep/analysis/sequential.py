"""Where `gate --against` spends its next pair of trials."""

from trainsweep.analysis.gate import CaseVerdict, Gate

FIRST_REPEATS = 3
MOST_REPEATS = 200  # a shared runner with 15% of noise needs about 50 to show 25%


def next_pair(gate: Gate) -> CaseVerdict | None:
    """Choose the unclear case to measure next: a likely regression, or else the least measured."""

    def trials(case: CaseVerdict) -> int:
        return len(case.before.trials) if case.before else 0

    def urgency(case: CaseVerdict) -> tuple[bool, int, float]:
        worst = max(j.change / j.threshold for j in case.readings.values())
        return worst > 1, -trials(case), worst

    unclear = (f for f in gate.findings if f.verdict == "unclear" and trials(f) < MOST_REPEATS)
    return max(unclear, key=urgency, default=None)
