"""What the hook has reported from the processes of a watched command."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from trainsweep.analysis.trend import Trend
from trainsweep.hook.link import PHASES, Link, Tick
from trainsweep.report.trend import trend_sentences
from trainsweep.result.readings import Readings

_SECONDS_BETWEEN_LOOKS = 300


class Reports:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.on_gpu = False
        """Whether a process trains on a GPU, which NVML cannot show on every GPU."""
        self.settled: Readings = {"settings": None, "applies": None}
        """The settings that the training has, and the evidence for each optimisation."""
        self._trends: dict[int, Trend] = defaultdict(Trend)
        self._told: set[str] = set()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._loaders: dict[int, list[Readings]] = {}
        self._ticks: dict[int, tuple[Tick, Tick]] = {}
        """For each process that trains as rank 0, its first step's tick and its latest."""

    def read(self) -> None:
        for event in self._link.receive():
            pid = event["pid"]
            if event["event"] == "gpu":
                self.on_gpu = True
            elif event["event"] == "settled":
                self.settled = {"settings": event["settings"], "applies": event["evidence"]}
            elif event["event"] == "memory":
                self._trends[pid].add_memory(event["seconds"], event["used"])
            elif event["event"] == "loaders":
                self._loaders[pid] = event["loaders"]
            elif event["event"] == "ticks" and not event["rank"]:
                for tick in (Tick(*fields) for fields in event["ticks"]):
                    if tick.steps:
                        self._ticks[pid] = self._ticks.get(pid, (tick,))[0], tick
                        self._trends[pid].add_steps(tick.seconds, tick.steps, tick.by_phase())

    def trend(self) -> Readings:
        """That of the longest training."""
        pid = next((pid for pid, ends in self._ticks.items() if ends is self.training), 0)
        return self._trends[pid].findings()

    def news(self, command: Sequence[str], *, finally_: bool = False) -> list[str]:
        """What is new of the trend. A long run is looked at now and then, and at its end."""
        if time.monotonic() < self._next_look and not finally_:
            return []
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        found = trend_sentences(self.trend(), command)
        new = [text for key, text in found.items() if finally_ or key not in self._told]
        self._told |= set(found)
        return new

    @property
    def loaders(self) -> list[Readings]:
        """Each loader of each process, with its number among that process's."""
        return [
            loader | {"pid": pid, "number": number, "place": _spelt(loader["place"])}
            for pid, own in self._loaders.items()
            for number, loader in enumerate(own)
        ]

    @property
    def training(self) -> tuple[Tick, Tick] | None:
        """The ends of the longest training, without its first step and its start-up."""
        return max(
            self._ticks.values(), key=lambda ends: ends[1].seconds - ends[0].seconds, default=None
        )

    def steps(self) -> Readings:
        """The training's steps, their rate, and each phase's share of their time."""
        if (ends := self.training) is None or ends[0].steps == ends[1].steps:
            return {"steps": ends and ends[1].steps, "steps_per_second": None, "phases": None}
        first, last = ends
        spent = [max(b - a, 0.0) for a, b in zip(first.phases, last.phases, strict=True)]
        return {
            "steps": last.steps,
            "steps_per_second": (last.steps - first.steps) / (last.seconds - first.seconds),
            "phases": {name: own / sum(spent) for name, own in zip(PHASES, spent, strict=True)},
        }


def _spelt(place: list[str] | None) -> str:
    return f"{Path(place[0]).name}:{place[1]}" if place else "?"


def merged(loaders: list[Readings], span: float) -> list[Readings]:
    """Sum each loader over the processes that have it. The longest wait comes first."""
    groups: dict[str, list[Readings]] = {}
    for loader in loaders:
        name = f"{loader['place']} {loader['settings']} {loader['number']}"
        groups.setdefault(name, []).append(loader)
    found = [
        {
            "place": group[0]["place"],
            "settings": group[0]["settings"],
            "trains": any(loader["trains"] for loader in group),
            "batches": (batches := sum(loader["batches"] for loader in group)),
            "batches_per_second": batches / max(*(g["last"] - g["first"] for g in group), 1e-9),
            "wait_seconds": (waited := statistics.fmean(each["wait_seconds"] for each in group)),
            "wait_share": min(waited / span, 1),
        }
        for group in groups.values()
    ]
    return sorted(found, key=lambda loader: -loader["wait_seconds"])


def mean_wait(loaders: list[Readings]) -> float | None:
    processes = {loader["pid"] for loader in loaders}
    return sum(loader["wait_seconds"] for loader in loaders) / len(processes) if processes else None
