"""The driver of `make gpu-check`, with small parts in place of the real ones."""

import getpass
import os
import platform
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import check_clock
import environment
from gpu_check import commands, parts
from gpu_check.commands import Done, python
from gpu_check.driver import check, new_folder
from gpu_check.findings import measured_rows, printed_verdicts, share_of
from gpu_check.outcomes import read_outcomes
from gpu_check.pytest_plugin import in_order
from gpu_check.state import ROOT, SECONDS, Failed, Finding, Part, State
from gpu_check.summary import save_summary
from tests.support.commands import wait_until

HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


@pytest.fixture
def state(tmp_path):
    return State(folder=new_folder(tmp_path / "check"), gpu="NVIDIA H100", rehearsal=False)


def program(name, code, seconds=60):
    return Part(name, seconds, seconds, lambda state: python(state, "-c", code) and None)


def run(state, *chosen, seconds=SECONDS):
    return check(state, chosen, [part.name for part in chosen], seconds)


def statuses(state):
    return [outcome.status for outcome in state.outcomes.values()]


def test_parts_that_fail_or_hang_do_not_stop_the_rest(state, monkeypatch):
    monkeypatch.setattr(commands, "GRACE_SECONDS", 0.6)
    broken = Part("broken", 1, 1, lambda state: 1 / 0)
    failing, good = program("failing", "exit('no driver')"), program("good", "print('done')")
    assert run(state, failing, program("hanging", HANGS, 2), broken, good) == 1
    assert statuses(state) == ["failed", "failed", "failed", "passed"]
    summary = (state.folder / "summary.md").read_text()
    assert "exit status 1: no driver" in summary
    assert "its time ran out" in summary
    child = int((state.folder / "hanging.log").read_text().split("\nchild ")[1].split()[0])
    assert wait_until(
        lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", 10
    )


def test_unused_time_goes_on_and_what_does_not_fit_is_named(state):
    limits = []

    def note(state):
        limits.append(round(state.deadline - time.monotonic(), -2))

    shares = {"a": 100, "b": 200, "c": 300, "d": 700}
    assert run(state, *(Part(name, s, 1000, note) for name, s in shares.items()), seconds=600) == 0
    assert limits == [100, 300, 600]
    assert "`make gpu-check ARGS=d`" in (state.folder / "summary.md").read_text()


def test_the_first_call_fits_in_ten_minutes():
    first = [parts.MACHINE, *(part for part in parts.PARTS if part.name in parts.FIRST_CALL)]
    assert sum(part.seconds for part in first) <= SECONDS < 590


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_all_is_on_disk_during_a_part_and_after_a_signal(state, number):
    code = (
        f"print(open({str(state.folder / 'summary.md')!r}).read());"
        "import os, time; time.sleep(0.5);"  # a signal may cut off the line that is being read
        f"os.kill({os.getpid()}, {int(number)}); time.sleep(600)"
    )
    assert run(state, program("a", ""), program("b", code), program("c", "")) == 128 + number
    assert statuses(state) == ["passed", "interrupted", "not run"]
    assert "| b | interrupted |" in (state.folder / "b.log").read_text()


def test_an_earlier_folder_is_kept_apart(state, tmp_path):
    for text in ("first", "second"):
        (state.folder / "summary.md").write_text(text)
        assert not list(new_folder(state.folder).iterdir())
    assert {file.read_text() for file in tmp_path.glob("check-*/summary.md")} == {"first", "second"}
    with pytest.raises(OSError, match="not from a check"):
        new_folder(tmp_path)


def test_the_folder_names_no_host_user_or_home(state, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "n07.lab.example")
    monkeypatch.setenv("LOGNAME", "ann")
    monkeypatch.setenv("HOME", "/home/ann")
    text = f"n07:41:0 n07.lab.example {getpass.getuser()}@n07 /home/ann/data/x.bin {ROOT}/src/a.py"
    run(state, program("a", f"exit({text!r})"))
    for file in state.folder.iterdir():
        assert "HOST:41:0 HOST USER@HOST x.bin src/a.py" in file.read_text()
        assert not any(word in file.read_text() for word in ("n07", "/ann", str(ROOT)))


def test_the_summary_gives_verdicts_only_for_a_real_gpu(state):
    state.findings = {
        "tuned": Finding("104%", met=True),
        "cores": Finding("0.31 cores", met=False),
        "bench": Finding("151 s", why="its budget was cut"),
    }
    summary = save_summary(state)
    assert "| 104% | met |" in summary
    assert "| 0.31 cores | **missed** |" in summary
    assert "| 151 s | not measured: its budget was cut |" in summary
    assert "|  | not measured: see `replay` below (not run) |" in summary
    state.rehearsal = True
    summary = save_summary(state)
    assert "This is a rehearsal" in summary
    assert not any(word in summary for word in ("104", "0.31", "151", "| met", "missed"))


def test_a_verdict_needs_sound_trials_or_the_checks_own_line():
    row = measured_rows(ROOT / "results" / "reference" / "cpu.json")[0] | {"disturbed": False}
    rate = row["samples_per_second"]
    assert [share_of(row, rate * k, 0.95, 1.05).met for k in (0.9, 1, 1.1)] == [False, True, False]
    for flaw in ({"disturbed": True}, {"checked": False}, {"trials": 1}):
        assert share_of(row | flaw, rate, 0.95).met is None
    done = Done(1, "a / b: 3.10; at most 4: met\nc: 0.9 (from 0.8 to 1); target 1 to inf: MISSED\n")
    assert printed_verdicts(done, ["a / b"]) == Finding("a / b: 3.10", met=True)
    assert printed_verdicts(done, ["a / b", "c"]).met is False
    with pytest.raises(Failed):
        printed_verdicts(done, ["d"])


@pytest.mark.parametrize(("least", "met"), [(0.995, True), (0.93, None)])
def test_noisy_pairs_do_not_decide_the_sensors_cost(state, monkeypatch, capsys, least, met):
    check_clock.verdict("throughput with sensors / without", [least, 1, 1.01], 0.99, 9)
    monkeypatch.setattr(parts, "attempt", lambda *_: Done(0, capsys.readouterr().out))
    parts.sensors(state)
    assert state.findings["sensors"].met is met


def test_tests_go_on_after_a_crash_and_those_not_reached_are_named(state, tmp_path, monkeypatch):
    bodies = "pass", "pass", "os._exit(9)", "assert 0", "pytest.skip()", "stop()", "pass"
    (tmp_path / "test_x.py").write_text(
        "import os, pytest, time\n"
        "def stop(): os.kill(os.getppid(), 15); time.sleep(600)\n"
        + "".join(f"def test_{n}(): {body}\n" for n, body in enumerate(bodies, 1))
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    state.from_test = 2
    run(state, Part("tests", 60, 60, partial(parts.cuda_tests, selection=[tmp_path / "test_x.py"])))
    expected = ["left out", "passed", "failed", "failed", "skipped", "cut off", "not reached"]
    assert list(read_outcomes(state.folder / "tests.tsv").values()) == expected
    assert "tests --from-test 6" in (state.folder / "summary.md").read_text()
    assert "assert 0" in (state.folder / "tests.log").read_text()


def test_each_quick_test_runs_once_before_its_variants_and_the_slow_ones():
    names = [
        "tests/training/test_graph.py::test_a[1]",
        "tests/training/test_checks.py::test_b",
        "tests/training/test_graph.py::test_a[2]",
        "tests/training/test_graph.py::test_compile",
        "tests/script/test_commands.py::test_c",
        "tests/cli/test_run.py::test_d",
    ]
    assert in_order([names[n] for n in (5, 4, 3, 1, 0, 2)]) == names


def test_the_set_up_installs_nothing_for_what_the_check_can_do_without(monkeypatch, capsys):
    monkeypatch.setattr(environment, "installed", lambda name: None if name == "py-spy" else (99,))
    monkeypatch.setattr(environment, "PYTHON", Path("absent"))
    monkeypatch.setattr(environment, "build_venv", lambda extras, lacking: print("built", lacking))
    for flags, printed in ((["--essential"], sys.executable), ([], "built ['py-spy']")):
        monkeypatch.setattr(sys, "argv", ["environment.py", *flags])
        environment.main()
        assert capsys.readouterr().out.startswith(printed)
