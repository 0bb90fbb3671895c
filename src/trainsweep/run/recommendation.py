"""The last lines of a run: what to use, its gain, and the command that trains with it."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from trainsweep import suite
from trainsweep.analysis.effects import best_row
from trainsweep.analysis.ranking import Ranking, changed, rank
from trainsweep.analysis.reliability import REMEDY
from trainsweep.plan.axes import ARG_PREFIX, Change
from trainsweep.plan.cases import Case, make_case
from trainsweep.plan.settings import to_flat
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Code, Heading
from trainsweep.result.records import Result
from trainsweep.run.plan import RunPlan


def recommendation(result: Result, plan: RunPlan) -> list[Block]:
    """Advice for each workload whose baseline was set against other cases."""
    cases, blocks = {case.id: case for case in plan.cases}, list[Block]()
    for ranking in () if plan.scenario.suite else rank(result):
        if ranking.baseline is None or len(ranking.rows) < 2:
            continue
        row = best_row(ranking) or ranking.baseline
        command = train_command(cases[row.case.id], plan)
        text = _verdict(ranking)
        if count := sum(row.case.status == "not_run" for row in ranking.unmeasured):
            text += f" The run left out {count} other case{'' if count == 1 else 's'}."
        blocks += [Heading(f"What to use for {ranking.title}"), text, Code([command])]
    return blocks


def _verdict(ranking: Ranking) -> str:
    best = best_row(ranking)
    if best is None:
        unclear = ranking.undecided(Change.SPEED) or ranking.undecided(Change.PRECISION)
        if not unclear:
            return "The baseline: no case that trains the same was shown to be faster."
        row, more = unclear[0], "Measure again with more trials, such as --repeats 10."
        disturbed = any(other and other.case.disturbed for other in (row, ranking.baseline))
        return (
            f"The baseline, for now. {ranking.places[row.case.id]} ({row.words}) may be faster"
            f" ({numbers.gain(row)}), but this run could not tell. {REMEDY if disturbed else more}"
        )
    gain = best.speedup
    assert gain is not None
    low, high = (numbers.times(bound or gain.value) for bound in (gain.low, gain.high))
    terms = "the same" if best.change is Change.SPEED else "other"
    return (
        f"{ranking.places[best.case.id]} ({best.words}): {numbers.gain(best)} as fast as the"
        f" baseline (95%: {low} to {high}), with {terms} precision."
    )


def train_command(case: Case, plan: RunPlan) -> str:
    """The shell command that trains for real as the case's trials did."""
    workload, settings = case.workload, to_flat(case.settings)
    args = {key: value for key, value in settings.items() if key.startswith(ARG_PREFIX)}
    own = make_case(workload, plan.facts(workload), {}, args).settings
    options = []
    for key, value in (changed(settings, to_flat(own)) | args).items():
        text = value if isinstance(value, str) and key not in args else json.dumps(value)
        options += ["--set", f"{key}={text}"]
    if plan.request.device != "auto":
        options += ["--device", plan.request.device]
    words = plan.targets[workload].train_words(options)
    elsewhere = Path(workload.folder).resolve() != Path.cwd()
    before = f"cd {shlex.quote(workload.folder)} && " if elsewhere else ""
    return f"{before}{_program()} {shlex.join(words)}"


def _program() -> str:
    """How to start trainsweep from the user's shell. `make bench` runs it without an install."""
    script = Path(sys.executable).with_name("trainsweep")
    if script.exists():
        return "trainsweep" if shutil.which(script.name) else shlex.quote(str(script))
    home = shlex.quote(str(Path(suite.__file__).parents[1]))
    return f"PYTHONPATH={home} {shlex.quote(sys.executable)} -m trainsweep"
