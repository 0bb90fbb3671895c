"""Profiling a command: one run of its own, sampled from outside while the hook times its phases."""

import linecache
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainsweep.analysis.trend import Trend
from trainsweep.hook.link import TRACE_FILE, HookConfig, Tick
from trainsweep.optimizations.records import waste_in
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Launch, Profiled, TakeProfile
from trainsweep.runtime.places import Place, is_users
from trainsweep.script.attribution import LineCost, callee_of, costs_of, is_plumbing, name_of
from trainsweep.script.endings import Stopped
from trainsweep.script.frameworks import parts_of
from trainsweep.script.session import Session
from trainsweep.script.span import Span, choose, warm_ticks
from trainsweep.script.stacks import CannotSample, OwnSampler, PySpy
from trainsweep.script.timing import counted, plan_for, scope_note, timed_word

_PATIENCE_SECONDS = 10.0
_MOST_LINES, _LEAST_SHARE, _MOST_STACKS = 200, 0.002, 2000


def take_profile(job: Job, launch: Launch, task: TakeProfile, channel: Channel) -> Profiled:
    try:
        found = _profile(job, launch, task, channel, PySpy)
    except CannotSample:
        found = _profile(job, launch, task, channel, OwnSampler)
    if found.document["operators"] is None:  # the script ended before the profiler's turn
        with _session(job, launch, task, channel, own_sampler=False) as session:
            tables = _operators(session, session.finish(), task)
        found.document.update({name: rows or [] for name, rows in tables.items()})
    return found


def _session(
    job: Job, launch: Launch, task: TakeProfile, channel: Channel, *, own_sampler: bool
) -> Session:
    options = {"own_sampler": own_sampler, "trace": bool(task.trace)}
    return Session(
        job, launch, HookConfig("profile", dict(launch.changes), job.seed, options), channel
    )


def _operators(session: Session, answer: dict[str, Any], task: TakeProfile) -> dict[str, Any]:
    """Save torch.profiler's trace, and return its tables. They are None if it did not run."""
    if task.trace and (trace := session.link.folder / TRACE_FILE).exists():
        shutil.copyfile(trace, task.trace)
    return {name: answer.get(name) for name in ("operators", "modules")}


def _profile(
    job: Job, launch: Launch, task: TakeProfile, channel: Channel, kind: type[PySpy | OwnSampler]
) -> Profiled:
    with _session(job, launch, task, channel, own_sampler=kind is OwnSampler) as session:
        sampler, span, began = None, None, 0.0

        def chosen(*, ended: bool) -> Span | None:
            assert session.facts is not None
            plan = plan_for(
                session.facts,
                min_time=task.seconds,
                patience=_PATIENCE_SECONDS,
                between=task.between,
            )
            start = next(tick.seconds for tick in session.ticks if tick.steps) + task.after
            ticks = [
                t
                for t in session.ticks
                if t.steps > (session.free_from or 0) and t.seconds >= start
            ]
            if sampler is None:
                return Span([], [], None) if warm_ticks(ticks, plan) else None
            return choose(
                ticks, plan, ended=ended or time.monotonic() - began > _PATIENCE_SECONDS + 1
            )

        for is_new in session.follow():
            if sampler is not None:
                sampler.require_running()
            if (
                is_new
                and session.free_from
                and session.facts
                and session.ticks[-1].steps
                and (span := chosen(ended=False))
            ):
                if sampler is not None:
                    break
                assert session.leader is not None
                sampler, began, span = (
                    kind(session.leader, session.link.folder),
                    time.monotonic(),
                    None,
                )
        else:
            span = chosen(ended=True) if sampler else None
        if task.after and session.facts and (sampler is None or span is None):
            trained = session.ticks[-1].seconds - session.ticks[0].seconds
            raise Stopped("failed", f"It trained for only {trained:.0f} s. Give a smaller --after.")
        if sampler is None or span is None:
            raise session.too_soon()
        samples = sampler.stop()
        answer, facts = session.finish(), session.facts
        assert facts is not None
        assert session.leader is not None
        libraries = tuple(facts["libraries"])
        costs = costs_of(samples, session.leader, answer, libraries)
        if not task.between:
            costs = _without_validation(costs)

        def shown(place: Place) -> dict[str, Any]:
            """While the sandbox still stands, since the file may be a copy in it."""
            file = str(session.sandbox.folder / place[0])
            code = linecache.getline(file, place[1]).strip()
            return {"file": session.sandbox.outward(file), "line": place[1], "code": code}

        phases, (unit, count) = span.phases(), counted(span, has_loader=bool(facts["loader"]))
        waits = [
            shown(place) | {"per_step": count, "cause": cause}
            for place, count, cause in sorted(answer["waits"], key=lambda wait: -wait[1])
            if place
        ]
        document = {
            "step_seconds": span.total("seconds") / span.total("steps"),
            "per_second": count * facts["world_size"] / span.total("seconds"),
            "unit": unit,
            "scope": scope_note(span, task.between).replace(" --whole-epochs counts them.", ""),
            "stretch": _stretch(session.ticks, span),
            "gpu": facts["machine"]["gpu"],
            "sampler": kind.name,
            "settings": facts["settings"],
            "phases": {name: seconds / sum(phases.values()) for name, seconds in phases.items()},
            "waste": [_placed(waste) for waste in waste_in(answer["evidence"])],
            "lines": _lines(costs, shown),
            **_operators(session, answer, task),
            "waits": waits if facts["uuids"] else None,
        }
        stacks = _stacks(costs, libraries)
        return Profiled(document, stacks, facts["machine"], answer["evidence"], timed_word(span))


def _placed(waste: dict[str, Any]) -> dict[str, Any]:
    file, line = waste["place"] or (None, None)
    return waste | {"file": file, "line": line, "most_gain": None}


def _stretch(ticks: Sequence[Tick], span: Span) -> dict[str, Any]:
    """Which part of the training was looked at, and any slowdown up to its end."""
    first, trend = next(tick for tick in ticks if tick.steps), Trend()
    for tick in ticks[ticks.index(first) : ticks.index(span.ticks[-1]) + 1]:
        trend.add_steps(tick.seconds, tick.steps, tick.by_phase())
    ends = span.ticks[0], span.ticks[-1]
    return {
        "steps": [tick.steps for tick in ends],
        "seconds": [tick.seconds - first.seconds for tick in ends],
        "slowdown": trend.findings()["slowdown"],
    }


def _without_validation(costs: Sequence[LineCost]) -> list[LineCost]:
    kept = [cost for cost in costs if cost.phase != "validation"]
    whole = sum(cost.share for cost in kept)
    return [replace(cost, share=cost.share / whole) for cost in kept]


def _lines(
    costs: Sequence[LineCost], shown: Callable[[Place], dict[str, Any]]
) -> list[dict[str, Any]]:
    by_place = defaultdict(list)
    for cost in costs:
        if cost.place is not None:
            by_place[cost.place].append(cost)

    def shares(own: list[LineCost], name: str) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for cost in own:
            totals[getattr(cost, name)] += cost.share  # type: ignore[assignment]
        return {key: share for key, share in totals.most_common() if key}

    lines = [
        {
            **shown(place),
            "share": share,
            "phase": next(iter(shares(own, "phase"))),
            "phases": shares(own, "phase"),
            "in_worker": 2 * sum(cost.share for cost in own if cost.in_worker) > share,
            "beneath": dict(list(shares(own, "beneath").items())[:5]),
            "inside": parts_of(own),
            "callee": callee_of(own, shown(place)["code"]),
            "most_gain": None,
        }
        for place, own in by_place.items()
        if (share := min(sum(cost.share for cost in own), 1.0)) >= _LEAST_SHARE
    ]
    return sorted(lines, key=lambda line: -line["share"])[:_MOST_LINES]


def _stacks(costs: Sequence[LineCost], libraries: tuple[str, ...]) -> list[Any]:
    """Each stack as its frames' names, with whether each is the user's, and its share."""
    totals: Counter[tuple[tuple[str, bool], ...]] = Counter()
    for cost in costs:
        names = []
        for frame in cost.stack:
            if not frame.file:
                names.append((frame.function, False))
            elif is_users(frame.file, libraries):
                names.append((f"{frame.function} ({Path(frame.file).name}:{frame.line})", True))
            elif not is_plumbing(frame):
                names.append((name_of(frame), False))
        totals[(cost.phase, False), *names] += cost.share  # type: ignore[assignment]
    return totals.most_common(_MOST_STACKS)
