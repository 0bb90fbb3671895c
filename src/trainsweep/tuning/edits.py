"""A command's winning settings as edits at the user's own lines, in their framework's words."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainsweep.optimizations import BY_SETTING
from trainsweep.optimizations.records import Edit, Script
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.commands import filled
from trainsweep.plan.settings import AXES
from trainsweep.process.tasks import Observed

_CONFIGURING_CALLS = {  # by framework, in the order that one may use the next
    "transformers": ".*TrainingArguments|SFTConfig",
    "lightning": "Trainer",
    "accelerate": "Accelerator",
}
_LOADER_ARGUMENTS = "dataset batch_size shuffle sampler batch_sampler num_workers".split()  # noqa: SIM905
_LONGEST_CALL = 200


@dataclass(frozen=True)
class _Call:
    file: str
    line: int
    node: ast.Call | None = None


def edits_for(changes: Mapping[str, Any], script: Script) -> list[Edit]:
    own = (key for key in AXES if key in changes)
    return [edit for key in own for edit in BY_SETTING[key].explain(changes[key], script)]


def keywords_at(place: str, edits: Sequence[Edit]) -> dict[str, Any]:
    return {k: v for edit in edits if edit.place == place for k, v in edit.keywords.items()}


def code_at(place: str, edits: Sequence[Edit]) -> list[str]:
    return [line for edit in edits if edit.place == place for line in edit.code.splitlines()]


def spell_keywords(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in keywords.items())


def edit_lines(changes: Mapping[str, Any], seen: Observed) -> list[str]:
    """For each change, a comment with the file and line, and the code to have there."""
    framework, configuring = _framework(seen)
    # A framework's own optimizer is built beneath the user's call of it.
    optimizers = [_call_at(place, "Adam|SGD|Adagrad") for place in seen.places["optimizer"]]
    is_own = any(call and call.node for call in optimizers)
    edits = edits_for(changes, Script(framework, seen.evidence, bool(seen.uuids), is_own))
    loader, model = (_call_at(seen.places[name][0], "Loader") for name in ("loader", "model"))
    lines = []
    for place, calls in (
        ("framework", [configuring]),
        ("loader", [loader]),
        ("optimizer", optimizers),
    ):
        for call in calls if (keywords := keywords_at(place, edits)) else ():
            lines += _with_keywords(call, keywords, f"the {place}")
    start = configuring if framework == "lightning" else next(iter(optimizers), None)
    if framework == "transformers":
        start = next(_calls_named(seen.files, ".*Trainer"), start)
    before = f"Before {_where(start)}" if start else "Before the training loop"
    for place, title in (
        ("loader", f"{_where(loader)}: in place of this loader, as `trainsweep train` does:"),
        ("setup", f"{before}, where `model` is each of your models:"),
        ("step", f"{_where(model)}, around the model's call:"),
    ):
        lines += [f"# {title}", *code] if (code := code_at(place, edits)) else []
    for edit in (edit for edit in edits if edit.place == "line"):
        lines += [
            f"# {_where(_Call(*edit.at) if edit.at else None)}: {edit.title}",
            *edit.code.splitlines(),
        ]
    for key, value in changes.items():
        if key.startswith(ARG_PREFIX):
            name = key.removeprefix(ARG_PREFIX)
            (text,) = filled([f"{{{name}}}"], {key: value})
            lines.append(f"# On the command line, in place of {{{name}}}: {text}")
    return lines


def _framework(seen: Observed) -> tuple[str | None, _Call | None]:
    """The framework that the script configures, and the call that does it."""
    for name, pattern in _CONFIGURING_CALLS.items():
        if any(name in own for own in seen.frameworks):
            if call := next(_calls_named(seen.files, pattern), None):
                return name, call
            if name == "transformers" and next(
                _calls_named(seen.files, ".*HfArgumentParser"), None
            ):
                return name, None
    return None, None


def _with_keywords(call: _Call | None, keywords: Mapping[str, Any], what: str) -> list[str]:
    name = _name(call.node) if call and call.node else what
    plain = [f"# {_where(call)}: give {name}", spell_keywords(keywords)]
    if call is None or (node := call.node) is None:
        return plain
    # A keyword may already be there by position, or inside a **mapping.
    if any(k.arg is None for k in node.keywords):
        return plain
    if what == "the loader" and set(keywords) & set(_LOADER_ARGUMENTS[: len(node.args)]):
        return plain
    kept = [keyword for keyword in node.keywords if keyword.arg not in keywords]
    added = [ast.keyword(key, ast.Constant(value)) for key, value in keywords.items()]
    text = ast.unparse(ast.Call(node.func, node.args, [*kept, *added]))
    return [f"# {_where(call)}:", text] if len(text) <= _LONGEST_CALL else plain


def _where(call: _Call | None) -> str:
    if call is None:
        return "In your script"
    inside = Path(call.file).is_relative_to(Path.cwd())
    return f"{os.path.relpath(call.file) if inside else call.file}:{call.line}"


def _call_at(place: Sequence[Any] | None, pattern: str) -> _Call | None:
    """The line, with its call of something whose name has the pattern, if it has just one."""
    if place is None:
        return None
    file, line = place
    found = [
        n for n in _calls(file) if n.lineno == line and pattern and re.search(pattern, _name(n))
    ]
    return _Call(file, line, found[0] if len(found) == 1 else None)


def _calls_named(files: Sequence[str], pattern: str) -> Iterator[_Call]:
    for file in files:
        yield from (
            _Call(file, n.lineno, n) for n in _calls(file) if re.fullmatch(pattern, _name(n))
        )


def _calls(file: str) -> list[ast.Call]:
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
