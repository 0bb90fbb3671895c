"""What a tuning found, in words."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from trainsweep.analysis.ranking import WORTHWHILE_GAIN, changed, differences
from trainsweep.analysis.reliability import REMEDY, check_sentence
from trainsweep.analysis.statistics import times
from trainsweep.errors import OUT_OF_BUDGET
from trainsweep.optimizations.records import waste_in
from trainsweep.optimizations.run import EDIT_ONLY
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.cases import spell
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Code, Heading, Item, Table
from trainsweep.report.profile import line_items
from trainsweep.report.waste import waste_items
from trainsweep.run.command_target import CommandTarget
from trainsweep.tuning.edits import edit_lines
from trainsweep.tuning.outcome import Tuning
from trainsweep.tuning.probe import Probe
from trainsweep.tuning.proof import Finalist
from trainsweep.tuning.script_search import ScriptSearch
from trainsweep.tuning.snippets import flag_lines, trainer_lines

_FAR_ABOVE = 1.5
_GO_ON = "To go on from here, repeat the command with tune --resume."


def tuning_blocks(tuning: Tuning, scenario_file: Path) -> list[Block]:
    warning = _warning(tuning)
    return [
        *([Heading(warning)] if warning else []),
        *_answer(tuning, scenario_file, bool(warning)),
        *_waste_left(tuning),
        *_what_is_left(tuning),
        *([Heading(_GO_ON)] if tuning.is_cut_short else []),
    ]


def _waste_left(tuning: Tuning) -> list[Block]:
    """What only an edit can take out."""
    found = [
        own for own in waste_in(tuning.search.trials.facts.evidence) if not own["is_removable"]
    ]
    return [Heading("Wasted work that was not measured"), *waste_items(found)] if found else []


def _over_epochs(winner: Finalist, tuning: Tuning, epochs: int | None) -> list[str]:
    """For a cache, its first epoch, and the gain with that counted in."""
    rates = [
        t.readings.get("first_epoch_samples_per_second")
        for t in (winner.probe.trial, *winner.trials)
    ]
    if not (known := [rate for rate in rates if rate]):
        return []
    before, first, later = _typical(tuning.baseline).cost, 1 / median(known), _typical(winner).cost
    text = f"The first epoch fills the cache, at {numbers.rate(1 / first)} a second."
    if epochs is None:
        return [f"{text} The script does not make plain how many epochs it asks for."]
    gain = times(epochs * before / (first + (epochs - 1) * later))
    return [f"{text} Over the {epochs:,} epochs that the script asks for, the gain is {gain}."]


def _unpaid(tuning: Tuning, changes: Mapping[str, Any], epochs: int | None) -> list[str]:
    """The changes whose set-up takes longer than they save in this very script."""
    return [
        f"Leave {key} out of a run as short as this: over the {epochs:,} epochs that the script"
        f" asks for, its set-up makes it {lost:,.0f} s slower."
        for key, (without, with_it) in tuning.search.without.items()
        if key in changes and (lost := with_it.seconds_lost(without, epochs))
    ]


def _what_is_left(tuning: Tuning) -> list[Block]:
    if tuning.left is None or not (lines := tuning.left.document["lines"]):
        return []
    title = "What is left: the costliest lines, where more gain needs an edit"
    return [Heading(title), *line_items(lines, 4, remedies=False)]


def _warning(tuning: Tuning) -> str | None:
    """What must be said first: that trials were disturbed, or too unsteady."""
    doubts = (finalist.doubt for finalist in (tuning.baseline, *tuning.finalists))
    probes = tuning.search.trials.probes.values()
    # The ceiling is no candidate, so a disturbance of it hides no faster case.
    searched = [probe.trial.readings for probe in probes if not probe.is_ceiling]
    if doubt := next(filter(None, doubts), None):
        return f"This tuning cannot be trusted: {doubt}. {REMEDY}"
    if causes := [readings["disturbance"] for readings in searched if readings.get("disturbed")]:
        return (
            f"{len(causes)} of the search's {len(searched)} trials were disturbed, as {causes[0]}."
            f" It may have missed a faster case. {REMEDY}"
        )
    return None


def _answer(tuning: Tuning, scenario_file: Path, in_doubt: bool) -> list[Block]:
    search, winner = tuning.search, tuning.winner
    baseline, notes = search.baseline, list(tuning.notes)
    if not tuning.searched and tuning.is_cut_short:
        return _before_any_trial(tuning)
    if not tuning.searched:
        return [Heading("Nothing was tuned."), *map(Item, notes)]
    words = differences(baseline.settings) or "the defaults"
    if winner is None and tuning.unconfirmed:
        measured = (f for f in tuning.finalists if f.gain(tuning.baseline))
        winner = next((f for f in measured if f.probe is tuning.unconfirmed), None)
        winner = winner or Finalist(tuning.unconfirmed)
    shown = Finalist(baseline) if winner and not winner.trials else tuning.baseline
    start = f"The baseline ({words}) trains {_speed(shown)}."
    if search.ceiling and search.ceiling.cost < baseline.cost:
        ceiling = numbers.rate(1 / search.ceiling.cost)
        start += f" If data cost nothing, those settings would reach {ceiling}."
    if winner is None:
        caveat = ", of what there was time to try" if search.trials.dropped else ""
        title = f"Nothing beats the baseline{caveat}."
        gains = [finalist.gain(tuning.baseline) for finalist in tuning.finalists]
        if not search.trials.keeps_reserve and search.trials.dropped:
            title = "Unconfirmed: the baseline is the best of what there was time to try."
        elif in_doubt or any(not g or (g.high or 0) > WORTHWHILE_GAIN for g in gains):
            title = "This run could not tell whether anything beats the baseline."
        if baseline.excess(search.limits) > 1 or not tuning.within_limits:
            title = "Nothing keeps within the limits, not even the baseline."
        if wider := [word for word in ("precision", "batch") if word not in search.allow]:
            notes.append(f"To try changes of more than speed, pass --allow {','.join(wider)}.")
        return [Heading(title), start, *map(Item, notes), *_left_out(tuning)]
    changes = changed(winner.probe.settings, baseline.settings)
    if winner.probe.learns_otherwise and search.target is None:
        notes.append("It has no score to go by, so the batch size was chosen by throughput alone.")
    rows = [_row(spell(key, value), search.without.get(key)) for key, value in changes.items()]
    whole = _typical(tuning.baseline), _typical(winner)
    if tuning.winner:
        title = f"Full gain: {_gain(winner, tuning)}"
    elif winner.trials:
        title = f"Unconfirmed: {_gain(winner, tuning)}. That is too few trials to prove it."
    else:
        whole, gain = (baseline, winner.probe), times(baseline.cost / winner.probe.cost)
        title = f"Unconfirmed: {gain} as fast in the search, with no time to prove it."
    if len(rows) == 1:  # its fresh trials are the better figure for it
        rows = [_row(rows[0][0], whole)]
    else:
        rows.append(_row("all of them", whole))
        notes.insert(
            0, "A change's row is from the search, and is not confirmed. Gains do not multiply."
        )
    notes += _check_notes(tuning, winner)
    notes += [f"What {key} does to the training was not checked." for key in _arguments(changes)]
    target = search.trials.target
    if isinstance(target, CommandTarget):
        notes += [note for note in winner.probe.trial.notes if note.startswith("Timed")]
        notes = _unpaid(tuning, changes, target.observed.epochs) + notes
        if cached := _over_epochs(winner, tuning, target.observed.epochs):
            title, notes = (
                f"{title}, from the second epoch on" if tuning.winner else title,
                cached + notes,
            )
    notes += [note for note in winner.probe.trial.notes if note.startswith(EDIT_ONLY)]
    blocks: list[Block] = [
        Heading(title),
        start,
        f"With {differences(winner.probe.settings, baseline.settings)}: {_speed(winner)}.",
        Table(("Change", "Gain", "CPU cores", "Set-up", "Epochs to repay"), rows),
        *map(Item, notes),
        *_left_out(tuning),
        Heading("To use it"),
    ]
    if isinstance(target, CommandTarget):
        call = ["trainsweep", *target.train_words(["--settings", str(scenario_file)])]
        edits = Code(
            edit_lines(target.changes(winner.probe.settings) | _arguments(changes), target.observed)
        )
        train = Code([shlex.join(call)])
        if not any(note.startswith(EDIT_ONLY) for note in notes):
            return [*blocks, train, Heading("Or edit the script"), edits]
        has_rest = any(f"{EDIT_ONLY} {key}." not in " ".join(notes) for key in changes)
        rest: list[Block] = [Heading("Or have the rest without an edit"), train]
        return [
            *blocks[:-1],
            Heading("For all of the gain, edit the script"),
            edits,
            *rest * has_rest,
        ]
    blocks.append(Code(trainer_lines(tuning, scenario_file)))
    if tuning.flags is None:
        return [*blocks, Heading("From flags alone: no gain was confirmed.")]
    flags = changed(tuning.flags.probe.settings, baseline.settings)
    title = f"From flags alone, in your own script: {_gain(tuning.flags, tuning)}"
    on_gpu = bool(search.trials.plan.hardware.gpus)
    checks = [] if tuning.flags is winner else _check_notes(tuning, tuning.flags)
    return [*blocks, Heading(title), *map(Item, checks), Code(flag_lines(flags, on_gpu=on_gpu))]


def _before_any_trial(tuning: Tuning) -> list[Block]:
    """What the first run alone has shown."""
    search, target = tuning.search, tuning.search.trials.target
    blocks: list[Block] = [Heading("Unconfirmed: the budget ended before the first trial did.")]
    if isinstance(target, CommandTarget) and isinstance(search, ScriptSearch):
        blocks.append(f"In its first run, the script trained about {target.observed.speed}.")
        seen = replace(
            search.baseline.trial, readings={"data_wait_share": target.observed.wait_share}
        )
        if likeliest := search.likeliest(replace(search.baseline, trial=seen)):
            words = ", ".join(spell(key, value) for key, value in likeliest.items())
            blocks.append(f"The likeliest gains, neither measured nor checked: {words}.")
    return blocks


def _arguments(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key.startswith(ARG_PREFIX)}


def _check_notes(tuning: Tuning, finalist: Finalist) -> list[str]:
    found = tuning.search.trials.checks().get(finalist.probe.case.id, {})
    if finalist.probe.case.id not in tuning.search.trials.checks():
        return ["There was no time to check that it trains as the baseline does."]
    if found.get("checked"):
        return ["Checked: it gets the baseline's batches, and makes the same first updates."]
    return list(filter(None, [check_sentence(found.get("checked"), found.get("check"))]))


def _left_out(tuning: Tuning) -> list[Block]:
    """Each reason that a candidate was skipped or set aside, once, which says what unlocks it."""
    search, reasons = tuning.search, dict[str, str]()
    for probe in search.trials.probes.values():
        words = differences(probe.settings, search.baseline.settings)
        is_in_table = any(probe.case == without.case for without, _ in search.without.values())
        if probe.trial.status != "ok" and probe.trial.reason != OUT_OF_BUDGET and not is_in_table:
            reasons.setdefault(
                f"{probe.trial.status.replace('_', ' ')}. {probe.trial.reason}", words
            )
    for case, found in search.trials.checks().items():
        if found.get("checked") is False:
            reasons.setdefault(f"set aside. {check_sentence(False, found['check'])}", case)
    if tuning.unconfirmed and tuning.winner:
        words = differences(tuning.unconfirmed.settings, search.baseline.settings)
        reasons["there was no time to confirm it."] = words
    if not reasons:
        return []
    title, best = "What was left out", _typical(tuning.winner or tuning.baseline)
    if search.ceiling and (gap := best.cost / search.ceiling.cost) > _FAR_ABOVE:
        title = (
            f"Without waiting for data it would be {times(gap)} as fast again. What was left out"
        )
    return [Heading(title), *(Item(f"{words}: {reason}") for reason, words in reasons.items())]


def _typical(finalist: Finalist) -> Probe:
    """The case, with the medians of its fresh trials in place of the search's one trial."""
    if not finalist.trials or not all(map(math.isfinite, finalist.costs)):
        return finalist.probe
    cores = median([trial.readings["cpu_cores"] for trial in finalist.trials])
    seconds = median([trial.seconds_per_sample or 0 for trial in finalist.trials])
    readings = finalist.probe.trial.readings | {"cpu_cores": cores}
    trial = replace(finalist.probe.trial, seconds_per_sample=seconds, readings=readings)
    return replace(finalist.probe, trial=trial, epochs=median(finalist.costs) / seconds)


def _speed(finalist: Finalist) -> str:
    probe = _typical(finalist)
    unit = probe.trial.readings.get("unit", "sample")
    return f"{numbers.rate(probe.epochs / probe.cost)} {unit}s/s on {probe.cores:.2f} cores"


def _gain(finalist: Finalist, tuning: Tuning) -> str:
    gain = finalist.gain(tuning.baseline)
    assert gain is not None
    what, target = "as fast", tuning.search.target
    if target is not None and finalist.probe.learns_otherwise:
        what = f"as quick to the baseline's score of {target:.4g}"
    interval = f"95%: {times(gain.low or 0)} to {times(gain.high or 0)}"
    return f"{times(gain.value)} {what} ({interval}; {len(finalist.costs)} fresh trials)"


def _row(name: str, pair: tuple[Probe, Probe] | None) -> list[str]:
    if pair is None:  # its gain was too small to show, or no time was left to try without it
        return [name, "not told apart", "", "", ""]
    without, with_it = pair
    if without.trial.status != "ok":
        return [name, "needed by the rest", "", "", ""]
    setup, saved = with_it.set_up_and_saved(without)
    repay = "0" if setup <= 0 else numbers.count(setup / saved) if saved > 0 else numbers.MISSING
    cores = f"{without.cores:.2f} to {with_it.cores:.2f}"
    return [name, times(without.cost / with_it.cost), cores, f"{setup:+z.1f} s", repay]
