"""Searching over batch sizes, given a way to try one. Each try costs a process."""

from collections.abc import Callable

from trainsweep.process.jobs import Outcome

Attempt = Callable[[int], Outcome]
_FIRST_GUESS = 16


def largest_batch(attempt: Attempt, limit: int) -> int | Outcome:
    """The largest size up to `limit` that survives or, if none does, why the smallest did not."""
    good, bad, size = 0, limit + 1, min(_FIRST_GUESS, limit)
    while True:
        outcome, tried = attempt(size), size
        # One size can be ruled out by its last batch alone: BatchNorm cannot train on one sample.
        if outcome.status == "skipped" and size - 1 > good:
            outcome, tried = attempt(size - 1), size - 1
        if outcome.status == "ok":
            good = tried
            if tried < size == bad - 1:
                return good
        elif outcome.status == "invalid":
            return outcome
        else:
            bad = tried
        if bad - good == 1:
            return good or outcome
        size = min(4 * good, limit) if bad > limit else (good + bad) // 2


def accumulation_advice(attempt: Callable[[int, int], Outcome], size: int, steps: int) -> str:
    """For a batch that ran out of memory: a smaller one that fits, at the same effective batch."""
    smaller = size
    while smaller > 1:
        smaller = next(d for d in range(smaller // 2, 0, -1) if size % d == 0)
        more_steps = steps * size // smaller
        outcome = attempt(smaller, more_steps)
        if outcome.status == "ok":
            return (
                f"batch_size = {smaller} with accumulation_steps = {more_steps} fits, and keeps"
                f" the effective batch of {size * steps}."
            )
        if outcome.status != "out_of_memory":
            return f"batch_size = {smaller} did not run either: {outcome.reason}"
    return "Even batch_size = 1 does not fit. Try AMP, or a smaller model."
