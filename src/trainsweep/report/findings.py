"""What one machine's ranking shows: the case to use, which settings made its gain, and why."""

from collections.abc import Mapping, Sequence

from trainsweep.analysis.diagnosis import advice, diagnose_case
from trainsweep.analysis.effects import Step, best_row, ladder
from trainsweep.analysis.prices import cost_per_million
from trainsweep.analysis.ranking import Ranking, Row, changed, ratio_of
from trainsweep.analysis.statistics import LEAST_TRIALS
from trainsweep.plan.axes import Change
from trainsweep.report import numbers
from trainsweep.report.names import listed
from trainsweep.report.remarks import remarks
from trainsweep.result.records import CaseResult, Result

LIMITS = {
    "input": "waits for its data",
    "host": "is held back by its Python code",
    "device": "is limited by computation",
    None: "cannot be diagnosed",
}
_KINDS = {
    Change.SPEED: "At the same precision and batch",
    Change.PRECISION: "With other precision",
    Change.LEARNING: "With a change to what is learned",
}


def findings(
    machine: Result, ranking: Ranking, price: float | None, *, spelt: bool = False
) -> list[str]:
    """The sentences that go with a numbered table. With `spelt`, they can be read without it."""
    places, best = ranking.places, best_row(ranking)
    sentences, held_back = advised(machine, ranking, places), limits(machine, ranking, places)
    if spelt and best and held_back:  # why the baseline is slow belongs on a phone's first screen
        sentences.insert(1, held_back.pop(0))
    if ranking.baseline:
        kinds = [k for k in (Change.PRECISION, Change.LEARNING) if not best or best.change is not k]
        sentences += filter(None, (_other_kind(ranking, kind, spelt) for kind in kinds))
    sentences += filter(
        None, [_time_to_target(machine, ranking), cost_sentence(ranking, price, places)]
    )
    sentences += remarks(ranking, places).warnings  # after the cases that they concern are named
    return sentences + shortfall(machine, ranking) + held_back


def shortfall(machine: Result, ranking: Ranking) -> list[str]:
    """What the run's budget did not cover."""
    scenario = machine.scenario
    if not scenario.get("budget") or machine.partial or scenario.get("suite"):
        return []
    parts, fewest = [], min((len(row.case.trials) for row in ranking.rows), default=LEAST_TRIALS)
    if count := sum(row.case.status == "not_run" for row in ranking.unmeasured):
        parts.append(f"left out {count} of {len(ranking.rows) + len(ranking.unmeasured)} cases")
    if fewest < LEAST_TRIALS and fewest != (scenario.get("max_repeats") or scenario.get("repeats")):
        parts.append(f"had time for only {fewest} trials of a case that is shown")
    remedy = "To give every case five trials, however long that takes, use --repeats 5."
    return [f"To keep its budget, the run {', and '.join(parts)}. {remedy}"] if parts else []


def advised(machine: Result, ranking: Ranking, places: Mapping[str, str]) -> list[str]:
    """The best case and where its gain comes from, or why there is none. `places` may be empty."""
    if not ranking.rows:
        causes = dict.fromkeys(_status(row.case) for row in ranking.unmeasured)
        return [f"No case was measured ({', '.join(causes)}), so there is nothing to advise."]
    if ranking.baseline is None:
        row = min(ranking.numbered, key=lambda row: bool(row.case.disturbed))
        own = machine.baseline_of(row.case)
        why = f"counts {own.unit}s" if own and own.seconds else "was not measured"
        why += f" ({_status(own)})" if own and not own.seconds else ""
        figure = f"{_named(row, places)} runs at {numbers.speed(row.case)}"
        return [f"No speed-up is given: the baseline {why}. {figure}."]
    best, speed = best_row(ranking), f"The baseline trains {numbers.speed(ranking.baseline.case)}."
    no_gain = _no_gain(ranking, Change.SPEED, places)
    no_gain = no_gain or f"{_KINDS[Change.SPEED]}, no other case was measured."
    if best is None:
        return [f"{speed} {no_gain}"]
    same = best.change is Change.SPEED
    terms = "at the same precision and batch" if same else "but with other precision"
    lead = (
        f"The best case is {_named(best, places)}. It trains {numbers.speed(best.case)},"
        f" {numbers.gain(best)} as fast as the baseline, {terms}.{_rivals(ranking, best, places)}"
    )
    steps = ladder(ranking, best)[1:]
    credit = [_credit("Step by step from the baseline", steps)] if len(steps) > 1 else []
    return [lead, *credit] if same else [lead + _together(ranking, steps), *credit, no_gain]


def limits(machine: Result, ranking: Ranking, places: Mapping[str, str]) -> list[str]:
    """What limits the baseline and the best case, and what to try beyond the last of them."""
    chief = [row for row in (ranking.baseline, best_row(ranking)) if row]
    sentences = []
    for row in chief:
        diagnosis = diagnose_case(row.case, machine.machine)
        if diagnosis is None:
            continue
        name = "The baseline" if row.is_baseline else places.get(row.case.id, "The best case")
        text = f"{name} {LIMITS[diagnosis.bottleneck]}: {diagnosis.evidence}."
        if row is chief[-1] and diagnosis.wants_advice:
            text += f" {advice(row.case, ranking, machine.machine)}"
        elif row is chief[-1] and diagnosis.bottleneck == "device" and diagnosis.on_gpu:
            activity = row.case.number("sm_activity")
            share = f": {activity or 0:.0f}% of its multiprocessors are active"
            text += f" Busy is not saturated{'' if activity is None else share}."
        sentences.append(text)
    return sentences


def _status(case: CaseResult) -> str:
    return case.status.replace("_", " ")


def _named(row: Row, places: Mapping[str, str]) -> str:
    place = places.get(row.case.id)
    return f"{place} ({row.words})" if place else f"[{row.words}]"


def _listed(rows: Sequence[Row], places: Mapping[str, str]) -> str:
    if places:
        return listed([places[row.case.id] for row in rows])
    return f"{len(rows)} other case{'' if len(rows) == 1 else 's'}"


def _rivals(ranking: Ranking, leader: Row, places: Mapping[str, str]) -> str:
    """The cases of its kind that the leader is not known to beat."""
    tied = ranking.tied_with(leader)
    untested = [
        row
        for row in ranking.section(leader.change)
        if row.case.is_sound and not any(row is other for other in tied)
        if (row.case.rate or 0) > (leader.case.rate or 0)
    ]
    text = f" It is within the noise of {_listed(tied, places)}." if tied else ""
    if untested:
        text += f" This run could not tell whether {_listed(untested, places)} would be faster."
    return text


def _no_gain(ranking: Ranking, kind: Change, places: Mapping[str, str]) -> str | None:
    """Why no case of this kind leads. None if there is no such case."""
    rivals = [r for r in ranking.section(kind) if not r.is_baseline and r.case.checked is not False]
    if not rivals:
        return None
    if missed := [row for row in rivals if row.is_sure_gain and not row.case.is_sound]:
        why = f"{_listed(missed, places)} ran faster than the baseline, but missed the target score"
    elif undecided := ranking.undecided(kind):
        why = f"this run could not tell {_listed(undecided, places)} from the baseline"
    elif untested := [row for row in rivals if _is_untested_gain(row)]:
        why = f"one trial is too few to tell {_listed(untested, places)} from the baseline"
    else:
        why = "nothing beats the baseline by more than the noise"
    return f"{_KINDS[kind]}, {why}."


def _is_untested_gain(row: Row) -> bool:
    """Whether it has no test against the baseline, and is not so slow that it needs none."""
    return row.speedup is None or (row.speedup.p_value is None and row.speedup.value > 0.5)


def _other_kind(ranking: Ranking, kind: Change, spelt: bool) -> str | None:
    """What the leader of this kind gains over the best case, and which of its settings do that."""
    places, best = ranking.places, best_row(ranking)
    leader = ranking.leader(kind)
    if leader is None:
        return _no_gain(ranking, kind, places)
    steps = ladder(ranking, leader)
    start = max((n for n, step in enumerate(steps) if step.row.change is not kind), default=0)
    name = _named(leader, places)
    text = f"{_KINDS[kind]}, {name} is {numbers.gain(leader)} as fast as the baseline"
    if best:
        ratio, other = ratio_of(leader.case, best.case, paired=True), places[best.case.id]
        if not ratio.differs:
            text += f", which is within the noise of {other}"
        elif ratio.value > 1:
            text += f", and {numbers.times(ratio.value)} as fast as {other}"
        else:
            text += f", but slower than {other}"
    text += f".{_together(ranking, steps[1:])}"
    if len(steps) > 2:
        first = steps[start].row
        origin = places[first.case.id] if first is best or not spelt else _named(first, places)
        origin = "the baseline" if first.is_baseline else origin
        text += " " + _credit(f"From {origin}", steps[start + 1 :])
    return text + (" Check that it learns as well." if kind is Change.LEARNING else "")


def _together(ranking: Ranking, steps: Sequence[Step]) -> str:
    """A caution, where one step from the baseline changes several settings at once."""
    if len(steps) == 1 and len(changed(steps[0].row.case.settings, ranking.baseline_settings)) > 1:
        return " Its settings were measured only together, so any of them may make the gain."
    return ""


def _credit(opening: str, steps: Sequence[Step]) -> str:
    """Each step's gain. A ratio whose noise is unknown may be chance, so it is not given."""
    parts, unknown = [], []
    for step in steps:
        assert step.gain is not None
        words = step.words.removeprefix("+ ")
        if step.gain.p_value is None:
            unknown.append(words)
        else:
            factor = numbers.times(step.gain.value) if step.differs else "no gain beyond the noise"
            parts.append(f"{words} {'together give' if ', ' in words else 'gives'} {factor}")
    sentences = [f"{opening}: {'; '.join(parts)}."] if parts else []
    if unknown:
        sentences.append(
            f"This run cannot tell the effect of {' or of '.join(unknown)}: a case on the way had"
            " one trial, or was disturbed."
        )
    return " ".join(sentences)


def _time_to_target(machine: Result, ranking: Ranking) -> str | None:
    rows = [row for row in ranking.numbered if row.case.readings.get("scores")]
    if not rows:
        return None
    goal = f"a score of {machine.scenario.get('target')}"
    times = [(row.case.number("seconds_to_target"), row) for row in rows]
    reached = [(seconds, row) for seconds, row in times if seconds is not None]
    if not reached:
        return f"No case reached {goal} with most of its seeds."
    seconds, row = min(reached, key=lambda pair: pair[0])
    text = (
        f"{_named(row, ranking.places)} has the shortest median time to {goal}:"
        f" {numbers.duration(seconds)}."
    )
    missed = [row for seconds, row in times if seconds is None]
    return f"{text} {_listed(missed, ranking.places)} did not reach it." if missed else text


def cost_sentence(ranking: Ranking, price: float | None, places: Mapping[str, str]) -> str | None:
    chief = [row for row in (best_row(ranking), ranking.baseline) if row]
    if not price or not chief:
        return None
    each = [
        f"{numbers.cost(cost_per_million(row.case, price))} with"
        f" {'the baseline' if row.is_baseline else places.get(row.case.id, 'the best case')}"
        for row in chief
    ]
    return f"At {numbers.price(price)}, a million {ranking.unit}s cost {', and '.join(each)}."
