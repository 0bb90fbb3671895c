"""What `watch` says at the end."""

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trainsweep.analysis.diagnosis import BUSY_PERCENT, PROFILE, diagnose, limit_word, remedy
from trainsweep.analysis.reliability import REMEDY
from trainsweep.analysis.remedies import BY_HAND
from trainsweep.hook.link import PHASE_WORDS
from trainsweep.optimizations.records import waste_in
from trainsweep.plan.cases import spell
from trainsweep.plan.next_steps import KnownTraining
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Code, Heading, Item
from trainsweep.report.findings import LIMITS
from trainsweep.report.profile import phase_words
from trainsweep.report.trend import trend_sentences
from trainsweep.report.waste import waste_items

_LEAST_SECONDS = 1.0
_LARGE_SHARE = 0.3
_STARVED_SHARE = 0.5  # which is plain even on a busy machine
_BESIDE_TRAINING = ("validation", "checkpoint")


def verdict(summary: Mapping[str, Any], machine: Mapping[str, Any]) -> dict[str, Any]:
    """The bottleneck, its evidence and a next step. `machine` has the GPUs that were used."""
    name, evidence, advice = _bottleneck(summary)
    if name and not advice:
        known = KnownTraining(
            settings=summary.get("settings") or {},
            machine=machine,
            bottleneck=name,
            readings=summary,
            evidence=summary.get("applies") or {},
            is_script=True,
        )
        advice = remedy(known)
    waste = waste_in(summary.get("applies") or {})
    if name and (first := next((own for own in waste if own["is_removable"]), None)):
        advice = first["cure"]
    return {"bottleneck": name, "evidence": evidence, "advice": advice, "waste": waste}


def _bottleneck(summary: Mapping[str, Any]) -> tuple[str | None, str, str | None]:
    """Its name and evidence, and the advice where that is no setting."""
    if summary["training_seconds"] < _LEAST_SECONDS:
        return None, "it ran too briefly", None
    if cause := summary.get("disturbance"):
        if (waiting := summary.get("data_wait_share") or 0) >= _STARVED_SHARE:
            return (
                "input",
                f"{waiting:.0%} of the time goes to waiting for data, while {cause}",
                None,
            )
        return None, f"it was disturbed, as {cause}. {REMEDY.removesuffix('.')}", None
    phases, on_gpu, busy = summary.get("phases"), summary["used_gpu"], summary["gpu_utilization"]
    for name in _BESIDE_TRAINING:
        if phases and phases[name] >= max(_LARGE_SHARE, phases["data"]):
            return (
                name,
                f"{phases[name]:.0%} of the time goes to {PHASE_WORDS[name]}",
                BY_HAND[name],
            )
    # A script without a loader makes its batches in its own code, which the phases call the rest.
    is_unfed, cores = phases and not summary["loaders"], summary["cpu_cores"]
    waiting = 0 if is_unfed else summary["data_wait_share"]
    found = diagnose(on_gpu=on_gpu, utilization=busy, wait_share=waiting, cores=cores)
    own = phases["other"] if phases and not on_gpu else 0
    if own >= (_LARGE_SHARE if is_unfed else 0.5 if found.bottleneck == "device" else math.inf):
        return "host", f"{own:.0%} of the time goes to its own code around the model", PROFILE
    if not is_unfed:
        return found.bottleneck, found.evidence, None
    evidence = f"{1 - own:.0%} of the time goes to the model and its updates"
    if on_gpu:
        evidence = found.evidence.rpartition(", and ")[0]
    elif found.bottleneck == "host":
        evidence = f"only {cores:.2f} cores work, although {evidence}"
    return found.bottleneck, evidence, None if found.bottleneck == "device" else PROFILE


def watch_blocks(
    document: Mapping[str, Any], has_gpu: bool, command: Sequence[str] = ()
) -> list[Block]:
    busy = document["gpu_utilization"]
    if busy is not None:
        side = "under" if busy < BUSY_PERCENT else "at least"
        rule = f"The GPU was {numbers.percent(busy)} busy, which is {side} {BUSY_PERCENT}%."
        rule += " It waits for something." if busy < BUSY_PERCENT else " Busy is not saturated."
    elif has_gpu and not document["used_gpu"]:
        rule = "This machine has a GPU, and the command did not use it."
    elif error := document.get("driver_error"):
        rule = f"The NVIDIA driver does not answer ({error}). `trainsweep doctor` has the remedy."
    elif document["used_gpu"]:
        rule = "It trained on a GPU whose utilisation cannot be read, as under MIG."
    else:
        rule = "No GPU was read."
    cores = numbers.fixed(document["cpu_cores"], "{:.2f} cores")
    title = f"trainsweep watch: {document['training_seconds']:.1f} s at work, CPU load {cores}"
    blocks: list[Block] = [Heading(title), Item(rule)]
    if phases := document.get("phases"):
        rate = numbers.rate(document["steps_per_second"])
        blocks.append(Item(f"{document['steps']:,} steps, {rate} steps/s: {phase_words(phases)}."))
    for loader in document["loaders"][:10]:
        settings = ", ".join(spell(k, v) for k, v in loader["settings"].items() if v is not None)
        role = (", for training" if loader["trains"] else ", not for training") if phases else ""
        blocks.append(
            Item(
                f"DataLoader at {loader['place']} ({settings}){role}:"
                f" {loader['batches']:,} batches,"
                f" {numbers.rate(loader['batches_per_second'])} a second; waited for"
                f" {loader['wait_seconds']:.1f} s ({loader['wait_share']:.0%})."
            )
        )
    if not document["loaders"]:
        blocks.append(Item("No PyTorch DataLoader was seen."))
    name, evidence = document["bottleneck"], document["evidence"]
    word = limit_word(name, on_gpu=document["used_gpu"]) if name else "unknown"
    limit = "spends much of its time outside training" if name in _BESIDE_TRAINING else LIMITS[name]
    blocks.append(Item(f"Bottleneck: {word}. It {limit}: {evidence}."))
    if advice := document["advice"]:
        blocks.append(Item(f"Try first: {advice}."))
    blocks += map(Item, trend_sentences(document, command).values())
    if waste := document.get("waste"):
        blocks += [Heading("Wasted work"), *waste_items(waste)]
    if command and document.get("steps"):
        blocks += [
            "To find faster settings and prove them, run:",
            Code([f"trainsweep tune -- {shlex.join(command)}"]),
        ]
    return blocks
