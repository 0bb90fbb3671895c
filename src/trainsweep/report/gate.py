"""The gate's verdicts: for people, as JSON, and as JUnit XML."""

from dataclasses import asdict
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from trainsweep.analysis.causes import Cause
from trainsweep.analysis.counts import CountChange
from trainsweep.analysis.gate import FAILING, CaseVerdict, Gate
from trainsweep.analysis.verdict import MOST_REPEATS, Judgement
from trainsweep.hook.link import PHASE_WORDS
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Heading, Item, Row, Table
from trainsweep.report.profile import short_code
from trainsweep.result.records import CaseResult
from trainsweep.textfile import printable

_NAMES = {
    "seconds": "time",
    "peak_memory_bytes": "GPU memory",
    "cpu_seconds_per_sample": "CPU time",
}
_COUNTS = {
    "operators_per_step": "operators",
    "flops_per_step": "FLOPs",
    "waits_per_step": "waits for the GPU",
}
_ORDER = (
    "regressed",
    "missing",
    "unclear",
    "improved",
    "unchanged",
    "allowed missing",
    "new",
    "not measured",
)
_LARGE_IMPROVEMENT = -0.10
CSV_COLUMNS = ("case", "verdict", "change", "low", "high", "explanation")


def gate_blocks(gate: Gate, *, strict: bool) -> list[Block]:
    findings = sorted(gate.findings, key=lambda judged: _ORDER.index(judged.verdict))
    rows: list[Row] = []
    for judged in findings:
        # Time always shows; the other readings only where they have something to say.
        cells = [
            (_NAMES[name], _percent(j.change), _interval(j), j.verdict)
            for name, j in judged.readings.items()
            if name == "seconds" or j.verdict != "unchanged"
        ]
        cells += [
            (_COUNTS[name], _count_change(c), "counted", "regressed" if c.fails else "changed")
            for name, c in judged.counts.items()
        ]
        lines = zip(*cells, strict=True) if cells else ("", "", "", judged.verdict)
        rows.append([judged.id, *lines])
    titles = "Case", "Reading", "Change", "Interval", "Verdict"
    blocks: list[Block] = [Table(titles, rows, (0, 1, 4))]
    if causes := [[f.id, *_cause_cells(c)] for f in findings for c in f.causes]:
        blocks.append(Table(("Case", "Line that grew", "Phase", "Added time"), causes, (0, 1, 2)))
    blocks += [Item(f"{f.id}: {text}") for f in findings if (text := explanation(f, gate.unit))]
    blocks += map(Item, gate.notes)
    times = [judged.readings.get("seconds") for judged in findings]
    faster = any(j and j.verdict == "improved" and j.change < _LARGE_IMPROVEMENT for j in times)
    if faster and gate.stored:
        hint = "Record a new baseline, or the gain could be lost unseen."
        blocks.append(Item(f"A case is much faster. {hint}"))
    return [*blocks, Heading(last_line(gate, strict=strict))]


def last_line(gate: Gate, *, strict: bool) -> str:
    outcome = {0: "Passed", 1: "Failed", 3: "Could not tell"}[gate.exit_status(strict=strict)]
    parts = [f"{n} {v}" for v in _ORDER if (n := gate.count(v)) or v in ("regressed", "unclear")]
    disturbed = sum(judged.disturbed for judged in gate.findings)
    cause = f" Other work on the machine disturbed {disturbed} of them." if disturbed else ""
    nothing = " No case could be judged." if gate.judged_nothing else ""
    return f"{outcome}: {', '.join(parts)}.{cause}{nothing}"


def explanation(judged: CaseVerdict, unit: str) -> str:
    before, after = judged.before, judged.after
    if not judged.readings or before is None or after is None:
        if before and before.reason:
            return f"In the baseline, it was {before.status.replace('_', ' ')}. {before.reason}"
        if after is None:
            measured = before and before.seconds
            return "It was measured before, and is not in the candidate." if measured else ""
        return f"It is now {after.status.replace('_', ' ')}. {after.reason}" if after.reason else ""
    parts = [f"It is now {after.id}."] if after.id != before.id else []
    for cause in judged.causes[:1]:
        line, phase, added = _cause_cells(cause)
        parts.append(f"The line that grew most is {line} ({phase}), which added {added[1:]}.")
    parts += judged.remarks
    parts += [
        f"A step's {_COUNTS[name]} went from {count.before:,.0f} to {count.after:,.0f}."
        for name, count in judged.counts.items()
    ]
    if judged.verdict == "regressed" and (moved := _moved(before, after)):
        parts.append(f"With the regression, {', and '.join(moved)}.")
    for name, judgement in judged.readings.items():
        if judgement.verdict == "unclear" and not judged.disturbed:
            parts.append(_unclear(_NAMES[name], judgement, unit))
    if judged.verdict == "regressed":
        parts += [note for note in after.notes if note not in before.notes]
    for name, words in (("batch_size_used", "batch size"), ("devices_used", "number of devices")):
        if before.number(name) != after.number(name):
            parts.append(f"Its {words} went from {before.number(name)} to {after.number(name)}.")
    parts += [
        f"Its {words} was not read this time."
        for name, words in _NAMES.items()
        if before.number(name) and name not in judged.readings
    ]
    return " ".join(parts)


def _cause_cells(cause: Cause) -> tuple[str, str, str]:
    line = f"{cause.file}:{cause.line} `{short_code(cause.code)}`"
    return line, PHASE_WORDS[cause.phase], f"+{cause.added_share:.0%}"


def _count_change(count: CountChange) -> str:
    return _percent(count.after / count.before - 1) if count.before else f"+{count.after:,.0f}"


def _unclear(name: str, judgement: Judgement, unit: str) -> str:
    units = "repeats" if unit == "trial" else "files a side"
    if judgement.detectable is None:
        return f"One {unit} cannot show the noise in {name}: use 8 {units}."
    needed = judgement.repeats_needed
    count = f"about {needed}" if needed else f"over {MOST_REPEATS:,}"
    shown = _percent(judgement.detectable)
    return f"The data could have shown {shown} in {name}; {count} {units} would settle it."


def _moved(before: CaseResult, after: CaseResult) -> list[str]:
    """Phrases for the readings that changed enough to help explain a regression."""
    moved = []
    for name, words, spell, least in (
        ("data_wait_share", "waiting for data", "{:.0%}".format, 0.05),
        ("gpu_utilization", "GPU utilisation", numbers.percent, 5),
        ("cpu_cores", "CPU load", "{:.2f} cores".format, 0.1),
        ("epoch_start_seconds", "an epoch's start", "{:.1f} s".format, 0.5),
        ("peak_memory_bytes", "GPU memory", numbers.size, 2**20),
        ("flops_per_sample", "FLOPs per sample", numbers.metric, 1),
    ):
        old, new = before.number(name), after.number(name)
        if old is not None and new is not None and abs(new - old) >= max(least, 0.05 * old):
            verb = "rose" if new > old else "fell"
            moved.append(f"{words} {verb} from {spell(old)} to {spell(new)}")
    return moved


def _percent(change: float) -> str:
    return f"{change:+.1%}" if change < 9.99 else ">+999%"


def _interval(judgement: Judgement) -> str:
    if judgement.low is None or judgement.high is None:
        return numbers.MISSING if judgement.verdict == "unclear" else "by threshold"
    return f"{_percent(judgement.low)} to {_percent(judgement.high)}"


def gate_document(gate: Gate, *, strict: bool) -> dict[str, Any]:
    return {
        "exit_status": gate.exit_status(strict=strict),
        "summary": last_line(gate, strict=strict),
        "unit": gate.unit,
        "notes": gate.notes,
        "cases": [_case_entry(judged, gate.unit) for judged in gate.findings],
    }


def _case_entry(judged: CaseVerdict, unit: str) -> dict[str, Any]:
    time = judged.readings.get("seconds")
    return {
        "case": judged.id,
        "verdict": judged.verdict,
        **{key: getattr(time, key, None) for key in ("change", "low", "high")},
        "disturbed": judged.disturbed,
        "explanation": explanation(judged, unit) or None,
        "readings": {name: asdict(j) for name, j in judged.readings.items()},
        "counts": {name: asdict(count) for name, count in judged.counts.items()},
        **({"causes": list(map(asdict, judged.causes))} if judged.verdict == "regressed" else {}),
    }


def junit(gate: Gate, *, strict: bool) -> str:
    failing = [*FAILING, *(["unclear"] if strict else [])]
    if gate.judged_nothing:
        failing += ["unclear", "allowed missing"]
    passing = ("improved", "unchanged")
    counts = {"tests": len(gate.findings), "failures": gate.count(*failing), "errors": 0}
    counts["skipped"] = len(gate.findings) - gate.count(*failing, *passing)
    root = Element("testsuites")
    suite = SubElement(
        root, "testsuite", {k: str(n) for k, n in counts.items()}, name="trainsweep gate"
    )
    for judged in gate.findings:
        case = SubElement(suite, "testcase", classname="trainsweep.gate", name=printable(judged.id))
        if judged.verdict not in passing:
            changes = [
                f"{_NAMES[n]} {_percent(j.change)} ({_interval(j)})"
                for n, j in judged.readings.items()
            ]
            message = printable(", ".join([judged.verdict, *changes]))
            tag = "failure" if judged.verdict in failing else "skipped"
            # GitLab shows only the text, and other viewers lead with the message.
            text = f"{message}. {printable(explanation(judged, gate.unit))}".strip()
            for cause in judged.causes[1:]:
                text += printable(" Also: {} ({}), {}.".format(*_cause_cells(cause)))
            SubElement(case, tag, message=message).text = text
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'
