"""What other projects' pytest-benchmark files show, benchmark by benchmark."""

from collections.abc import Sequence

from trainsweep.report import numbers
from trainsweep.report.names import joined
from trainsweep.result.records import Result

_NOTABLE = 1.1
_MOST_NAMED = 3


def foreign_findings(files: Sequence[Result]) -> list[str]:
    first, *others = files
    sentences = [_against(file, first) for file in others] or [_extremes(first)]
    for file in files:
        if untimed := [case.id for case in file.cases if not case.seconds]:
            sentences.append(f"In {file.name}, there is no timing for {_some(untimed)}.")
    if others:
        sentences.append(
            "A file's rounds share one process, so they cannot show whether a difference is noise."
        )
    return sentences


def speeds(file: Result, first: Result) -> dict[str, float]:
    """The speed of each benchmark that both files have timed, against its speed in the first."""
    before = _times(first)
    return {name: before[name] / time for name, time in _times(file).items() if name in before}


def _times(file: Result) -> dict[str, float]:
    return {case.id: case.seconds for case in file.cases if case.seconds}


def _against(file: Result, first: Result) -> str:
    ratios = sorted(speeds(file, first).items(), key=lambda pair: pair[1])
    if not ratios:
        return f"{file.name} and {first.name} have timed no benchmark of the same name."
    groups = {
        "slower": [pair for pair in ratios if pair[1] < 1 / _NOTABLE],
        "faster": [pair for pair in reversed(ratios) if pair[1] > _NOTABLE],
    }
    parts = [
        f"{_are(len(group))} {word}: "
        + _some([f"{name} at {numbers.times(ratio)} the speed" for name, ratio in group])
        for word, group in groups.items()
        if group
    ]
    if level := len(ratios) - sum(map(len, groups.values())):
        parts.append(f"{_are(level)} within {_NOTABLE - 1:.0%}")
    text = f"{file.name} against {first.name}, {len(ratios):,} in common. {'. '.join(parts)}."
    alone = len(_times(file).keys() ^ _times(first).keys())
    return f"{text} {_are(alone)} timed in only one of the two." if alone else text


def _extremes(file: Result) -> str:
    times = sorted(_times(file).items(), key=lambda pair: pair[1])
    if not times:
        return "None of them has a timing."
    quickest, slowest = (f"{numbers.duration(t)} for {name}" for name, t in (times[0], times[-1]))
    if len(times) == 1:
        return f"The median time is {quickest}."
    return f"Median times run from {quickest} to {slowest}."


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return joined([*names[:_MOST_NAMED], *([f"{more:,} more"] if more > 0 else [])])


def _are(count: int) -> str:
    return f"{count:,} {'is' if count == 1 else 'are'}"
