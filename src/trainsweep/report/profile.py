"""A profile in words and tables."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from trainsweep.analysis.remedies import most_gain
from trainsweep.analysis.statistics import times
from trainsweep.hook.link import PHASE_WORDS
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Heading, Item, Table
from trainsweep.report.trend import trend_sentences

_LEAST_SHARE = 0.01
_LONGEST_CODE = 70
Document = Mapping[str, Any]


def profile_blocks(profile: Document, *, most_rows: int = 6) -> list[Block]:
    speed = f"{numbers.rate(profile['per_second'])} {profile['unit']}s/s"
    phases = [
        [PHASE_WORDS[name], f"{share:.0%}", _gain(share)]
        for name, share in sorted(profile["phases"].items(), key=lambda phase: -phase[1])
        if share >= 0.005
    ]
    blocks: list[Block] = [
        Heading(
            f"{profile['case']}: a step takes {1000 * profile['step_seconds']:,.1f} ms ({speed})"
        ),
        Table(("Phase", "Share", "Most gain"), phases),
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
                    _gain(row[name] / profile["step_seconds"]),
                ]
                for row in found
            ]
            columns = title, "Of all operators", f"ms a step{' on the gpu' * on_gpu}", "Most gain"
            blocks.append(Table(columns, rows))
    notes = [
        *trend_sentences(stretch := profile["stretch"]).values(),
        "This covers only steps {:,} to {:,}, from {:.0f} to {:.0f} s into the training. For a"
        " later part, give --after SECONDS.".format(*stretch["steps"], *stretch["seconds"]),
        profile["scope"],
        "Most gain is how many times as fast the training would be if that part cost nothing.",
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
        calls = [
            f"{name} {share:.0%}"
            for name, share in line["beneath"].items()
            if share >= _LEAST_SHARE
        ]
        beneath = f" Beneath it: {', '.join(calls[:3])}." if calls else ""
        remedy = f" Try: {line['remedy']}." if remedies else ""
        items.append(
            Item(
                f"{line['share']:.0%} at {_where(line)}"
                f" ({phases}{', in a worker' * line['in_worker']})."
                f"{beneath} Most gain {_gain(line['share'])}.{remedy}"
            )
        )
    return items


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


def _gain(share: float) -> str:
    return times(most_gain(share)) if share < 0.99 else "over 100×"
