"""A profile in words and tables."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from trainsweep.analysis.statistics import times
from trainsweep.hook.link import PHASE_WORDS
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Heading, Item, Table
from trainsweep.report.trend import trend_sentences
from trainsweep.report.waste import waste_items

_LEAST_SHARE = 0.01
_LONGEST_CODE = 70
Document = Mapping[str, Any]


def profile_blocks(profile: Document, *, most_rows: int = 6) -> list[Block]:
    speed = f"{numbers.rate(profile['per_second'])} {profile['unit']}s/s"
    phases = [
        [PHASE_WORDS[name], f"{share:.0%}"]
        for name, share in sorted(profile["phases"].items(), key=lambda phase: -phase[1])
        if share >= 0.005
    ]
    blocks: list[Block] = [
        Heading(
            f"{profile['case']}: a step takes {1000 * profile['step_seconds']:,.1f} ms ({speed})"
        ),
        Table(("Phase", "Share"), phases),
        *([Heading("Wasted work"), *waste_items(profile["waste"])] if profile["waste"] else []),
        Heading("Your costliest lines"),
        *(line_items(profile["lines"], most_rows) or ["None of your own lines took much time."]),
    ]
    if waits := profile["waits"]:
        rows = [[_where(w), numbers.count(w["per_step"]), w["remedy"]] for w in waits[:most_rows]]
        blocks += [
            Heading("Lines that wait for the GPU"),
            Table(("Line", "Times a step", "Try"), rows, (0, 2)),
        ]
    for key, title in (("operators", "Operator"), ("modules", "Module")):
        if found := profile[key][:most_rows]:
            on_gpu = found[0]["device_seconds_per_step"] is not None
            name = "device_seconds_per_step" if on_gpu else "host_seconds_per_step"
            rows = [
                [
                    row["name"],
                    f"{row['share']:.0%}",
                    f"{1000 * row[name]:,.2f}",
                ]
                for row in found
            ]
            columns = title, "Of all operators", f"ms a step{' on the gpu' * on_gpu}"
            blocks.append(Table(columns, rows))
    notes = [
        *trend_sentences(stretch := profile["stretch"]).values(),
        "This covers only steps {:,} to {:,}, from {:.0f} to {:.0f} s into the training. For a"
        " later part, give --after SECONDS.".format(*stretch["steps"], *stretch["seconds"]),
        profile["scope"],
        "A share is no bound on the gain, since one line can slow the others. A measured gain"
        " comes from one trial each way.",
        "A line's share includes its backward pass, and a worker's line counts only as far as the"
        " loop waits for it.",
    ]
    if profile["gpu"]:
        notes.append(
            "Phases and lines are the host's time. The GPU's work shows where the host waits for"
            " it, and among the operators and modules."
        )
    return [*blocks, *map(Item, notes)]


def line_items(lines: Sequence[Document], most: int, *, remedies: bool = True) -> list[Block]:
    items: list[Block] = []
    for line in (line for line in lines[:most] if line["share"] >= _LEAST_SHARE):
        phases = " and ".join(
            PHASE_WORDS[name] for name, share in line["phases"].items() if share > line["share"] / 5
        )
        where = f"{line['share']:.0%} at {_where(line)}"
        if parts := line["inside"]:
            items.append(Item(f"{where}, which is the framework's whole loop. Within it:"))
            for part in parts:
                argument = f" It is set by {part['argument']}." if part["argument"] else ""
                text = (
                    f"{part['share']:.0%} {PHASE_WORDS[part['phase']]}.{_beneath(part)}{argument}"
                )
                items.append(Item(text + _remedy(part) * (remedies and part["phase"] != "other")))
            continue
        gain = f" Measured without it: {times(own)} as fast." if (own := line["most_gain"]) else ""
        text = f"{where} ({phases}{', in a worker' * line['in_worker']}).{_beneath(line)}{gain}"
        items.append(Item(text + _remedy(line) * remedies))
    return items


def _beneath(line: Document) -> str:
    calls = [f"{name} {own:.0%}" for name, own in line["beneath"].items() if own >= _LEAST_SHARE]
    return f" Beneath it: {', '.join(calls[:3])}." if calls else ""


def _remedy(line: Document) -> str:
    return f" Try: {line['remedy']}."


def phase_words(phases: Mapping[str, float]) -> str:
    ordered = sorted(phases.items(), key=lambda phase: -phase[1])
    return ", ".join(
        f"{PHASE_WORDS[name]} {share:.0%}" for name, share in ordered if share >= 0.005
    )


def short_code(code: str) -> str:
    return code if len(code) <= _LONGEST_CODE else f"{code[: _LONGEST_CODE - 1]}…"


def _where(line: Document) -> str:
    file = PurePath(line["file"])
    return (
        f"{file.name if file.is_absolute() else file}:{line['line']} `{short_code(line['code'])}`"
    )
