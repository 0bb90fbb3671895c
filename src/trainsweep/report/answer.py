"""The opening of a run's table, of `compare` and of the report: warnings, then each workload."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainsweep.analysis.machines import (
    MachineComparison,
    compare_machines,
    faster_on_other_terms,
    host_gaps,
)
from trainsweep.analysis.ranking import Ranking, rank, title_of
from trainsweep.analysis.reliability import warning_for
from trainsweep.report.blocks import Block, Heading, Item
from trainsweep.report.findings import advised, cost_sentence, findings
from trainsweep.report.foreign import foreign_findings
from trainsweep.report.remarks import spelt_remarks
from trainsweep.report.scores import limit_blocks, score_blocks
from trainsweep.report.winners import other_terms, winners
from trainsweep.result.records import Result

_PARTIAL = "This result is partial: it lacks some of its trials."


def warnings(machines: Sequence[Result]) -> list[str]:
    """What must be said first: that cases were disturbed or unsteady, or the run is unfinished."""
    return [
        text if len(machines) == 1 else f"{machine.name}: {text}"
        for machine in machines
        for text in (warning_for(machine.cases), _PARTIAL if machine.partial else None)
        if text
    ]


def answer(
    machines: Sequence[Result], prices: Mapping[str, float], *, spelt: bool = False
) -> list[Block]:
    """With `spelt`, cases get their settings and not just their numbers in the ranked table."""
    blocks: list[Block] = list(map(Heading, warnings(machines)))
    own = [machine for machine in machines if not machine.foreign]
    blocks += score_blocks(own, prices) + limit_blocks(own)
    if len(own) == 1 and (spelt or len(machines) == 1):  # its numbered table follows
        for ranking in rank(own[0]):
            sentences = findings(own[0], ranking, own[0].price(prices), spelt=spelt)
            blocks += [Heading(f"{ranking.title} on {own[0].name}"), *map(Item, sentences)]
    else:
        blocks += _across_machines(own, prices)
    if files := [machine for machine in machines if machine.foreign]:
        count = len({case.id for file in files for case in file.cases})
        title = f"{count:,} benchmark{'' if count == 1 else 's'} from pytest-benchmark"
        blocks += [Heading(title), *map(Item, foreign_findings(files))]
    return blocks


def _across_machines(machines: Sequence[Result], prices: Mapping[str, float]) -> list[Block]:
    rankings: dict[str, list[tuple[Result, Ranking]]] = defaultdict(list)
    for machine in machines:
        for ranking in rank(machine):
            some = (ranking.rows or ranking.unmeasured)[0].case
            rankings[title_of(some)].append((machine, ranking))
    comparisons: dict[str, list[MachineComparison]] = defaultdict(list)
    for comparison in compare_machines(machines):
        comparisons[comparison.workload].append(comparison)
    blocks: list[Block] = []
    for workload, ranked in rankings.items():
        found, sentences = comparisons[workload], []
        alone = len({id(machine) for machine, _ in ranked}) == 1
        if not alone:
            sentences += winners(found, [ranking for _, ranking in ranked], prices)
            sentences += (other_terms(o, prices) for o in faster_on_other_terms(machines, found))
            if not found and any(ranking.rows for _, ranking in ranked):
                sentences.append("No machine measured a case that trains for real.")
        for machine, ranking in ranked:
            said = advised(machine, ranking, {})
            if alone and (cost := cost_sentence(ranking, machine.price(prices), {})):
                said.append(cost)
            sentences.append(f"On {machine.name}: {' '.join(said)}")
        sentences += host_gaps(machines, workload)
        for machine, ranking in ranked:
            sentences += [f"On {machine.name}: {text}" for text in spelt_remarks(ranking).warnings]
        blocks += [Heading(workload), *map(Item, sentences)]
    return blocks
