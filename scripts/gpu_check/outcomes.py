"""The file with a line for each CUDA test, in the order of running: its outcome and its name."""

from pathlib import Path

from trainsweep.result.files import write_text

OUTCOMES = "tests.tsv"
NOT_REACHED, CUT_OFF = "not reached", "cut off"


def read_outcomes(file: Path) -> dict[str, str]:
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    return {name: outcome for outcome, name in (line.split("\t", 1) for line in lines)}


def write_outcomes(file: Path, outcomes: dict[str, str]) -> None:
    write_text(file, "".join(f"{outcome}\t{name}\n" for name, outcome in outcomes.items()))
