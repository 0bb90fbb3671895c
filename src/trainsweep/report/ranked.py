"""One machine's ranked tables, with their notes and legend."""

import math
from collections.abc import Sequence
from datetime import datetime

from trainsweep.analysis.diagnosis import BUSY_PERCENT, diagnose_case
from trainsweep.analysis.prices import cost_per_million
from trainsweep.analysis.ranking import Ranking, Row, rank
from trainsweep.plan.axes import Change
from trainsweep.report import blocks, numbers
from trainsweep.report.answer import answer
from trainsweep.report.blocks import Block, Heading, Item, Table
from trainsweep.report.names import row_words
from trainsweep.report.remarks import remarks
from trainsweep.result.records import Result

_NAMES = ("#", "Change")


def ranked_blocks(result: Result, price: float | None = None) -> list[Block]:
    """What ends a run: the answer, then a table for each workload."""
    parts = answer([result], {result.label: price} if price else {})
    rankings = rank(result)
    for ranking in rankings:
        parts += ranking_blocks(result, ranking, price)
    return [*parts, describe_machine(result), *legend_blocks(result, rankings)]


def describe_machine(result: Result) -> str:
    machine, day = result.machine, _day(result.datetime)
    parts = [
        result.name,
        None if result.foreign else machine.get("gpu") or "no GPU",
        machine.get("cpu"),
        machine.get("usable_cores")
        and f"{machine['usable_cores']} core{'s' * (machine['usable_cores'] != 1)}",
        machine.get("torch") and f"torch {machine['torch']}",
        result.pooled > 1 and f"{result.pooled} files pooled",
        day and f"{'one of them ' if result.pooled > 1 else ''}measured on {day}",
    ]
    return ", ".join(dict.fromkeys(str(part) for part in parts if part))


def _day(moment: str | None) -> str | None:
    try:
        return datetime.fromisoformat(moment or "").date().isoformat()
    except ValueError:
        return None


def legend_blocks(result: Result, rankings: Sequence[Ranking]) -> list[Block]:
    rows = [row for ranking in rankings for row in ranking.rows]
    signs = {numbers.gain(row)[-1] for row in rows}
    signs |= {numbers.limit(diagnose_case(row.case, result.machine))[-1] for row in rows}
    signs |= {words[:1] for ranking in rankings for words in row_words(ranking).values()}
    legend = {
        "#": '"#2 + x" is row 2 with x added. Every speed-up is against the baseline.',
        **numbers.SIGNS,
        "!": f"! means that the GPU is under {BUSY_PERCENT}% busy.",
    }
    texts = [text for sign, text in legend.items() if sign in signs]
    if any(map(_is_sampled, rows)):
        rest = (
            " A rare pause, such as a checkpoint, may lie in the rest: --whole-epochs times it all."
        )
        texts.append(
            "Epoch is how much of one was timed." + rest * (not result.scenario.get("suite"))
        )
    if most := max((row.case.number("matmul_share") or 0 for row in rows), default=0):
        over = " It can pass 100%, since a kernel may skip work that is counted." * (most > 0.9)
        texts.append(f"Matmul is {numbers.MATMUL_SHARE}{over}")
    return list(map(Item, texts))


def ranking_blocks(result: Result, ranking: Ranking, price: float | None) -> list[Block]:
    """A workload's table, and the notes that the answer leaves out."""
    parts: list[Block] = [
        Heading(ranking.title + _data(result, ranking)),
        f"Baseline: {ranking.baseline_words}.{_trials(ranking)}",
    ]
    if ranking.rows:
        parts.append(_table(result, ranking, price))
    parts += [Item(numbers.cost_legend(ranking.unit))] if price and ranking.rows else []
    parts += map(Item, remarks(ranking, ranking.places).details)
    if learners := [row for row in ranking.numbered if row.case.readings.get("scores")]:
        parts += _learning_blocks(result, ranking, learners)
    return parts


def _data(result: Result, ranking: Ranking) -> str:
    some = (ranking.rows or ranking.unmeasured)[0].case
    data = result.data.get(str(some.workload), {})
    if not (kind := data.get("kind")):
        return ""
    count = some.number("epoch_samples") if some.args else data.get("size")  # args may change it
    size = f" ({count:,} samples)" if isinstance(count, int) and ranking.unit == "sample" else ""
    return f" on {'its own' if kind in ('workload', 'script') else kind} data{size}"


def _trials(ranking: Ranking) -> str:
    counts = sorted({len(row.case.trials) for row in ranking.rows})
    if not counts:
        return ""
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    return f" {span} trial{'' if span == '1' else 's'} a case."


def _is_sampled(row: Row) -> bool:
    return (row.case.number("epoch_share") or 1) < 1


def _table(result: Result, ranking: Ranking, price: float | None) -> Table:
    words = row_words(ranking)
    has_tokens = ranking.unit != "token" and ranking.rows[0].case.number("tokens_per_second")
    has_epoch = any(row.case.number("epoch_share") is not None for row in ranking.rows)
    has_share = any(row.case.number("matmul_share") for row in ranking.rows)
    has_gpu = result.machine.get("gpu")

    def cells(row: Row) -> dict[str, str]:
        case = row.case
        place = ranking.places[case.id].removeprefix("#")
        found = [
            *zip(_NAMES, (place, words[case.id]), strict=True),
            (numbers.rate_title(ranking.unit), numbers.rate(case.rate)),
            ("95%", numbers.margin(case)),
            ("Speed-up", numbers.gain(row)),
            has_tokens and ("Tokens/s", numbers.rate(case.number("tokens_per_second"))),
            price
            and (numbers.cost_title(ranking.unit), numbers.cost(cost_per_million(case, price))),
            has_share and ("Matmul", numbers.fixed(case.number("matmul_share"), "{:.0%}")),
            has_epoch and ("Epoch", numbers.epoch_share(case)),
            has_gpu and ("GPU", numbers.percent(case.number("gpu_utilization"))),
            ("Cores", numbers.fixed(case.number("cpu_cores"), "{:.2f}")),
            ("Memory", numbers.size(numbers.memory_bytes(result, case))),
            ("Limit", numbers.limit(diagnose_case(case, result.machine))),
        ]
        return dict(cell for cell in found if isinstance(cell, tuple))

    rows: list[blocks.Row] = []
    for change in Change:
        if section := ranking.section(change):
            rows += [change.value, *(list(cells(row).values()) for row in section)]
    titles = list(cells(ranking.rows[0]))
    return Table(titles, rows, text_columns=(1, len(titles) - 1))


def _learning_blocks(result: Result, ranking: Ranking, rows: list[Row]) -> list[Block]:
    cells, words = [], row_words(ranking)
    for row in sorted(rows, key=lambda row: row.case.number("seconds_to_target") or math.inf):
        seeds = row.case.each("seconds_to_target")
        reached = [seconds for seconds in seeds if seconds is not None]
        seconds = row.case.number("seconds_to_target")
        cells.append(
            [
                ranking.places[row.case.id].removeprefix("#"),
                words[row.case.id],
                "not reached" if seconds is None else numbers.rate(seconds),
                f"{numbers.rate(min(reached))} to {numbers.rate(max(reached))}" if reached else "",
                numbers.fixed(row.case.number("epochs_to_target"), "{:g}"),
                f"{len(reached)} of {len(seeds)}",
            ]
        )
    goal, limit = (result.scenario.get(key) for key in ("target", "max_epochs"))
    return [
        Heading(f"Time to a validation score of {goal}, within {limit} epochs"),
        Table((*_NAMES, "Seconds", "Range", "Epochs", "Seeds"), cells, text_columns=(1,)),
    ]
