"""The lines whose time grew between two profiles, matched across the edit."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MOST_CAUSES = 5
_LEAST_SHARE, _LEAST_OF_THE_FIRST = 0.02, 0.2  # below these, sampling could have made it
_ALIKE = 0.5

Lines = Sequence[Mapping[str, Any]]
Source = Callable[[str], Sequence[str]]
"""Gives a file's lines."""


@dataclass(frozen=True)
class Cause:
    file: str
    line: int
    added_share: float
    """The time that it added, as a share of the baseline's."""
    phase: str
    code: str


def causes(old: Lines, new: Lines, slowdown: float, sources: tuple[Source, Source]) -> list[Cause]:
    """`slowdown` is the candidate's time over the baseline's, from the gate's own trials."""
    maps = {
        file: _line_map(sources[0](file), sources[1](file)) for file in {e["file"] for e in old}
    }
    by_code = defaultdict(list)
    for entry in new:
        by_code[entry["code"]].append((entry["file"], entry["line"]))
    kept = {(e["file"], maps[e["file"]].get(e["line"])) for e in old}
    before: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for entry in old:
        place = entry["file"], maps[entry["file"]].get(entry["line"], 0)
        # A line that moved, perhaps to another file, is known by its text.
        moved = [other for other in by_code[entry["code"]] if other not in kept]
        before[moved[0] if not place[1] and len(moved) == 1 else place].update(entry["phases"])
    found = []
    for entry in new:
        earlier = before[entry["file"], entry["line"]]
        grown = {name: share * slowdown - earlier[name] for name, share in entry["phases"].items()}
        added = entry["share"] * slowdown - sum(earlier.values())
        phase = max(grown, key=grown.__getitem__)
        found.append(Cause(entry["file"], entry["line"], added, phase, entry["code"]))
    found.sort(key=lambda cause: -cause.added_share)
    least = max(_LEAST_SHARE, _LEAST_OF_THE_FIRST * found[0].added_share) if found else 0
    return [cause for cause in found if cause.added_share >= least][:_MOST_CAUSES]


def _line_map(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """For each old line's number, that of the line which it became, edited or not."""
    old, new = ([line.strip() for line in side] for side in (old, new))
    found: dict[int, int] = {}
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(
        None, old, new, autojunk=False
    ).get_opcodes():
        if tag == "equal":
            found |= {a + n + 1: b + n + 1 for n in range(a_end - a)}
        for number in range(a, a_end) if tag == "replace" else ():
            if old[number] in new:  # it moved, and is found by its text
                continue
            for close in difflib.get_close_matches(old[number], new[b:b_end], 1, _ALIKE):
                found[number + 1] = new.index(close, b, b_end) + 1
    return found
