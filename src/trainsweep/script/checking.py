"""Checking a command's case against its baseline, by short runs of the script with one seed."""

import hashlib
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from trainsweep.hook.link import MOVED_FILE, HookConfig
from trainsweep.optimizations import BY_SETTING
from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.plan.settings import AXES
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Check, Checked, Launch
from trainsweep.runtime.checks.finding import CannotTell, Differs
from trainsweep.runtime.checks.rounding import (
    LAYOUT_OR_DTYPE,
    Trained,
    is_close,
    precision_of,
    require_alike,
)
from trainsweep.script.session import Session

_OF_DATA = {key for key, axis in AXES.items() if axis.feeds}
Run = tuple[dict[str, Any], Trained]


def check(job: Job, launch: Launch, task: Check, channel: Channel) -> Checked:
    """Compare the batches if the data comes another way, and the updates if the step differs."""
    sides = launch.changes, launch.baseline_changes
    feeds = [{key: value for key, value in side.items() if key in _OF_DATA} for side in sides]
    steps = [{key: value for key, value in side.items() if key not in _OF_DATA} for side in sides]

    def run(step: dict[str, Any], **options: Any) -> Run:
        """Each run is kept, since many cases share their baseline or their way of feeding."""
        options["samples"] = task.samples if "feeds" in options else None
        name = hashlib.sha256(json.dumps([launch.words, step, options]).encode()).hexdigest()[:16]
        file = Path(job.environment[SCRATCH_VARIABLE], f"check-{name}")
        if not file.exists():
            file.write_bytes(pickle.dumps(_run(job, launch, step, options, channel)))
        found: Run = pickle.loads(file.read_bytes())
        return found

    def is_alike_with_dropout() -> bool:
        """Turning dropout off would mean compiling anew, so that is spared where it can be."""
        if not any(BY_SETTING[key].first_trial_seconds for key in steps[0]):
            return False
        (ours, found), (theirs, wanted) = (run(step, keeps_dropout=True) for step in steps)
        is_paired = ours["start"] == theirs["start"] and len(found.losses) == len(wanted.losses)
        is_telling = is_paired and bool(found.losses) and bool(wanted.moved.any())
        is_telling &= ours["skipped"] == theirs["skipped"]
        return is_telling and is_close(found, wanted, precision(ours))

    def precision(answer: dict[str, Any]) -> str:
        modes = {str(job.settings["amp"]), str(task.baseline["amp"])}
        return precision_of(modes, on_gpu=answer["on_gpu"])

    doubts = []
    try:
        if feeds[0] != feeds[1]:
            answer, _ = run(steps[1], feeds=feeds)
            if "differs" in answer:
                raise Differs(answer["differs"])
            doubts += [answer["doubt"]] if "doubt" in answer else []
        if steps[0] != steps[1] and not is_alike_with_dropout():
            (ours, found), (theirs, wanted) = run(steps[0]), run(steps[1])
            doubts += ours.get("unchecked", [])
            if ours["start"] != theirs["start"] or not 0 < len(found.losses) == len(wanted.losses):
                raise CannotTell("the script starts from other weights or data in each run")
            if not (found.moved.any() or wanted.moved.any()):
                raise CannotTell("its first updates move no weight")
            _require_same_skips(ours, theirs)

            def control(error: float) -> Trained:
                answer, trained = run(steps[1], error=error)
                _require_same_skips(answer, theirs)
                return trained

            try:
                require_alike(found, wanted, control, precision(ours), LAYOUT_OR_DTYPE)
            except Differs:
                if wanted.is_random:
                    raise CannotTell(
                        "its model draws random numbers, which these settings move"
                    ) from None
                raise
    except Differs as difference:
        return Checked(False, str(difference))
    except CannotTell as doubt:
        doubts.append(str(doubt))
    return Checked(None, " and ".join(doubts)) if doubts else Checked(True)


def _require_same_skips(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Rounding can tip a gradient into overflow, and then the runs learn from other batches."""
    if ours["skipped"] != theirs["skipped"]:
        raise CannotTell("its GradScaler skips other steps than in the baseline's run")


def _run(
    job: Job, launch: Launch, settings: dict[str, Any], options: dict[str, Any], channel: Channel
) -> Run:
    with Session(job, launch, HookConfig("check", settings, job.seed, options), channel) as session:
        for _ in session.follow():
            if session.answer:
                break
        answer = session.finish()
        assert session.facts is not None
        moved = np.load(session.link.folder / MOVED_FILE)
    answer["on_gpu"] = bool(session.facts["uuids"])
    return answer, Trained(answer["losses"], moved, answer["draws"])
