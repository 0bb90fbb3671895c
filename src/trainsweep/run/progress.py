"""Progress on standard error: a line a trial and, on a terminal, a bar with the time left."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from trainsweep.result.journal import Trial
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


class SweepProgress(_Bar):
    def __init__(self, trials: Mapping[str, int]) -> None:
        """`trials` says how many each case will have."""
        text = TextColumn("trials, {task.description}")
        super().__init__(BarColumn(), MofNCompleteColumn(), text)
        self._left = Counter(trials)
        self._durations: dict[str, float] = {}
        self._done = 0
        self._began = self._drawn = time.monotonic()
        self._task = self._bar.add_task(self._time_left(), total=self._left.total())

    def tick(self) -> None:
        if time.monotonic() - self._drawn >= 1:
            self._draw()

    def drop(self, cases: Iterable[str]) -> None:
        """Stop expecting trials of these cases."""
        for case in cases:
            self._left[case] = 0

    def finished(self, trial: Trial) -> None:
        now = time.monotonic()
        compiling = trial.readings.get("compile_seconds") or 0  # paid once
        self._durations[trial.case] = max(now - self._began - compiling, 0)
        self._began = now
        self._left[trial.case] = self._left[trial.case] - 1 if trial.status == "ok" else 0
        self._done += 1
        count = f"{self._done}/{self._done + self._left.total()}"
        eta = f", {self._time_left()}" if self._bar.disable and self._left.total() else ""
        self.note(trial_line(f"{count}{eta}", trial))
        self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        total, left = self._done + self._left.total(), self._time_left()
        self._bar.update(self._task, completed=self._done, total=total, description=left)
        self._bar.refresh()

    def _time_left(self) -> str:
        if not self._durations:
            return "time left not yet known"
        usual = statistics.median(self._durations.values())
        work = sum(count * self._durations.get(case, usual) for case, count in self._left.items())
        minutes, seconds = divmod(round(max(work - (time.monotonic() - self._began), 0)), 60)
        return f"{minutes}:{seconds:02} left"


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
