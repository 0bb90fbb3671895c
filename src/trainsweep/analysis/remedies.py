"""What a profile's line could gain at most, and what to try about it."""

import re
from collections.abc import Mapping
from typing import Any

_LARGEST_GAIN = 100.0
_READS_BACK = r"\.(item|cpu|tolist|numpy)\(|\bprint\(|\bfloat\(|synchronize\("
WAIT_REMEDY = "keep the value on the GPU, and read it only every so many steps"
COPY_REMEDY = "pin_memory with non_blocking=True, or data_on=device"
_BY_CAUSE = {  # the setting fused_optimizer comes after the optimizer is built, and keeps this wait
    "scaler": "build the optimizer with fused=True, or use bf16 without a GradScaler",
    "scaler_cannot_fuse": "use bf16 without a GradScaler, or an optimizer that has fused=True",
}


def most_gain(share: float) -> float:
    """How many times as fast the training would be if this share of its time cost nothing."""
    return min(1 / max(1 - share, 1e-9), _LARGEST_GAIN)


def remedy_for_wait(wait: Mapping[str, Any]) -> str:
    if wait["cause"]:
        return _BY_CAUSE[wait["cause"]]
    code = wait["code"]
    is_copy = re.search(r"\.(to|cuda|copy_)\(|device=", code) and not re.search(_READS_BACK, code)
    return COPY_REMEDY if is_copy else WAIT_REMEDY


def remedy_for_line(line: Mapping[str, Any], profile: Mapping[str, Any]) -> str:
    """The setting or edit to try, by the line's phase and what runs beneath it."""
    settings, on_gpu, code = profile["settings"], bool(profile["gpu"]), line["code"]
    if re.search(r"\bsleep\(", code):
        return "remove the sleep"
    for wait in profile["waits"] or ():
        if (wait["file"], wait["line"]) == (line["file"], line["line"]):
            return f"it waits for the GPU's earlier work: {remedy_for_wait(wait)}"
    match line["phase"]:
        case "data":
            return _for_data(line, settings)
        case "copy":
            return COPY_REMEDY
        case "forward" | "backward" if line["beneath"] or "backward" in line["phases"]:
            untried = [
                *(["amp=bf16"] if settings["amp"] == "off" else []),
                *(
                    ["channels_last"]
                    if "Conv2d" in line["beneath"] and not settings["channels_last"]
                    else []
                ),
                *([] if settings["compile"] else ["compile"]),
            ]
            return " or ".join(untried) or "a smaller or cheaper layer"
        case "update":
            return (
                "a larger batch, for fewer updates"
                if settings["fused_optimizer"]
                else "fused_optimizer"
            )
        case "validation":
            return "validate less often, or with larger batches"
        case "checkpoint":
            return "save less often, or from a background thread"
    if ".replay(" in code:
        return "a cheaper model, or larger batches"
    if re.search(r"\b(print|log\w*|write\w*|add_\w+)\(", code):
        return "log less often"
    return f"do it less often, or on whole tensors{' on the gpu' if on_gpu else ''}"


def _for_data(line: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    if next(iter(line["beneath"]), "").startswith("starting"):
        return "persistent_workers"
    if settings.get("data_on") == "device":
        return "cheaper transforms, or larger batches"
    workers = "more workers" if settings.get("num_workers") else "num_workers"
    return f"data_on=device with transform_on=device, {workers}, or do it once beforehand"
