"""What a command needs of the system and of the install, said before it fails for lack of it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from trainsweep.errors import InputError

Command = Callable[..., None]
# By module, the dependencies that an install for reading results leaves out.
_LEFT_OUT = {
    "torch": "torch",
    "torchvision": "torchvision",
    "torchinfo": "torchinfo",
    "psutil": "psutil",
    "pynvml": "nvidia-ml-py",
    "pytest": "pytest",
    "pytest_benchmark": "pytest-benchmark",
}


def on_linux(command: Command, only_with: str | None = None) -> Command:
    """The command, refused on other systems before it imports what only Linux has.

    With `only_with`, it is refused only if that option is given.
    """

    @functools.wraps(command)
    def checked(**options: Any) -> None:
        if sys.platform != "linux" and (only_with is None or options[only_with] is not None):
            raise InputError(
                "Measuring needs Linux or WSL2, and so do `train` and `show`. Reading results"
                " works everywhere."
            )
        command(**options)

    return checked


def missing_package(error: ModuleNotFoundError) -> str | None:
    """What to tell the user, if the module is one that a full install has."""
    package = _LEFT_OUT.get((error.name or "").partition(".")[0])
    return package and (
        f"this needs {package}, which is not installed. Install trainsweep again, with its"
        " dependencies."
    )
