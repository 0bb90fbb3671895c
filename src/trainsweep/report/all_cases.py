"""The report's table of all cases, with what its filter needs to know about each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainsweep.analysis.diagnosis import advice, diagnose_case
from trainsweep.analysis.prices import cost_per_million
from trainsweep.analysis.ranking import Ranking, Row, rank
from trainsweep.report import numbers
from trainsweep.report.foreign import speeds
from trainsweep.report.remarks import notes_on
from trainsweep.result.records import CaseResult, Result

Cell = tuple[str, float | None]
"""Its text and, for a number, the value to sort by."""
_FIRST = ("Case", "Machine", "Status")
_LAST = ("95%", "Speed-up", "Trials", "Matmul", "GPU", "Cores", "Memory", "Limit")
_MISSING = numbers.MISSING, None


@dataclass(frozen=True)
class Line:
    cells: list[Cell]
    remarks: str
    is_baseline: bool
    fields: dict[str, list[str]]
    """For each KEY that the filter takes in KEY=VALUE, the ways to write this case's value."""


def all_cases(
    machines: Sequence[Result], prices: Mapping[str, float]
) -> tuple[list[str], list[Line]]:
    """The columns, and a line for each case. Each unit has its own column to sort by."""
    table = []
    first = next((machine for machine in machines if machine.foreign), None)
    for machine in machines:
        ranked = {r.case.id: (r, g) for g in rank(machine) for r in (*g.rows, *g.unmeasured)}
        ratios = speeds(machine, first) if first and machine is not first else {}
        for case in machine.cases:
            cells: dict[str, Cell] = {
                "Case": (case.id, None),
                **({"Machine": (machine.name, None)} if len(machines) > 1 else {}),
                "Status": (case.status.replace("_", " "), None),
            }
            remarks = [case.reason]
            if case.id in ranked:
                cells |= _figures(machine, *ranked[case.id], prices)
                remarks += _remarks(machine, *ranked[case.id]) if case.seconds else case.notes
            else:
                cells["Median time"] = numbers.duration(case.seconds), case.seconds
                if first and (ratio := ratios.get(case.id)):
                    cells[f"Speed against {first.name}"] = f"{numbers.times(ratio)}?", ratio
            text, is_baseline = " ".join(filter(None, remarks)), machine.baseline_of(case) is case
            table.append((cells, text, is_baseline, _fields(machine, case)))
    titles = dict.fromkeys(title for cells, *_ in table for title in cells)
    middle = [title for title in titles if title not in (*_FIRST, *_LAST)]
    costs = [title for title in middle if title.startswith("Cost")]
    order = [*_FIRST, *(title for title in middle if title not in costs), *_LAST, *costs]
    columns = [title for title in order if title in titles]
    return columns, [
        Line([cells.get(title, _MISSING) for title in columns], text, is_baseline, fields)
        for cells, text, is_baseline, fields in table
    ]


def _figures(
    machine: Result, row: Row, ranking: Ranking, prices: Mapping[str, float]
) -> dict[str, Cell]:
    case = row.case
    busy, cores = case.number("gpu_utilization"), case.number("cpu_cores")
    memory = numbers.memory_bytes(machine, case)
    cost = cost_per_million(case, machine.price(prices))
    gain = (numbers.gain(row), row.speedup.value) if case.seconds and row.speedup else _MISSING
    return {
        numbers.rate_title(ranking.unit): (numbers.rate(case.rate), case.rate),
        "95%": (numbers.margin(case), numbers.margin_percent(case)),
        "Speed-up": gain,
        "Trials": (str(len(case.trials)), len(case.trials)),
        **({"Matmul": (f"{share:.0%}", share)} if (share := case.number("matmul_share")) else {}),
        **({"GPU": (numbers.percent(busy), busy)} if machine.machine.get("gpu") else {}),
        "Cores": (numbers.fixed(cores, "{:.2f}"), cores),
        "Memory": (numbers.size(memory), memory),
        "Limit": (numbers.limit(diagnose_case(case, machine.machine)), None),
        **({numbers.cost_title(ranking.unit): (numbers.cost(cost), cost)} if prices else {}),
    }


def _remarks(machine: Result, row: Row, ranking: Ranking) -> list[str]:
    remarks = notes_on(row.case)
    if diagnosis := diagnose_case(row.case, machine.machine):
        remarks.insert(0, f"{diagnosis.evidence[0].upper()}{diagnosis.evidence[1:]}.")
        if diagnosis.wants_advice:
            remarks.append(advice(row.case, ranking, machine.machine))
    return remarks


def _fields(machine: Result, case: CaseResult) -> dict[str, list[str]]:
    """Every setting, since a case's id leaves out those at their defaults."""
    fields = {key: _spellings(value) for key, value in case.known_settings.items()}
    fields["machine"] = [machine.name, machine.label]
    fields["status"] = [case.status, *(["oom"] if case.status == "out_of_memory" else [])]
    if case.workload:
        limit = numbers.limit(diagnose_case(case, machine.machine))
        fields |= {"workload": [case.workload], "limit": [limit, limit.removesuffix("!")]}
        fields["baseline"] = _spellings(machine.baseline_of(case) is case)
        if machine.scenario.get("suite"):
            fields["tuned"] = _spellings(bool(case.cell))
        fields.setdefault("batch_size", ["unknown"])
        if case.settings["amp"] == "off":
            fields["amp"].append("fp32")
    return {key.lower(): [text.lower() for text in texts] for key, texts in fields.items()}


def _spellings(value: object) -> list[str]:
    if isinstance(value, bool):
        return ["true", "on", "yes"] if value else ["false", "off", "no"]
    return [str(value)]
