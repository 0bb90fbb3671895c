"""What `watch` says at the end."""

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trainsweep.analysis.diagnosis import BUSY_PERCENT, diagnose, limit_word, remedy
from trainsweep.analysis.reliability import REMEDY
from trainsweep.plan.cases import spell
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Code, Heading, Item
from trainsweep.report.findings import LIMITS
from trainsweep.report.profile import PHASE_WORDS, phase_words

_LEAST_SECONDS = 1.0
_LARGE_SHARE = 0.3
_BESIDE_TRAINING = {
    "validation": "validating less often, or with larger batches",
    "checkpoint": "saving less often, or from a background thread",
}


def verdict(
    summary: Mapping[str, Any], usable_cores: int, capability: int | None = None
) -> dict[str, Any]:
    """The bottleneck, its evidence and a next step. `capability` is the GPU's major number."""
    if summary["training_seconds"] < _LEAST_SECONDS:
        return {"bottleneck": None, "evidence": "it ran too briefly", "advice": None}
    if cause := summary.get("disturbance"):
        evidence = f"it was disturbed, as {cause}. {REMEDY.removesuffix('.')}"
        return {"bottleneck": None, "evidence": evidence, "advice": None}
    phases, loaders = summary.get("phases"), summary["loaders"]
    for name, cure in _BESIDE_TRAINING.items():
        if phases and phases[name] >= max(_LARGE_SHARE, phases["data"]):
            evidence = f"{phases[name]:.0%} of the time goes to {PHASE_WORDS[name]}"
            return {"bottleneck": name, "evidence": evidence, "advice": cure}
    if phases and not loaders:
        return _without_loader(summary, phases, capability)
    found = diagnose(
        on_gpu=summary["used_gpu"],
        utilization=summary["gpu_utilization"],
        wait_share=summary["data_wait_share"],
        cores=summary["cpu_cores"],
    )
    if (
        phases
        and found.bottleneck == "device"
        and not summary["used_gpu"]
        and phases["other"] >= 0.5
    ):
        return _own_code(phases)
    own = (
        next((loader for loader in loaders if loader.get("trains")), loaders[0])["settings"]
        if loaders
        else {}
    )
    gpus = summary.get("gpus", [])
    settings = {
        "num_workers": min(int(own.get("num_workers") or 0), usable_cores),
        "pin_memory": bool(own.get("pin_memory") and summary["used_gpu"]),
        "parallel": "ddp" if len(gpus) > 1 else "none",
    }
    machine = {"gpu": summary["used_gpu"], "gpus": gpus, "usable_cores": usable_cores}
    machine["compute_capability"] = capability
    advice = remedy(found.bottleneck, settings, machine) if found.bottleneck else None
    return {"bottleneck": found.bottleneck, "evidence": found.evidence, "advice": advice}


def _without_loader(
    summary: Mapping[str, Any], phases: Mapping[str, float], capability: int | None
) -> dict[str, Any]:
    """Such a script makes its batches in its own code, which the phases call the rest."""
    busy, cores = summary["gpu_utilization"], summary["cpu_cores"]
    if phases["other"] >= _LARGE_SHARE and not summary["used_gpu"]:
        return _own_code(phases)
    found = diagnose(on_gpu=summary["used_gpu"], utilization=busy, wait_share=0, cores=cores)
    evidence = f"{1 - phases['other']:.0%} of the time goes to the model and its updates"
    if summary["used_gpu"]:
        evidence = (
            "GPU utilisation was not read"
            if busy is None
            else f"the GPU is {math.floor(busy)}% busy"
        )
    elif found.bottleneck == "host":
        evidence = f"only {cores:.2f} cores work, although {evidence}"
    advice = "`trainsweep profile`, which names the costliest lines"
    if found.bottleneck == "device" and (capability or 8) >= 8:
        advice = "amp=bf16, which changes precision, or compile"
    return {"bottleneck": found.bottleneck, "evidence": evidence, "advice": advice}


def _own_code(phases: Mapping[str, float]) -> dict[str, Any]:
    return {
        "bottleneck": "host",
        "evidence": f"{phases['other']:.0%} of the time goes to its own code around the model",
        "advice": "`trainsweep profile`, which names the costliest lines",
    }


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
    if command and document.get("steps"):
        blocks += [
            "To find faster settings and prove them, run:",
            Code([f"trainsweep tune -- {shlex.join(command)}"]),
        ]
    return blocks
