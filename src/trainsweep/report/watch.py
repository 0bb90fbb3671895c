"""What `watch` says at the end."""

from collections.abc import Mapping
from typing import Any

from trainsweep.analysis.diagnosis import BUSY_PERCENT, diagnose, remedy
from trainsweep.analysis.reliability import REMEDY
from trainsweep.plan.cases import spell
from trainsweep.report import numbers
from trainsweep.report.answer import LIMITS
from trainsweep.report.blocks import Block, Heading, Item

_LEAST_SECONDS = 1.0


def verdict(
    summary: Mapping[str, Any], usable_cores: int, capability: int | None = None
) -> dict[str, Any]:
    """The bottleneck, its evidence and a next step. `capability` is the card's major number."""
    if summary["training_seconds"] < _LEAST_SECONDS:
        return {"bottleneck": None, "evidence": "it ran too briefly", "advice": None}
    if cause := summary.get("disturbance"):
        evidence = f"it was disturbed, as {cause}. {REMEDY.removesuffix('.')}"
        return {"bottleneck": None, "evidence": evidence, "advice": None}
    found = diagnose(
        on_gpu=summary["used_gpu"],
        utilization=summary["gpu_utilization"],
        wait_share=summary["data_wait_share"],
        cores=summary["cpu_cores"],
    )
    own = summary["loaders"][0]["settings"] if summary["loaders"] else {}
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


def watch_blocks(document: Mapping[str, Any], has_gpu: bool) -> list[Block]:
    busy = document["gpu_utilization"]
    if busy is not None:
        side = "under" if busy < BUSY_PERCENT else "at least"
        rule = f"The GPU was {numbers.percent(busy)} busy, which is {side} {BUSY_PERCENT}%."
        rule += " It waits for something." if busy < BUSY_PERCENT else " Busy is not saturated."
    elif has_gpu and not document["used_gpu"]:
        rule = "This machine has a GPU, and the command did not use it."
    else:
        rule = "No GPU was read."
    cores = numbers.fixed(document["cpu_cores"], "{:.2f} cores")
    title = f"trainsweep watch: {document['training_seconds']:.1f} s at work, CPU load {cores}"
    blocks: list[Block] = [Heading(title), Item(rule)]
    for loader in document["loaders"][:10]:
        settings = ", ".join(spell(k, v) for k, v in loader["settings"].items() if v is not None)
        blocks.append(
            Item(
                f"DataLoader at {loader['place']} ({settings}): {loader['batches']:,} batches,"
                f" {numbers.rate(loader['batches_per_second'])} a second; waited for"
                f" {loader['wait_seconds']:.1f} s ({loader['wait_share']:.0%})."
            )
        )
    if not document["loaders"]:
        blocks.append(Item("No PyTorch DataLoader was seen."))
    name, evidence = document["bottleneck"], document["evidence"]
    blocks.append(Item(f"Bottleneck: {name or 'unknown'}. It {LIMITS[name]}: {evidence}."))
    if advice := document["advice"]:
        blocks.append(Item(f"Try first: {advice}. `trainsweep tune` measures it for you."))
    return blocks
