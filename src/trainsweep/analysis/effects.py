"""What each setting does, read from cases that differ in little else."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainsweep.analysis.ranking import Ranking, Row, changed, differences
from trainsweep.analysis.statistics import Ratio, speedup
from trainsweep.plan.axes import Change
from trainsweep.plan.cases import spell
from trainsweep.plan.settings import AXES, Flat, idle_axes, without_idle
from trainsweep.result.records import CaseResult


@dataclass(frozen=True)
class Step:
    row: Row
    words: str
    """What it adds to the step before."""
    gain: Ratio | None


@dataclass(frozen=True)
class Slice:
    """The cells of a heat map: cases that differ in two settings alone."""

    names: tuple[str, str]
    cells: dict[tuple[Any, Any], CaseResult]
    held: str


def best_row(ranking: Ranking) -> Row | None:
    """The fastest significant gain that learns the same or, failing that, with another batch."""
    for kinds in ((Change.SPEED, Change.PRECISION), (Change.LEARNING,)):
        leaders = [rows[0] for kind in kinds if (rows := ranking.leaders(kind))]
        if leaders:
            return min(leaders, key=lambda row: row.case.seconds or 0)
    return None


def ladder(ranking: Ranking, top: Row) -> list[Step]:
    """The longest chain of measured cases that each add some of the top case's changes."""
    start = ranking.baseline
    if start is None:
        return []
    goal = changed(top.case.settings, start.case.settings).items()
    rungs = [
        (set(changes.items()), row)
        for row in ranking.rows
        if row.case.trials
        and (changes := changed(row.case.settings, start.case.settings)).items() <= goal
    ]
    chains: list[tuple[set[Any], list[Row]]] = []
    for changes_, row in sorted(rungs, key=lambda rung: len(rung[0])):
        below = [chain for earlier, chain in chains if earlier < changes_]
        longest = max(below, key=lambda c: (len(c), sum(r.case.rate or 0 for r in c)), default=[])
        chains.append((changes_, [*longest, row]))
    steps = [Step(start, "baseline", None)]
    for before, row in itertools.pairwise(chains[-1][1]):
        words = differences(row.case.settings, before.case.settings)
        gain = speedup(row.case.trials, before.case.trials, paired=True)
        steps.append(Step(row, f"+ {words}", gain))
    return steps


def axis_effects(ranking: Ranking) -> dict[str, list[Ratio]]:
    """Each setting's speed-ups, from pairs of cases that differ in that setting alone."""
    baseline = ranking.baseline_settings
    measured = {_key(row.case.settings): row.case for row in ranking.rows if row.case.trials}
    effects = defaultdict(list)
    for case in measured.values():
        for axis, value in changed(case.settings, baseline).items():
            plain = {**case.settings, axis: baseline.get(axis)}
            revived = {key: baseline[key] for key in idle_axes(case.settings)}
            twin = measured.get(_key(plain | revived)) or measured.get(_key(plain))
            if twin is not None and twin is not case and axis in AXES:
                effects[axis, value].append(speedup(case.trials, twin.trials, paired=True))
    order = sorted(effects, key=lambda pair: (list(AXES).index(pair[0]), sort_key(pair[1])))
    return {spell(*pair): effects[pair] for pair in order}


def slices(ranking: Ranking) -> list[Slice]:
    """The fullest table for each pair of axes that is worth a heat map."""
    cases = [row.case for row in (*ranking.rows, *ranking.unmeasured)]
    found = (
        _slice(ranking, cases, ("num_workers", "batch_size")),
        _slice(ranking, cases, ("batch_size", "amp")),
        _slice(ranking, cases, ("batch_size", "accumulation_steps"), by_effective_batch=True),
    )
    return [table for table in found if table]


def frontier(cases: Sequence[CaseResult], cost: Callable[[CaseResult], float]) -> list[CaseResult]:
    """The cases that no other beats in both speed and cost, cheapest first."""
    best: list[CaseResult] = []
    for case in sorted(cases, key=lambda case: (cost(case), case.seconds)):
        if not best or (case.rate or 0) > (best[-1].rate or 0):
            best.append(case)
    return best


def sort_key(value: Any) -> tuple[int, Any]:
    """Numbers in order, then words, with "off" first."""
    return (1, "" if value == "off" else value) if isinstance(value, str) else (0, value)


def _key(settings: Flat) -> tuple[Any, ...]:
    return tuple(map(without_idle(settings).get, AXES))


def _slice(
    ranking: Ranking,
    cases: Sequence[CaseResult],
    axes: tuple[str, str],
    *,
    by_effective_batch: bool = False,
) -> Slice | None:
    tables: dict[tuple[Any, ...], dict[tuple[Any, Any], CaseResult]] = defaultdict(dict)
    for case in cases:
        row, column = (case.settings[axis] for axis in axes)
        if by_effective_batch and not (isinstance(row, int) and isinstance(column, int)):
            continue
        rest = tuple(case.settings[axis] for axis in AXES if axis not in axes)
        tables[rest][row * column if by_effective_batch else row, column] = case
    usable = [
        cells
        for cells in tables.values()
        if len(cells) > 2 and all(len(set(side)) > 1 for side in zip(*cells, strict=True))
        if any(case.seconds for case in cells.values())
    ]
    if not usable:
        return None

    def merit(cells: dict[tuple[Any, Any], CaseResult]) -> tuple[int, int]:
        """Prefers the table with the most cases, then the one nearest to the baseline."""
        ran = [case for case in cells.values() if case.status != "skipped"]
        return len(ran), -min(len(changed(c.settings, ranking.baseline_settings)) for c in ran)

    cells = max(usable, key=merit)
    some = next(iter(cells.values())).settings
    baseline = ranking.baseline_settings
    held = differences({**some, **{axis: baseline[axis] for axis in axes}}, baseline)
    return Slice(("effective batch" if by_effective_batch else axes[0], axes[1]), cells, held)
