"""What the report's words, columns and settings mean, for a reader who has only the page."""

from collections.abc import Collection, Sequence

from trainsweep.analysis.diagnosis import BUSY_PERCENT
from trainsweep.plan.axes import ARG_PREFIX
from trainsweep.plan.settings import AXES, DEFAULTS
from trainsweep.report import numbers
from trainsweep.report.blocks import Block, Heading, Table
from trainsweep.result.records import Result

_WORDS = {
    "Workload": "A model with its data, or a training script.",
    "Case": "A workload with one value for each setting. A setting that is not named is as in the"
    " baseline or, in the table of all cases, at its default.",
    "Baseline": "The case that the workload's other cases are compared with.",
    "Best case": "The fastest case that beats the baseline by more than the noise and changes speed"
    " only. Where none does, it is the fastest that does so with other precision.",
    "Trial": "One measurement of a case, in a process of its own. A figure is the median trial.",
    "Score": "The geometric mean of a suite's rates, with its 95% interval. More is better.",
    "Noise": "How much trials of one case differ. A gap within the noise may be chance.",
    "fp32, batch 64": "A precision, and the samples in one update. Machines are compared only"
    " where both are equal.",
}
_COLUMNS = {
    "#": "The case's number, which sentences and plots refer to.",
    "Change": 'The settings that differ from the baseline. "#2 + x" is row 2 with x added.',
    "Status": "ok, or why the case has no figure.",
    "95%": "How far the true rate may lie from the figure, with 95% confidence.",
    "Speed-up": " ".join(["The rate over the baseline's.", *numbers.SIGNS.values()]),
    "Against the fastest": "The rate over the fastest machine's, with its 95% interval.",
    "Trials": "How many times the case was measured.",
    "Matmul": f"The case's efficiency: {numbers.MATMUL_SHARE}",
    "Epoch": "How much of one pass over the data was timed.",
    "GPU": "The share of the time in which the GPU was working.",
    "Cores": "How many CPU cores the training and its workers kept busy.",
    "Memory": "The peak: on a GPU, what PyTorch allocated there. On a CPU, the training process"
    " with its workers.",
    "Seconds": "The median time to reach the target score. Range spans the seeds that reached it.",
    "Epochs": "The passes over the data until the target score.",
    "Seeds": "How many trainings, each from other random weights, reached the target score.",
    "Median time": "The middle one of a benchmark's rounds.",
}


def glossary_blocks(machines: Sequence[Result], columns: Collection[str]) -> list[Block]:
    """Explain the `columns` that the page has, and the settings that its cases use."""
    own = [machine for machine in machines if not machine.foreign]
    meanings = _COLUMNS | {"Limit": _limit(own)}
    for unit in ("sample", "token", "step"):
        meanings[numbers.rate_title(unit)] = f"The {unit}s trained in a second. More is better."
        meanings[numbers.cost_title(unit)] = (
            f"What a million {unit}s cost, in the prices' currency."
        )
    for title in columns:
        if title.startswith("Speed against"):
            meanings[title] = f"That file's time over this one's. {numbers.SIGNS['?']}"
    rows = [[title, meanings[title]] for title in dict.fromkeys(columns) if title in meanings]
    rows.append([numbers.MISSING, "The reading is missing, or does not apply."])
    blocks: list[Block] = [Heading("Columns"), Table(("Column", "Meaning"), rows, (0, 1))]
    if not own:
        return blocks
    words = [[word, meaning] for word, meaning in _WORDS.items()]
    return [Heading("Words"), Table(("Word", "Meaning"), words, (0, 1)), *blocks, *_settings(own)]


def _limit(machines: Sequence[Result]) -> str:
    text = "What holds the case back. input: waiting for data. host: its Python code."
    on_gpu = {bool(machine.machine.get("gpu")) for machine in machines}
    if False in on_gpu:
        text += " compute: the CPU's computation."
    if True in on_gpu:
        text += f" device: the GPU's computation. ! means a GPU under {BUSY_PERCENT}% busy."
    return text


def _settings(machines: Sequence[Result]) -> list[Block]:
    used = {
        key
        for machine in machines
        for case in machine.cases
        for key, value in case.settings.items()
        if key not in DEFAULTS or value != DEFAULTS[key]
    }
    rows = []
    for key, axis in AXES.items():
        if key in used:
            default = "off" if DEFAULTS[key] is False else DEFAULTS[key]
            help_ = axis.help if axis.help.startswith("torch.") else _capital(axis.help)
            help_ = help_.replace("`", "")
            rows.append([key, f"{help_}. {axis.changes.value}. Default: {default}."])
    arguments = sorted(key for key in used if key.startswith(ARG_PREFIX))
    rows += [[key, "An argument of the workload. Each value is ranked apart."] for key in arguments]
    if not rows:
        return []
    note = "A setting without a value is switched on."
    if used & {"data_on", "transform_on"}:
        note += " The device is the GPU or, on a machine without one, main memory."
    return [Heading("Settings"), note, Table(("Setting", "Meaning"), rows, (0, 1))]


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
