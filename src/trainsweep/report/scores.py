"""The opening for runs of a suite: the scores, who leads, and which limit explains the gap."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trainsweep.analysis.health import health
from trainsweep.analysis.reliability import is_unsteady
from trainsweep.analysis.score import joules_per_sample, score_of, why_no_score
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
_NOISE, _NOISE_OF_A_CPUS_MEMORY = 1.15, 1.75  # two readings of one machine differ by up to this
_SAME_ENERGY = 1.05
_LEGEND = (
    "A score is the geometric mean of the workloads' samples a second. As written is their"
    " baselines, and tuned their other cases."
)


def score_blocks(machines: Sequence[Result], prices: Mapping[str, float]) -> list[Block]:
    by_suite: dict[str, list[Result]] = defaultdict(list)
    blocks: list[Block] = []
    for machine in machines:
        if score := score_of(machine):
            by_suite[score.suite].append(machine)
    for suite, own in by_suite.items():
        own.sort(key=lambda machine: -_score(machine).value)
        sentences = [*_ranking(own, prices), _LEGEND]
        blocks += [Heading(f"Score on the suite {suite}"), _table(own), *map(Item, sentences)]
    if len(by_suite) > 1:
        blocks.append(
            Item(
                f"The suites {joined(list(by_suite))} are unlike, so their scores are not compared."
            )
        )
    for machine in machines:
        if machine.scenario.get("suite") and not score_of(machine):
            why = why_no_score(machine) or "none of its files has every case"
            blocks.append(Item(f"No score for {machine.name}: {why}."))
        found = health(machine.limits)
        blocks += [Item(f"{machine.name}: {own.text} {own.remedy}") for own in found if own.remedy]
        if found and not any(own.remedy for own in found):
            unknown = ", ".join(dict.fromkeys(own.topic for own in found if not own.is_known))
            rest = f" These checks could not tell: {unknown}." if unknown else ""
            blocks.append(Item(f"{machine.name}: no fault of a GPU or its host was found.{rest}"))
    return blocks


def _ranking(machines: Sequence[Result], prices: Mapping[str, float]) -> Iterator[str]:
    by_work: dict[str, list[Result]] = defaultdict(list)
    for machine in machines:
        if any(case.disturbed for case in machine.cases):
            yield f"{machine.name} was disturbed, so it is not ranked."
        elif len(machines) > 1 and _score(machine).low is None:
            yield f"{machine.name} has one trial a case, so it is not ranked."
        else:
            # Its code makes its data, whose fingerprint may differ with the JPEG library.
            by_work[str(sorted(machine.code.items()))].append(machine)
    yield from (
        f"{own.name} is the mean of {own.pooled} files." for own in machines if own.pooled > 1
    )
    if len(by_work) > 1:
        sides = "; ".join(joined([own.name for own in alike]) for alike in by_work.values())
        yield f"The suite's code was edited, so these are ranked apart: {sides}."
    for alike in (own for own in by_work.values() if len(own) > 1):
        for machine in alike:
            if any(is_unsteady(case.trials) for case in machine.cases):
                yield (
                    f"The interval of {machine.name} allows for its unsteady cases, so its score"
                    " can be ranked, though they cannot."
                )
        yield from dict.fromkeys(_leaders(alike, prices))


def limit_rows(limits: Mapping[str, Any]) -> dict[str, str]:
    """Each measured limit in words, by its name."""
    rates = limits.get(MATMUL, {}).items()
    rows = {
        f"matrix multiplication in {key}": f"{numbers.rate(rate / 1e12)} TFLOP/s"
        for key, rate in rates
    }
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
    found: Estimate = getattr(score_of(machine), kind)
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
    if len(priced := [machine for machine in machines if machine.price(prices)]) > 1:
        first, ahead, tied = _ranked(priced, lambda m: _score(m).times(1 / (m.price(prices) or 1)))
        leads = [
            f"the same work costs {numbers.times(gap)} as much on {own.name}" for own, gap in ahead
        ]
        unpriced = [machine.name for machine in machines if not machine.price(prices)]
        left_out = f" Left out: {joined(unpriced)} (no price)." if unpriced else ""
        yield f"For these prices, tuned, {_verdict(first, 'cheapest', leads, tied)}{left_out}"
    elif prices:
        yield "Costs are not compared: fewer than two of them have a price."
    joules = sorted((own, m.name) for m in machines if (own := joules_per_sample(m)))
    if len(joules) > 1:
        (least, name), rest = joules[0], joules[1:]
        more = joined([f"{numbers.times(own / least)} on {other}" for own, other in rest])
        verdict = (
            f"{name} takes the least GPU energy. Against it"
            if rest[0][0] > _SAME_ENERGY * least
            else f"{name} and {rest[0][1]} take about the same GPU energy. Against {name}"
        )
        yield f"Tuned, {verdict}, the same work takes {more}."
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
    rest = f" For {first.name}, against the rest: {joined(leads)}." if leads else ""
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
    noise = {} if ours["gpus"] or theirs["gpus"] else {"memory bandwidth": _NOISE_OF_A_CPUS_MEMORY}
    causes = [
        f"{name} ({numbers.times(own)} as fast)"
        for name, own in ratios.items()
        if own >= max(gap**_EXPLAINS, noise.get(name, _NOISE))
    ]
    cores = [own.machine.get("usable_cores") or 0 for own in (first, other)]
    more = (
        f" It has {cores[0]} usable cores, against {cores[1]}." if cores[0] > cores[1] > 0 else ""
    )
    torches = [own.machine.get("torch") for own in (first, other)]
    if all(torches) and torches[0] != torches[1]:
        more += f" It has torch {torches[0]}, against {torches[1]}."
    if not ratios:
        return f"No limit was measured on both {first.name} and {other.name}.{more}"
    if not causes:
        return f"No measured limit explains the lead of {first.name} over {other.name}.{more}"
    named = joined([cause.removeprefix("the ") for cause in causes])
    return f"The lead of {first.name} over {other.name} goes with its {named}.{more}"
