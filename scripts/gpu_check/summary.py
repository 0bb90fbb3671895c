"""The summary: each target with its verdict, each part's outcome, and what is left to run."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpu_check.outcomes import CUT_OFF, NOT_REACHED, OUTCOMES, read_outcomes
from gpu_check.state import Finding, State
from trainsweep.result.files import write_text

SUMMARY = "summary.md"
TARGETS = {  # by key: the part that measures it, and its row in docs/figures.md
    "tuned": ("plain", "Tuned `small_cnn` reaches 100% of the plain loop"),
    "cores": ("plain", "It does so on at most 0.2 cores"),
    "tutorial": ("plain", "The tutorial's case is within 5% of the plain loop"),
    "sensors": ("sensors", "The sensors cost under 1% of the tuned rate"),
    "replay": ("replay", "A replayed step takes the host at most 4 times the plain loop's time"),
    "bench": ("bench", "`make bench` takes at most 5 minutes"),
    "resnet18": ("resnet18", "Tuned `resnet18` reaches 27,000 samples/s"),
    "resnet50": ("resnet50", "Tuned `resnet50` reaches 3,000 samples/s on 2 cores"),
    "hardware": ("hardware", "The suite's ResNet-50 without a loader reaches 4,000 samples/s"),
    "search": ("search", "`tune` finds 95% of the best known case"),
    "unedited": ("tutorial", "The tutorial's script, unedited, reaches 70% of the tuned rate"),
    "stopwatch": ("script", "A script's rate is within 5% of its own stopwatch"),
    "profile": ("script", "`profile` gives the GPU's times"),
}


def save_summary(state: State) -> str:
    targets = [(text, *_verdict(state, key, part)) for key, (part, text) in TARGETS.items()]
    parts = [
        (name, o.status, f"{o.seconds:.0f}" if o.seconds and state.gpu else "", o.detail)
        for name, o in state.outcomes.items()
    ]
    blocks = [
        *_opening(state),
        _table(("Target", "Measured", "Verdict"), targets),
        _table(("Part", "Outcome", "Seconds", "Detail"), parts),
        "Each part's output is in its `.log` file. The versions are in `machine.log`.",
        *_tests(state),
    ]
    unfinished = (name for name, o in state.outcomes.items() if o.status != "passed")
    if rest := [name for name in unfinished if name not in ("machine", "tests")]:
        blocks += [
            "## What is left",
            "A part gets more time in a call of its own. Give it this call's `DATA` and `PYTHON`.",
            "\n".join(f"- `make gpu-check ARGS={name}`" for name in rest),
        ]
    write_text(state.folder / SUMMARY, text := "\n\n".join(blocks) + "\n")
    return text


def _opening(state: State) -> list[str]:
    if state.rehearsal:
        return [
            "# GPU check: a rehearsal",
            "**This is a rehearsal on simulated GPUs. Nothing ran on a real one.** It shows whether"
            " the parts run. No speed in this folder is a figure, and no target is judged.",
        ]
    if state.gpu is None:
        return ["# GPU check", "PyTorch has not reported a GPU, so no target is judged."]
    return [f"# GPU check: {state.gpu}"]


def _verdict(state: State, key: str, part: str) -> tuple[str, str]:
    if state.rehearsal or state.gpu is None:
        return "", f"not measured: {'a rehearsal' if state.rehearsal else 'no GPU was reported'}"
    outcome = state.outcomes.get(part)
    why = f"see `{part}` below ({outcome.status if outcome else 'not run'})"
    found = state.findings.get(key, Finding(why=why))
    if found.met is None:
        return found.value, f"not measured: {found.why}"
    return found.value, "met" if found.met else "**missed**"


def _tests(state: State) -> list[str]:
    outcomes = read_outcomes(state.folder / OUTCOMES)
    if not outcomes:
        return []
    counts = ", ".join(f"{n} {outcome}" for outcome, n in Counter(outcomes.values()).items())
    blocks = ["## CUDA tests", f"Of {len(outcomes)}: {counts}. `{OUTCOMES}` names each one."]
    lines = [f"- {o}: `{name}`" for name, o in outcomes.items() if o in ("failed", CUT_OFF)]
    files = Counter(name.partition("::")[0] for name, o in outcomes.items() if o == NOT_REACHED)
    lines += [f"- {NOT_REACHED}: {n} in `{file}`" for file, n in files.items()]
    blocks += ["\n".join(lines)] if lines else []
    if open_ := [n for n, o in enumerate(outcomes.values(), 1) if o in (CUT_OFF, NOT_REACHED)]:
        blocks.append(f'For the rest: `make gpu-check ARGS="tests --from-test {open_[0]}"`')
    return blocks


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.replace("|", "\\|").split()) for c in cells) + " |"

    return "\n".join(map(line, [heads, ["---"] * len(heads), *rows]))
