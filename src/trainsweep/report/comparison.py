"""Several machines side by side, for the terminal and for Markdown."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainsweep.analysis.diagnosis import diagnose_case
from trainsweep.analysis.facts import TITLES, differing_facts
from trainsweep.analysis.machines import MachineComparison, compare_machines
from trainsweep.analysis.prices import cost_per_million
from trainsweep.analysis.ranking import baseline_settings, differences, rank, ratio_of, title_of
from trainsweep.analysis.statistics import Ratio, significant_after_fdr
from trainsweep.plan.settings import DEFAULTS
from trainsweep.report import numbers
from trainsweep.report.answer import answer
from trainsweep.report.blocks import Block, Cell, Heading, Item, Row, Table
from trainsweep.report.findings import limits
from trainsweep.report.ranked import ranked_blocks
from trainsweep.report.remarks import spelt_remarks
from trainsweep.report.winners import caveats
from trainsweep.result.records import CaseResult, Result

_SIDE_BY_SIDE = 3  # beside the first machine, in 100 columns
_USED = {"batch_size_used": "batch size", "devices_used": "number of devices"}


def comparison_blocks(
    machines: Sequence[Result], prices: Mapping[str, float], *, narrow: bool
) -> list[Block]:
    if len(machines) == 1 and not machines[0].foreign:
        return ranked_blocks(machines[0], machines[0].price(prices))
    blocks = answer(machines, prices)
    blocks += [block for block in summary_blocks(machines, prices) if block not in blocks]
    for foreign in (False, True):
        if kind := [machine for machine in machines if machine.foreign == foreign]:
            blocks += case_blocks(kind, narrow=narrow)
    for machine in machines:
        for ranking in rank(machine):
            if found := limits(machine, ranking, {}) + spelt_remarks(ranking).details:
                blocks += [Heading(f"{ranking.title} on {machine.name}"), *map(Item, found)]
    return blocks


def summary_blocks(machines: Sequence[Result], prices: Mapping[str, float]) -> list[Block]:
    blocks: list[Block] = []
    if found := compare_machines(machines):
        blocks.append(
            Heading("Each machine's fastest case, at equal precision and effective batch")
        )
    for unit in dict.fromkeys(comparison.unit for comparison in found):
        alike = [comparison for comparison in found if comparison.unit == unit]
        rate, cost = numbers.rate_title(unit), [numbers.cost_title(unit)] if prices else []
        titles = ["Machine", "Fastest case", rate, "95%", "Against the fastest", "Limit", *cost]
        rows = [row for comparison in alike for row in _comparison_rows(comparison, prices)]
        blocks.append(Table(titles, rows, (0, 1, 5)))
        blocks += [Item(text) for comparison in alike for text in caveats(comparison)]
        blocks += [Item(numbers.cost_legend(unit))] if prices else []
    if differing := differing_facts(machines):
        changes: list[Row] = []
        for n, machine in enumerate(machines):
            has = (f"{TITLES.get(k, k)}: {v[n] or numbers.MISSING}" for k, v in differing.items())
            changes.append([machine.name, tuple(has)])
        blocks += [Heading("What differs"), Table(("Machine", "Has"), changes, (0, 1))]
    baselines: dict[str, Mapping[str, object]] = {}
    for machine in machines:
        for workload, own in machine.baselines.items():
            cases = [case for case in machine.cases if case.workload == workload]
            settings = DEFAULTS | dict(own)
            if (
                cases
                and "batch_size" not in (machine.baseline_of(cases[0]) or cases[0]).known_settings
            ):
                del settings["batch_size"]
            if words := differences(settings, baselines.setdefault(workload, own)):
                blocks.append(Item(f"{machine.name} has its own baseline for {workload}: {words}."))
        if machine.pooled > 1:
            blocks.append(Item(f"{machine.name} pools {machine.pooled} files."))
    return blocks


def _comparison_rows(comparison: MachineComparison, prices: Mapping[str, float]) -> list[Row]:
    rows: list[Row] = [comparison.title]
    for above, best in zip([None, *comparison.best_cases], comparison.best_cases, strict=False):
        case, machine = best.case, best.machine
        diagnosis = diagnose_case(case, machine.machine)
        cost = cost_per_million(case, machine.price(prices))
        rows.append(
            [
                machine.name,
                "the same" if above and above.words == best.words else best.words,
                numbers.rate(case.rate),
                numbers.margin(case),
                _ratio(best.ratio, best.ratio.differs) if above else "",
                numbers.limit(diagnosis),
                *([numbers.cost(cost)] if prices else []),
            ]
        )
    blank = [""] * (len(rows[-1]) - 2)
    return rows + [[machine.name, reason, *blank] for machine, reason in comparison.absent]


def case_blocks(machines: Sequence[Result], *, narrow: bool) -> list[Block]:
    """Every case's figure in each file, with its speed against the first."""
    first, foreign = machines[0], machines[0].foreign
    sections: dict[str, dict[str, str]] = defaultdict(dict)
    baselines: dict[str, Mapping[str, object]] = {}
    for machine in machines:
        for case in machine.cases:
            title = "" if foreign else title_of(case)
            if case.id not in sections[title]:
                baseline = baselines.setdefault(title, baseline_settings(machine, case))
                words = (
                    case.id if foreign else differences(case.known_settings, baseline) or "baseline"
                )
                sections[title][case.id] = words
    stacked = narrow and len(machines) > 2
    units = {case.unit or "" for machine in machines for case in machine.cases if case.seconds}
    mixed = len(units) > 1
    columns = [_column(machine, first, stacked=stacked, mixed=mixed) for machine in machines]
    unit = "Throughput" if len(units) != 1 else f"{units.pop().capitalize()}s per second"
    unit = "Median time" if foreign else unit
    against = f", and speed against {first.name}" if len(machines) > 1 else ""
    blocks: list[Block] = [Heading(f"{unit}{against}")]
    step = _SIDE_BY_SIDE if narrow else len(machines)
    for start in range(1, max(len(machines), 2), step):
        shown = [0, *range(start, min(start + step, len(machines)))]
        rows: list[Row] = []
        for title, cases in sections.items():
            if title:
                baseline_words = differences(baselines[title]) or "the defaults"
                rows.append(f"{title} (baseline: {baseline_words})")
            for name, words in cases.items():
                rows.append([words, *(columns[n].get(name, "-") for n in shown)])
        blocks.append(Table(["Case", *(machines[n].name for n in shown)], rows))
    signs = {sign for column in columns for cell in column.values() for sign in "".join(cell)}
    if mixed:
        blocks.append(Item("Figures in unlike units get no ratio."))
    if any(len(column) < sum(map(len, sections.values())) for column in columns):
        blocks.append(Item("A dash means that the file has no such case."))
    legend = {
        "(": "In brackets: the 95% interval of the ratio.",
        **numbers.SIGNS,
        "*": f"* means that the {' or the '.join(_USED.values())} came out differently there.",
    }
    return blocks + [Item(text) for sign, text in legend.items() if sign in signs]


def _column(machine: Result, first: Result, *, stacked: bool, mixed: bool) -> dict[str, Cell]:
    references = {c.id: c for c in first.cases if c.seconds and c.trials and machine is not first}
    ratios = {
        case.id: ratio_of(case, references[case.id])
        for case in machine.cases
        if case.seconds and case.trials and case.id in references
        if case.unit == references[case.id].unit
    }
    differs = dict(zip(ratios, significant_after_fdr(list(ratios.values())), strict=True))
    cells: dict[str, Cell] = {}
    for case in machine.cases:
        value = numbers.speed(case) if mixed and case.seconds else _value(case)
        if case.id in ratios:
            unlike = any(case.number(name) != references[case.id].number(name) for name in _USED)
            ratio = _ratio(ratios[case.id], differs[case.id]) + ("*" if unlike else "")
            cells[case.id] = (value, ratio) if stacked else f"{value}  {ratio:<19}"
        else:
            cells[case.id] = value if stacked or not ratios else f"{value}  {'':<19}"
    return cells


def _value(case: CaseResult) -> str:
    if case.seconds is None:
        return case.status.replace("_", " ")
    return numbers.rate(case.rate) if case.workload else numbers.duration(case.seconds)


def _ratio(ratio: Ratio, differs: bool) -> str:
    if ratio.low is None or ratio.high is None:
        return numbers.ratio(ratio, differs=False)
    interval = "–".join(numbers.times(bound).removesuffix("×") for bound in (ratio.low, ratio.high))
    return f"{numbers.ratio(ratio, differs)} ({interval})"
