"""The errors that are shown as a sentence, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from signal import strsignal

OUT_OF_BUDGET = "It did not fit in the budget."


class InputError(ValueError):
    """A file, option or workload is wrong. The message says where, and what would work."""


class UnknownField(InputError, TypeError):
    """A keyword that names no field."""


class Edited(InputError):
    """The code or data being measured was edited during the run."""


class NodeLeft(InputError):
    """Another launcher of the same run has ended."""

    def __init__(self, node: int) -> None:
        super().__init__(f"node {node} has left the run.")


class Unsupported(RuntimeError):
    """These settings cannot take effect on this machine or workload, so the case is skipped."""


class Diverged(Exception):
    """The case ran, but did not train."""


def choices_hint(wrong: object, choices: Iterable[str]) -> str:
    """Return the text that follows a wrong name in an error: valid names, and the closest."""
    valid = list(choices)
    hint = f"Valid choices: {', '.join(valid)}."
    likely = get_close_matches(str(wrong).lower(), valid, n=1, cutoff=0.5)
    return f"{hint} Did you mean {likely[0]}?" if likely else hint


class RankFailed(Exception):
    """A rank of a distributed job ended without reporting an error."""

    def __init__(self, rank: int, code: int) -> None:
        if code < 0:
            super().__init__(f"Rank {rank} was ended by signal {-code} ({strsignal(-code)}).")
        else:
            super().__init__(f"Rank {rank} exited with status {code}.")
        self.code = code


def first_sentence(error: BaseException) -> str:
    """Without its full stop."""
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
