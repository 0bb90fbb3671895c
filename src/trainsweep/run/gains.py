"""Measuring what a profile's findings cost, by a trial with each one's cause switched off.

A line's share of the time is no bound on that, since it can slow the other lines too.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainsweep.process.jobs import Failure
from trainsweep.process.tasks import Launch, Profiled, Timed, TimeTrial

TRIAL = TimeTrial(number=0, start=0.0, min_time=1.5, counts=False)
_LEAST_LINE_SHARE, _MOST_LINES = 0.2, 2


def measure_gains(
    found: Profiled, launch: Launch, trial: Callable[[Launch], Timed | Failure]
) -> None:
    """Give the document's `waste` and `lines` the gains that can be measured."""
    waste, lines = found.document["waste"], found.document["lines"]
    launch = replace(launch, evidence=found.evidence, timed=found.timed)
    causes: list[tuple[Launch, list[Any]]] = []
    for setting in dict.fromkeys(own["setting"] for own in waste if own["is_removable"]):
        entries = [own for own in waste if own["setting"] == setting and own["is_removable"]]
        causes.append((replace(launch, changes={**launch.changes, setting: True}), entries))
    named = {(own["file"], own["line"]) for own in waste}
    calls = [line for line in lines if line["callee"] and line["share"] >= _LEAST_LINE_SHARE]
    for line in [line for line in calls if (line["file"], line["line"]) not in named][:_MOST_LINES]:
        causes.append(
            (replace(launch, without=[line["file"], line["line"], *line["callee"]]), [line])
        )
    if not causes:
        return
    print("Measuring what its findings cost.", file=sys.stderr)
    if isinstance(baseline := trial(launch), Failure):
        return
    for without, entries in causes:
        timed = trial(without)
        for entry in entries:
            if isinstance(timed, Timed):
                entry["most_gain"] = baseline.seconds_per_sample / timed.seconds_per_sample
            elif "setting" in entry and timed.status == "skipped":
                entry["refusal"] = (
                    timed.reason.partition(" did not take effect. ")[2] or timed.reason
                )
