"""What to bear in mind about single cases, with the warnings apart from the details."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from trainsweep.analysis.memo import once_for_each
from trainsweep.analysis.ranking import Ranking
from trainsweep.analysis.reliability import check_note
from trainsweep.analysis.scaling import imbalance
from trainsweep.plan.axes import Change
from trainsweep.report import numbers
from trainsweep.report.names import listed
from trainsweep.result.records import FAILURES, CaseResult

_MOST_WARNINGS = 6
_EVERY = "Every measured case"


class Remarks(NamedTuple):
    warnings: list[str]
    """For the opening: any case's faults, and the doubts about the cases that it relies on."""
    details: list[str]


@once_for_each
def spelt_remarks(ranking: Ranking) -> Remarks:
    """The remarks for a page that does not number the cases."""
    return remarks(ranking, {})


def remarks(ranking: Ranking, names: Mapping[str, str]) -> Remarks:
    """Each message once, after the cases that it concerns. One not in `names` is spelt out."""
    leaders = map(ranking.leader, Change)
    relied_on = {row.case.id for row in (ranking.baseline, *leaders) if row}
    concerned: dict[str, list[str]] = defaultdict(list)
    grave = set()
    for row in (*ranking.numbered, *ranking.unmeasured):
        case = row.case
        faults, doubts = _faults(case), _doubts(case)
        grave |= {*faults, *(doubts if case.id in relied_on else ())}
        for message in dict.fromkeys((*faults, *doubts, *_details(case))):
            concerned[message].append(names.get(case.id, f"[{row.words}]"))
    measured = [names.get(row.case.id, f"[{row.words}]") for row in ranking.numbered]
    texts = {
        message: f"{_EVERY if cases == measured and cases[1:] else listed(cases)}: {message}"
        for message, cases in concerned.items()
    }
    first = [message for message in texts if message in grave]
    warnings = [texts.pop(message) for message in first[:_MOST_WARNINGS]]
    if (more := len(first) - _MOST_WARNINGS) > 0:
        warnings.append(f"Further warnings, among the notes below: {more}.")
    return Remarks(warnings, list(texts.values()))


def notes_on(case: CaseResult) -> list[str]:
    """All that there is to say about a measured case."""
    return [*_faults(case), *_doubts(case), *_details(case)]


def _faults(case: CaseResult) -> list[str]:
    if not case.seconds:
        return [_outcome(case)] if case.status in (*FAILURES, "diverged") else []
    found = [str(check_note(case))] if case.checked is False else []
    for kind, place in (("gpu", "GPU"), ("host", "Host")):
        if leak := case.number(f"{kind}_leak_bytes_per_step"):
            found.append(f"{place} memory grows by {numbers.size(leak)} a step.")
    return found


def _doubts(case: CaseResult) -> list[str]:
    if not case.seconds:
        return []
    unchecked = check_note(case) if case.checked is None else None
    return [*case.notes, *imbalance(case), *filter(None, [unchecked])]


def _details(case: CaseResult) -> list[str]:
    if not case.seconds:
        return [] if _faults(case) else [_outcome(case)]
    notes = []
    if case.disturbed:
        notes.append("Disturbed, so its figures may be off by any amount.")
    elif case.number("retries"):
        notes.append("A trial was disturbed, and was measured again.")
    if first := case.number("first_epoch_samples_per_second"):
        rate = f"{numbers.rate(first)} {case.unit}s/s"
        notes.append(f"These are its later epochs. The first gives {rate}.")
    if case.settings["reuse_batch"]:
        notes.append("One batch again and again: a ceiling, not real training.")
    if case.settings["batch_size"] == "max":
        size = numbers.fixed(case.number("batch_size_used"), "{:,.0f}")
        notes.append(f'batch_size = "max" came to {size}.')
    if seconds := case.number("compile_seconds"):
        notes.append(f"Compiling took {seconds:.0f} s, which the throughput leaves out.")
    return notes


def _outcome(case: CaseResult) -> str:
    status = "left out" if case.status == "not_run" else case.status.replace("_", " ")
    return f"{status}. {case.reason or ''}".rstrip()
