"""A command's trial and its description, from what the hook reports."""

import contextlib
import itertools
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainsweep.hook.link import HookConfig
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import DescribeCommand, Launch, Observed, Timed, TimeTrial
from trainsweep.report import numbers
from trainsweep.result.privacy import scrub
from trainsweep.result.readings import Readings
from trainsweep.script.endings import Stopped
from trainsweep.script.parked import ParkedStart
from trainsweep.script.session import Session
from trainsweep.script.span import Span, SpanRules, choose

PATIENCE_SECONDS, _LEAST_LOOK_SECONDS = 12.0, 4.0
_CYCLES = {"epochs": "epoch", "validations": "resume"}


@dataclass(frozen=True)
class _Sensed:
    """A moment at which the sensors were read."""

    tick: int
    """How many ticks had come."""
    seconds: float
    cpu_seconds: float


def plan_for(facts: dict[str, Any], **given: Any) -> SpanRules:
    if (loader := facts["loader"]) is None:
        return SpanRules(**given)
    batch, workers = loader["batch_samples"], loader["workers"]
    return SpanRules(
        epoch_samples=loader["epoch_samples"],
        queued_samples=loader["depth"] * batch,
        worker_seconds=loader["start_seconds"] / max(workers * batch, 1),
        is_uniform=loader["is_held"],
        **given,
    )


def describe(job: Job, launch: Launch, task: DescribeCommand, channel: Channel) -> Observed:
    """Run the script as it stands, for its settings and for how much of it a trial can time."""
    config = HookConfig("describe", seed=job.seed)
    with Session(job, launch, config, channel) as session:
        span = None
        for _ in session.follow():
            if session.facts and (not task.finds_span or (span := _look(session, ended=False))):
                break
        else:
            span = _look(session, ended=True) if session.facts else None
            if span is None and (task.finds_span or not session.facts):
                raise session.too_soon()
        answer, facts, outward = session.finish(), session.facts, session.sandbox.outward
        assert facts is not None
        saved, is_alone = None, facts["world_size"] == 1 and len(session.trainers) <= 1
        if isinstance(session.start, ParkedStart) and is_alone:
            saved = session.start.seconds_saved_for(session.leader)

    def place(found: list[Any] | None) -> list[Any] | None:
        return found and [outward(found[0]), found[1]]

    loader = facts["loader"] or {}
    return Observed(
        settings=facts["settings"],
        machine=facts["machine"],
        uuids=facts["uuids"],
        files=[outward(file) for file in answer["files"]],
        has_loader=bool(loader),
        size=loader.get("size"),
        shuffled=loader.get("shuffled", True),
        evidence=answer["evidence"],
        timed=timed_word(span),
        epochs=answer["epochs"],
        frameworks=facts["frameworks"],
        places={
            "loader": [place(loader.get("place"))],
            "model": [place(facts["model_place"])],
            "optimizer": list(map(place, facts["optimizer_places"])),
        },
        warnings=session.blocked.notes(),
        saved_seconds=saved,
        wait_share=span.phases()["data"] / span.total("seconds") if span else 1.0,
        speed=_speed(span, facts) if span else None,
    )


def timed_word(span: Span | None) -> str:
    return next((name for name, cycle in _CYCLES.items() if span and span.cycle == cycle), "steps")


def _speed(span: Span, facts: dict[str, Any]) -> str:
    unit, count = counted(span, has_loader=bool(facts["loader"]))
    return f"{numbers.rate(count * facts['world_size'] / span.total('seconds'))} {unit}s/s"


def _look(session: Session, *, ended: bool) -> Span | None:
    assert session.facts is not None
    plan = plan_for(
        session.facts, min_time=1.0, patience=PATIENCE_SECONDS, between=True, is_brief=True
    )
    span = choose(session.ticks, plan, ended=ended)
    if span is None or span.cycle == "resume" or ended:
        return span
    # A validation may be yet to come, and after short epochs a second loader makes that likely.
    likely = span.cycle == "epoch" and session.facts["has_other_loaders"]
    seen = session.ticks[-1].seconds - next(tick for tick in session.ticks if tick.steps).seconds
    return span if seen > (PATIENCE_SECONDS if likely else _LEAST_LOOK_SECONDS) else None


def measure(job: Job, launch: Launch, task: TimeTrial, channel: Channel) -> Timed:
    # No two trials start at the same sample, or the page cache would serve the second.
    seed = job.seed + task.number * 7919 + int(task.start * 2**20)
    timed = "epochs" if task.whole_epochs and launch.timed == "steps" else launch.timed
    config = HookConfig("time", dict(launch.changes), seed)
    with Session(job, launch, config, channel) as session:
        sensed: list[_Sensed] = []

        def chosen(*, ended: bool) -> Span | None:
            if session.facts is None:
                return None
            # Every case must span what the baseline does, or their figures would not compare.
            awaited, loader = _CYCLES.get(timed), session.facts["loader"]
            plan = plan_for(
                session.facts,
                min_time=task.min_time,
                patience=max(PATIENCE_SECONDS, 5 * task.min_time),
                between=bool(awaited),
                is_sped_up=bool(launch.changes or launch.without),
                awaited=awaited and (awaited if loader else "resume"),
                timeout=math.inf if awaited == "epoch" and loader else launch.timeout,
            )
            return choose(session.ticks, plan, ended=ended)

        span = None
        for is_new in session.follow():
            if is_new and (not sensed or time.monotonic() - sensed[-1].seconds > 0.05):
                if sensed and sensed[-1].tick > len(session.ticks):  # another process now trains
                    sensed.clear()
                channel.send("mark", number=len(sensed))
                used = session.tree.cpu_seconds() - time.process_time()
                sensed.append(_Sensed(len(session.ticks), time.monotonic(), used))
                if span := chosen(ended=False):
                    break
        else:
            span = chosen(ended=True)
        if span is None or len(sensed) < 2:
            if session.answer:  # a cache that was refused has never filled
                session.finish()
            raise session.too_soon()
        memory = session.tree.memory_bytes(without=os.getpid()) if session.answer is None else None
        memory = memory and memory - session.start.extra_bytes()
        answer = session.finish()
    if launch.without and not answer["calls_left_out"]:
        raise Stopped("skipped", "Its call could not be left out.")
    return _timed(session, span, sensed, answer, timed, memory)


def _timed(
    session: Session,
    span: Span,
    sensed: list[_Sensed],
    answer: dict[str, Any],
    timed: str,
    memory: int | None,
) -> Timed:
    facts, readings = session.facts, answer["readings"]
    assert facts is not None
    if isinstance(readings["final_loss"], str):
        raise Stopped(
            "diverged",
            f"The loss turned {'NaN' if readings['final_loss'] == 'nan' else 'infinite'}.",
        )
    loader, ranks = facts["loader"] or {}, max(facts["world_size"], len(session.trainers))
    unit, count = counted(span, has_loader=bool(loader))
    seconds, phases = span.total("seconds"), span.phases()
    waited, start, epoch = phases["data"], None, loader.get("epoch_samples")
    whole = span.is_whole_epochs
    if epoch and not whole and loader["restarts"] and all(t.kind != "epoch" for t in span.ticks):
        # Each epoch starts its workers anew, so the window gets its share of the one start seen.
        start = max(loader["start_seconds"] - loader["batch_samples"] * waited / count, 0.0)
        seconds, waited = (total + start * count / epoch for total in (seconds, waited))
    weights = _sensor_weights(session, span, sensed)
    pairs = list(zip(weights, itertools.pairwise(sensed), strict=True))
    cores = max(sum(w * (b.cpu_seconds - a.cpu_seconds) for w, (a, b) in pairs), 0.0)
    cores /= sum(w * (b.seconds - a.seconds) for w, (a, b) in pairs)
    samples = count * ranks
    first_step = next(tick for tick in session.ticks if tick.steps)
    setup = first_step.seconds - session.began + loader.get("saved_seconds", 0.0)
    setup += session.start.saved_seconds or 0.0
    readings |= {
        **answer["counts"],
        "flops_per_sample": ((flops := answer["flops"]) and flops * span.total("steps") / count)
        or None,
        "unit": unit,
        "timed": timed,
        "between_share": (phases["validation"] + phases["checkpoint"]) / seconds,
        "cpu_cores": cores,
        "cpu_seconds_per_sample": cores * seconds / samples,
        "data_wait_share": min(waited / seconds, 1.0) if span.is_fed else None,
        "epoch_share": 1.0 if whole else min(count / epoch, 1.0) if epoch else None,
        "epoch_samples": epoch and epoch * ranks,
        "epoch_start_seconds": start,
        "first_epoch_samples_per_second": (own := answer["filling_seconds"]) and 1 / own,
        "timed_seconds": span.total("seconds"),
        "timed_samples": samples,
        "tokens_per_sample": _tokens_per_sample(span, unit, count),
        "updates": span.total("steps"),
        "setup_seconds": max(setup - (readings["compile_seconds"] or 0), 0.0),
        "kept_setup_seconds": loader.get("kept_seconds"),
        "fork_saved_seconds": session.start.saved_seconds,
        "peak_tree_memory_bytes": memory and max(memory, readings["peak_host_memory_bytes"]),
        "batch_size_used": facts["settings"].get("batch_size"),
        "devices_used": facts["settings"].get("devices", 1),
        "start_method": loader.get("start_method"),
        **_imports(session, answer["files"]),
    }
    notes = [
        scope_note(span, timed != "steps"),
        *answer["notes"],
        *map(scrub, session.blocked.about_files()),
    ]
    return Timed(seconds / samples, weights, samples, readings, notes)


def counted(span: Span, *, has_loader: bool) -> tuple[str, float]:
    """The unit of work, and how many of it one process did."""
    if span.is_fed:
        return "sample", span.total("samples")
    if (tokens := span.total("tokens")) and not has_loader:
        return "token", tokens
    return ("sample", rows) if (rows := span.total("rows")) else ("step", span.total("steps"))


def _tokens_per_sample(span: Span, unit: str, count: float) -> float | None:
    return 1 if unit == "token" else span.total("tokens") / count or None


def scope_note(span: Span, between: bool) -> str:
    """What the figure counts, beside the steps."""
    if span.is_whole_epochs and between:
        if any(tick.kind == "validation" for tick in span.ticks):
            return "Timed over whole epochs, with their start, validation and any checkpoints."
        return (
            "Timed over whole epochs, with their start and any checkpoints. It met no validation."
        )
    if span.cycle == "resume":
        return "Timed from one validation to another, with any checkpoints between them."
    remedy = "--whole-epochs counts them."
    if span.cycle == "epoch":
        return f"Timed over whole epochs, without the validation and checkpoints between. {remedy}"
    pauses = ""
    if span.cycle == "pause":
        pauses = ", with the pauses that recur among them"
    elif span.has_lone_pause:
        pauses = ", with a long pause that did not come again in time to tell how often it does"
    left_out = "It did not count validation, or checkpoints after an epoch."
    return f"Timed over steps{pauses}. {left_out} {remedy}"


def _sensor_weights(session: Session, span: Span, sensed: list[_Sensed]) -> list[float]:
    """For each stretch between two readings of the sensors, the share of it that was timed."""
    ticks, first = session.ticks, session.ticks.index(span.ticks[0])
    weights = []
    for start, end in itertools.pairwise(sensed):
        timed = 0.0
        for number in range(start.tick - 1, end.tick - 1):
            with contextlib.suppress(IndexError):
                weight = span.weights[number - first] if number >= first else 0.0
                timed += weight * (ticks[number + 1].seconds - ticks[number].seconds)
        weights.append(timed / (ticks[end.tick - 1].seconds - ticks[start.tick - 1].seconds))
    return weights if any(weights) else [1.0] * len(weights)


def _imports(session: Session, files: list[str]) -> Readings:
    """The files of the repository that the script ran, where it ran in a copy of one."""
    if (repo := session.repo) is None:
        return {}
    paths = (Path(session.sandbox.outward(file)) for file in files)
    own = (
        path.relative_to(repo.repository) for path in paths if path.is_relative_to(repo.repository)
    )
    return {"imports": sorted(map(str, own))}
