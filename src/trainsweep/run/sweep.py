"""A whole run: interleaved passes over the cases, into a journal, then into a result."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from trainsweep.analysis.score import score_of
from trainsweep.errors import OUT_OF_BUDGET, Edited, InputError, NodeLeft
from trainsweep.plan.cases import Case
from trainsweep.result.header import Document, Shard
from trainsweep.result.journal import Trial
from trainsweep.result.read import parse_result
from trainsweep.result.saving import default_path, open_journal, resume_journal, save_result
from trainsweep.run.budget import Schedule, expected_seconds
from trainsweep.run.limits import limits_for
from trainsweep.run.progress import CountedProgress, TimedProgress
from trainsweep.run.runner import Runner
from trainsweep.textfile import warn

if TYPE_CHECKING:
    from trainsweep.cluster.peers import Peers


class Sweep:
    def __init__(self, runner: Runner, cases: Sequence[Case], peers: "Peers | None") -> None:
        """`peers` are the launchers on the other nodes, if this run has several."""
        plan, request, header = runner.plan, runner.plan.request, runner.plan.header(cases)
        self._runner, self._plan, self._cases, self._peers = runner, plan, cases, peers
        if request.shard:
            index, count = request.shard
            self._cases, own = cases[index - 1 :: count], header.cases[index - 1 :: count]
            header = replace(header, cases=own, shard=Shard(index, count, header.cases))
        warn(peers.meet(header, plan.scenario.setup_timeout) if peers else ())
        # Of the nodes that run one case together, only the first keeps the result.
        out = runner.scratch / "result.json" if request.nodes.node else request.out
        if resumed := resume_journal(out, header) if request.resume else None:
            self._journal, self.path = resumed
            tried = sum(trial.status != "skipped" for trial in self._journal.trials)
            print(f"Resuming after {tried} trials.", file=sys.stderr)
        else:
            self.path = out or default_path(plan.scenario.name, header.label)
            limits = limits_for(runner, self._cases)
            self._journal = open_journal(self.path, replace(header, limits=limits))
        for trial in peers.catch_up(self._journal.trials) if peers else ():
            self._journal.append(trial)
        self._trials: dict[str, list[Trial]] = defaultdict(list)
        for trial in self._journal.trials:
            self._trials[trial.case].append(trial)
            runner.remember(trial)
        self._began = runner.began - sum(trial.wall_seconds for trial in self._journal.trials)
        self.document: Document | None = None
        """The result, once it is on disk."""

    def run(self) -> None:
        """Measure the cases. However it ends, what has been measured is saved."""
        try:
            self._measure()
        except Edited as error:
            raise InputError(f"{error} Undo that and add --resume, or start afresh.") from None
        except NodeLeft as error:
            where = "Node 0" if self._plan.request.nodes.node else self.path
            raise InputError(
                f"{error} {where} has the finished trials: add --resume on every node to go on."
            ) from None
        finally:
            if self._peers:
                self._peers.close()
            self._runner.launcher.close()
            self.document = save_result(self._journal, self.path, resumable=True, more=_score)

    def trials_of(self, case: Case) -> list[Trial]:
        return self._trials[case.id]

    def _measure(self) -> None:
        warn(self._runner.claim_device())
        for case in self._cases:
            if self._plan.skip_reason(case) and self._left(case):
                self._keep(case, self._trial(case, None))
        if (budget := self._plan.scenario.budget) is None:
            self._measure_all()
        elif self._plan.scenario.suite:
            self._measure_whole_passes(self._began + budget)
        else:
            self._measure_until(self._began + budget)
        self._journal.finished = True

    def _measure_all(self) -> None:
        with CountedProgress({case.id: self._left(case) for case in self._cases}) as progress:
            # Pass by pass, so that drift hits all cases alike.
            for number in range(self._plan.scenario.repeats):
                due = [c for c in self._cases if self._left(c) and len(self.trials_of(c)) == number]
                for case in due:
                    progress.finished(self._keep(case, self._trial(case, progress.tick)))
                # Forked trials share a memory layout and a hash seed. A gate holds these figures
                # against another run's, so it must see that noise too.
                if due:
                    self._runner.launcher.close()

    def _measure_whole_passes(self, end: float) -> None:
        """A score needs every case, so a pass after the first begins only if it will fit."""
        with CountedProgress({case.id: self._left(case) for case in self._cases}, end) as progress:
            for number in range(self._plan.scenario.repeats):
                due = [c for c in self._cases if self._left(c) and len(self.trials_of(c)) == number]
                needed = sum(expected_seconds(self.trials_of(case)) for case in due if number)
                for case in due if time.monotonic() + needed < end else ():
                    trial = self._trial(case, progress.tick, end)
                    if time.monotonic() > end:
                        break
                    progress.finished(self._keep(case, trial))
                self._runner.launcher.close()
            for case in (own for own in self._cases if not self.trials_of(own)):
                self._leave_out(case, OUT_OF_BUDGET, progress)

    def _measure_until(self, end: float) -> None:
        scenario = self._plan.scenario
        baselines = {workload: self._plan.baseline(workload) for workload in scenario.workloads}
        most = scenario.max_repeats or scenario.repeats
        schedule = Schedule(self._cases, baselines, self._trials, most)
        done = sum(trial.status == "ok" for trial in self._journal.trials)
        with TimedProgress(end, done) as progress:
            while True:
                step = schedule.next_step(end - (began := time.monotonic()))
                for case, reason in step.left_out.items():
                    self._leave_out(case, reason, progress)
                if step.case is None:
                    return
                case, deadline = step.case, began + step.seconds
                trial = self._trial(case, progress.tick, deadline, schedule.far_slower_from(case))
                # Past the deadline, its timing, its check or its retry was cut short.
                if time.monotonic() < deadline or trial.status not in ("ok", "timeout"):
                    progress.finished(self._keep(case, trial))
                elif why := schedule.after_stop(case, spent := time.monotonic() - began):
                    self._leave_out(case, why, progress, spent)

    def _leave_out(
        self,
        case: Case,
        reason: str,
        progress: TimedProgress | CountedProgress,
        seconds: float = 0.0,
    ) -> None:
        number = len(self.trials_of(case))
        entry = Trial(
            case=case.id, number=number, status="not_run", reason=reason, wall_seconds=seconds
        )
        self._keep(case, entry)
        progress.note(f"Left out: {case.id}. {reason}")

    def _left(self, case: Case) -> int:
        trials = self.trials_of(case)
        ended = any(trial.status != "ok" for trial in trials)
        return 0 if ended else self._plan.scenario.repeats - len(trials)

    def _trial(
        self,
        case: Case,
        tick: Callable[[], None] | None,
        deadline: float = math.inf,
        far_slower: float = math.inf,
    ) -> Trial:
        number = len(self.trials_of(case))
        run = partial(self._runner.trial, case, number, check=not number)
        if self._peers and case.settings.parallel == "ddp":
            self._peers.gather(None)  # or a node that is ahead would use up its time limit waiting
            return self._peers.settle(run(on_tick=self._peers.require_present))
        return run(on_tick=tick, deadline=deadline, far_slower=far_slower)

    def _keep(self, case: Case, trial: Trial) -> Trial:
        nothing_to_lose = all(other.status == "skipped" for other in self._journal.trials)
        if trial.status == "invalid" and nothing_to_lose and not case.cell:
            self._journal.trials.clear()
            raise InputError(f"{case.workload.name}: {trial.reason}")
        self._journal.append(trial)
        self.trials_of(case).append(self._journal.trials[-1])
        return self._journal.trials[-1]


def _score(document: Document) -> Document:
    if "suite" not in document["trainsweep"]["scenario"]:
        return {}
    found = score_of(parse_result(document, ""))
    return {"score": found and asdict(found)}
