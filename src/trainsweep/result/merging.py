"""Shards of a scenario, joined into the result that one run would have given."""

import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainsweep.errors import InputError
from trainsweep.result.fields import Malformed, get
from trainsweep.result.files import refuse_stream, strict_json, write_text
from trainsweep.result.header import Document, RunHeader, differences_across_machines

ELSEWHERE = "It ran on another kind of machine."
_NEEDED = {"not_ok": list, "partial": bool, "data": dict}


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f'--shard is "{text}". Write I/N, with I from 1 to N, as in 2/4.')
    return int(found[1]), int(found[2])


def kind_of(header: RunHeader) -> str:
    """Return a key for the kind of machine and the data. Only equal keys share a result."""
    return strict_json([header.machine_kind, header.data])


def path_for(path: Path, header: RunHeader) -> Path:
    """Return the file beside `path` for one kind of machine, when a run had several kinds."""
    machine = header.machine
    name = re.sub(r"\W+", "-", str(machine.get("gpu") or machine.get("cpu")).lower()).strip("-")
    tag = hashlib.sha256(kind_of(header).encode()).hexdigest()[:8]
    return path.with_name(f"{path.stem}-{name[:40]}-{tag}{path.suffix}")


def write_kinds(documents: Sequence[Document], path: Path) -> list[Path]:
    """Write a single result to `path`, or several to files beside it. Returns the paths."""
    if len(documents) > 1:
        refuse_stream(path, "each kind of machine needs a file")
    headers = [RunHeader.from_document(document["trainsweep"]) for document in documents]
    paths = [path_for(path, header) if len(headers) > 1 else path for header in headers]
    for target, document in zip(paths, documents, strict=True):
        write_text(target, strict_json(document, indent=1) + "\n")
    return paths


def merge(shards: Mapping[str, Document]) -> list[Document]:
    """Join shards, keyed by file name, into one result for each kind of machine."""
    headers = {name: _header(name, document) for name, document in shards.items()}
    (first_name, first), *_ = headers.items()
    holders, groups = dict[int, str](), defaultdict(list)
    for name, header in headers.items():
        if words := differences_across_machines(first, header, "shard"):
            raise InputError(f"{name} and {first_name} are not of one run: they differ in {words}.")
        assert header.shard is not None
        index, count = header.shard.index, header.shard.count
        if holders.setdefault(index, name) != name:
            raise InputError(f"{name} and {holders[index]} are both shard {index}.")
        groups[kind_of(header)].append(shards[name])
    absent = (f"{index}/{count}" for index in range(1, count + 1) if index not in holders)
    if missing := list(itertools.islice(absent, 50)):
        raise InputError(f"these shards are missing: {', '.join(missing)}.")
    return [_joined(group) for group in groups.values()]


def _header(name: str, document: Document) -> RunHeader:
    ours = document.get("trainsweep")
    if not isinstance(ours, dict) or not ours.get("shard"):
        raise InputError(f"{name}: it is not a shard. Make shards with `run --shard I/N`.")
    try:
        for key, kind in _NEEDED.items():
            get(ours, key, kind)
        if not 1 <= get(ours["shard"], "index", int) <= get(ours["shard"], "count", int):
            raise Malformed("its number is out of range")
        for case in get(ours["shard"], "cases", list):
            for key, kind in (("name", str), ("params", dict), ("cell", dict)):
                get(case, key, kind)
        return RunHeader.from_document(ours)
    except (Malformed, KeyError, TypeError) as error:
        raise InputError(f"{name}: it is not a valid shard: {error}.") from None


def _joined(shards: Sequence[Document]) -> Document:
    first = min(shards, key=lambda document: document["trainsweep"]["shard"]["index"])
    ours = dict(first["trainsweep"])
    planned = ours.pop("shard")["cases"]
    measured = {entry["name"]: entry for shard in shards for entry in shard["benchmarks"]}
    others = {entry["name"]: entry for shard in shards for entry in shard["trainsweep"]["not_ok"]}
    elsewhere = {"status": "not_run", "reason": ELSEWHERE, "trials": [], "extra_info": {}}
    ours["not_ok"] = [
        others.get(case["name"]) or {"name": case["name"], "params": case["params"], **elsewhere}
        for case in planned
        if case["name"] not in measured
    ]
    ours["plan"] = [{"name": case["name"], "cell": case["cell"]} for case in planned]
    incomplete = len(measured) + len(others) < len(planned)
    ours["partial"] = incomplete or any(shard["trainsweep"]["partial"] for shard in shards)
    benchmarks = [measured[case["name"]] for case in planned if case["name"] in measured]
    return {**first, "benchmarks": benchmarks, "trainsweep": ours}
