"""The ranked table that ends a run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from trainsweep.analysis.ranking import Change, Ranking, Row, rank
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Heading, Item, Table
from trainsweep.result.records import Result

_COLUMNS = (
    "#",
    "Change from the baseline",
    "Samples/s",
    "95%",
    "Speed-up",
    "GPU",
    "Cores",
    "Memory",
)
_PRICE = {
    Change.SPEED: "Same training",
    Change.PRECISION: "With other precision",
    Change.LEARNING: "With another batch (check that it still learns as well)",
}


def ranked_blocks(result: Result) -> list[Block]:
    blocks: list[Block] = [describe_machine(result)]
    if result.partial:
        blocks.append("This result is partial: the run ended before all its trials.")
    rankings = rank(result)
    for ranking in rankings:
        blocks += _ranking_blocks(result, ranking)
    gains = {numbers.gain(row)[-1] for ranking in rankings for row in ranking.rows}
    legend = {
        "~": "~ means no difference from the baseline beyond the noise.",
        "?": "? means that one trial cannot show the noise. Use --repeats 3 or more.",
    }
    return blocks + [Item(text) for sign, text in legend.items() if sign in gains]


def describe_machine(result: Result) -> str:
    machine = result.machine
    parts = [
        result.label,
        machine.get("gpu") or "no GPU",
        machine.get("cpu"),
        f"{machine.get('usable_cores')} cores",
        f"torch {machine.get('torch')}",
    ]
    return ", ".join(dict.fromkeys(str(part) for part in parts if part))


def _ranking_blocks(result: Result, ranking: Ranking) -> list[Block]:
    data = result.data.get(str((ranking.rows or ranking.unmeasured)[0].case.workload), {})
    kind = "its own data" if data.get("kind") == "workload" else f"{data.get('kind')} data"
    size = f" ({data['size']:,} samples)" if isinstance(data.get("size"), int) else ""
    blocks: list[Block] = [
        Heading(f"{ranking.title} on {kind}{size}"),
        f"Baseline: {ranking.baseline_words}",
    ]
    ordered = [row for change in Change for row in ranking.section(change)]
    places = {row.case.id: f"#{number}" for number, row in enumerate(ordered, start=1)}
    rows: list[Sequence[str] | str] = []
    for change in Change:
        if section := ranking.section(change):
            rows += [change.value, *(_cells(result, row, places[row.case.id]) for row in section)]
    if rows:
        tokens = ["Tokens/s"] if ordered[0].case.number("tokens_per_second") else []
        blocks.append(Table([*_COLUMNS[:3], *tokens, *_COLUMNS[3:]], rows, text_columns=(1,)))
    blocks += map(Item, verdicts(ranking, places))
    blocks += _grouped((note, places[row.case.id]) for row in ordered for note in _notes(row))
    blocks += _grouped(
        (f"{row.case.status.replace('_', ' ')}. {row.case.reason}", f"[{row.words}]")
        for row in ranking.unmeasured
    )
    if learners := [row for row in ordered if row.case.readings.get("scores")]:
        blocks += _learning_blocks(result, learners, places)
    return blocks


def _learning_blocks(result: Result, rows: list[Row], places: dict[str, str]) -> list[Block]:
    cells = []
    for row in sorted(rows, key=lambda row: row.case.number("seconds_to_target") or math.inf):
        seeds = row.case.each("seconds_to_target")
        reached = [seconds for seconds in seeds if seconds is not None]
        seconds = row.case.number("seconds_to_target")
        cells.append(
            [
                places[row.case.id].removeprefix("#"),
                row.words,
                "not reached" if seconds is None else numbers.rate(seconds),
                f"{numbers.rate(min(reached))} to {numbers.rate(max(reached))}" if reached else "",
                numbers.fixed(row.case.number("epochs_to_target"), "{:g}"),
                f"{len(reached)} of {len(seeds)}",
            ]
        )
    goal, limit = (result.scenario.get(key) for key in ("target", "max_epochs"))
    return [
        Heading(f"Time to a validation score of {goal}, within {limit} epochs"),
        Table((*_COLUMNS[:2], "Seconds", "Range", "Epochs", "Seeds"), cells, text_columns=(1,)),
    ]


def _cells(result: Result, row: Row, place: str) -> list[str]:
    case = row.case
    return [
        place.removeprefix("#"),
        row.words,
        numbers.rate(case.rate),
        *([numbers.rate(tokens)] if (tokens := case.number("tokens_per_second")) else []),
        numbers.margin(case),
        numbers.gain(row),
        numbers.fixed(case.number("gpu_utilization"), "{:.0f}%"),
        numbers.fixed(case.number("cpu_cores"), "{:.2f}"),
        numbers.size(numbers.memory_bytes(result, case)),
    ]


def verdicts(ranking: Ranking, names: dict[str, str]) -> list[str]:
    """For each kind of change, the winner, or that the noise allows none."""
    if ranking.baseline is None:
        return ["No speed-up is given: the baseline was not measured."] if ranking.rows else []
    sentences = []
    for change, price in _PRICE.items():
        rivals = [row for row in ranking.section(change) if not row.is_baseline]
        if not any(row.speedup and row.speedup.p_value is not None for row in rivals):
            continue
        leaders = ranking.leaders(change)
        if not leaders:
            sentences.append(f"{price}: nothing beats the baseline by more than the noise.")
            continue
        best = f"{names[leaders[0].case.id]} is {numbers.gain(leaders[0])} as fast as the baseline"
        tied = _listed([names[row.case.id] for row in leaders[1:]])
        ending = (
            f". No single winner: it is within the noise of {tied}" if tied else ", and the fastest"
        )
        sentences.append(f"{price}: {best}{ending}.")
    return sentences


def _notes(row: Row) -> list[str]:
    notes = row.case.notes
    if row.case.settings["reuse_batch"]:
        notes.append("One batch again and again: a ceiling, not real training.")
    if row.case.settings["batch_size"] == "max":
        size = numbers.fixed(row.case.number("batch_size_used"), "{:,.0f}")
        notes.append(f'batch_size = "max" came to {size}.')
    for kind, place in (("gpu", "GPU"), ("host", "Host")):
        if leak := row.case.number(f"{kind}_leak_bytes_per_step"):
            notes.append(f"{place} memory grows by {numbers.size(leak)} a step.")
    if seconds := row.case.number("compile_seconds"):
        notes.append(f"Compiling took {seconds:.0f} s, which the throughput leaves out.")
    return notes


def _grouped(pairs: Iterable[tuple[str, str]]) -> list[Block]:
    """Each message once, after the cases that it concerns."""
    concerned = defaultdict(list)
    for message, name in pairs:
        concerned[message].append(name)
    return [Item(f"{_listed(names)}: {message}") for message, names in concerned.items()]


def _listed(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
