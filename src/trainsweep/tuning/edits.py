"""A command's winning settings as edits at the user's own lines, in their framework's words."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.commands import filled
from trainsweep.process.tasks import Observed

_LOADER = ("batch_size", "num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
_TRAINING_ARGUMENTS = {
    "batch_size": "per_device_train_batch_size",
    **{key: f"dataloader_{key}" for key in _LOADER[1:]},
    "tf32": "tf32",
    "compile": "torch_compile",
}
_LONGEST_CALL = 200


@dataclass(frozen=True)
class _Call:
    file: str
    line: int
    node: ast.Call | None = None


def edit_lines(changes: Mapping[str, Any], seen: Observed) -> list[str]:
    """For each change, a comment with the file and line, and the code to have there."""
    left, lines = dict(changes), []
    for pattern, keywords in _framework_keywords(changes, seen.frameworks):
        if keywords and (call := next(_calls_named(seen.files, pattern), None)):
            lines += _with_keywords(call, dict(keywords.values()), pattern.lstrip(".*"))
            left = {key: value for key, value in left.items() if key not in keywords}
    loader, model = (_call_at(seen.places[name][0], "Loader") for name in ("loader", "model"))
    if keywords_of_loader := {key: left[key] for key in _LOADER if key in left}:
        if keywords_of_loader.get("num_workers") == 0:
            keywords_of_loader |= {"prefetch_factor": None, "persistent_workers": False}
        lines += _with_keywords(loader, keywords_of_loader, "DataLoader")
    if "fused_optimizer" in left:
        for place in seen.places["optimizer"]:
            call = _call_at(place, "Adam|SGD|Adagrad")
            lines += _with_keywords(call, {"fused": left["fused_optimizer"]}, "the optimizer")
    lines += _feed_lines(left, loader)
    lines += _model_lines(left, model, seen)
    for key, value in changes.items():
        if key.startswith(ARG_PREFIX):
            name = key.removeprefix(ARG_PREFIX)
            (text,) = filled([f"{{{name}}}"], {key: value})
            lines.append(f"# On the command line, in place of {{{name}}}: {text}")
    return lines


def _framework_keywords(
    changes: Mapping[str, Any], frameworks: Sequence[str]
) -> Iterator[tuple[str, dict[str, tuple[str, Any]]]]:
    """Each framework's class, and for each change that it takes, the keyword and its value."""
    bf16 = changes.get("amp") == "bf16"
    if "transformers" in frameworks:
        own = {k: (word, changes[k]) for k, word in _TRAINING_ARGUMENTS.items() if k in changes}
        own |= {"amp": ("bf16", True)} if bf16 else {}
        if "fused_optimizer" in changes:
            own["fused_optimizer"] = "optim", "adamw_torch" + "_fused" * changes["fused_optimizer"]
        yield ".*TrainingArguments|SFTConfig", own
    elif any("lightning" in name for name in frameworks):
        own = {"amp": ("precision", "bf16-mixed")} if bf16 else {}
        if "cudnn_benchmark" in changes:
            own["cudnn_benchmark"] = "benchmark", changes["cudnn_benchmark"]
        yield "Trainer", own
    elif "accelerate" in frameworks:
        own = {"amp": ("mixed_precision", "bf16")} if bf16 else {}
        own |= {"compile": ("dynamo_backend", "inductor")} if changes.get("compile") else {}
        yield "Accelerator", own


def _feed_lines(changes: Mapping[str, Any], loader: _Call | None) -> list[str]:
    holds, batches = (changes.get(key) == "device" for key in ("data_on", "transform_on"))
    steps = [
        *(
            ["read the data set once into tensors on the device, and index those for each batch"]
            if holds
            else []
        ),
        *(
            ["do its random transforms on whole batches, with a draw for each sample"]
            if batches
            else []
        ),
    ]
    if not steps:
        return []
    return [
        f"# {_where(loader)}: in place of this loader, as `trainsweep train` does:",
        *(f"#   {step}" for step in steps),
    ]


def _model_lines(changes: Mapping[str, Any], model: _Call | None, seen: Observed) -> list[str]:
    precision = "high" if changes.get("tf32") else "highest"
    before = {
        "channels_last": "model = model.to(memory_format=torch.channels_last)",
        "compile": "model.compile()",
        "cudnn_benchmark": f"torch.backends.cudnn.benchmark = {changes.get('cudnn_benchmark')}",
        "tf32": f"torch.set_float32_matmul_precision({precision!r})",
    }
    lines = []
    if own := [line for key, line in before.items() if key in changes]:
        optimizer = _call_at(next(iter(seen.places["optimizer"]), None), "")
        in_method = any("lightning" in name for name in seen.frameworks)
        place = next(_calls_named(seen.files, "Trainer"), None) if in_method else optimizer
        where = f"before {_where(place)}" if place else "before the training loop"
        lines += [f"# {where}, for each of your models:", *own]
    if changes.get("channels_last"):
        lines += [
            f"# {_where(model)}: give the model its images as",
            "x = x.contiguous(memory_format=torch.channels_last)",
        ]
    if changes.get("amp") == "bf16":
        device = "cuda" if seen.uuids else "cpu"
        lines += [
            f"# {_where(model)}: put the forward pass inside",
            f'with torch.autocast("{device}", torch.bfloat16):',
        ]
    return lines


def _with_keywords(call: _Call | None, keywords: Mapping[str, Any], what: str) -> list[str]:
    words = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
    plain = [f"# {_where(call)}: give {what.partition('|')[0]}", words]
    if call is None or (node := call.node) is None:
        return plain
    # A keyword may already be there by position, or inside a **mapping.
    if any(k.arg is None for k in node.keywords) or (
        "batch_size" in keywords and len(node.args) > 1
    ):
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
