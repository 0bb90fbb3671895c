"""Where the training thread's time goes."""

from __future__ import annotations

from time import monotonic

from trainsweep.hook.link import PHASES

DATA, COPY, FORWARD, BACKWARD, UPDATE, VALIDATION, CHECKPOINT, OTHER = range(len(PHASES))
UNDECIDED = len(PHASES)
"""Time that is moved to a phase once it is known what it was for."""


class Phases:
    def __init__(self) -> None:
        self.seconds = [0.0] * (UNDECIDED + 1)
        self.current, self.now = OTHER, monotonic()
        self.validating = False
        self._other_by_then = 0.0

    def switch(self, phase: int) -> int:
        """Enter a phase, and return the one that this ends."""
        now, before = monotonic(), self.current
        self.seconds[before] += now - self.now
        self.current, self.now = phase, now
        return before

    def decide(self, seconds: float, phase: int) -> None:
        self.seconds[UNDECIDED] -= seconds
        self.seconds[phase] += seconds

    def go_on_validating(self) -> None:
        """Note a validation's batch. A metric, or whatever ran since the last, belongs to it."""
        if self.validating:
            self.seconds[VALIDATION] += self.seconds[OTHER] - self._other_by_then
            self.seconds[OTHER] = self._other_by_then
        self.validating, self._other_by_then = True, self.seconds[OTHER]

    def totals(self) -> list[float]:
        self.switch(self.current)
        totals = self.seconds[:UNDECIDED]
        totals[VALIDATION if self.validating else DATA] += self.seconds[UNDECIDED]
        return totals
