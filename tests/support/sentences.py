"""What the product says about results, as plain lines."""

from tests.support.commands import words
from trainsweep.report.answer import answer
from trainsweep.report.blocks import plain_text
from trainsweep.report.comparison import comparison_blocks


def opening(*machines, **prices):
    """The report's opening, on one line."""
    return " ".join(block.text for block in answer(machines, prices, spelt=True))


def terminal(*machines, **prices):
    """What `compare` prints, and for one machine `run` too, on one line."""
    return words(plain_text(comparison_blocks(machines, prices, narrow=True)))
