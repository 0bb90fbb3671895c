"""One machine's ranked table, with what it means."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from trainsweep.analysis.diagnosis import BUSY_PERCENT, advice, diagnose_case
from trainsweep.analysis.effects import best_row
from trainsweep.analysis.machines import cost_per_million
from trainsweep.analysis.ranking import Ranking, Row, rank
from trainsweep.analysis.reliability import check_note
from trainsweep.analysis.scaling import imbalance
from trainsweep.plan.axes import Change
from trainsweep.report import blocks, numbers
from trainsweep.report.answer import LIMITS, warnings
from trainsweep.report.blocks import Block, Heading, Item, Table
from trainsweep.result.records import Result

_NAMES = ("#", "Change from the baseline")
_MOST_DIAGNOSED = 12
_CHANGE_TITLES = {
    Change.SPEED: "Same training",
    Change.PRECISION: "With other precision",
    Change.LEARNING: "With another batch (check that it still learns as well)",
}


def ranked_blocks(result: Result, price: float | None = None) -> list[Block]:
    parts = [*warning_blocks([result]), describe_machine(result)]
    rankings = rank(result)
    for ranking in rankings:
        parts += ranking_blocks(result, ranking, price)
    return parts + legend_blocks(result, rankings)


def warning_blocks(results: Sequence[Result]) -> list[Block]:
    return [Heading(text) for text in warnings(results)]


def describe_machine(result: Result) -> str:
    machine = result.machine
    parts = [
        result.name,
        None if result.foreign else machine.get("gpu") or "no GPU",
        machine.get("cpu"),
        machine.get("usable_cores") and f"{machine['usable_cores']} cores",
        machine.get("torch") and f"torch {machine['torch']}",
        result.pooled > 1 and f"{result.pooled} files pooled",
        result.partial and "partial: it lacks some of its trials",
    ]
    return ", ".join(dict.fromkeys(str(part) for part in parts if part))


def legend_blocks(result: Result, rankings: Sequence[Ranking]) -> list[Block]:
    rows = [row for ranking in rankings for row in ranking.rows]
    signs = {numbers.gain(row)[-1] for row in rows}
    signs |= {numbers.limit(diagnose_case(row.case, result.machine))[-1] for row in rows}
    legend = {
        "~": "~ means no difference from the baseline beyond the noise.",
        "?": "? means that one trial cannot show the noise. Use --repeats 3 or more.",
        "!": f"! means that the GPU is under {BUSY_PERCENT}% busy.",
    }
    if any(row.case.disturbed for row in rows):
        legend["?"] = "? means that the case or its baseline was disturbed, or had one trial."
    texts = [text for sign, text in legend.items() if sign in signs]
    if any((row.case.number("epoch_share") or 1) < 1 for row in rows):
        texts.append(
            "Epoch is how much of one was timed. A rare pause, such as a checkpoint, may lie in"
            " the rest: --whole-epochs times it all."
        )
    return list(map(Item, texts))


def ranking_blocks(result: Result, ranking: Ranking, price: float | None) -> list[Block]:
    some = (ranking.rows or ranking.unmeasured)[0].case
    data = result.data.get(str(some.workload), {})
    kind = "its own data" if data.get("kind") == "workload" else f"{data.get('kind')} data"
    count = some.number("epoch_samples") if some.args else data.get("size")  # args may change it
    size = f" ({count:,} samples)" if isinstance(count, int) else ""
    parts: list[Block] = [
        Heading(f"{ranking.title} on {kind}{size}"),
        f"Baseline: {ranking.baseline_words}",
    ]
    places = {row.case.id: f"#{n}" for n, row in enumerate(ranking.numbered, start=1)}
    if ranking.rows:
        parts.append(_table(result, ranking, places, price))
    parts += [Item(numbers.COST_LEGEND)] if price and ranking.rows else []
    parts += map(Item, _verdicts(ranking, places))
    parts += _diagnoses(result, ranking, places, _MOST_DIAGNOSED)
    parts += _remarks(ranking, places)
    if learners := [row for row in ranking.numbered if row.case.readings.get("scores")]:
        parts += _learning_blocks(result, learners, places)
    return parts


def diagnosis_blocks(result: Result) -> list[Block]:
    """What limits each workload's baseline and best case, and the remarks on all its cases."""
    parts: list[Block] = []
    for ranking in rank(result):
        names = {row.case.id: f"{ranking.title} [{row.words}]" for row in ranking.rows}
        parts += _diagnoses(result, ranking, names, 0) + _remarks(ranking, names)
    return parts


def _remarks(ranking: Ranking, names: dict[str, str]) -> list[Block]:
    notes = [(note, names[row.case.id]) for row in ranking.numbered for note in _notes(row)]
    reasons = [
        (f"{row.case.status.replace('_', ' ')}. {row.case.reason or ''}", f"[{row.words}]")
        for row in ranking.unmeasured
    ]
    return _grouped([*notes, *reasons])


def _table(result: Result, ranking: Ranking, places: dict[str, str], price: float | None) -> Table:
    def cells(row: Row) -> dict[str, str]:
        case = row.case
        optional = {
            "Tokens/s": ranking.rows[0].case.number("tokens_per_second")
            and numbers.rate(case.number("tokens_per_second")),
            "Cost/1M": price and numbers.cost(cost_per_million(case, price)),
        }
        return {
            **dict(zip(_NAMES, (places[case.id].removeprefix("#"), row.words), strict=True)),
            "Samples/s": numbers.rate(case.rate),
            "95%": numbers.margin(case),
            "Speed-up": numbers.gain(row),
            **{title: text for title, text in optional.items() if text},
            "Epoch": numbers.epoch_share(case),
            "GPU": numbers.percent(case.number("gpu_utilization")),
            "Cores": numbers.fixed(case.number("cpu_cores"), "{:.2f}"),
            "Memory": numbers.size(numbers.memory_bytes(result, case)),
            "Limit": numbers.limit(diagnose_case(case, result.machine)),
        }

    rows: list[blocks.Row] = []
    for change in Change:
        if section := ranking.section(change):
            rows += [change.value, *(list(cells(row).values()) for row in section)]
    titles = list(cells(ranking.rows[0]))
    return Table(titles, rows, text_columns=(1, len(titles) - 1))


def _verdicts(ranking: Ranking, names: dict[str, str]) -> list[str]:
    """For each kind of change, the winner, or that the noise allows none."""
    if ranking.baseline is None:
        return ["No speed-up is given: the baseline was not measured."] if ranking.rows else []
    sentences = []
    for change, kind in _CHANGE_TITLES.items():
        rivals = [row for row in ranking.section(change) if not row.is_baseline]
        rivals = [row for row in rivals if row.case.checked is not False]
        leaders, undecided = ranking.leaders(change), ranking.undecided(change)
        if undecided and not leaders:
            listed = _listed([names[row.case.id] for row in undecided])
            sentences.append(f"{kind}: this run could not tell {listed} from the baseline.")
            continue
        if not any(row.speedup and row.speedup.p_value is not None for row in rivals):
            continue
        if not leaders:
            sentences.append(f"{kind}: nothing beats the baseline by more than the noise.")
            continue
        best = f"{names[leaders[0].case.id]} is {numbers.gain(leaders[0])} as fast as the baseline"
        tied = _listed([names[row.case.id] for row in leaders[1:]])
        ending = ", and the fastest of its kind"
        if tied:
            ending = f". No single winner: it is within the noise of {tied}"
        elif any(row.case.disturbed for row in rivals):
            ending = ", and the fastest of those that were not disturbed"
        sentences.append(f"{kind}: {best}{ending}.")
    return sentences


def _diagnoses(result: Result, ranking: Ranking, names: dict[str, str], most: int) -> list[Block]:
    """The evidence for the baseline and the best case, and advice for up to `most` idle GPUs."""
    chief = [row for row in (ranking.baseline, best_row(ranking)) if row]
    parts: list[Block] = []
    for row in chief:
        diagnosis = diagnose_case(row.case, result.machine)
        assert diagnosis is not None
        text = f"{names[row.case.id]} {LIMITS[diagnosis.bottleneck]}: {diagnosis.evidence}."
        if diagnosis.wants_advice:
            text += f" {advice(row.case, ranking, result.machine)}"
        elif diagnosis.bottleneck and row.case.number("gpu_utilization") is not None:
            activity = row.case.number("sm_activity")
            share = f": {activity or 0:.0f}% of its multiprocessors are active"
            text += f" Busy is not saturated{'' if activity is None else share}."
        parts.append(Item(text))
    idle = [
        row
        for row in ranking.numbered
        if most and not any(row is other for other in chief)
        if (found := diagnose_case(row.case, result.machine)) and found.idle_gpu
    ]
    parts += _grouped(
        (advice(row.case, ranking, result.machine), names[row.case.id]) for row in idle[:most]
    )
    if (more := len(idle) - most) > 0:
        parts.append(Item(f"The report's table of all cases has advice for {more} more."))
    return parts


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
        Table((*_NAMES, "Seconds", "Range", "Epochs", "Seeds"), cells, text_columns=(1,)),
    ]


def _notes(row: Row) -> list[str]:
    notes = row.case.notes + imbalance(row.case)
    notes += filter(None, [check_note(row.case)])
    if row.case.disturbed:
        notes.append("Disturbed, so its figures may be off by any amount.")
    elif row.case.number("retries"):
        notes.append("A trial was disturbed, and was measured again.")
    if first := row.case.number("first_epoch_samples_per_second"):
        notes.append(
            f"These are its later epochs. The first gives {numbers.rate(first)} samples/s."
        )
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
    most = most if all(len(name) < 8 for name in names) else 2
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
