"""A tuning's outcome as lines of code to paste, and as a scenario file."""

import json
import keyword
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainsweep import suite
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.settings import DEFAULTS
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.run.command_target import CommandTarget
from trainsweep.tuning.tune import Tuning

_LOADER = ("batch_size", "num_workers", "prefetch_factor", "pin_memory", "persistent_workers")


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
    step = []
    if changes.get("pin_memory"):
        step.append("x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)")
    if changes.get("channels_last"):
        step.append("x = x.contiguous(memory_format=torch.channels_last)")
    if amp != "off":
        dtype = "torch.bfloat16" if amp == "bf16" else "torch.float16"
        step += [f'with torch.autocast("{device}", {dtype}):', "    loss = ...  # the forward pass"]
    if amp == "fp16":
        lines.append(f'scaler = torch.amp.GradScaler("{device}")')
        step += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    return [*lines, "# In each step:", *step] if step else lines


def trainer_lines(tuning: Tuning, scenario_file: Path) -> list[str]:
    """Code that trains with the winning settings, building the workload as the trials did."""
    trials, settings = tuning.search.trials, _best_settings(tuning)
    workload, data = trials.workload, trials.plan.scenario.data
    if Path(workload.file) in suite.workloads().values():
        return [f"trainsweep train {workload.name} --settings {shlex.quote(str(scenario_file))}"]
    ranks, imports, setup = settings["parallel"] == "ddp", _import_lines(workload), []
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
    return (tuning.winner.probe if tuning.winner else tuning.search.baseline).settings


def best_scenario(tuning: Tuning, folder: Path) -> str:
    """The text of best.toml: each setting that differs from the defaults or the workload's own."""
    trials, settings = tuning.search.trials, _best_settings(tuning)

    def relative(path: Path | str) -> str:
        return os.path.relpath(Path(path).resolve(), folder.resolve())

    ref, top = trials.workload, dict[str, Any]()
    if isinstance(target := trials.plan.targets[ref], CommandTarget):
        top["command"] = list(ref.command)
        if allowed := trials.plan.scenario.allow_write:
            top["allow_write"] = list(map(relative, allowed))
        own = target.changes(settings) | {k: v for k, v in settings.items() if k not in DEFAULTS}
    else:
        built_in = Path(ref.file) in suite.workloads().values()
        function = ref.name.removeprefix(Path(ref.file).stem)
        top["workload"] = ref.name if built_in else relative(ref.file) + function
        if data := trials.plan.scenario.data:
            top["data"] = relative(data)
        baseline = trials.facts.baseline
        own = {k: v for k, v in settings.items() if v != DEFAULTS.get(k) or v != baseline.get(k)}

    def lines(table: Mapping[str, Any]) -> str:
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

    return f"{lines(top)}\n[baseline]\n{lines(own)}"
