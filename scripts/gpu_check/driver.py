"""Runs the parts in turn within one budget, and saves the summary before and after each."""

import errno
import time
import traceback
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path

from gpu_check.commands import OUT_OF_TIME, log, redact
from gpu_check.state import Failed, Outcome, Part, State
from gpu_check.summary import SUMMARY, save_summary
from trainsweep.sensors.disturbance import load_now
from trainsweep.signals import exit_status, sigterm_interrupts


def new_folder(folder: Path) -> Path:
    """Make the folder. An earlier check moves to one beside it, named for its time."""
    folder = folder.resolve()
    if (folder / SUMMARY).exists():
        stamp = f"{datetime.fromtimestamp((folder / SUMMARY).stat().st_mtime):%Y%m%d-%H%M%S}"
        names = (f"{folder.name}-{stamp}{f'-{n}' if n else ''}" for n in count())
        earlier = next(path for path in map(folder.with_name, names) if not path.exists())
        folder.rename(earlier)
        print(f"The earlier check is now in {earlier}.")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise OSError(errno.ENOTEMPTY, "it holds files that are not from a check")
    return folder


def check(
    state: State, parts: Sequence[Part], chosen: Collection[str], seconds: float, spent: float = 0
) -> int:
    """Run the chosen parts, the first two however short the budget. Returns the exit status."""
    end = time.monotonic() + seconds - spent
    queue = [part for part in parts if part.name in chosen]
    for part in parts:
        reason = "the check did not reach it" if part in queue else "it is not part of this call"
        state.outcomes[part.name] = Outcome("not run", reason)
    try:
        with sigterm_interrupts():
            for place, part in enumerate(queue):
                left = end - time.monotonic()
                kept = _kept_seconds(queue, place, seconds)
                if left < (part.seconds if kept is None else 0):
                    reason = f"it needs {part.seconds} s, and less was left"
                    state.outcomes[part.name] = Outcome("not run", reason)
                    continue
                # A slow set-up is paid for by the last parts, and not by the first.
                limit = max(left - (kept or 0), min(part.seconds, left))
                _run(state, part, min(limit, part.most_seconds))
        status = int(any(outcome.status == "failed" for outcome in state.outcomes.values()))
    except KeyboardInterrupt as interruption:
        status = exit_status(interruption)
    print(f"\n{save_summary(state)}\nAll of it is in {state.folder}", flush=True)
    return status


def _kept_seconds(queue: Sequence[Part], place: int, seconds: float) -> float | None:
    """The time kept for the parts after this one. None if the budget keeps none for this one."""
    fitting = [
        part
        for index, part in enumerate(queue)
        if index < 2 or sum(other.seconds for other in queue[: index + 1]) <= seconds
    ]
    return sum(part.seconds for part in fitting[place + 1 :]) if place < len(fitting) else None


def _run(state: State, part: Part, limit: float) -> None:
    began = time.monotonic()
    state.part, state.deadline = part.name, began + limit
    state.outcomes[part.name] = Outcome("interrupted", "it began, and has not ended")
    save_summary(state)
    print(f"{part.name}: at most {limit:.0f} s", flush=True)
    try:
        outcome = part.run(state) or Outcome("passed")
    except Failed as error:
        outcome = Outcome("failed", f"{error}{_load() if str(error) == OUT_OF_TIME else ''}")
    except Exception as error:  # such as a result that cannot be read: the other parts still run
        log(state, traceback.format_exc())
        outcome = Outcome("failed", redact(f"{type(error).__name__}: {error}"))
    state.outcomes[part.name] = replace(outcome, seconds=time.monotonic() - began)
    save_summary(state)
    print(f"{part.name}: {outcome.status}. {outcome.detail}".rstrip(), flush=True)


def _load() -> str:
    """A busy machine is the usual reason why a part's time runs out."""
    used, cores = load_now() or (0, 1)
    return f" (other processes use {used:.1f} of {cores:g} cores)" if used >= cores / 4 else ""
