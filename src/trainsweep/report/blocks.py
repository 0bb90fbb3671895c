"""Blocks of output (headings, lists, tables), rendered for the terminal or as Markdown."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich import cells as rich_cells
from rich.console import Console
from rich.text import Text

from trainsweep.textfile import printable

WIDTH = 100
_GAP = "  "
_NARROWEST = 18


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Item:
    """An entry of a list."""

    text: str


Cell = str | tuple[str, ...]
"""A tuple holds a cell's lines."""
Row = Sequence[Cell] | str


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Row]
    """A string on its own starts a section."""
    text_columns: Sequence[int] = (0,)
    """The columns that are left-aligned and wrap. The others hold numbers."""


@dataclass(frozen=True)
class Code:
    """Lines to paste, which are never wrapped."""

    lines: Sequence[str]


Block = Heading | Item | Table | Code | str


def show(blocks: Sequence[Block], *, as_markdown: bool = False) -> None:
    if as_markdown:
        sys.stdout.write(markdown(blocks))
        return
    console = Console(soft_wrap=True, highlight=False)
    if not console.is_terminal:
        sys.stdout.write(plain_text(blocks))
        return
    for line, bold in _lines(blocks, min(console.width, WIDTH)):
        console.print(Text(line, style="bold" if bold else ""))


def plain_text(blocks: Sequence[Block]) -> str:
    return "".join(f"{line}\n" for line, _ in _lines(blocks, WIDTH))


def markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        if isinstance(block, Table):
            parts.append(_markdown_table(block) + "\n\n")
        elif isinstance(block, Item):
            end = "\n" if isinstance(following, Item) else "\n\n"
            parts.append(f"- {_escape(block.text)}{end}")
        elif isinstance(block, Code):
            parts.append("".join(f"    {printable(line)}\n" for line in block.lines) + "\n")
        elif isinstance(block, Heading):
            parts.append(f"### {_escape(block.text)}\n\n")
        else:
            parts.append(f"{_escape(block)}\n\n")
    return "".join(parts).rstrip() + "\n"


def cell_len(text: str) -> int:
    """Its width in a terminal, where some characters take two columns."""
    return len(text) if max(text, default="") < "\u0300" else rich_cells.cell_len(text)


def wrap(text: str, width: int) -> list[str]:
    """Wrap text after spaces and the commas of a case id, and inside a word only if need be."""
    text = printable(text)
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for word in re.split(r"(?<= )|(?<=\S[,\[])(?=[^\d ])", text):
        if lines[-1] and cell_len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        if cell_len(word.rstrip()) > width:
            lines[-1:] = rich_cells.chop_cells(word, width)
        else:
            lines[-1] += word
    return [line.rstrip() for line in lines if line.strip()]


def _lines(blocks: Sequence[Block], width: int) -> list[tuple[str, bool]]:
    lines: list[tuple[str, bool]] = []
    for previous, block in zip([None, *blocks], blocks, strict=False):
        joined = (
            (isinstance(previous, Heading) and not isinstance(block, Heading))
            or isinstance(block, Item)
            or (isinstance(previous, str) and isinstance(block, str))
        )
        if previous is not None and (not joined or isinstance(previous, Table)):
            lines.append(("", False))
        if isinstance(block, Table):
            lines += _table_lines(block, width)
        elif isinstance(block, Code):
            lines += [(printable(line), False) for line in block.lines]
        elif isinstance(block, Item):
            first, *rest = wrap(block.text, width - 2)
            lines += [(f"- {first}", False), *((f"  {line}", False) for line in rest)]
        elif isinstance(block, Heading):
            lines += [(line, True) for line in wrap(block.text, width)]
        else:
            lines += [(line, False) for line in wrap(block, width)]
    return lines


def _table_lines(table: Table, width: int) -> list[tuple[str, bool]]:
    """Lay out a table as (line, is bold). By hand, as rich takes seconds for a thousand rows."""
    body = [[_parts(cell) for cell in row] for row in table.rows if not isinstance(row, str)]
    widths = [
        max(
            *(min(cell_len(printable(word)), _NARROWEST) for word in title.split(" ")),
            *(cell_len(part) for row in body for part in row[number]),
            1,
        )
        for number, title in enumerate(table.columns)
    ]
    room = width - len(_GAP) * (len(widths) - 1)
    while sum(widths) > room:
        widest = max(table.text_columns, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    for number, title in enumerate(table.columns):  # titles stay on one line if there is room
        if 0 < cell_len(title) - widths[number] <= room - sum(widths):
            widths[number] = cell_len(title)

    def laid_out(row: Sequence[Cell]) -> list[str]:
        cells = [
            [line for part in _parts(cell) for line in wrap(part, size)]
            for cell, size in zip(row, widths, strict=True)
        ]
        lines = []
        for texts in zip_longest(*cells, fillvalue=""):
            padded = []
            for number, (text, size) in enumerate(zip(texts, widths, strict=True)):
                padding = " " * (size - cell_len(text))
                padded.append(text + padding if number in table.text_columns else padding + text)
            lines.append(_GAP.join(padded).rstrip())
        return lines

    lines = [(line, True) for line in laid_out(table.columns)]
    lines.append(("-" * (sum(widths) + len(_GAP) * (len(widths) - 1)), False))
    for row in table.rows:
        if isinstance(row, str):
            lines += [(line, True) for line in wrap(row, width)]
        else:
            lines += [(line, False) for line in laid_out(row)]
    return lines


def _parts(cell: Cell) -> list[str]:
    return [printable(cell)] if isinstance(cell, str) else [printable(part) for part in cell]


def _markdown_table(table: Table) -> str:
    count = len(table.columns)
    rows = [
        [_escape(title) for title in table.columns],
        ["---" if number in table.text_columns else "---:" for number in range(count)],
    ]
    for row in table.rows:
        if isinstance(row, str):
            cells = [""] * count
            cells[table.text_columns[0]] = f"**{_escape(row)}**"
            rows.append(cells)
        else:
            rows.append(["<br>".join(_escape(part.strip()) for part in _parts(c)) for c in row])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape(text: str) -> str:
    """Escape text for Markdown. An underscore inside a word starts no emphasis, so it stays."""
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(
        r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?= |#)|@|:(?=//)", r"\\\g<0>", text
    )
