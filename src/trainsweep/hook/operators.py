"""Two close looks at a few steps: their operators and modules, and the lines behind them."""

from __future__ import annotations

from collections import defaultdict
from time import perf_counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from trainsweep.hook import phases
from trainsweep.hook.observer import Observer
from trainsweep.runtime.places import Place, users_line

BUILT_AT = "_trainsweep_place"
"""The attribute in which a module has the line that made it."""
_LABEL, _NODE = "module ", "autograd::engine::evaluate_function"
_MOST_ROWS = 30


class OperatorLook:
    """torch.profiler, with a label around each module's call."""

    def __init__(self, observer: Observer, trace: str | None) -> None:
        self._observer, self._trace = observer, trace
        self._on_gpu = observer.ticks.gpu is not None
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
        self._profiler = torch.profiler.profile(activities=activities)
        self._names: dict[int, str] = {}
        self._replays = observer.replays

    def start(self) -> None:
        self._profiler.start()

    def nested(self, run: Any, module: Any, arguments: Any, options: Any) -> Any:
        if id(module) not in self._names:
            for name, part in module.named_modules():
                kind = type(part).__name__
                self._names.setdefault(id(part), f"{name} ({kind})" if name else kind)
        with record_function(_LABEL + self._names[id(module)]):
            return run(module, *arguments, **options)

    def stop(self, steps: int) -> dict[str, Any]:
        self._profiler.stop()
        if self._trace:
            self._profiler.export_chrome_trace(self._trace)
        if self._observer.replays > self._replays:  # a graph's kernels belong to no operator
            return {"operators": [], "modules": []}
        events = [event for event in self._profiler.events() if event.device_type.name == "CPU"]
        operators = [event for event in events if "::" in event.name and _NODE not in event.name]
        by_node = {}
        for event in operators:
            if event.sequence_nr >= 0 and (label := _ancestor(event, _LABEL)):
                by_node[event.sequence_nr] = label.name  # the last of them made the node

        def module_of(event: Any) -> str | None:
            node, label = _ancestor(event, _NODE), _ancestor(event, _LABEL)
            name = label.name if label else node and by_node.get(node.sequence_nr)
            return name and name.removeprefix(_LABEL)

        return {
            "operators": self._rows(operators, lambda event: event.name, steps, counted=True),
            "modules": self._rows(operators, module_of, steps, counted=False),
        }

    def _rows(self, events: list[Any], name_of: Any, steps: int, *, counted: bool) -> list[Any]:
        totals: dict[Any, list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        for event in events:
            total = totals[name_of(event)]
            total[0] += 1
            total[1] += event.self_cpu_time_total / 1e6
            total[2] += getattr(event, "self_device_time_total", 0) / 1e6
        by = 2 if any(total[2] for total in totals.values()) else 1
        whole = sum(total[by] for total in totals.values()) or 1
        rows = [
            {
                "name": name,
                "share": total[by] / whole,
                "host_seconds_per_step": total[1] / steps,
                "device_seconds_per_step": total[2] / steps if by == 2 else None,
                **({"calls_per_step": total[0] / steps} if counted else {}),
            }
            for name, total in totals.items()
            if name is not None
        ]
        return sorted(rows, key=lambda row: -row["share"])[:_MOST_ROWS]


def _ancestor(event: Any, prefix: str) -> Any:
    while (event := event.cpu_parent) is not None and not event.name.startswith(prefix):
        pass
    return event


class LineLook(TorchDispatchMode):
    """Times each operator, for the line that asked for it.

    A stack shows only `loss.backward()` for all of the backward pass, and only the call of an
    `nn.Sequential` for all of its layers. This finds the forward line, and the layer's own.
    """

    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer
        self._calls: list[tuple[Any, Place | None, Place | None]] = []
        """The modules that are running, each with its caller's line and the line to blame."""
        self._nodes: dict[int, tuple[Place | None, str]] = {}
        self._forward: dict[tuple[Place | None, Place | None, str], float] = defaultdict(float)
        self._backward: dict[tuple[Place | None, str], float] = defaultdict(float)

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def nested(self, run: Any, module: Any, arguments: Any, options: Any) -> Any:
        line = blamed = users_line()
        if self._calls and self._calls[-1][1] == line:
            parent, _, blamed = self._calls[-1]
            if isinstance(parent, torch.nn.Sequential):
                blamed = vars(module).get(BUILT_AT) or blamed
        self._calls.append((module, line, blamed))
        try:
            return run(module, *arguments, **options)
        finally:
            self._calls.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = perf_counter()
        result = func(*args, **(kwargs or {}))
        seconds, phase = perf_counter() - began, self._observer.phases.current
        if phase == phases.BACKWARD:
            node = torch._C._current_autograd_node()
            self._backward[self._nodes.get(node._sequence_nr() if node else -1, (None, ""))] += (
                seconds
            )
        elif phase in (phases.FORWARD, phases.OTHER, phases.UPDATE):
            line = blamed = users_line()
            name = func.overloadpacket.__name__
            if self._calls and self._calls[-1][1] == line:
                blamed, name = self._calls[-1][2], type(self._calls[-1][0]).__name__
            self._nodes.setdefault(torch._C._autograd._get_sequence_nr() - 1, (blamed, name))
            if phase == phases.FORWARD:
                self._forward[line, blamed, name] += seconds
        return result

    def stop(self, steps: int) -> dict[str, Any]:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        return {
            "forward": [[*key, seconds] for key, seconds in self._forward.items()],
            "backward": [[*key, seconds] for key, seconds in self._backward.items()],
        }
