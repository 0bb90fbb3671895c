"""The parts of the check. Their times are for an H100, where starting CUDA takes seconds."""

import json
import math
import re
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import harmonic_mean

from check_clock import PLAIN_CASES, TUNED, TUTORIAL
from check_duration import MOST_SECONDS
from check_scripts import MOST_ERROR
from gpu_check.commands import attempt, python, seconds_left
from gpu_check.findings import Row, judged, measured_rows, printed_verdicts, rate, share_of
from gpu_check.outcomes import CUT_OFF, NOT_REACHED, OUTCOMES, read_outcomes, write_outcomes
from gpu_check.state import ROOT, Failed, Finding, Outcome, Part, State
from trainsweep.plan.cases import case_id
from trainsweep.plan.settings import Settings, effective, to_flat

TRAINSWEEP = ("-P", "-m", "trainsweep")
CUDA = "--device=cuda"
EXAMPLES = ROOT / "examples"
SLACK_SECONDS = 10  # beyond a command's --budget: Python's start, and the report


def machine(state: State) -> None:
    """The versions and `doctor`, of the machine as it is. Without a GPU, the rest rehearses."""
    done = attempt(state, Path(__file__).with_name("versions.py"))
    gpu = re.search(r"^GPU: (.+)$", done.output, re.M)
    if gpu and gpu[1] != "none" and not state.rehearsal:
        state.gpu = gpu[1]
    try:
        python(state, *TRAINSWEEP, "doctor")
    finally:
        if gpu and gpu[1] == "none":
            print("There is no GPU, so two are simulated. This is a rehearsal.", flush=True)
            state.rehearsal = True
    if not gpu:
        raise done.failure()


def bench(state: State) -> Outcome | None:
    """What `make bench` runs, with a smaller budget unless there is time for its own."""
    budget = None if seconds_left(state) > MOST_SECONDS else _budget(state)
    flags = [f"--budget={budget}"] if budget else []
    flags += [f"--data={state.data}"] if state.data else []
    began = time.monotonic()
    done = attempt(state, *TRAINSWEEP, "run", CUDA, f"--out={state.folder / 'bench.json'}", *flags)
    seconds = time.monotonic() - began
    if budget and done.status == 0:
        why = f"its budget was cut to {budget} s. `make gpu-check ARGS=bench` gives it all"
        state.findings["bench"] = Finding(f"{seconds:.0f} s", why=why)
    elif done.status == 0 or seconds > MOST_SECONDS:
        value = f"{'over ' if done.status is None else ''}{seconds:.0f} s"
        state.findings["bench"] = Finding(value, seconds <= MOST_SECONDS)
    if done.status != 0:
        raise done.failure()
    others = json.loads((state.folder / "bench.json").read_text())["trainsweep"]["not_ok"]
    left_out = sum(case["status"] == "not_run" for case in others)
    return Outcome("incomplete", f"cases that did not fit: {left_out}") if left_out else None


def plain(state: State) -> None:
    """The plain loop beside the bench's cases. The tuned one is measured here if need be."""
    row = _small_cnn(state.folder / "bench.json", TUNED)
    if row is None:
        lines = [f"{key} = {json.dumps(value)}" for key, value in to_flat(TUNED).items()]
        scenario = state.folder / "tuned.toml"
        scenario.write_text("\n".join(['workload = "small_cnn"', "[baseline]", *lines, ""]))
        row = _measure(state, "tuned", scenario)[0]
    cores = row["cpu_cores"]
    state.findings["cores"] = judged(row, f"{cores:.2f} cores", cores <= 0.2)
    state.findings["tuned"] = share_of(row, _plain_rate(state, "tuned"), *PLAIN_CASES["tuned"][1:])
    row = _small_cnn(state.folder / "bench.json", TUTORIAL)
    if row is None or seconds_left(state) < 22:  # three epochs of 3.3 s, and the start
        why = "no time was left" if row else "the bench has not measured it in this call"
        state.findings["tutorial"] = Finding(why=why)
    else:
        yardstick = _plain_rate(state, "tutorial", "--epochs=2")
        state.findings["tutorial"] = share_of(row, yardstick, *PLAIN_CASES["tutorial"][1:])


def tune(state: State) -> Outcome | None:
    return _tune(state, "tune", "--", Path(sys.executable).name, *_script(state))


def script(state: State) -> Outcome | None:
    """The example's own stopwatch against trainsweep's rate for it, and its profile."""
    command = "--", Path(sys.executable).name, *_script(state)
    printed = python(state, *TRAINSWEEP, "profile", "--format=json", *command, cwd=EXAMPLES)
    profile = json.JSONDecoder().raw_decode(printed, printed.index("{\n"))[0]
    seconds = sum(row["device_seconds_per_step"] or 0 for row in profile["operators"])
    value = f"{1e3 * seconds:.3f} ms a step, in the listed operators" if seconds else "none"
    state.findings["profile"] = Finding(value, seconds > 0)
    rows = measured_rows(state.folder / "tune" / "result.json")
    row = next((row for row in rows if row["speedup"] == 1 and row["trials"] > 1), None)
    if row is None and seconds_left(state) < 55:  # five starts of the script
        return Outcome("incomplete", "`tune` gave no rate, and no time was left to measure one")
    row = row or _measure(state, "script", *command, repeats=2)[0]
    runs = [python(state, *_script(state), "--epochs=6", cwd=EXAMPLES) for _ in range(2)]
    own = harmonic_mean(float(r) for run in runs for r in re.findall(r"(\d+) samples/s", run)[1:])
    state.findings["stopwatch"] = share_of(row, own, 1 - MOST_ERROR, 1 + MOST_ERROR)
    return None


def replay(state: State) -> Outcome:
    names = [f"host time {way} / plain loop" for way in ("through Trainer", "while timing")]
    state.findings["replay"] = printed_verdicts(attempt(state, "scripts/check_replay.py"), names)
    missed = "it ran; the status 1 in its log is no failure, but a time over the target"
    return Outcome("passed", "" if state.findings["replay"].met else missed)


def sensors(state: State) -> None:
    pairs = 5 if seconds_left(state) > 90 and not state.rehearsal else 3
    done = attempt(state, "scripts/check_clock.py", f"--pairs={pairs}", "sensors")
    found = printed_verdicts(done, ["throughput with sensors / without"])
    least, most = map(float, re.findall(r"[\d.]+", found.value)[1:])
    if least < 0.99 <= most:
        found = replace(found, met=None, why="the pairs lie on both sides of 0.99")
    state.findings["sensors"] = replace(found, value=f"{found.value}, over {pairs} pairs")


def resnet(name: str, least: float, most_cores: float, state: State) -> None:
    """The best of the scenario's cases in bf16 and a graph."""
    small = ["--set=batch_size=2"] if state.rehearsal else []
    rows = _measure(state, name, name, "-k", "bf16 and cuda_graph and not reuse_batch", *small)
    if not (rows := [row for row in rows if row["cuda_graph"]]):
        raise Failed(f"no tuned case was measured: see {name}.json")
    row = max(rows, key=lambda row: row["samples_per_second"])
    met = row["samples_per_second"] >= least and row["cpu_cores"] <= most_cores
    found = judged(row, f"{rate(row)} on {row['cpu_cores']:.2f} cores", met)
    if not re.search(r"\bH[12]00\b", state.gpu or ""):
        found = replace(found, met=None, why="the target is for an H100 or H200")
    state.findings[name] = found


def hardware(state: State) -> Outcome | None:
    """The suite, with as many passes as fit, and ResNet-50's rate without a loader."""
    if state.rehearsal:
        return Outcome("incomplete", "its models are too large for a simulated GPU")
    file = state.folder / "hardware.json"
    python(
        state,
        *TRAINSWEEP,
        "run",
        "hardware",
        CUDA,
        f"--budget={_budget(state, 20)}",
        f"--out={file}",
    )
    for row in measured_rows(file):
        if row["workload"] == "gpu:resnet50" and row["cuda_graph"]:
            found = judged(row, rate(row), row["samples_per_second"] >= 4000)
            is_h100 = re.search(r"\bH100\b", state.gpu or "")
            state.findings["hardware"] = (
                found if is_h100 else replace(found, met=None, why="the target is for an H100")
            )
    has_score = json.loads(file.read_text())["trainsweep"]["score"]
    return None if has_score else Outcome("incomplete", "the suite gave no score")


def search(state: State) -> Outcome | None:
    """`tune small_cnn` against the plain loop, as `check_tuning.py gpu` begins."""
    yardstick = _plain_rate(state, "tuned")
    outcome = _tune(state, "search", "small_cnn", CUDA, most=120, kept=35)
    if outcome.status != "passed":
        return outcome
    row = _measure(state, "search", state.folder / "search" / "best.toml")[0]
    found = share_of(row, yardstick, 0.95)
    state.findings["search"] = replace(found, value=f"For `small_cnn` alone, {found.value}")
    return outcome


def tutorial(state: State) -> Outcome:
    """`tune` on the tutorial's script, unedited, against the plain loop's tuned rate."""
    yardstick, small = _plain_rate(state, "tuned"), ["--samples=640"] * state.rehearsal
    command = Path(sys.executable).name, "tutorial.py", "--epochs=999", *small
    outcome = _tune(state, "tutorial", "--", *command, most=300)
    rows = measured_rows(state.folder / "tutorial" / "result.json")
    if confirmed := [row for row in rows if row["trials"] > 1]:
        best = max(confirmed, key=lambda row: row["samples_per_second"])
        state.findings["unedited"] = share_of(best, yardstick, 0.7)
    return outcome


def cuda_tests(state: State, selection: tuple[str, ...] = ("-m", "cuda")) -> Outcome | None:
    """The CUDA tests, until the time is up. After one that crashes or hangs, the others go on."""
    file = state.folder / OUTCOMES
    flags = "-vv", "--tb=short", "--no-summary", "--continue-on-collection-errors"
    ours = "-p", "gpu_check.pytest_plugin", f"--outcomes={file}", f"--from-test={state.from_test}"
    while True:
        done = attempt(state, "-m", "pytest", *selection, *flags, *ours)
        outcomes = read_outcomes(file)
        if done.status is None or CUT_OFF not in outcomes.values():
            break
        outcomes = {name: "failed" if o == CUT_OFF else o for name, o in outcomes.items()}
        write_outcomes(file, outcomes)
    found = list(outcomes.values())
    if "failed" in found:
        raise Failed(f"tests that failed: {found.count('failed')}")
    if done.status or "passed" not in found:
        raise done.failure() if done.status != 0 else Failed("every test was skipped")
    open_ = found.count(CUT_OFF) + found.count(NOT_REACHED) + found.count("left out")
    return Outcome("incomplete", f"tests that did not run to an end: {open_}") if open_ else None


def _budget(state: State, kept: float = 0) -> int:
    return max(int(seconds_left(state) - SLACK_SECONDS - kept), 1)


def _script(state: State) -> list[str]:
    return ["stopwatch.py", *(["--samples=640"] if state.rehearsal else [])]


def _tune(state: State, name: str, *arguments: str, most: int = 520, kept: float = 0) -> Outcome:
    budget, folder = min(_budget(state, kept), most), state.folder / name
    flags = f"--budget={budget}", f"--out={folder}"
    printed = python(state, *TRAINSWEEP, "tune", *flags, *arguments, cwd=EXAMPLES)
    if not (folder / "best.toml").exists():
        return Outcome("incomplete", f"{budget} s were too few for a search. Name this part alone")
    gain = re.search(r"^Full gain: .*", printed, re.M)
    return Outcome("passed", (gain[0] if gain else "no gain was confirmed") if state.gpu else "")


def _measure(state: State, name: str, *arguments: object, repeats: int = 3) -> list[Row]:
    file = state.folder / f"{name}.json"
    flags = f"--repeats={2 if state.rehearsal else repeats}", f"--out={file}"
    device = [] if "--" in arguments else [CUDA]  # a script chooses its own
    python(state, *TRAINSWEEP, "run", *flags, *device, *arguments, cwd=EXAMPLES)
    return measured_rows(file)


def _small_cnn(file: Path, settings: Settings) -> Row | None:
    case = case_id("small_cnn", to_flat(effective(settings)))
    return next((r for r in measured_rows(file) if r["case"] == case and r["trials"] > 1), None)


def _plain_rate(state: State, case: str, *flags: str) -> float:
    small = ["--samples=128", "--epochs=1"] if state.rehearsal else []
    printed = python(state, "scripts/plain_loop.py", case, *flags, *small)
    return float(json.loads(re.findall(r"^\{.*\}$", printed, re.M)[-1])["samples_per_second"])


MACHINE = Part("machine", 30, 90, machine)
PARTS = [
    Part("bench", 160, MOST_SECONDS + 20, bench),
    Part("plain", 45, 120, plain),
    Part("tune", 160, 540, tune),
    Part("script", 50, 120, script),
    Part("replay", 20, 120, replay),
    Part("sensors", 50, 150, sensors),
    Part("resnet18", 200, 400, partial(resnet, "resnet18", 27_000, math.inf)),
    Part("resnet50", 140, 300, partial(resnet, "resnet50", 3_000, 2)),
    Part("hardware", 480, 540, hardware),
    Part("search", 190, 240, search),
    Part("tutorial", 200, 360, tutorial),
    Part("tests", 65, math.inf, cuda_tests),  # last: it can use every second that is left
]
FIRST_CALL = ["bench", "plain", "tune", "script", "replay", "sensors", "tests"]
