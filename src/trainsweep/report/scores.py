"""The opening for runs of a suite: the scores, who leads, and which limit explains the gap."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trainsweep.analysis.health import health
from trainsweep.analysis.reliability import is_unsteady
from trainsweep.analysis.score import joules_per_sample, why_no_score
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Heading, Item, Row, Table
from trainsweep.report.names import joined
from trainsweep.result.limits import KINDS, MATMUL, Estimate
from trainsweep.result.records import Result

_LIMITS = {  # each with its unit, and that unit's size
    "memory_bytes_per_second": ("memory bandwidth", "GB/s", 1e9),
    "host_to_device_bytes_per_second": ("the copy from host to device", "GB/s", 1e9),
    "launch_seconds": ("launching an operator", "µs", 1e-6),
    "core_loops_per_second": ("one core's Python", "M loops/s", 1e6),
    "core_images_per_second": ("one core's JPEG decoding", "files/s", 1),
    "all_reduce_bytes_per_second": ("all-reduce", "GB/s", 1e9),
}
_EXPLAINS = 0.6  # of the gap, in logarithms
_SAME_ENERGY = 1.05


def score_blocks(machines: Sequence[Result], prices: Mapping[str, float]) -> list[Block]:
    by_suite: dict[str, list[Result]] = defaultdict(list)
    blocks: list[Block] = []
    for machine in machines:
        if machine.score and not why_no_score(machine):
            by_suite[machine.score.suite].append(machine)
    for suite, own in by_suite.items():
        own.sort(key=lambda machine: -_score(machine).value)
        sound = [machine for machine in own if not any(case.disturbed for case in machine.cases)]
        sentences = [f"{m.name} was disturbed, so it is not ranked." for m in own if m not in sound]
        sentences += [f"{m.name} is the mean of {m.pooled} files." for m in own if m.pooled > 1]
        if len({str(sorted(machine.code.items())) for machine in own}) > 1:
            sentences.append("They are not ranked: the suite's code was edited for some of them.")
        elif len(sound) > 1:
            sentences += [
                f"The interval of {machine.name} allows for its unsteady cases, so its score can"
                " be ranked."
                for machine in sound
                if any(is_unsteady(case.trials) for case in machine.cases)
            ]
            sentences += dict.fromkeys(_leaders(sound, prices))
        blocks += [Heading(f"Score on the suite {suite}"), _table(own), *map(Item, sentences)]
    if len(by_suite) > 1:
        blocks.append(
            Item(
                f"The suites {joined(list(by_suite))} are unlike, so their scores are not compared."
            )
        )
    for machine in machines:
        why = why_no_score(machine) or (not machine.score and "its file has none")
        if why and (machine.score or machine.scenario.get("suite")):
            blocks.append(Item(f"No score for {machine.name}: {why}."))
        found = health(machine.limits)
        blocks += [Item(f"{machine.name}: {own.text} {own.remedy}") for own in found if own.remedy]
        if found and not any(own.remedy for own in found):
            unknown = ", ".join(dict.fromkeys(own.topic for own in found if not own.is_known))
            rest = f" These checks could not tell: {unknown}." if unknown else ""
            blocks.append(Item(f"{machine.name}: no fault of a GPU or its host was found.{rest}"))
    return blocks


def limit_rows(limits: Mapping[str, Any]) -> dict[str, str]:
    """Each measured limit in words, by its name."""
    rates = limits.get(MATMUL, {}).items()
    rows = {f"matrix multiplication in {key}": f"{rate / 1e12:,.4g} TFLOP/s" for key, rate in rates}
    for key, (name, unit, size) in _LIMITS.items():
        rows |= {name: f"{numbers.rate(limits[key] / size)} {unit}"} if limits.get(key) else {}
    return rows


def limit_blocks(machines: Sequence[Result]) -> list[Block]:
    own = {m.name: limit_rows(m.limits) for m in machines if m.scenario.get("suite")}
    names = dict.fromkeys(name for rows in own.values() for name in rows)
    rows: list[Row] = [
        [name, *(each.get(name, numbers.MISSING) for each in own.values())] for name in names
    ]
    return [Heading("Measured limits"), Table(["Measured", *own], rows)] if rows else []


def _score(machine: Result, kind: str = "tuned") -> Estimate:
    found: Estimate = getattr(machine.score, kind)
    return found


def _table(machines: Sequence[Result]) -> Table:
    def cell(own: Estimate) -> tuple[str, str]:
        span = f"{numbers.rate(own.low)}–{numbers.rate(own.high)}" if own.low else "one trial"
        return numbers.rate(own.value), f"({span})"

    rows: list[Row] = [[own.name, *(cell(_score(own, kind)) for kind in KINDS)] for own in machines]
    return Table(("Machine", "As written (95%)", "Tuned (95%)"), rows)


def _leaders(machines: Sequence[Result], prices: Mapping[str, float]) -> Iterator[str]:
    for kind, words in reversed(KINDS.items()):
        first, ahead, tied = _ranked(machines, lambda machine: _score(machine, kind))  # noqa: B023
        leads = [f"{numbers.times(gap)} the speed of {other.name}" for other, gap in ahead]
        yield f"{words.capitalize()}, {_verdict(first, 'fastest', leads, tied)}"
        yield from (_explained(first, other, gap, kind) for other, gap in ahead)
    if len(priced := [machine for machine in machines if machine.label in prices]) > 1:
        first, ahead, tied = _ranked(priced, lambda own: _score(own).times(1 / prices[own.label]))
        leads = [
            f"the same work costs {numbers.times(gap)} as much on {own.name}" for own, gap in ahead
        ]
        unpriced = [machine.name for machine in machines if machine.label not in prices]
        left_out = f" Left out: {joined(unpriced)} (no price)." if unpriced else ""
        yield f"For these prices, tuned, {_verdict(first, 'cheapest', leads, tied)}{left_out}"
    elif prices:
        yield "Costs are not compared: fewer than two of them have a price."
    joules = sorted((own, m.name) for m in machines if (own := joules_per_sample(m)))
    if len(joules) > 1:
        (least, name), rest = joules[0], joules[1:]
        more = joined([f"{numbers.times(own / least)} on {other}" for own, other in rest])
        verb = (
            "takes the least"
            if rest[0][0] > _SAME_ENERGY * least
            else "is among those with the least"
        )
        yield f"Tuned, {name} {verb} GPU energy. Against it, the same work takes {more}."
    else:
        yield "Energy is not compared: it was read on fewer than two of them."


def _ranked(
    machines: Sequence[Result], merit: Callable[[Result], Estimate]
) -> tuple[Result, list[tuple[Result, float]], list[Result]]:
    """The first, those that it surely beats with each ratio, and the others."""
    first, *others = sorted(machines, key=lambda machine: -merit(machine).value)

    def is_sure(other: Result) -> bool:
        return merit(first).is_above(merit(other))

    ahead = [(own, merit(first).value / merit(own).value) for own in others if is_sure(own)]
    return first, ahead, [own for own in others if not is_sure(own)]


def _verdict(first: Result, word: str, leads: Sequence[str], tied: Sequence[Result]) -> str:
    if not tied:
        return f"{first.name} is the {word}: {joined(leads)}."
    rivals = joined([machine.name for machine in tied])
    rest = f" Against the rest: {joined(leads)}." if leads else ""
    return f"none is the {word}: {first.name} cannot be told from {rivals}.{rest}"


def _explained(first: Result, other: Result, gap: float, kind: str) -> str:
    """The limits whose own ratio is large enough to make the gap."""
    ours, theirs = first.limits, other.limits
    rates = [
        max(
            (
                rate
                for key, rate in own.get(MATMUL, {}).items()
                if key == "fp32" or (kind == "tuned" and own["gpus"])
            ),
            default=None,
        )
        for own in (ours, theirs)
    ]
    pairs = {"matrix multiplication": rates}
    for key, (name, *_) in _LIMITS.items():
        pair = [ours.get(key), theirs.get(key)]
        pairs |= (
            {}
            if key.startswith("all_reduce")
            else {name: pair[::-1] if key == "launch_seconds" else pair}
        )
    ratios = {name: a / b for name, (a, b) in pairs.items() if a and b}
    causes = [
        f"{name} ({numbers.times(own)} as fast)"
        for name, own in ratios.items()
        if math.log(own) >= _EXPLAINS * math.log(gap)
    ]
    cores = [own.machine.get("usable_cores") or 0 for own in (first, other)]
    more = (
        f" It has {cores[0]} usable cores, against {cores[1]}." if cores[0] > cores[1] > 0 else ""
    )
    if not ratios:
        return f"No limit was measured on both {first.name} and {other.name}.{more}"
    if not causes:
        return f"No measured limit explains its lead over {other.name}.{more}"
    named = joined([cause.removeprefix("the ") for cause in causes])
    return f"Its lead over {other.name} goes with its {named}.{more}"
