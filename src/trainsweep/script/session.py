"""One run of a command under the hook, in its sandbox, until it has shown enough."""

import os
import re
import select
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import psutil

from trainsweep.errors import OUT_OF_BUDGET
from trainsweep.hook.link import HookConfig, Tick, rank
from trainsweep.optimizations.records import waste_in
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import Launch
from trainsweep.script import endings
from trainsweep.script.endings import Stopped
from trainsweep.script.parked import ParkedStart
from trainsweep.script.start import Start
from trainsweep.sensors.processes import ProcessTree

_POLL_SECONDS = 0.2
_KEPT_OUTPUT_BYTES = 16_384
_IDLE_CORES = 0.02
_FIRST_STEP_SECONDS = 900.0  # from the first forward pass, which may compile
_IDLE_FORK_SECONDS = 10.0  # after which it is taken to wait for a thread that it lacks


class Session:
    """Follows the run, and ends it with all its processes. Errors are raised as `Stopped`."""

    def __init__(self, job: Job, launch: Launch, config: HookConfig, channel: Channel) -> None:
        self._launch, self._channel, self.repo = launch, channel, job.repo_copy
        if launch.start != "forked":
            self.start = (ParkedStart if launch.start == "parking" else Start)(job, launch)
        elif ParkedStart.kept is not None:
            self.start = ParkedStart.kept
        else:
            raise Stopped("failed", "It could not be forked: its parked copy has ended.")
        self.sandbox, self.link, self._output = (
            self.start.sandbox,
            self.start.link,
            self.start.output,
        )
        given = {"variables": job.environment, "deadline": launch.deadline}
        given |= {"evidence": launch.evidence, "without": launch.without}
        self._config = replace(config, options=config.options | given)
        self.ticks: list[Tick] = []
        """Those of the process that leads the training."""
        self.facts: dict[str, Any] | None = None
        self.answer: dict[str, Any] | None = None
        self.blocked = endings.Blocked(is_offline=not launch.allow_network and launch.confined)
        self.leader: int | None = None
        self.trainers: set[int] = set()
        self.steps = 0
        self.free_from: int | None = None
        """The step after which a profile's look at the lines no longer slows it."""
        self._seen = {"python", "torch"} if launch.start == "forked" else set()
        self.began = self._heard = self._busy = time.monotonic()
        self._activity = 0.0, 0, self.began

    def __enter__(self) -> Self:
        self.start.begin(self._config)
        self.tree = ProcessTree(os.getpid())
        return self

    def __exit__(self, *_: object) -> None:
        self.start.end()

    def follow(self) -> Iterator[bool]:
        """Yield now and then whether new ticks have come, until the command ends by itself."""
        while True:
            select.select([self.link], [], [], _POLL_SECONDS)
            status, count = self.start.status(), len(self.ticks)
            for event in (events := self.link.receive()):
                self.start.note(event)
                self._note(event)
            self._channel.beat(setup=True)
            yield len(self.ticks) != count
            if status:
                raise endings.failed(status, self.output(), self.blocked)
            if status is not None:
                return
            if time.monotonic() > self._launch.deadline:
                raise Stopped("timeout", OUT_OF_BUDGET)
            for event in events:
                if event.get("is_waiting"):
                    self.link.let_go_on(event["pid"])
            try:
                self._require_progress()
            except Stopped as stop:  # it may be trying again and again
                raise Stopped(stop.status, " ".join([*self.blocked.notes(), stop.reason])) from None

    def finish(self) -> dict[str, Any]:
        """Ask the hook for its closing readings."""
        self.link.ask_to_finish()
        for _ in () if self.answer else self.follow():
            if self.answer:
                break
        if self.answer is None:
            raise self.too_soon()
        _require_applied(self.answer)
        for place in filter(None, (waste["place"] for waste in waste_in(self.answer["evidence"]))):
            place[0] = self.sandbox.outward(str(self.sandbox.folder / place[0]))
        return self.answer

    def too_soon(self) -> Stopped:
        return endings.ended(self._seen, self.steps, self.output(), self.blocked)

    def output(self) -> str:
        with self._output.open("rb") as file:
            file.seek(max(self._output.stat().st_size - _KEPT_OUTPUT_BYTES, 0))
            text = self.sandbox.outward(file.read().decode(errors="replace"))
        return _without_secrets(text, self._launch.words)

    def _note(self, event: dict[str, Any]) -> None:
        name, pid = event["event"], event["pid"]
        if name == "progress" or (name == "training" and name not in self._seen):
            self._heard = time.monotonic()
        self._seen.add(name)
        if name in ("ticks", "settled") and event["rank"] == rank():
            if (
                self.leader is not None
                and pid != self.leader
                and not psutil.pid_exists(self.leader)
            ):
                self.leader, self.ticks, self.facts, self.answer = None, [], None, None
                self.trainers.clear()
            self.leader = self.leader or pid
        if name == "blocked":
            self.blocked.paths[self.sandbox.outward(event["path"])] = None
        elif name == "unreached":
            self.blocked.addresses[event["address"]] = None
        elif name == "fault":
            raise Stopped("failed", f"trainsweep's hook failed in this script: {event['reason']}")
        elif name == "overflow":
            raise endings.overflowed()
        elif name == "progress":
            self.steps = max(self.steps, event["steps"])
        elif name == "ticks":
            self.trainers.add(pid)
            if pid == self.leader:
                self.ticks += [Tick(*tick) for tick in event["ticks"]]
                self.steps = max(self.steps, self.ticks[-1].steps)
        elif name == "settled" and pid == self.leader:
            _require_applied(event)
            self.facts = event
        elif name == "free" and pid == self.leader:
            self.free_from = event["steps"]
        elif name == "finished" and pid == self.leader:
            self.answer = event

    def _require_progress(self) -> None:
        now, launch = time.monotonic(), self._launch
        if self.start.waits_for_input():
            raise endings.waits_for_input(self.output())
        if self.steps or "training" in self._seen:
            limit = (
                launch.timeout if self.steps > 1 else max(launch.setup_timeout, _FIRST_STEP_SECONDS)
            )
            if now - self._heard > limit:
                raise endings.stuck(self.steps, limit, self.output())
        if launch.start == "forked" and self._idle_seconds(now) > _IDLE_FORK_SECONDS:
            raise Stopped("failed", "Its fork sits idle.")
        if self.steps:
            return
        idle = self._idle_seconds(now) > max(launch.setup_timeout / 4, 2)
        if idle or ("training" not in self._seen and now - self.began > launch.setup_timeout):
            raise endings.never_began(self._seen, now - self.began, idle, self.output())

    def _idle_seconds(self, now: float) -> float:
        """Since it last computed, printed or took a step."""
        seconds, printed, then = self._activity
        if now - then > 1:
            self._activity = self._command_seconds(), self._output.stat().st_size, now
            computed = self._activity[0] - seconds > _IDLE_CORES * (now - then)
            if computed or self._activity[1] > printed:
                self._busy = now
        return now - max(self._busy, self._heard)

    def _command_seconds(self) -> float:
        return self.tree.cpu_seconds() - time.process_time()


def _require_applied(event: Mapping[str, Any]) -> None:
    if event["unapplied"]:
        raise Stopped("skipped", next(iter(event["unapplied"].values())))


def _without_secrets(text: str, words: Sequence[str]) -> str:
    """The text without the values of the command's keys and tokens, since results get shared."""
    pattern = r"(?i)(?:key|token|secret|password)[\0=]([^\0]{4,})"
    for secret in re.findall(pattern, "\0".join(words)):
        text = text.replace(secret, "***")
    return text
