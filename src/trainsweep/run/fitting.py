"""Searching over batch sizes, given a way to try one. Each try costs a process."""

from collections.abc import Callable
from typing import cast

from trainsweep.process.jobs import Failure

_FIRST_GUESS = 16


def largest_batch(attempt: Callable[[int], Failure | None], limit: int) -> int | Failure:
    """The largest size up to `limit` that survives or, if none does, why the smallest did not."""
    good, bad, size = 0, limit + 1, min(_FIRST_GUESS, limit)
    while True:
        failure, tried = attempt(size), size
        # One size can be ruled out by its last batch alone: BatchNorm cannot train on one sample.
        if failure and failure.status == "skipped" and size - 1 > good:
            failure, tried = attempt(size - 1), size - 1
        if failure is None:
            good = tried
            if tried < size == bad - 1:
                return good
        elif failure.status == "invalid":
            return failure
        else:
            bad = tried
        if bad - good == 1:
            return good or cast(Failure, failure)
        size = min(4 * good, limit) if bad > limit else (good + bad) // 2


def accumulation_advice(
    attempt: Callable[[int, int], Failure | None], size: int, steps: int
) -> str:
    """A sentence that names a smaller batch that fits, with the same effective batch."""
    smaller = size
    while smaller > 1:
        smaller = next(d for d in range(smaller // 2, 0, -1) if size % d == 0)
        more_steps = steps * size // smaller
        failure = attempt(smaller, more_steps)
        if failure is None:
            return (
                f"batch_size = {smaller} with accumulation_steps = {more_steps} fits, and keeps"
                f" the effective batch of {size * steps}."
            )
        if failure.status != "out_of_memory":
            return f"batch_size = {smaller} did not run either: {failure.reason}"
    return "Even batch_size = 1 does not fit. Try AMP, or a smaller model."
