"""A profile's page, with its phases and a flame graph. It needs no other file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from trainsweep.errors import InputError
from trainsweep.hook.link import PHASE_WORDS
from trainsweep.report.blocks import Heading, Item, Table
from trainsweep.report.profile import profile_blocks
from trainsweep.result.files import require_writable, strict_json, write_text

PAGE, TRACE, JSON = "index.html", "trace.json", "profile.json"
_MARK = '<meta name="generator" content="trainsweep profile">'
_LEAST_WIDTH = 0.002


@dataclass(frozen=True)
class _Box:
    name: str
    phase: str
    is_users: bool
    depth: int
    left: float
    width: float


def require_own_folder(folder: Path) -> None:
    """Refuse a folder in which a profile would overwrite what is not an earlier profile's."""
    require_writable(folder / PAGE)
    page = folder / PAGE
    ours = page.is_file() and _MARK.encode() in page.read_bytes()[:1000]
    for file in () if ours else (folder / name for name in (PAGE, TRACE, JSON)):
        if file.exists():
            raise InputError(
                f"{file} is not from a profile, and would be overwritten. Give another --out."
            )


def write_page(profile: Mapping[str, Any], stacks: Sequence[Any], folder: Path) -> Path:
    templates = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    boxes = list(_boxes(stacks, 0, 0.0))
    kinds = {Heading: "heading", Item: "item", Table: "table"}
    page = (
        jinja2.Environment(loader=templates, autoescape=True)
        .get_template("profile.html")
        .render(
            title=profile["case"],
            phases=[
                (name, PHASE_WORDS[name], share)
                for name, share in profile["phases"].items()
                if share >= 0.005
            ],
            boxes=boxes,
            depth=1 + max((box.depth for box in boxes), default=0),
            blocks=[
                (kinds.get(type(block), "text"), block)
                for block in profile_blocks(profile, most_rows=15)
            ],
        )
    )
    write_text(folder / JSON, strict_json(profile, indent=1) + "\n")
    write_text(folder / PAGE, page)
    return folder / PAGE


def _boxes(stacks: Sequence[Any], depth: int, left: float) -> Iterator[_Box]:
    groups = defaultdict(list)
    for frames, share in stacks:
        if len(frames) > depth:
            groups[tuple(frames[depth])].append((frames, share))
    widths = {key: sum(share for _, share in group) for key, group in groups.items()}
    for (name, is_users), width in sorted(widths.items(), key=lambda item: -item[1]):
        if width >= _LEAST_WIDTH:
            group = groups[name, is_users]
            yield _Box(
                name if depth else PHASE_WORDS[name],
                group[0][0][0][0],
                is_users,
                depth,
                left,
                width,
            )
            yield from _boxes(group, depth + 1, left)
        left += width
