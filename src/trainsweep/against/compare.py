"""`gate --against`: the user's code at a commit and as it is now, trial by trial in turn."""

import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainsweep.against.blame import with_causes
from trainsweep.against.checkout import (
    Repository,
    differing_code,
    differing_dependencies,
    run_setup,
)
from trainsweep.analysis.gate import CaseVerdict, Gate, Rules, gate
from trainsweep.analysis.pairing import pair_cases
from trainsweep.analysis.sequential import next_pair
from trainsweep.analysis.verdict import FIRST_REPEATS
from trainsweep.errors import InputError
from trainsweep.hook.redirect import RepoCopy
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.process.launcher import Launcher
from trainsweep.result.build import build_result
from trainsweep.result.journal import Journal
from trainsweep.result.read import parse_result
from trainsweep.result.records import Result
from trainsweep.result.saving import open_journal, save_result
from trainsweep.run.progress import trial_line
from trainsweep.run.request import Request, resolve_scenario
from trainsweep.run.runner import Runner
from trainsweep.script.mirror import place_within
from trainsweep.sensors.machine import describe_commit, git
from trainsweep.textfile import warn

_Pair = tuple[str | None, str | None]
"""A case's id on each side."""


@dataclass
class _Side:
    name: str
    runner: Runner
    repo: RepoCopy
    journal: Journal
    borrowed: set[str]
    """Files that this side lacks, and takes from the working tree."""

    def measure(self, case_id: str) -> None:
        case = next(case for case in self.runner.plan.cases if case.id == case_id)
        earlier = [trial for trial in self.journal.trials if trial.case == case_id]
        if all(trial.status == "ok" for trial in earlier):
            trial = self.runner.trial(case, len(earlier))
            self.journal.append(trial)
            print(trial_line(self.name, trial), file=sys.stderr)

    def forget(self, case_id: str) -> None:
        """Drop the case's trials. From now on, the script starts afresh."""
        self.runner.forker.close()
        self.journal.plan(next(case for case in self.journal.header.cases if case.name == case_id))

    def result(self) -> Result:
        return parse_result(build_result(self.journal), self.name)

    def imported(self) -> set[str]:
        """The repository's files that any trial imported."""
        return {file for trial in self.journal.trials for file in trial.readings.get("imports", ())}


def compare_to_ref(
    ref: str, request: Request, rules: Rules, *, setup: str | None, budget: float, out: Path | None
) -> Gate:
    deadline = time.monotonic() + budget
    # The data is one and the same; a fingerprint differs only if the code transforms it anew.
    rules = replace(rules, sequential=True, allow=[*rules.allow, "data"])
    with _sides(ref, request, setup, out) as (old, new, changed, notes):
        planned = pair_cases(old.result(), new.result())
        pairs = [(a.id if a else None, b.id if b else None) for a, b in planned]
        found, unclear = _judge(old, new, pairs, rules, deadline, ref)
        # All of a side's forks share one memory layout and hash seed, and so its luck.
        if suspects := _forked_suspects(found, old, new):
            print("Measuring that again, with fresh starts.", file=sys.stderr)
            for side, case_id in _turns(old, new, suspects, 0):
                side.forget(case_id)
            found, unclear = _judge(old, new, suspects, rules, deadline, ref)
        found = with_causes(found, [(side.runner, side.repo) for side in (old, new)])
    if unseen := sorted(set(changed) - old.imported() - new.imported()):
        notes.append(
            "No trial imported these changed files, so the verdicts say nothing about them:"
            f" {_some(unseen, 30)}."
        )
    if unclear is not None:
        notes.append(f"The budget of {budget:g} s ran out before every case was clear.")
    return replace(found, notes=[*notes, *found.notes])


def _judge(
    old: _Side, new: _Side, pairs: list[_Pair], rules: Rules, deadline: float, ref: str
) -> tuple[Gate, CaseVerdict | None]:
    """Measure the pairs, and go on while any case is unclear. Returns one that still is, too."""
    for number in range(old.journal.header.scenario["repeats"]):
        for side, case_id in _turns(old, new, pairs, number):
            if sum(trial.case == case_id for trial in side.journal.trials) <= number:
                side.measure(case_id)
                new.runner.follow(old.journal.trials)
                _start_alike(old, new)
        if number == 0:
            _require_own_code(old, ref)
    while True:
        found = gate([old.result()], [new.result()], rules)
        unclear = next_pair(found)
        if unclear is None or time.monotonic() > deadline:
            return found, unclear
        assert unclear.before is not None
        assert unclear.after is not None
        pair = unclear.before.id, unclear.after.id
        for side, case_id in _turns(old, new, [pair], len(unclear.before.trials)):
            side.measure(case_id)
            _start_alike(old, new)


def _start_alike(*sides: _Side) -> None:
    """Both sides are forked, or neither is."""
    if not all(side.runner.forker.has_copy for side in sides):
        for side in sides:
            side.runner.forker.close()


def _forked_suspects(found: Gate, old: _Side, new: _Side) -> list[_Pair]:
    """The cases that regressed in forked trials."""
    trials = (*old.journal.trials, *new.journal.trials)
    forked = {trial.case for trial in trials if trial.readings.get("fork_saved_seconds")}
    return [
        (case.before.id, case.after.id)
        for case in found.findings
        if case.verdict == "regressed" and case.before and case.after
        if forked & {case.before.id, case.after.id}
    ]


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _turns(old: _Side, new: _Side, pairs: list[_Pair], number: int) -> Iterator[tuple[_Side, str]]:
    """Yield each side and case in turn. The order flips each round, so that warming up is fair."""
    for pair in pairs:
        turns = list(zip((old, new), pair, strict=True))
        yield from ((side, name) for side, name in turns[:: -1 if number % 2 else 1] if name)


def _require_own_code(old: _Side, ref: str) -> None:
    good = [trial for trial in old.journal.trials if trial.status == "ok"]
    if not good:
        raise InputError(f"no case ran at {ref}: {old.journal.trials[0].reason}")
    if not old.imported() - old.borrowed:
        raise InputError(
            f"no trial imported code that this repository has at {ref}, so both sides would run"
            " the same. Use a workload that is in the repository, or that imports from it."
        )


@contextlib.contextmanager
def _sides(
    ref: str, request: Request, setup: str | None, out: Path | None
) -> Iterator[tuple[_Side, _Side, list[str], list[str]]]:
    """Set up both sides. Yields them, the Python files in which they differ, and notes."""
    repository = Repository.around(Path.cwd())
    commit = repository.commit_of(ref)
    scenario = resolve_scenario(request, "cpu")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainsweep-"))
        scratch = Path(folder).resolve()
        copies = [scratch / "old", scratch / "new"]
        if scenario.workloads[0].command:  # so that a path such as ../data leads where it did
            copies = [place_within(copy, repository.root) for copy in copies]
        repository.export(commit, copies[0])
        repository.copy_working_tree(copies[1])
        changed, notes = differing_code(*copies), []
        if files := differing_dependencies(*copies):
            names = ", ".join(files)
            notes.append(f"{names} changed, but both sides ran with the installed packages.")
        own = Path(scenario.source).resolve()
        if untracked := [n for n in repository.untracked() if repository.root / n != own]:
            names = _some(untracked, 5)
            notes.append(f"Both sides got these files, which git does not track: {names}.")
        if own.is_relative_to(repository.root) and git(
            repository.root, "diff-index", "-p", "--diff-filter=M", commit, "--", str(own)
        ):
            notes.append(f"{scenario.source} has changed, and both sides ran it as it is now.")
        # One fork server forks both sides, so that neither has the luck of its own memory layout.
        launcher = stack.enter_context(contextlib.closing(Launcher()))
        commits = {"id": commit, "time": None, "dirty": False}, describe_commit(repository.root)
        sides = []
        for name, role, copy, info in zip(
            (ref, "now"), ("baseline", "candidate"), copies, commits, strict=True
        ):
            if setup:
                run_setup(setup, copy, name)
            repository.copy_untracked(copy)
            borrowed = _borrow_workloads(scenario.workloads, repository, commit, copy)
            repo_copy = RepoCopy(str(repository.root), str(copy))
            try:
                runner = stack.enter_context(
                    Runner(request, launcher=launcher, repo_copy=repo_copy, forks=True)
                )
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            header = runner.plan.header(runner.plan.cases)
            repeats = {"repeats": max(runner.plan.scenario.repeats, FIRST_REPEATS)}
            header = replace(header, commit=info, scenario={**header.scenario, **repeats})
            path = (out or scratch) / f"{role}.json"
            journal = open_journal(path, header)
            stack.callback(save_result, journal, path)
            sides.append(_Side(name, runner, repo_copy, journal, borrowed))
        notes += [
            f"{file} is not in {ref}, and came from the working tree." for file in sides[0].borrowed
        ]
        _start_alike(*sides)
        warn([*runner.claim_device(), *notes])
        yield sides[0], sides[1], changed, notes


def _borrow_workloads(
    workloads: tuple[WorkloadRef, ...], repository: Repository, commit: str, copy: Path
) -> set[str]:
    """Add the workload files that `copy` lacks. Returns those that come from the working tree."""
    borrowed, root = set(), repository.root
    for file in (Path(workload.file).resolve() for workload in workloads):
        if file.is_relative_to(root) and file.is_file():
            target = copy / file.relative_to(root)
            name = str(file.relative_to(root))
            if not target.exists():
                old = repository.old_name(commit, name)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy / old if old else file, target)
                borrowed |= set() if old else {name}
            elif git(root, "check-ignore", name):
                borrowed.add(name)
    return borrowed
