"""Print the path of a Python that has trainsweep's dependencies, and the extras named as arguments.

That is this Python if it has them, so a container or an offline node installs nothing. Otherwise
it is .venv, built or completed first. With --essential, this Python may lack the `INESSENTIAL`
packages. Uses the standard library alone.
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
INESSENTIAL = {"py-spy", "landlock", "torchinfo"}
"""Only `show` needs the last, and trainsweep has a stand-in for each of the others."""
INSTALLED_EXTRAS = ["tensorboard"]
"""Installed whenever .venv is built, but no reason to build it."""


def version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", text)[0]))


def installed(name: str) -> tuple[int, ...] | None:
    try:
        return version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def requirements(extras: list[str]) -> list[str]:
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = (line.partition(";") for line in project["dependencies"])
    wanted = [line for line, _, linux_only in lines if not linux_only or sys.platform == "linux"]
    return wanted + [line for extra in extras for line in project["optional-dependencies"][extra]]


def missing(extras: list[str]) -> dict[str, str]:
    """By name, the requirements that this Python does not meet."""
    lacking = {}
    for requirement in requirements(extras):
        name, _, least = requirement.partition(">=")
        if name == "pytest-benchmark" and (8, 4) <= (installed("pytest") or ()) < (9, 2):
            least = "5.2.3"  # only pytest 9.2 needs the later one
        found = installed(name)
        if found is None or found < version(least):
            lacking[name] = requirement
    return lacking


def missing_in_venv(extras: list[str]) -> list[str]:
    return subprocess.check_output([PYTHON, __file__, "--list", *extras], text=True).split()


def create_venv(lend_packages: bool) -> None:
    """Make .venv see this checkout, which needs no build backend, and perhaps our packages."""
    if subprocess.run([sys.executable, "-m", "venv", VENV], stdout=sys.stderr).returncode:
        sys.exit("error: could not create .venv.")
    lines = [str(ROOT / "src")]
    if lend_packages:  # which --system-site-packages does not, if this Python is a venv itself
        folders = [path for path in sys.path if path.endswith("-packages")]
        lines += [f"import site; site.addsitedir({folder!a})" for folder in folders]
    packages = sysconfig.get_path("purelib", "venv", {"base": str(VENV)})
    Path(packages, "trainsweep.pth").write_text("\n".join(lines) + "\n")
    command = PYTHON.with_name("trainsweep")
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(str(PYTHON))} -P -m trainsweep "$@"\n')
    command.chmod(0o755)


def pip_install(wanted: list[str]) -> bool:
    command = [str(PYTHON), "-m", "pip", "install", "--disable-pip-version-check", *wanted]
    # Where packets are dropped, each of pip's usual six tries takes 15 s.
    variables = {"PIP_RETRIES": "2"} | dict(os.environ)
    return not wanted or not subprocess.run(command, env=variables, stdout=sys.stderr).returncode


def build_venv(extras: list[str], lacking: list[str]) -> None:
    print(f"Setting up .venv: this Python lacks {', '.join(lacking)}.", file=sys.stderr)
    if not (PYTHON.exists() and PYTHON.with_name("pip").exists()):
        # A torch that is already here was chosen for this machine's GPU, and is gigabytes.
        create_venv(lend_packages=not {"torch", "torchvision"} & set(lacking))
    if not pip_install(wanted := missing_in_venv(extras)):
        sys.exit(
            "error: could not set up .venv. With a network, run `make install`. Without one, bring"
            f" wheels from a machine like this one:\n  pip download -d wheels {shlex.join(wanted)}"
            "\nand then here:\n  PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels make install"
        )
    if not pip_install(optional := missing_in_venv(INSTALLED_EXTRAS)):
        print(f"Going on without {', '.join(optional)}, which is optional.", file=sys.stderr)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before anything is installed
        sys.exit("error: trainsweep needs Python 3.11 or later. Try: make PYTHON=python3.11")
    extras = [argument for argument in sys.argv[1:] if not argument.startswith("--")]
    lacking = missing(extras)
    if "--list" in sys.argv:
        print(*lacking.values())
    elif not lacking:
        print(sys.executable)
    elif "--essential" in sys.argv and set(lacking) <= INESSENTIAL:
        print(f"Going on without {', '.join(lacking)}.", file=sys.stderr)
        print(sys.executable)
    elif PYTHON.exists() and not missing_in_venv(extras):
        print(PYTHON)
    else:
        build_venv(extras, list(lacking))
        print(PYTHON)


if __name__ == "__main__":
    main()
