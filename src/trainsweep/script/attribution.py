"""From samples of stacks to the share of the time that each of the user's lines costs."""

import ast
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainsweep.runtime.places import Place, is_users
from trainsweep.script.stacks import Frame, StackSample

_PHASES = {  # by the hook's function that is on the stack
    "start_pass": "data",
    "next_batch": "data",
    "copy": "copy",
    "forward": "forward",
    "backward": "backward",
    "validation": "validation",
    "checkpoint": "checkpoint",
}
_PLUMBING_FILES = (
    *(f"/trainsweep/{own}/" for own in ("hook", "optimizations", "runtime", "training", "trial")),
    "/torch/_tensor.py",
    *("/nn/modules/module.py", "/nn/modules/container.py", "/utils/_contextlib.py"),
    *("/data/dataloader.py", "/data/_utils/fetch.py", "/data/_utils/worker.py", "<"),
)
_PLUMBING_FUNCTIONS = ("__getitem__", "__getitems__", "wrapper", "_use_grad", "<listcomp>")
_TO_A_CLOSURE = {(caller, "decorate_context") for caller in ("step", "_directional_evaluate")}
_FRAMEWORKS = {
    "/transformers/trainer.py": "transformers",
    "/pytorch/trainer/trainer.py": "lightning",
    "/pytorch_lightning/trainer/trainer.py": "lightning",
}
_FRAMEWORK_FOLDERS = ("/transformers/trainer", "/accelerate/", "lightning/", "/lightning_")
_LEAST_WORKER_SAMPLES = 5


@dataclass(frozen=True)
class LineCost:
    """A share of the training thread's time, and whose it is."""

    place: Place | None
    phase: str
    beneath: str | None
    share: float
    stack: tuple[Frame, ...] = ()
    in_worker: bool = False


def costs_of(
    samples: Sequence[StackSample],
    leader: int,
    answer: Mapping[str, Any],
    libraries: tuple[str, ...],
) -> list[LineCost]:
    """Share out all the sampled time. `answer` is the hook's."""
    own = [s for s in samples if s.pid == leader and s.thread in (None, answer["thread"])]
    own = own or [s for s in samples if s.pid == leader and any(_is_hooks(f) for f in s.stack)]
    workers = {}
    for phase, key in (("data", "workers"), ("validation", "other_workers")):
        pids = set(answer[key])
        busy = [
            sample for sample in (_work_of(s) for s in samples if s.pid in pids) if sample.stack
        ]
        workers[phase] = _shares(busy) if len(busy) >= _LEAST_WORKER_SAMPLES else {}
    costs, loops = [], [loop for place in answer["validating"] for loop in _loop_around(*place)]
    for stack, share in _shares(own).items():
        phase = _phase(stack)
        if phase == "other" and any(
            f.file == file and f.line in lines for f in stack for file, lines in loops
        ):
            phase = "validation"  # a metric, for one
        cost = _cost(stack, share, phase, libraries)
        waits = next((n for n, frame in enumerate(stack) if frame.function == "_get_data"), None)
        if waits is None or not workers.get(cost.phase):
            costs.append(cost)
            continue
        # A worker's line costs only as much as the loop waits for it.
        for work, part in workers[cost.phase].items():
            found = _cost(work, share * part, cost.phase, libraries)
            whole = (*stack[: waits + 1], Frame("", 0, "in a worker"), *work)
            costs.append(
                replace(found, place=found.place or cost.place, stack=whole, in_worker=True)
            )
    return list(_shared_out(costs, answer))


def _shares(samples: Sequence[StackSample]) -> dict[tuple[Frame, ...], float]:
    totals: dict[tuple[Frame, ...], float] = defaultdict(float)
    for sample in samples:
        totals[sample.stack] += sample.seconds
    whole = sum(totals.values())
    return {stack: seconds / whole for stack, seconds in totals.items()}


def _work_of(sample: StackSample) -> StackSample:
    """A worker's sample without the frames that it was forked with. Empty if it was idle."""
    names = [frame.function for frame in sample.stack]
    loop = names.index("_worker_loop") if "_worker_loop" in names else len(names)
    return replace(sample, stack=sample.stack[loop + 1 :] if "fetch" in names[loop:] else ())


def _is_hooks(frame: Frame) -> bool:
    return frame.file.endswith(("/trainsweep/hook/patches.py", "/trainsweep/trial/endless.py"))


def _phase(stack: Sequence[Frame]) -> str:
    found = [_PHASES.get(frame.function) for frame in stack if _is_hooks(frame)]
    if "validation" in found:
        return "validation"
    if phase := next(filter(None, found), None):
        return phase
    updates = any(f.file.endswith("/optim/optimizer.py") and f.function == "wrapper" for f in stack)
    in_closure = any(
        "closure" in frame.function
        or ("/torch/optim/" in caller.file and (caller.function, frame.function) in _TO_A_CLOSURE)
        for caller, frame in itertools.pairwise(stack)
    )
    return "update" if updates and not in_closure else "other"


def _cost(
    stack: tuple[Frame, ...], share: float, phase: str, libraries: tuple[str, ...]
) -> LineCost:
    last = max((n for n, f in enumerate(stack) if is_users(f.file, libraries)), default=-1)
    place = None if last < 0 else (stack[last].file, stack[last].line)
    calls = [frame for frame in stack[last + 1 :] if not is_plumbing(frame)]
    if framework_of(stack[last + 1 :]):  # its own loops say nothing, so go on to what they call
        own = [n for n, f in enumerate(calls) if any(p in f.file for p in _FRAMEWORK_FOLDERS)]
        calls = calls[own[-1] + 1 :] or calls[-1:] if own else calls
    transforms = [f for f in calls if "/torchvision/transforms/" in f.file]
    telling = (
        f for f in (*transforms, *calls) if not name_of(f).startswith(("Compose.", "Transform."))
    )
    call = next(telling, None)
    starts = any(frame.function in ("_get_iterator", "_shutdown_workers") for frame in stack)
    beneath = (
        "starting and ending workers"
        if starts
        else call and name_of(call).removesuffix(".forward").removesuffix(".__call__")
    )
    return LineCost(place, phase, beneath, share, stack)


def framework_of(stack: Sequence[Frame]) -> str | None:
    return next((n for f in stack for end, n in _FRAMEWORKS.items() if f.file.endswith(end)), None)


def callee_of(costs: Sequence[LineCost], code: str) -> list[str] | None:
    """The file and name of a library's function, if the line only calls that, beside the model."""
    is_call = re.match(r"[\w.]+\(", code) and all(cost.phase == "other" for cost in costs)
    called: Counter[tuple[str, str]] = Counter()
    for frames in map(_beneath, costs if is_call else ()):
        called.update((frame.file, frame.function) for frame in frames[:1])
    return next((list(own) for own, _ in called.most_common(1)), None)


def is_plumbing(frame: Frame) -> bool:
    return frame.function in _PLUMBING_FUNCTIONS or any(
        part in frame.file for part in _PLUMBING_FILES
    )


def _shared_out(costs: Sequence[LineCost], answer: Mapping[str, Any]) -> Iterator[LineCost]:
    """Move backward's time to the forward lines behind it, and a container's to its layers."""
    layers: dict[Place | None, Counter[tuple[Any, str]]] = defaultdict(Counter)
    for line, blamed, name, seconds in answer.get("forward", ()):
        layers[line and tuple(line)][blamed and tuple(blamed), name] += seconds
    causes = Counter(
        {(line and tuple(line), name): s for line, name, s in answer.get("backward", ())}
    )
    for cost in costs:
        parts: Counter[tuple[Any, str]] = Counter()
        in_engine = bool(cost.stack) and "/torch/autograd/" in cost.stack[-1].file
        if cost.phase == "backward" and in_engine:
            parts = causes
        elif cost.phase == "forward" and (
            framework_of(_beneath(cost))
            or any("/modules/container.py" in f.file for f in _beneath(cost))
        ):
            parts = layers.get(cost.place, parts)
        if not (whole := sum(parts.values())):
            yield cost
            continue
        for (place, name), seconds in parts.items():
            share = cost.share * seconds / whole
            yield replace(
                cost, place=place or cost.place, beneath=name or cost.beneath, share=share
            )


def _beneath(cost: LineCost) -> Sequence[Frame]:
    places = [(frame.file, frame.line) for frame in cost.stack]
    return (
        cost.stack[len(places) - places[::-1].index(cost.place) :]
        if cost.place in places
        else cost.stack
    )


def name_of(frame: Frame) -> str:
    """The function's name, after that of its class or else of its module."""
    classes = (node for node in _parsed(frame.file).body if isinstance(node, ast.ClassDef))
    holders = (node.name for node in classes if frame.line in _lines_of(node))
    path = Path(frame.file)
    module = path.parent.name if path.stem == "__init__" else path.stem
    return f"{next(holders, module)}.{frame.function}"


def _loop_around(file: str, line: int) -> list[tuple[str, range]]:
    """The lines of the innermost loop around a validation's call, unless that loop also trains."""
    kinds = ast.For, ast.While, ast.ListComp, ast.GeneratorExp
    loops = [n for n in ast.walk(_parsed(file)) if isinstance(n, kinds) and line in _lines_of(n)]
    loop = min(loops, key=lambda node: len(_lines_of(node)), default=None)
    trains = loop is None or re.search(r"backward\(|\bstep\(|\btrain\w*\(", ast.unparse(loop))
    return [] if loop is None or trains else [(file, _lines_of(loop))]


def _lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


@functools.cache
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
