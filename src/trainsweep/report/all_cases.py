"""The report's table of all cases."""

from collections.abc import Mapping, Sequence

from trainsweep.analysis.diagnosis import advice, diagnose_case
from trainsweep.analysis.machines import cost_per_million
from trainsweep.analysis.ranking import Row, rank
from trainsweep.analysis.reliability import check_note
from trainsweep.report import numbers
from trainsweep.result.records import CaseResult, Result

Cell = tuple[str, float | None]
"""Its text and, for a number, the value to sort by."""


def all_cases(
    machines: Sequence[Result], prices: Mapping[str, float]
) -> tuple[list[str], list[tuple[list[Cell], str]]]:
    """The columns, and each case's cells and remarks."""
    table = []
    for machine in machines:
        ranked = {row.case.id: (row, ranking) for ranking in rank(machine) for row in ranking.rows}
        for case in machine.cases:
            row, ranking = ranked.get(case.id, (None, None))
            remarks = [case.reason, check_note(case), *case.notes]
            if ranking and (diagnosis := diagnose_case(case, machine.machine)):
                remarks.insert(0, f"{diagnosis.evidence[0].upper()}{diagnosis.evidence[1:]}.")
                if diagnosis.wants_advice:
                    remarks.append(advice(case, ranking, machine.machine))
            table.append((_cells(machine, case, row, prices), " ".join(filter(None, remarks))))
    columns = list(dict.fromkeys(name for cells, _ in table for name in cells))
    missing = numbers.MISSING, None
    return columns, [([cells.get(c, missing) for c in columns], text) for cells, text in table]


def _cells(
    machine: Result, case: CaseResult, row: Row | None, prices: Mapping[str, float]
) -> dict[str, Cell]:
    cells: dict[str, Cell] = {
        "Machine": (machine.name, None),
        "Case": (case.id, None),
        "Status": (case.status.replace("_", " "), None),
    }
    if case.workload is None:
        return cells | {"Median time": (numbers.duration(case.seconds), case.seconds)}
    busy, cores = case.number("gpu_utilization"), case.number("cpu_cores")
    memory = numbers.memory_bytes(machine, case)
    cost = cost_per_million(case, prices.get(machine.label))
    gain = row.speedup.value if row and row.speedup else None
    return cells | {
        "Samples/s": (numbers.rate(case.rate), case.rate),
        "95%": (numbers.margin(case), numbers.margin_percent(case)),
        "Speed-up": (numbers.gain(row) if row else numbers.MISSING, gain),
        "GPU": (numbers.percent(busy), busy),
        "Cores": (numbers.fixed(cores, "{:.2f}"), cores),
        "Memory": (numbers.size(memory), memory),
        **({"Cost/1M": (numbers.cost(cost), cost)} if prices else {}),
        "Limit": (numbers.limit(diagnose_case(case, machine.machine)), None),
    }
