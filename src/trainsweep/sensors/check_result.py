"""One finding about a machine, apart from the sensors so that reports need not load those."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckResult:
    topic: str
    text: str
    remedy: str | None = None
    """None where all is well, or nothing is known."""
    is_known: bool = True

    @property
    def state(self) -> str:
        return "check" if self.remedy else "ok" if self.is_known else "unknown"
