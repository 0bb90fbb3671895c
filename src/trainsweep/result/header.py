"""A run's header: all that a result holds besides its trials, and how two runs differ."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Self

from trainsweep.plan.cases import Case, shareable
from trainsweep.plan.settings import Flat, to_flat
from trainsweep.result.records import FORMAT
from trainsweep.version import VERSION

Document = dict[str, Any]
"""Parsed JSON."""
# Data that a program generates may differ in its last bits where any of these differs.
_ROUNDING = ("cpu", "architecture", "gpu", "torch")


@dataclass(frozen=True)
class PlannedCase:
    name: str
    params: Flat
    cell: Flat

    @classmethod
    def of(cls, case: Case) -> Self:
        params = {"workload": case.workload.name, **shareable(to_flat(case.settings))}
        return cls(case.id, params, shareable(case.cell))


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    cases: Sequence[PlannedCase]
    """The cases of all the shards together."""


@dataclass(frozen=True, kw_only=True)
class RunHeader:
    format: int = FORMAT
    version: str = VERSION
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    datetime: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    label: str
    scenario: Mapping[str, Any]
    machine: Mapping[str, Any]
    commit: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    code: Mapping[str, str | None] = field(default_factory=dict)
    baselines: Mapping[str, Flat] = field(default_factory=dict)
    cases: Sequence[PlannedCase] = ()
    shard: Shard | None = None
    limits: Mapping[str, Any] | None = None

    def to_document(self) -> Document:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """Read a header from a journal's first line, or from a result's `trainsweep` key."""

        def cases(parent: Document) -> list[PlannedCase]:
            return [PlannedCase(c["name"], c["params"], c["cell"]) for c in parent.get("cases", ())]

        known = {f.name: document[f.name] for f in fields(cls) if f.name in document}
        if shard := document.get("shard"):
            known["shard"] = Shard(shard["index"], shard["count"], cases(shard))
        known["cases"] = cases(document)
        return cls(**known)

    @property
    def machine_kind(self) -> dict[str, Any]:
        """The machine without its memory size and GPU index, which vary among identical nodes."""
        return {k: v for k, v in self.machine.items() if k not in ("memory_bytes", "device")}


def differences(first: RunHeader, second: RunHeader) -> dict[str, str]:
    """Return the differences that forbid joining two runs, as {part's name: description}.

    A caller leaves out the parts that it allows, such as `shard` or `machine.cpu`.
    """
    rounds_alike = all(first.machine.get(key) == second.machine.get(key) for key in _ROUNDING)

    def parts(header: RunHeader) -> dict[str, tuple[str, Any]]:
        data = {
            name: {k: v for k, v in facts.items() if rounds_alike or k != "fingerprint"}
            for name, facts in header.data.items()
        }
        shard = header.shard
        return {
            "version": ("the release of trainsweep", (header.format, header.version)),
            "scenario": ("the scenario or options", header.scenario),
            "code": ("the workload's code", header.code),
            "data": ("the data", data),
            "cases": ("the selection of cases", list(shard.cases if shard else header.cases)),
            "shards": ("the number of shards", shard and shard.count),
            "shard": ("the shard", shard and shard.index),
            **{f"machine.{k}": (f"the machine ({k})", v) for k, v in header.machine_kind.items()},
        }

    ours, theirs = parts(first), parts(second)
    found = {k: words for k, (words, _) in (theirs | ours).items() if ours.get(k) != theirs.get(k)}
    if "version" in found:  # another release explains any other difference
        return {"version": f"{found['version']} ({first.version} and {second.version})"}
    return {k: v for k, v in found.items() if k != "cases" or not {"scenario", "code"} & set(found)}


def differences_across_machines(first: RunHeader, second: RunHeader, *allowed: str) -> str:
    """Describe the `differences` other than the machine and `allowed`. Empty if there are none."""
    found = differences(first, second).items()
    return " and ".join(v for k, v in found if k not in allowed and not k.startswith("machine."))
