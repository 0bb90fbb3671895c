"""What a figure depends on besides its case's settings, and how results differ in that."""

from collections.abc import Sequence
from typing import Any

from trainsweep.result.records import Result

_MACHINE_FACTS = {
    "gpu": "GPU",
    "gpu_count": "GPUs",
    "nodes": "Nodes",
    "cpu": "CPU",
    "usable_cores": "Cores",
    "cpu_quota": "CPU quota",
    "driver": "Driver",
    "cuda": "CUDA",
    "cudnn": "cuDNN",
    "torch": "torch",
    "torchvision": "torchvision",
    "python": "Python",
    "system": "System",
    "architecture": "Architecture",
}
# These are readings, and may differ from case to case within one run.
_CASE_FACTS = {
    "threads": "Threads",
    "start_method": "Start method",
    "tf32_matmul": "TF32 in matrix products",
    "tf32_convolution": "TF32 in convolutions",
    "epoch_samples": "Epoch size",
    "unit": "Unit",
    "timed": "Timed over",
}
_RUN_FACTS = {
    "commit": "Commit",
    "release": "trainsweep",
    "min_time": "min_time",
    "whole_epochs": "whole_epochs",
}
TITLES = _MACHINE_FACTS | _CASE_FACTS | _RUN_FACTS


def facts(result: Result) -> dict[str, str | None]:
    """What a figure depends on besides its case. Workloads add `data of` and `code of` NAME."""
    gpus = result.machine.get("gpus")
    machine = {**result.machine, "gpu_count": len(gpus) if isinstance(gpus, list) else None}
    found = {key: _spell(machine.get(key)) for key in _MACHINE_FACTS}
    commit = result.commit.get("id")
    dirty = "+changes" if result.commit.get("dirty") else ""
    found["commit"] = f"{str(commit)[:10]}{dirty}" if commit else None
    if result.release:
        found["release"] = result.release
    if "min_time" in result.scenario:
        found["min_time"] = _spell(result.scenario["min_time"])
    if not result.foreign:
        found["whole_epochs"] = _spell(result.scenario.get("whole_epochs") or False)
    for workload, data in result.data.items():
        found[f"data of {workload}"] = ", ".join(
            str(data[key]) for key in ("kind", "size", "fingerprint") if data.get(key) is not None
        )
    return found | {f"code of {name}": str(code) for name, code in result.code.items() if code}


def _case_facts(result: Result, name: str) -> dict[str, Any]:
    """One fact's value for each case that recorded it."""
    if name == "unit":  # a figure without this reading has a unit too
        return {case.id: case.unit for case in result.cases if case.unit and case.seconds}
    return {
        case.id: value
        for case in result.cases
        if case.workload and isinstance(value := case.readings.get(name), (int, float, str))
    }


def all_facts(result: Result) -> dict[Any, Any]:
    """The result's facts, and those of each of its cases."""
    each = {(name, c): v for name in _CASE_FACTS for c, v in _case_facts(result, name).items()}
    return {**facts(result), **each}


def differing_facts(results: Sequence[Result]) -> dict[str, list[str | None]]:
    """The facts that differ, with each result's value. A fact that a result lacks is ignored."""
    by_case = {name: found for name in _CASE_FACTS if (found := _by_case(results, name))}
    return differing_run_facts(results) | by_case


def differing_run_facts(results: Sequence[Result]) -> dict[str, list[str | None]]:
    """Those of the `differing_facts` that hold for a whole run, which are quicker to find."""
    each = [facts(result) for result in results]
    return {
        key: [found.get(key) for found in each]
        for key in dict.fromkeys(key for found in each for key in found)
        if len({found[key] for found in each if key in found}) > 1
    }


def _by_case(results: Sequence[Result], name: str) -> list[str | None]:
    """Each result's values of a fact in the cases where results disagree. Empty if none do."""
    each = [_case_facts(result, name) for result in results]
    first: dict[str, Any] = {}
    unlike = {
        c for found in each for c, value in found.items() if first.setdefault(c, value) != value
    }
    spelt = (
        dict.fromkeys(_spell(found[c]) for c in sorted(unlike & found.keys())) for found in each
    )
    return [" or ".join(map(str, values)) or None for values in spelt] if unlike else []


def _spell(value: Any) -> str | None:
    if isinstance(value, bool):
        return "on" if value else "off"
    return None if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)
