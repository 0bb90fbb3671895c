"""A training's trend, in words."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trainsweep.hook.link import PHASE_WORDS


def trend_sentences(found: Mapping[str, Any], command: Sequence[str] = ()) -> dict[str, str]:
    """By what each is about."""
    sentences = {}
    if slow := found.get("slowdown"):
        first, last = slow["first_step_seconds"], slow["last_step_seconds"]
        text = (
            f"The training slows down as it goes on: a step took {1000 * first:,.1f} ms at first,"
            f" and {1000 * last:,.1f} ms in the end, which is {last / first:.1f} times as long."
        )
        if phase := {**PHASE_WORDS, "other": "its own code around the model"}.get(slow["phase"]):
            text += f" Most of that growth is in {phase}."
        if cause := found.get("disturbance"):
            text += f" The cause may lie outside it, as {cause}."
        if command:
            after = f"--after {max(round(slow['late_seconds']), 1)}"
            text += f" To find the line, run: trainsweep profile {after} -- {shlex.join(command)}"
        sentences["slowdown"] = text
    for growth in found.get("memory_growth") or ():
        first, last = (growth[key] / 2**20 for key in ("first_bytes", "last_bytes"))
        sentences[growth["kind"]] = (
            f"Its {growth['kind']} memory keeps growing: from {first:,.0f} to {last:,.0f} MiB, or"
            f" {growth['bytes_per_second'] * 3600 / 2**30:,.1f} GiB an hour. Look for a list or a"
            " buffer that each step adds to, such as losses that are kept without .item()."
        )
    return sentences
