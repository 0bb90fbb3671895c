"""A tuning's outcome as lines of code to paste, and as a scenario file."""

import json
import keyword
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainsweep import suite
from trainsweep.optimizations.records import Script
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.settings import from_flat
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.tuning.edits import code_at, edits_for, keywords_at, spell_keywords
from trainsweep.tuning.outcome import Tuning


def flag_lines(changes: Mapping[str, Any], *, on_gpu: bool) -> list[str]:
    """The changes in a script that the user may write."""
    edits = edits_for(changes, Script(None, {}, on_gpu, is_sketch=True))
    calls = {
        "loader": "loader = DataLoader(dataset, ..., {})",
        "optimizer": "optimizer = YourOptimizer(model.parameters(), ..., {})",
    }
    lines = [
        call.format(spell_keywords(keywords))
        for place, call in calls.items()
        if (keywords := keywords_at(place, edits))
    ]
    step = code_at("step", edits)
    return [*lines, *code_at("setup", edits), *(["# In each step:", *step] if step else [])]


def trainer_lines(tuning: Tuning, scenario_file: Path) -> list[str]:
    """Code that trains with the winning settings, building the workload as the trials did."""
    trials, settings = tuning.search.trials, _best_settings(tuning)
    workload, data = trials.workload, trials.plan.scenario.data
    if Path(workload.file) in suite.workloads().values():
        return [f"trainsweep train {workload.name} --settings {shlex.quote(str(scenario_file))}"]
    ranks, imports, setup = from_flat(settings).parallel == "ddp", _import_lines(workload), []
    arguments = ["settings=settings"] if "settings" in trials.facts.supplied else []
    if data is not None:
        imports.insert(0, "from pathlib import Path")
        arguments.append(f"data=Path({str(data)!r})")
    if "device" in trials.facts.supplied:
        imports.insert(0, "import torch")
        name = repr(trials.plan.machine["device"])
        if ranks and trials.plan.hardware.gpus:
            imports.insert(0, "import os")
            name = '"cuda", int(os.environ["LOCAL_RANK"])'
        setup.append(f"device = torch.device({name})")
        arguments.append("device=device")
    rest = "settings"
    if any(key.startswith(ARG_PREFIX) for key in settings):
        imports.insert(0, "from dataclasses import replace")
        arguments.append("**settings.args")
        rest = "replace(settings, args={})"
    built = f"{workload.function}({', '.join(arguments)})"
    return [
        *(["# Start this with: torchrun --nproc-per-node=gpu"] if ranks else []),
        *imports,
        "from trainsweep import Settings, Trainer",
        f"settings = Settings.load({str(scenario_file)!r})",
        *setup,
        f"trainer = Trainer({built}, {rest}{', device=device' if setup else ''})",
        "for batch in trainer.batches():  # one epoch",
        "    loss = trainer.step(batch)",
    ]


def _import_lines(workload: WorkloadRef) -> list[str]:
    """Code that imports the workload, for a script in the folder that `tune` ran in."""
    file, name = Path(workload.file), workload.function
    folder = os.path.relpath(file.parent)
    lines = [f"import sys; sys.path.insert(0, {folder!r})"] if folder != "." else []
    if file.stem.isidentifier() and not keyword.iskeyword(file.stem):
        return [*lines, f"from {file.stem} import {name}"]
    return [*lines, f"import importlib; {name} = importlib.import_module({file.stem!r}).{name}"]


def _best_settings(tuning: Tuning) -> dict[str, Any]:
    return tuning.answer.settings


def best_scenario(tuning: Tuning, folder: Path) -> str:
    """The text of best.toml: each setting that differs from the defaults or the workload's own."""
    trials, settings = tuning.search.trials, _best_settings(tuning)

    def relative(path: Path | str) -> str:
        return os.path.relpath(Path(path).resolve(), folder.resolve())

    top, own = trials.target.scenario_keys(relative), trials.target.to_store(settings)

    def lines(table: Mapping[str, Any]) -> str:
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

    mark = "# Unconfirmed: the budget ran out.\n" * bool(tuning.unconfirmed and not tuning.winner)
    return f"{mark}{lines(top)}\n[baseline]\n{lines(own)}"
