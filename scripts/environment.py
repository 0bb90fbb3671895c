"""Print the path of a Python that has trainsweep's dependencies, and the extras named as arguments.

That is this Python if it has them, so a container or an offline node installs nothing. Otherwise
it is .venv, built or completed first. Uses the standard library alone.
"""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
INSTALLED_EXTRAS = ["tensorboard"]
"""Installed whenever .venv is built, but no reason to build it."""


def version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", text)[0]))


def installed(name: str) -> tuple[int, ...] | None:
    try:
        return version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def missing(extras: list[str]) -> list[str]:
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = project["dependencies"]
    wanted += [line for extra in extras for line in project["optional-dependencies"][extra]]
    lacking = []
    for requirement in wanted:
        name, _, least = requirement.partition(">=")
        if name == "pytest-benchmark" and (installed("pytest") or ()) < (9, 2):
            least = "5.2.3"  # only pytest 9.2 needs the later one
        found = installed(name)
        if found is None or found < version(least):
            lacking.append(name)
    return lacking


def build_venv(extras: list[str], lacking: list[str]) -> Path:
    python = VENV / "bin" / "python"
    check = [str(python), __file__, "--check", *extras]
    if python.exists() and subprocess.run(check, check=False).returncode == 0:
        return python
    print(f"Setting up .venv: this Python lacks {', '.join(lacking)}.", file=sys.stderr)
    commands = []
    if not (VENV / "bin" / "pip").exists():
        # A torch that is already here was chosen for this machine's card, and is gigabytes.
        keep_torch = not {"torch", "torchvision"} & set(lacking) and sys.prefix == sys.base_prefix
        shared = ["--system-site-packages"] if keep_torch else []
        commands.append([sys.executable, "-m", "venv", *shared, str(VENV)])
    names = ",".join([*INSTALLED_EXTRAS, *extras])
    commands.append([str(python), "-m", "pip", "install", "-e", f".[{names}]"])
    for command in commands:
        if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
            sys.exit(f"error: could not set up .venv. Offline, install {', '.join(lacking)} first.")
    return python


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before anything is installed
        sys.exit("error: trainsweep needs Python 3.11 or later. Try: make PYTHON=python3.11")
    extras = [argument for argument in sys.argv[1:] if argument != "--check"]
    lacking = missing(extras)
    if "--check" in sys.argv:
        sys.exit(bool(lacking))
    print(build_venv(extras, lacking) if lacking else sys.executable)


if __name__ == "__main__":
    main()
