"""How many epochs a script asks for, from the loop or the framework that is starting one."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
import traceback
from typing import Any

from trainsweep.runtime.places import statements_around, users_frames

_HARMLESS_CALLS = {"range", "int", "trange", "tqdm"}


def epochs_asked() -> int | None:
    """None unless it is plain. Call this when a pass over the training's loader begins."""
    with contextlib.suppress(Exception):
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
            if module == "transformers.trainer" and name == "train":
                return int(frame.f_locals["self"].state.num_train_epochs) or None
            if module.endswith("trainer.trainer") and name == "fit":
                trainer = frame.f_locals["self"]
                return trainer.max_epochs if trainer.max_steps < 0 < trainer.max_epochs else None
        return _from_loops(users_frames())
    return None


def _from_loops(frames: list[Any]) -> int | None:
    """The length of the `for ... in range(...)` around the `for` that reads the loader."""
    loops: list[tuple[Any, Any]] = []
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return None
        loops += [
            (node, frame)
            for node in statements_around(frame.f_code.co_filename, frame.f_lineno)
            if isinstance(node, (ast.For, ast.While)) and node.lineno >= frame.f_code.co_firstlineno
        ]
        if not loops or frames[0].f_lineno >= loops[0][0].body[0].lineno:
            return None
        if len(loops) > 1:
            return _length(*loops[1])
    return None


def _length(loop: Any, frame: Any) -> int | None:
    calls = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
    counts = [call for call in calls if ast.unparse(call.func) in ("range", "trange")]
    if len(counts) != 1 or not {ast.unparse(call.func) for call in calls} <= _HARMLESS_CALLS:
        return None
    ends = (eval(ast.unparse(end), frame.f_globals, frame.f_locals) for end in counts[0].args)
    return len(range(*ends))
