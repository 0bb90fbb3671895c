"""Progress on standard error: a line a trial and, on a terminal, a bar with the time left."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from trainsweep.result.journal import Trial
from trainsweep.run.budget import expected_seconds
from trainsweep.textfile import printable

_LONGEST_PAUSE_SECONDS = 30


def trial_line(tag: str, trial: Trial) -> str:
    seconds = trial.seconds_per_sample
    found = (
        f"{1 / seconds:,.1f} {trial.readings.get('unit', 'sample')}s/s" if seconds else trial.status
    )
    disturbed = " (disturbed)" if trial.readings.get("disturbed") else ""
    return printable(f"[{tag}] {trial.case}: {found}{disturbed}")


class _Bar:
    """A progress bar that the caller redraws: an animating thread would take CPU from training."""

    def __init__(self, *columns: ProgressColumn) -> None:
        console = Console(stderr=True, soft_wrap=True)
        self._bar = Progress(
            *columns,
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._hide()

    def note(self, text: str) -> None:
        self._bar.console.print(Text(printable(text)))

    def _hide(self) -> None:
        if not self._bar.disable:  # or it prints an empty line
            self._bar.stop()


class _SweepProgress(_Bar):
    """A line for each trial and, on a terminal, a bar."""

    def __init__(self) -> None:
        super().__init__(BarColumn(), TextColumn("{task.description}"))
        self._done, self._drawn = 0, 0.0
        self._task = self._bar.add_task("")

    def tick(self) -> None:
        if time.monotonic() - self._drawn >= 1:
            self._draw()

    def finished(self, trial: Trial) -> None:
        self._done += 1
        count, left, _ = self._state()
        self.note(trial_line(f"{count}, {left}" if self._bar.disable and left else count, trial))
        self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        count, left, share = self._state()
        self._bar.update(
            self._task, completed=share, total=1, description=f"{count} trials, {left}"
        )
        self._bar.refresh()

    def _state(self) -> tuple[str, str, float]:
        """The count of trials, the time left, and the share of the run that is done."""
        raise NotImplementedError


class CountedProgress(_SweepProgress):
    """For a run with a known number of trials."""

    def __init__(self, trials: Mapping[str, int], end: float = math.inf) -> None:
        """`trials` says how many each case will have, unless the run reaches its `end` first."""
        super().__init__()
        self._left, self._end = Counter(trials), end
        self._trials: dict[str, list[Trial]] = defaultdict(list)
        self._began = time.monotonic()

    def finished(self, trial: Trial) -> None:
        self._began, good = time.monotonic(), trial.status == "ok"
        self._left[trial.case] = self._left[trial.case] - 1 if good else 0
        if good:
            self._trials[trial.case].append(trial)
        super().finished(trial)

    def _state(self) -> tuple[str, str, float]:
        total, left = self._done + self._left.total(), "time left not yet known"
        if known := {case: expected_seconds(trials) for case, trials in self._trials.items()}:
            usual = statistics.median(known.values())
            work = sum(count * known.get(case, usual) for case, count in self._left.items())
            left = f"{_clock(min(self._began + work, self._end) - time.monotonic())} left"
        return (
            f"{self._done}/{total}",
            left if total > self._done else "",
            self._done / (total or 1),
        )


class TimedProgress(_SweepProgress):
    """For a run with a budget, which ends at a known time or sooner."""

    def __init__(self, end: float, done: int = 0) -> None:
        super().__init__()
        self._began, self._end, self._done = time.monotonic(), end, done

    def _state(self) -> tuple[str, str, float]:
        now = time.monotonic()
        if now >= self._end:
            return str(self._done), "over the budget", 1.0
        share = (now - self._began) / (self._end - self._began)
        return str(self._done), f"at most {_clock(self._end - now)} left", share


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    return f"{minutes}:{rest:02}"


class EpochProgress(_Bar):
    """A real training's progress: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, updates: int | None) -> None:
        super().__init__(BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        self._task = self._bar.add_task("", total=updates)
        self._drawn, self._pause = time.monotonic(), 1.0

    def advance_to(self, updates: int, describe: Callable[[], str]) -> None:
        if time.monotonic() - self._drawn < self._pause:
            return
        self._drawn = time.monotonic()
        if self._bar.disable:
            self.note(describe())
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        else:
            self._bar.update(self._task, completed=updates, description=describe(), refresh=True)

    def result(self, line: str) -> None:
        """Print a line to standard output, with the bar out of its way."""
        self._hide()
        self._drawn = time.monotonic() if self._bar.disable else self._drawn
        print(printable(line), flush=True)
        self._bar.start()
