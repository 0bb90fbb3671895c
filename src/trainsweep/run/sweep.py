"""A whole run: interleaved passes over the cases, into a journal, then into a result."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainsweep.cluster.peers import Peers
from trainsweep.errors import Edited, InputError, NodeLeft
from trainsweep.plan.cases import Case
from trainsweep.result.journal import Trial
from trainsweep.result.saving import default_path, open_journal, resume_journal, save_result
from trainsweep.run import budget
from trainsweep.run.plan import Bench
from trainsweep.run.progress import SweepProgress
from trainsweep.run.runner import Runner


class Sweep:
    def __init__(self, bench: Bench, cases: Sequence[Case]) -> None:
        request, header = bench.request, bench.header(cases)
        self._bench, self._runner, self._cases = bench, Runner(bench, cases=cases), cases
        if request.shard:
            index, count = request.shard
            self._cases = cases[index - 1 :: count]
            header["shard"] = {"index": index, "count": count, "cases": header["cases"]}
            header["cases"] = header["cases"][index - 1 :: count]
        self._peers = Peers(request.nodes)
        bench.warnings += self._peers.meet(header, bench.scenario.setup_timeout)
        # Of the nodes that run one case together, only the first keeps the result.
        out = bench.scratch / "result.json" if request.nodes.node else request.out
        if resumed := resume_journal(out, header) if request.resume else None:
            self._journal, self.path = resumed
            tried = sum(trial.status != "skipped" for trial in self._journal.trials)
            print(f"Resuming after {tried} trials.", file=sys.stderr)
        else:
            self.path = out or default_path(bench.scenario.name, bench.label)
            self._journal = open_journal(self.path, header)
        for trial in self._peers.catch_up(self._journal.trials):
            self._journal.append(trial)
        self._spent_before = sum(trial.wall_seconds for trial in self._journal.trials)
        self._together = False
        """Whether a trial is running that needs every node."""
        self._trials: dict[str, list[Trial]] = defaultdict(list)
        for trial in self._journal.trials:
            self._trials[trial.case].append(trial)
            self._runner.remember(trial)
        self.document: dict[str, Any] | None = None
        """The result, once it is on disk."""

    def run(self) -> None:
        """However it ends, what has been measured is saved."""
        try:
            self._measure()
        except Edited as error:
            raise InputError(f"{error} Undo that and add --resume, or start afresh.") from None
        except NodeLeft as error:
            where = "Node 0" if self._bench.request.nodes.node else self.path
            raise InputError(
                f"{error} {where} has the finished trials: add --resume on every node to go on."
            ) from None
        finally:
            self._peers.close()
            self._bench.launcher.close()
            self.document = save_result(self._journal, self.path, resumable=True)

    def trials_of(self, case: Case) -> list[Trial]:
        return self._trials[case.id]

    def _measure(self) -> None:
        bench = self._bench
        bench.claim_device()
        bench.warn()
        for case in self._cases:
            if self._runner.obstacle(case) and self._left(case):
                self._record(case)
        with SweepProgress({case.id: self._left(case) for case in self._cases}) as progress:

            def tick() -> None:
                progress.tick()
                if self._together:  # ranks that are starting would wait for the absent ones
                    self._peers.require_present()

            bench.launcher.on_tick = tick
            # Pass by pass, so that drift hits all cases alike.
            for number in range(bench.scenario.repeats):
                due = [c for c in self._cases if self._left(c) and len(self.trials_of(c)) == number]
                if due and bench.scenario.budget is not None:
                    spent = self._spent_before + time.monotonic() - bench.began
                    chosen = budget.next_pass(due, self._trials, bench.scenario.budget - spent)
                    progress.drop(case.id for case in due if case not in chosen)
                    due = chosen
                for case in due:
                    progress.finished(self._record(case))
                if due:
                    bench.launcher.close()  # or every trial would share one process's memory layout
        self._journal.finished = True

    def _left(self, case: Case) -> int:
        trials = self.trials_of(case)
        ended = any(trial.status != "ok" for trial in trials)
        return 0 if ended else self._bench.scenario.repeats - len(trials)

    def _record(self, case: Case) -> Trial:
        began, budgeted = time.monotonic(), self._bench.scenario.budget is not None
        baseline = self._trials[self._bench.baseline(case.workload).id] if budgeted else []
        self._runner.far_slower = budget.far_slower_from(
            case, baseline, len(self.trials_of(case)) + 1
        )
        trial = replace(self._trial(case), wall_seconds=time.monotonic() - began)
        if budget.is_far_slower(case, [*self.trials_of(case), trial], baseline):
            trial.notes.append(budget.FAR_SLOWER)
        if trial.status == "invalid":
            nothing_to_lose = all(earlier.status == "skipped" for earlier in self._journal.trials)
            if nothing_to_lose and not case.cell:
                self._journal.trials.clear()
                raise InputError(f"{case.workload.name}: {trial.reason}")
        trial = trial.as_recorded()
        self._trials[case.id].append(trial)
        self._journal.append(trial)
        return trial

    def _trial(self, case: Case) -> Trial:
        number = len(self.trials_of(case))
        self._together = case.settings.parallel == "ddp"
        if not self._together:
            return self._runner.trial(case, number)
        self._peers.gather(None)  # or a node that is ahead would use up its time limit waiting
        return self._peers.settle(self._runner.trial(case, number))
