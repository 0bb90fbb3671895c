"""What a tuning found, and how to use it: words, code to paste, and a scenario file."""

import json
import math
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainsweep import suite
from trainsweep.analysis.ranking import changed, differences
from trainsweep.analysis.statistics import median, times
from trainsweep.plan.cases import spell
from trainsweep.plan.settings import DEFAULTS
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Code, Heading, Item, Table
from trainsweep.tuning.lab import Probe
from trainsweep.tuning.proof import Arm
from trainsweep.tuning.tune import Tuning

_LOADER = ("batch_size", "num_workers", "prefetch_factor", "pin_memory", "persistent_workers")


def tuning_blocks(tuning: Tuning, scenario_file: Path) -> list[Block]:
    search, winner = tuning.search, tuning.winner
    baseline, notes = search.baseline, list(tuning.notes)
    if baseline.trial.status != "ok" or not tuning.searched:
        return [Heading("Nothing was tuned."), *map(Item, notes)]
    words = differences(baseline.settings) or "the defaults"
    start = f"The baseline ({words}) trains {_speed(tuning.baseline)}."
    if search.ceiling and search.ceiling.cost < baseline.cost:
        ceiling = numbers.rate(1 / search.ceiling.cost)
        start += f" If data cost nothing, those settings would reach {ceiling}."
    if winner is None:
        title = (
            "Nothing beats the baseline"
            + ", of what there was time to try" * bool(search.lab.dropped)
            + "."
        )
        if baseline.excess(search.limits) > 1 or not tuning.within_limits:
            title = "Nothing keeps within the limits, not even the baseline."
        return [Heading(title), start, *map(Item, notes)]
    changes = changed(winner.probe.settings, baseline.settings)
    if "batch_size" in changes and search.target is None:
        notes.append("The workload has no score, so the batch size was chosen by throughput alone.")
    blocks: list[Block] = [
        Heading(f"Full gain: {_gain(winner, tuning)}"),
        start,
        f"With {differences(winner.probe.settings, baseline.settings)}: {_speed(winner)}.",
        Table(
            ("Change", "Gain", "CPU cores", "Set-up", "Epochs to repay"),
            [
                *(
                    _row(spell(key, value), search.without.get(key))
                    for key, value in changes.items()
                ),
                _row("all of them", (_typical(tuning.baseline), _typical(winner))),
            ],
        ),
        Item("A change's row compares one trial with it and one without. Gains do not multiply."),
        *map(Item, notes),
        Heading("To use it"),
        Code(trainer_lines(tuning, scenario_file)),
    ]
    if tuning.flags is None:
        return [*blocks, Heading("From flags alone: no gain was confirmed.")]
    flags = tuning.flags.probe.settings
    lines = flag_lines(
        changed(flags, baseline.settings), on_gpu=bool(search.lab.bench.hardware.gpus)
    )
    return [
        *blocks,
        Heading(f"From flags alone, in your own script: {_gain(tuning.flags, tuning)}"),
        Code(lines),
    ]


def _typical(arm: Arm) -> Probe:
    """The case, with the medians of its fresh trials in place of the search's one trial."""
    if not arm.trials or not all(map(math.isfinite, arm.costs)):
        return arm.probe
    cores = median([trial.readings["cpu_cores"] for trial in arm.trials])
    seconds = median([trial.seconds_per_sample or 0 for trial in arm.trials])
    readings = arm.probe.trial.readings | {"cpu_cores": cores}
    trial = replace(arm.probe.trial, seconds_per_sample=seconds, readings=readings)
    return replace(arm.probe, trial=trial, epochs=median(arm.costs) / seconds)


def _speed(arm: Arm) -> str:
    probe = _typical(arm)
    return f"{numbers.rate(probe.epochs / probe.cost)} samples/s on {probe.cores:.2f} cores"


def _gain(arm: Arm, tuning: Tuning) -> str:
    gain = arm.gain(tuning.baseline)
    assert gain is not None
    scored = tuning.search.target is not None and "batch_size" in arm.probe.changes
    what = (
        f"as quick to the baseline's score of {tuning.search.target:.4g}" if scored else "as fast"
    )
    interval = f"95%: {times(gain.low or 0)} to {times(gain.high or 0)}"
    return f"{times(gain.value)} {what} ({interval}; {len(arm.costs)} fresh trials)"


def _row(name: str, pair: tuple[Probe, Probe] | None) -> list[str]:
    if pair is None:
        return [name, "not tried alone", "", "", ""]
    without, with_it = pair
    if without.trial.status != "ok":
        return [name, "needed by the rest", "", "", ""]
    setup = with_it.setup_seconds - without.setup_seconds
    saved = (without.cost - with_it.cost) * (with_it.trial.readings.get("epoch_samples") or 0)
    repay = "0" if setup <= 0 else f"{setup / saved:.2g}" if saved > 0 else numbers.MISSING
    gain = without.cost / with_it.cost
    return [
        name,
        times(gain),
        f"{without.cores:.2f} to {with_it.cores:.2f}",
        f"{setup:+z.1f} s",
        repay,
    ]


def flag_lines(changes: Mapping[str, Any], *, on_gpu: bool) -> list[str]:
    lines, device = [], "cuda" if on_gpu else "cpu"
    if loader := [f"{key}={changes[key]}" for key in _LOADER if key in changes]:
        lines.append(f"loader = DataLoader(dataset, ..., {', '.join(loader)})")
    setup = {
        "cudnn_benchmark": "torch.backends.cudnn.benchmark = True",
        "tf32": 'torch.set_float32_matmul_precision("high")',
        "channels_last": "model = model.to(memory_format=torch.channels_last)",
        "fused_optimizer": "optimizer = YourOptimizer(model.parameters(), ..., fused=True)",
        "compile": "model = torch.compile(model)",
    }
    lines += [line for key, line in setup.items() if changes.get(key)]
    amp = changes.get("amp", "off")
    lines += [f'scaler = torch.amp.GradScaler("{device}")'] * (amp == "fp16")
    step = []
    if changes.get("pin_memory"):
        step.append("x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)")
    if changes.get("channels_last"):
        step.append("x = x.contiguous(memory_format=torch.channels_last)")
    if amp != "off":
        dtype = "torch.bfloat16" if amp == "bf16" else "torch.float16"
        step += [f'with torch.autocast("{device}", {dtype}):', "    loss = ...  # the forward pass"]
    if amp == "fp16":
        step += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    return [*lines, "# In each step:", *step] if step else lines


def trainer_lines(tuning: Tuning, scenario_file: Path) -> list[str]:
    workload = tuning.search.lab.workload
    if Path(workload.file) in suite.workloads().values():
        return [f"trainsweep train {workload.name} --settings {shlex.quote(str(scenario_file))}"]
    ranks = tuning.winner and tuning.winner.probe.settings["parallel"] == "ddp"
    return [
        *(["# Start this with: torchrun --nproc-per-node=gpu"] if ranks else []),
        f"from {Path(workload.file).stem} import {workload.function}",
        "from trainsweep import Settings, Trainer",
        f"trainer = Trainer({workload.function}(), Settings.load({str(scenario_file)!r}))",
        "for batch in trainer.batches():  # one epoch",
        "    loss = trainer.step(batch)",
    ]


def best_scenario(tuning: Tuning, folder: Path) -> str:
    """Its baseline is the winner, whether it is laid over the defaults or over the workload's."""
    lab, baseline = tuning.search.lab, tuning.search.baseline.settings
    settings = tuning.winner.probe.settings if tuning.winner else baseline

    def relative(path: Path | str) -> str:
        return os.path.relpath(Path(path).resolve(), folder.resolve())

    name = lab.workload.name
    if Path(lab.workload.file) not in suite.workloads().values():
        name = relative(lab.workload.file) + name.removeprefix(Path(lab.workload.file).stem)
    top = {"workload": name} | (
        {"data": relative(data)} if (data := lab.bench.scenario.data) else {}
    )
    own = {
        k: v for k, v in settings.items() if v != DEFAULTS.get(k) or v != lab.facts.baseline.get(k)
    }

    def lines(table: Mapping[str, Any]) -> str:
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

    return f"{lines(top)}\n[baseline]\n{lines(own)}"
