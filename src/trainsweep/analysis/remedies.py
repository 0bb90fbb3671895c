"""What to try about a profile's line."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainsweep.plan.next_steps import KnownTraining, in_words, moves

_LEAST_GAIN = 1.05
_READS_BACK = r"\.(item|cpu|tolist|numpy)\(|\bprint\(|\bfloat\(|synchronize\("
_BY_CAUSE = {  # a setting comes after the optimizer is built, and keeps this wait
    "scaler": "build the optimizer with fused=True",
    "scaler_cannot_fuse": "use an optimizer that has fused=True",
}
BY_HAND = {  # for each phase, what is left where no setting helps
    "data": "cheaper samples, or do their work once beforehand",
    "worker_start": "longer epochs, or fewer workers",
    "copy": "copy from pinned memory, with non_blocking=True",
    "forward": "a smaller or cheaper layer",
    "backward": "a smaller or cheaper layer",
    "update": "fewer updates, or a cheaper optimizer",
    "validation": "validating less often, or with larger batches",
    "checkpoint": "saving less often, or from a background thread",
}


def showed_no_gain(waste: Mapping[str, Any]) -> bool:
    """Whether a trial without it was no faster, or too little to tell."""
    gain = waste.get("most_gain")
    return gain is not None and gain < _LEAST_GAIN


def cure_for(line: Mapping[str, Any], waste: Sequence[Mapping[str, Any]]) -> str | None:
    """That of any wasted work which is at this line, or which slows its phase."""
    real = [own for own in waste if not (own.get("refusal") or showed_no_gain(own))]
    here = (own for own in real if (own["file"], own["line"]) == (line["file"], line["line"]))
    beside = (own for own in real if line["phase"] in own["phases"] and not own["share"])
    own = next(itertools.chain(here, beside), None)
    if own is None or (own["phases"] and line["phase"] not in own["phases"]):
        return None
    is_here = own["line"] in (None, line["line"])
    return str(own["cure"] + ("" if is_here else f" (at line {own['line']})"))


def remedy_for_wait(wait: Mapping[str, Any], training: KnownTraining) -> str:
    if wait["cause"]:
        bf16 = ", or use bf16 without a GradScaler" if training.situation().has_bf16 else ""
        return _BY_CAUSE[wait["cause"]] + bf16
    code = wait["code"]
    if re.search(r"\.(to|cuda|copy_)\(|device=", code) and not re.search(_READS_BACK, code):
        return _for_phase("copy", training)
    return "keep the value on the GPU, and read it only every so many steps"


def remedy_for_line(line: Mapping[str, Any], waits: Sequence[Any], training: KnownTraining) -> str:
    """The settings or the edit to try, by the line's phase and what runs beneath it."""
    code, phase = line["code"], line["phase"]
    if re.search(r"\bsleep\(", code):
        return "remove the sleep"
    for wait in waits:
        if (wait["file"], wait["line"]) == (line["file"], line["line"]):
            return f"it waits for the GPU's earlier work: {remedy_for_wait(wait, training)}"
    if phase == "data" and next(iter(line["beneath"]), "").startswith("starting"):
        phase = "worker_start"
    if phase in ("forward", "backward") and not (line["beneath"] or "backward" in line["phases"]):
        phase = "other"  # plain Python within a model
    if phase == "other" and ".backward(" in code:
        phase = "backward"
    if phase == "other" and "zero_grad(" in code:  # doing it less often would train otherwise
        return "set_to_none=True" if "False" in code else "larger batches, which learn differently"
    if phase in BY_HAND:
        return _for_phase(phase, training)
    if ".replay(" in code:
        return "a cheaper model, or larger batches"
    if re.search(r"\.(copy|clone)\(\)|deepcopy\(|\b(cat|concatenate|[vh]stack)\(", code):
        return "do without the copy, or copy only the rows that are needed"
    if re.search(r"\b(print|log\w*|write\w*|add_\w+)\(", code):
        return "log less often"
    return "do it on whole tensors, or less often if the training does not depend on it"


def _for_phase(phase: str, training: KnownTraining) -> str:
    found = moves(replace(training, bottleneck=phase), helping=phase)[:2]
    return "; or ".join(map(in_words, found)) or BY_HAND[phase]
