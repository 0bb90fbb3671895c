"""What each setting does, read from cases that differ in little else."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainsweep.analysis.ranking import Ranking, Row, changed, differences, ratio_of
from trainsweep.analysis.statistics import Ratio
from trainsweep.plan.axes import Change
from trainsweep.plan.cases import spell
from trainsweep.plan.settings import AXES, Flat, idle_axes, without_idle
from trainsweep.result.records import CaseResult

_SAME_COST = 1.02


@dataclass(frozen=True)
class Step:
    row: Row
    words: str
    """What it adds to the step before."""
    gain: Ratio | None
    differs: bool
    """Whether that gain is beyond the noise."""


@dataclass(frozen=True)
class Slice:
    """The cells of a heat map: cases that differ in two settings alone."""

    names: tuple[str, str]
    cells: dict[tuple[Any, Any], CaseResult]
    held: str


def best_row(ranking: Ranking) -> Row | None:
    """The case to advise: the fastest sure gain in speed alone or, failing that, in precision.

    A case that changes what is learned is never advised, since throughput cannot judge it.
    """
    return ranking.leader(Change.SPEED) or ranking.leader(Change.PRECISION)


def parents(ranking: Ranking) -> dict[str, Row]:
    """The row that each case builds on, by id: the one with most of its changes, and no other.

    Among equals it is the one that changes the training least, so that a change of precision or
    batch is measured on its own wherever the run allows.
    """
    changes = {
        row.case.id: frozenset(changed(row.case.settings, ranking.baseline_settings).items())
        for row in ranking.rows
    }
    sound = {
        changes[row.case.id]: row
        for row in ranking.rows
        if row.case.trials and row.case.checked is not False
    }
    found, order = {}, list(Change)
    for row in ranking.rows:
        own, kinds = changes[row.case.id], order[: order.index(row.change) + 1]
        # In a large grid one change less is nearly always there, which saves the search.
        below = [sound[less] for change in own if (less := own - {change}) in sound]
        below = [other for other in below if other.change in kinds] or [
            other for less, other in sound.items() if less < own and other.change in kinds
        ]
        if below:
            found[row.case.id] = min(
                below,
                key=lambda other: (
                    -len(changes[other.case.id]),
                    order.index(other.change),
                    bool(other.case.disturbed),
                    other.case.seconds,
                    other.case.id,
                ),
            )
    return found


def ladder(ranking: Ranking, top: Row) -> list[Step]:
    """The measured cases that lead from the baseline to `top`, each building on the one before."""
    below, rows = parents(ranking), [top]
    while parent := below.get(rows[0].case.id):
        rows.insert(0, parent)
    if not rows[0].is_baseline or not top.case.trials:
        return []
    steps = [Step(rows[0], "baseline", None, False)]
    for before, row in itertools.pairwise(rows):
        gain = ratio_of(row.case, before.case, paired=True)
        differs = row.differs if before.is_baseline else gain.differs  # as the table has it
        steps.append(Step(row, f"+ {added(ranking, row, before)}", gain, differs))
    return steps


def added(ranking: Ranking, row: Row, parent: Row) -> str:
    """The changes from the baseline that the row has, and its parent has not."""
    own, had = (changed(r.case.settings, ranking.baseline_settings) for r in (row, parent))
    return ", ".join(spell(key, value) for key, value in own.items() if key not in had)


def axis_effects(ranking: Ranking) -> dict[str, list[Ratio]]:
    """Each setting's speed-ups, from pairs of cases that differ in that setting alone."""
    baseline = ranking.baseline_settings
    measured = {_key(row.case.settings): row.case for row in ranking.rows if row.case.trials}
    effects = defaultdict(list)
    for case in measured.values():
        own = changed(case.settings, baseline)
        for axis, value in own.items():
            plain = {**case.settings, axis: baseline.get(axis)}
            revived = {key: baseline[key] for key in idle_axes(case.settings)}
            twin = measured.get(_key(plain | revived)) or measured.get(_key(plain))
            if twin is not None and twin is not case and axis in AXES:
                # What the twin has no use for comes with the setting, as `devices` with `parallel`.
                along = [
                    (key, case.settings[key])
                    for key in idle_axes(twin.settings)
                    if key in own and key != axis
                ]
                effects[(axis, value), *along].append(ratio_of(case, twin, paired=True))
    order = sorted(
        effects, key=lambda pairs: [(list(AXES).index(k), sort_key(v)) for k, v in pairs]
    )
    return {", ".join(spell(*pair) for pair in pairs): effects[pairs] for pairs in order}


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
    """The cases that no other beats in both speed and cost, cheapest first.

    A case is left out too where the next faster one costs next to no more.
    """
    best: list[CaseResult] = []
    for case in sorted(cases, key=lambda case: (cost(case), case.seconds)):
        if not best or (case.rate or 0) > (best[-1].rate or 0):
            best.append(case)
    dearer = [*map(cost, best[1:]), math.inf]
    return [own for own, next_ in zip(best, dearer, strict=False) if next_ > _SAME_COST * cost(own)]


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
