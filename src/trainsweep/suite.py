"""Where the shipped benchmarks, workloads and scenarios are: in the wheel, or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE / "_suite" if (_PACKAGE / "_suite").is_dir() else _PACKAGE.parents[1]
BENCHMARKS = ROOT / "benchmarks"
SUITES = ROOT / "models" / "suites"
VERSIONS = {"hardware": "gpu-1", "hardware-cpu": "cpu-1"}
"""The scenarios that give a score. Only scores of one version are compared."""


def workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted((ROOT / "models").glob("*.py"))}


def scenarios() -> dict[str, Path]:
    return {path.stem: path for path in sorted((ROOT / "scenarios").glob("*.toml"))}
