"""Commands whose output closes or fills, whose terminal goes, or whose system lacks something."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.commands import COMMAND, ENVIRONMENT, call, spawn
from tests.support.results import around, case, save
from trainsweep.signals import HungUp, exit_status, sigterm_interrupts

# The command, in a Python that lacks what only measuring needs.
BARE = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name in "torch torchvision psutil pynvml pytest pytest_benchmark pandas".split():
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
from trainsweep.cli.app import main
for command in sys.argv[1:]:
    sys.argv = ["trainsweep", *command.split()]
    try:
        main()
    except SystemExit as ending:
        print("status", ending.code)
"""


@pytest.fixture
def folder(tmp_path):
    for name, rate in (("old", 100), ("same", 100), ("slow", 50)):
        save(tmp_path / f"{name}.json", case(around(rate, 0.002)))
    return tmp_path


def in_shell(line, folder, **options):
    command = ["sh", "-c", f'exec "$@" {line}', "sh", *COMMAND]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, text=True, check=False, **options)


@pytest.mark.parametrize("line", ["gate old.json same.json --junit j.xml", "--help"])
def test_output_that_cannot_be_written_is_an_error_and_no_regression(folder, line):
    done = in_shell(f"{line} >/dev/full", folder)
    assert done.stderr == "error: cannot write to standard output: No space left on device.\n"
    assert (done.returncode, (folder / "j.xml").exists()) == (2, "junit" in line)


@pytest.mark.parametrize(("candidate", "status"), [("same", 0), ("slow", 1)])
def test_a_reader_that_has_gone_does_not_change_the_verdict(folder, candidate, status):
    reading, writing = os.pipe()
    os.close(reading)
    done = in_shell(f"gate old.json {candidate}.json", folder, stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (status, "")


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", ">&- 2>&-"])
def test_an_error_keeps_its_status_with_nowhere_to_show_it(folder, redirection):
    done = in_shell(f"merge absent.json --out m.json {redirection}", folder)
    assert (done.returncode, done.stdout) == (2, "")


def test_a_hangup_interrupts_once_and_not_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(HungUp) as first, sigterm_interrupts():
            signal.raise_signal(signal.SIGHUP)
        assert exit_status(first.value) == 129
        with sigterm_interrupts():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("system", ["win32", "darwin"])
@pytest.mark.parametrize(
    "line", ["run", "tune x.py", "doctor", "watch true", "train x", "show x", "gate --against=a b"]
)
def test_other_systems_are_told_that_measuring_needs_linux(monkeypatch, system, line):
    monkeypatch.setattr(sys, "platform", system)
    done = call(*line.split())
    assert (done.returncode, "Measuring needs Linux" in done.stderr) == (2, True)


def test_results_are_read_without_torch_and_measuring_says_what_it_lacks(folder):
    reading = ["compare old.json slow.json", "report old.json --out page", "history . --format=csv"]
    others = ["gate old.json slow.json", "merge old.json --out m.json", "run smoke"]
    done = spawn("-c", BARE, *reading, *others, cwd=folder, command=[sys.executable])
    statuses = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("status ")]
    assert statuses == list("000122"), done.stderr
    assert "it is not a shard" in done.stderr
    assert "which is not installed" in done.stderr
