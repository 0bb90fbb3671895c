"""Shards of a scenario, joined into the result that one run would have given."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.result.files import strict_json, write_text

Document = dict[str, Any]
ELSEWHERE = "It ran on another kind of machine."


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f'--shard is "{text}". Write I/N, with I from 1 to N, as in 2/4.')
    return int(found[1]), int(found[2])


def machine_key(machine: Mapping[str, Any]) -> str:
    """Equal for like nodes, whose memory may differ by a few pages and GPU by its number."""
    return strict_json({k: v for k, v in machine.items() if k not in ("memory_bytes", "device")})


def kind_of(header: Mapping[str, Any]) -> str:
    """Equal for trials that may share a result."""
    return machine_key(header["machine"]) + strict_json(header.get("data"))


def path_for(path: Path, header: Mapping[str, Any]) -> Path:
    """Where one kind's result goes, if there are several kinds."""
    machine = header["machine"]
    name = re.sub(r"\W+", "-", str(machine.get("gpu") or machine.get("cpu")).lower()).strip("-")
    tag = hashlib.sha256(kind_of(header).encode()).hexdigest()[:8]
    return path.with_name(f"{path.stem}-{name[:40]}-{tag}{path.suffix}")


def write_kinds(documents: Sequence[Document], path: Path) -> list[Path]:
    """A lone result goes to `path`, and several each to a file beside it."""
    paths = [path_for(path, d["trainsweep"]) if len(documents) > 1 else path for d in documents]
    for target, document in zip(paths, documents, strict=True):
        write_text(target, strict_json(document, indent=1) + "\n")
    return paths


def merge(shards: Mapping[str, Document]) -> list[Document]:
    """One result for each kind of machine. `shards` is by file name."""
    _require_one_whole(shards)
    groups = defaultdict(list)
    for document in shards.values():
        groups[kind_of(document["trainsweep"])].append(document)
    return [_joined(group) for group in groups.values()]


def _require_one_whole(shards: Mapping[str, Document]) -> None:
    holders: dict[int, str] = {}
    first_name, first = next(iter(shards.items()))
    for name, document in shards.items():
        shard = document.get("trainsweep", {}).get("shard")
        if not isinstance(shard, dict) or not {"index", "count", "cases"} <= set(shard):
            raise InputError(f"{name}: it is not a shard. Make shards with `run --shard I/N`.")
        for what, value in _identity(document).items():
            if value != _identity(first)[what]:
                raise InputError(
                    f"{name} and {first_name} are not of one run: they differ in {what}."
                )
        if holders.setdefault(shard["index"], name) != name:
            raise InputError(
                f"{name} and {holders[shard['index']]} are both shard {shard['index']}."
            )
    count = first["trainsweep"]["shard"]["count"]
    if missing := [f"{index}/{count}" for index in range(1, count + 1) if index not in holders]:
        raise InputError(f"these shards are missing: {', '.join(missing[:50])}.")


def _identity(document: Document) -> dict[str, Any]:
    ours = document["trainsweep"]
    return {
        "their scenario or options": ours.get("scenario"),
        "the number of shards": ours["shard"]["count"],
        "their cases": ours["shard"]["cases"],
        "their data": ours.get("data"),
        "the workload's code": ours.get("code"),
    }


def _joined(shards: Sequence[Document]) -> Document:
    first = min(shards, key=lambda document: document["trainsweep"]["shard"]["index"])
    ours = dict(first["trainsweep"])
    planned = ours.pop("shard")["cases"]
    measured = {entry["name"]: entry for shard in shards for entry in shard["benchmarks"]}
    others = {entry["name"]: entry for shard in shards for entry in shard["trainsweep"]["not_ok"]}
    elsewhere = {
        "status": "not_run",
        "reason": ELSEWHERE,
        "trials": [],
        "extra_info": {},
    }
    ours["not_ok"] = [
        others.get(case["name"]) or {"name": case["name"], "params": case["params"], **elsewhere}
        for case in planned
        if case["name"] not in measured
    ]
    ours["plan"] = [{"name": case["name"], "cell": case["cell"]} for case in planned]
    ours["partial"] = len(measured) + len(others) < len(planned) or any(
        s["trainsweep"]["partial"] for s in shards
    )
    benchmarks = [measured[case["name"]] for case in planned if case["name"] in measured]
    return {**first, "benchmarks": benchmarks, "trainsweep": ours}
