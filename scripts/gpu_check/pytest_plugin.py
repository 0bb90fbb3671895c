"""Runs the most telling CUDA tests first, and keeps a file with the outcome of each."""

import faulthandler
import os
from collections import Counter
from pathlib import Path

import pytest

from gpu_check.outcomes import CUT_OFF, NOT_REACHED, read_outcomes, write_outcomes

# They take no new process, and check what the simulated GPU cannot: real kernels, streams,
# graphs, NVML and nvJPEG.
QUICK = (
    "tests/training/test_same_training.py",
    "tests/training/test_graph.py",
    "tests/sensors/",
    "tests/data/",
    "tests/training/test_graph_state.py",
    "tests/training/",
)
NOT_QUICK = ("compile", "test_contexts.py", "test_workers.py", "test_replicas.py")
# These repeat the bench, and take minutes.
LAST = ("tests/cli/test_on_a_gpu.py", "tests/cli/test_run.py", "tests/simcard/")
QUICK_SECONDS, OTHER_SECONDS = 40, 300  # after which a test counts as hung


def is_quick(name: str) -> bool:
    return name.startswith(QUICK) and not any(word in name for word in NOT_QUICK)


def in_order(names: list[str]) -> list[str]:
    """Each quick test with its first parameters, then with the others, then the slow tests."""
    seen = Counter[str]()

    def rank(name: str) -> tuple[int, int]:
        if not is_quick(name):
            return 2 + (not name.startswith(QUICK)) + name.startswith(LAST), 0
        seen[function := name.partition("[")[0]] += 1
        return int(seen[function] > 1), [*map(name.startswith, QUICK)].index(True)

    return sorted(names, key=rank)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="tests that it has an outcome for are not run")
    parser.addoption("--from-test", type=int, default=1)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.option.outcomes, config.option.from_test))


class Recorder:
    def __init__(self, file: Path, first: int) -> None:
        self._file, self._first, self._outcomes = file, first, read_outcomes(file)
        self._stderr = os.dup(2)  # which pytest captures during a test
        self._found = ""

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_name = {item.nodeid: item for item in items}
        names = in_order(list(by_name))
        fresh = {n: NOT_REACHED if i >= self._first else "left out" for i, n in enumerate(names, 1)}
        self._outcomes = fresh | self._outcomes
        items[:] = [by_name[name] for name in names if self._outcomes[name] == NOT_REACHED]
        write_outcomes(self._file, self._outcomes)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._outcomes[report.nodeid] = "failed"
            self._show(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record(nodeid, CUT_OFF)
        self._found = "passed"
        seconds = QUICK_SECONDS if is_quick(nodeid) else OTHER_SECONDS
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stderr)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._show(report)
        if not report.passed and self._found != "failed":
            self._found = report.outcome

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._record(nodeid, self._found)

    def _show(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """At once: pytest's own account comes at the end, which it may not reach."""
        text = f"\n{report.longreprtext}\n{report.capstdout}{report.capstderr}"
        os.write(self._stderr, text.encode(errors="replace"))

    def _record(self, name: str, outcome: str) -> None:
        self._outcomes[name] = outcome
        write_outcomes(self._file, self._outcomes)
