"""A whole run: interleaved passes over the cases, into a journal, then into a result."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from trainsweep.errors import InputError
from trainsweep.measure.bench import Bench
from trainsweep.measure.progress import SweepProgress
from trainsweep.measure.runner import Runner
from trainsweep.plan.cases import Case
from trainsweep.result.journal import Trial
from trainsweep.result.saving import open_journal, save_result


class Sweep:
    def __init__(self, bench: Bench, cases: Sequence[Case]) -> None:
        self._bench, self._runner, self._cases = bench, Runner(bench), cases
        header = bench.header(cases)
        self.path = bench.request.out or _default_path(bench, header["run_id"])
        self._journal = open_journal(self.path, header)
        self.document: dict[str, Any] | None = None
        """The result, once it is on disk."""

    def run(self) -> None:
        """However it ends, what has been measured is saved."""
        try:
            self._measure()
        finally:
            self._bench.launcher.close()
            self.document = save_result(self._journal, self.path)

    def trials_of(self, case: Case) -> list[Trial]:
        return [trial for trial in self._journal.trials if trial.case == case.id]

    def _measure(self) -> None:
        bench, journal = self._bench, self._journal
        bench.warn()
        running = []
        for case in self._cases:
            if self._runner.obstacle(case):
                journal.append(self._runner.trial(case, 0))
            else:
                running.append(case)
        with SweepProgress({case.id: bench.scenario.repeats for case in running}) as progress:
            bench.launcher.on_tick = progress.tick
            # Pass by pass, so that drift hits all cases alike.
            for number in range(bench.scenario.repeats):
                for case in list(running):
                    trial = self._trial(case, number)
                    journal.append(trial)
                    progress.finished(trial)
                    if trial.status != "ok":
                        running.remove(case)
                bench.launcher.close()  # or every trial would share one process's memory layout

    def _trial(self, case: Case, number: int) -> Trial:
        trial = self._runner.trial(case, number)
        if trial.status != "invalid":
            return trial
        nothing_to_lose = all(earlier.status == "skipped" for earlier in self._journal.trials)
        if nothing_to_lose and not case.cell:
            self._journal.trials.clear()
            raise InputError(f"{case.workload.name}: {trial.reason}")
        return replace(trial, status="failed")


def _default_path(bench: Bench, run_id: str) -> Path:
    words = re.sub(r"\W+", "-", f"{bench.scenario.name} {bench.label}".lower()).strip("-")[:60]
    return Path("results") / f"{words}-{datetime.now():%Y%m%d-%H%M%S}-{run_id[:4]}.json"
