"""The pytest plugin: it turns a scenario into tests, and measures the selected ones first.

Trials are interleaved across cases, so no test can measure its own. Each hands the timings that
were taken for it to the `benchmark` fixture.
"""

import contextlib
import json
import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pytest

from trainsweep import suite
from trainsweep.errors import InputError
from trainsweep.plan.cases import Case
from trainsweep.result.build import machine_info
from trainsweep.result.files import strict_json, write_text
from trainsweep.result.header import Document
from trainsweep.result.journal import Trial
from trainsweep.result.saving import set_aside
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.run.sweep import Sweep
from trainsweep.signals import Terminated, exit_status, sigterm_interrupts
from trainsweep.textfile import printable

if TYPE_CHECKING:
    from trainsweep.cluster.peers import Peers

_KEYWORD_WORD = re.compile(r"(?<![^\s()])(?!(?:and|or|not)(?![^\s()]))[^\s()]+")
_NOT_IN_PARALLEL = "Parallel tests would disturb each other's timings. Run without -n."


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("trainsweep").addoption
    add("--scenario", help="a shipped scenario, a TOML file or a workload")
    add("--set", action="append", default=[], metavar="KEY=V1,V2", help="values for every grid")
    add("--data", type=Path, help="the data set")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--repeats", type=int, help="trials for each case")
    add("--budget", type=float, help="seconds for the whole run")
    add("--whole-epochs", action="store_true", help="time whole epochs, however long")
    add("--seed", type=int, help="the seed of the weights and of the order of samples")
    add("--label", help="what to call this machine")
    add("--resume", action="store_true", help="finish a run that was cut short")
    add("--out", type=Path, help="the result file (default: a new one in results/)")


def pytest_configure(config: pytest.Config) -> None:
    targets = (Path(argument.partition("::")[0]).resolve() for argument in config.args)
    parallel = config.getoption("numprocesses", None)
    if parallel and any(target.is_relative_to(suite.BENCHMARKS) for target in targets):
        raise pytest.UsageError(_NOT_IN_PARALLEL)  # from a worker, it would come as a crash
    names = ("scenario", "data", "device", "repeats", "whole_epochs", "seed", "label", "out")
    given = {name: config.getoption(name) for name in (*names, "budget")}
    request = Request(overrides=config.option.set, resume=config.option.resume, **given)
    config.pluginmanager.register(SweepPlugin(lambda: Runner(request)))


class SweepPlugin:
    def __init__(
        self,
        make_runner: Callable[[], Runner],
        peers: "Peers | None" = None,
        *,
        keep_baselines: bool = False,
    ) -> None:
        self._peers = peers
        self.selected: list[Case] = []
        self.sweep: Sweep | None = None
        self.stopped_by: InputError | KeyboardInterrupt | None = None
        self._make_runner, self._keep_baselines = make_runner, keep_baselines
        self._runner: Runner | None = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "trials" not in metafunc.fixturenames or "benchmark" not in metafunc.fixturenames:
            return
        try:
            _require_real_benchmarks(metafunc.config)
            self._runner = self._runner or self._make_runner()
        except InputError as error:
            _set_aside_old_results(metafunc.config)
            self._stop(error)
        assert self._runner is not None
        cases = self._runner.plan.cases
        metafunc.parametrize("trials", cases, ids=[case.id for case in cases], indirect=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        everything = {item: case for item in items if (case := _case_of(item))}
        expression = config.option.keyword
        if everything:
            config.option.keyword = _match_ids_alone(expression, items)
        try:
            yield
        except pytest.UsageError:
            if not everything:
                raise
            example = "An example: -k 'bf16 and not compile'."
            self._stop(InputError(f"-k {expression}: it is not a valid expression. {example}"))
        chosen = set(items)
        if self._keep_baselines:
            workloads = {everything[item].workload for item in items}
            chosen |= {i for i, c in everything.items() if not c.cell and c.workload in workloads}
            items[:] = [item for item in everything if item in chosen]
        self.selected = [case for item, case in everything.items() if item in chosen]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        option = session.config.option
        idle = option.collectonly or option.setuponly or option.setupplan or option.benchmark_skip
        if self._runner is None or not self.selected or idle or session.testsfailed:
            return
        try:
            with sigterm_interrupts():
                self.sweep = Sweep(self._runner, self.selected, self._peers)
                self.sweep.run()
        except (InputError, KeyboardInterrupt) as error:
            self._stop(error)

    @pytest.fixture
    def trials(self, request: pytest.FixtureRequest) -> list[Trial]:
        """The case's trials: all good, or ending with the one that gave the case its status."""
        return self.sweep.trials_of(request.param) if self.sweep else []

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> Document | None:
        return machine_info(self._runner.plan.machine) if self._runner else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: Document) -> None:
        if self.sweep and self.sweep.document:
            output_json.clear()
            output_json.update(json.loads(strict_json(self.sweep.document)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self.sweep or not self.sweep.document:
            return
        # pytest-benchmark writes nothing if no test timed anything, and an older file would stay.
        if target := session.config.getoption("benchmark_json"):
            path = target if isinstance(target, str | Path) else target.name
            if not self.sweep.document["benchmarks"] or self.stopped_by:
                write_text(Path(path), strict_json(self.sweep.document, indent=1))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.sweep and self.sweep.document:
            terminalreporter.write_line(f"trainsweep result: {self.sweep.path}")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if type(excinfo.value) in (KeyboardInterrupt, Terminated):
            self.stopped_by = cast(KeyboardInterrupt, excinfo.value)

    def pytest_unconfigure(self) -> None:
        if self._runner is not None:
            self._runner.close()

    def _stop(self, error: InputError | KeyboardInterrupt) -> None:
        self.stopped_by = error
        if isinstance(error, KeyboardInterrupt):
            pytest.exit("interrupted; the finished trials are saved", exit_status(error))
        pytest.exit(f"error: {printable(error)}", 2)


def _case_of(item: pytest.Item) -> Case | None:
    value = item.callspec.params.get("trials") if hasattr(item, "callspec") else None
    return value if isinstance(value, Case) else None


def _match_ids_alone(expression: str, items: list[pytest.Item]) -> str:
    """Rewrite a -k expression, with a keyword for each word that is put on the cases it matches.

    pytest would also match the test's own name, and allows no "=" or "," in a word.
    """

    def keyword(word: re.Match[str]) -> str:
        name = f"trainsweep_word_{word.start()}_"
        for item in items:
            if word[0].lower() in (case.id if (case := _case_of(item)) else item.nodeid).lower():
                item.extra_keyword_matches.add(name)
        return name

    return _KEYWORD_WORD.sub(keyword, expression)


def _require_real_benchmarks(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        raise InputError(_NOT_IN_PARALLEL)
    if config.getoption("benchmark_disable") and not config.getoption("benchmark_enable"):
        raise InputError("--benchmark-disable would drop the timings. Use --collect-only instead.")


def _set_aside_old_results(config: pytest.Config) -> None:
    """A gate that follows a refused run must not pass on an earlier one's file."""
    for name in () if config.getoption("resume", False) else ("out", "benchmark_json"):
        if target := config.getoption(name, None):
            with contextlib.suppress(InputError):
                set_aside(Path(target if isinstance(target, str | Path) else target.name))
