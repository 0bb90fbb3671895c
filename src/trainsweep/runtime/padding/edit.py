"""The lines that cut the padding by hand, in the names that the user's own code has."""

from __future__ import annotations

import linecache
import re
from collections.abc import MutableMapping, Sequence
from typing import Any

from trainsweep.runtime.padding.cut import Cut
from trainsweep.runtime.padding.masks import Mask, named_leaves
from trainsweep.runtime.places import users_frames


def callers_variables(cut: Cut) -> dict[str, Any]:
    """Those with the batch's columns. The ones that the running line names come last."""
    held: dict[str, Any] = {}
    for frame in users_frames()[:1]:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        words = set(re.findall(r"\w+", line))
        for name, value in sorted(frame.f_locals.items(), key=lambda own: own[0] in words):
            if isinstance(value, MutableMapping) and name in words:
                held |= {f"{name}[{key!r}]": own for key, own in value.items()}
            held[name] = value
    return {name: value for name, value in held.items() if cut.dimensions(value)}


def edit(model: Any, inputs: Any, masks: Sequence[Mask], cut: Cut, first: dict[str, Any]) -> str:
    """`first` are the caller's variables at its first call, which tell a batch from a constant."""
    held, given = callers_variables(cut), named_leaves(model, inputs)
    known = {id(value): name for name, value in held.items()}
    names = [known.get(id(value), name) for name, value in given]
    arguments = {name: value for name, (_, value) in zip(names, given) if cut.dimensions(value)}
    labels = {
        name: value
        for name, value in held.items()
        if first.get(name, value) is not value and not value.requires_grad
    }
    lines = [
        "used = " + " | ".join(_used(own, names[own.leaf], given[own.leaf][1]) for own in masks)
    ]
    if unknown := ", ".join(name for name in arguments if name not in held):
        lines[:0] = [
            f"# First put in variables what this line gives the model as {unknown}.",
            "# Labels for each token need the same cut.",
        ]
    for name, value in (arguments | labels).items():
        shorter = name + "".join(f"[{':, ' * n}used]" for n in cut.dimensions(value))
        if first.get(name) is value:
            lines.append(f"# In place of {name}, give the model {shorter}.")
        else:
            lines.append(f"{name} = {shorter}")
    return "\n".join(lines)


def _used(mask: Mask, name: str, value: Any) -> str:
    test = "== 0" if mask.marks_padding else f"!= {mask.padding_id or 0}"
    return f"({name} {test}){'.flatten(0, -2)' * (value.dim() > 2)}.any(0)"
