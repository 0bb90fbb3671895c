"""Runs the shipped benchmarks under pytest, apart from any pytest set-up of the user's."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from trainsweep import suite
from trainsweep.errors import InputError
from trainsweep.run.plugin import SweepPlugin
from trainsweep.run.runner import Runner

if TYPE_CHECKING:
    from trainsweep.cluster.peers import Peers


def run_pytest(
    runner: Runner, keyword: str, peers: "Peers | None" = None, *, collect_only: bool
) -> SweepPlugin:
    plugin = SweepPlugin(lambda: runner, peers, keep_baselines=True)
    arguments = [
        str(suite.BENCHMARKS / "test_training.py"),
        *("-c", os.devnull, f"--rootdir={suite.ROOT}", "--noconftest", "--import-mode=importlib"),
        *("--disable-plugin-autoload", "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"),
        *("--capture=no", "--assert=plain", "--benchmark-quiet", f"-k={keyword}"),
        f"--benchmark-storage={runner.scratch}",  # or it leaves an empty .benchmarks/ behind
        *(["--collect-only"] if collect_only else []),
    ]
    printed = io.StringIO()
    with _without("PYTEST_ADDOPTS", "PYTEST_PLUGINS"), contextlib.redirect_stdout(printed):
        status = pytest.main(arguments, plugins=[plugin])
    if isinstance(plugin.stopped_by, InputError):
        raise plugin.stopped_by
    if plugin.stopped_by is not None:
        return plugin
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.INTERRUPTED):
        raise RuntimeError(f"pytest could not run the benchmarks:\n{printed.getvalue()}")
    return plugin


@contextlib.contextmanager
def _without(*variables: str) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
