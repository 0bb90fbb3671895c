"""From an exception to a status and a sentence, with the user's line in place of our stack."""

import contextlib
import re
import sysconfig
import traceback
from pathlib import Path

import torch

import trainsweep
from trainsweep.errors import Diverged, InputError, RankFailed, Unsupported
from trainsweep.process.causes import KERNEL_TOO_LARGE, OUT_OF_MEMORY, known_cause
from trainsweep.process.jobs import Failure
from trainsweep.result.readings import Readings
from trainsweep.runtime.places import is_installed_workload

_FRAME = re.compile(r'^ *File "([^"]+)", line (\d+).*\n(?: {4,}(\S.*))?', re.MULTILINE)
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(trainsweep.__file__).parent}/",
    "<",
)


def cuda_memory_summary() -> Readings:
    """PyTorch's own table of its memory, as a reading, if CUDA has started."""
    with contextlib.suppress(RuntimeError):
        if torch.cuda.is_initialized():
            return {"memory_summary": torch.cuda.memory_summary()}
    return {}


def explain(error: BaseException) -> Failure:
    text = "".join(traceback.format_exception(error, chain=False))
    message = _message(error)
    if isinstance(error, Unsupported | Diverged):
        return Failure("diverged" if isinstance(error, Diverged) else "skipped", message)
    if isinstance(error, RankFailed):
        return Failure("failed", message)
    if isinstance(error, InputError):
        return Failure("invalid", _located(message, text, show_code=False))
    kind = type(error).__name__
    whole = f"{kind}: {error}"
    # Triton's compiler prints its complaint, and the error holds only the command.
    for folder in re.findall(r"'-I([^']*include/python3[^']*)'.*non-zero exit status", whole):
        whole += "" if Path(folder, "Python.h").exists() else " Python.h: No such file"
    is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    if (is_memory or re.search(OUT_OF_MEMORY, whole)) and KERNEL_TOO_LARGE not in whole:
        asked = re.search(r"ried to allocate ([\d.]+ \w+)", whole)
        reason = f"Out of memory when it asked for {asked[1]}." if asked else "Out of memory."
        return Failure("out_of_memory", reason, cuda_memory_summary())
    if isinstance(error, SystemExit):
        message = f"the workload called sys.exit({error.code!r}). Remove that call."
    reason = _located(f"{kind}: {message}" if message else kind, text, show_code=True)
    if known := known_cause(whole):
        return Failure(known[0], f"{known[1]} {reason}")
    return Failure("failed", reason)


def _message(error: BaseException) -> str:
    message = str(error.msg if isinstance(error, SyntaxError) else error).strip()
    if "Original Traceback" in message:  # raised in a loader worker or a replica
        found = re.findall(rf"^[\w.]*{type(error).__name__}: ?(.*)", message, re.MULTILINE)
        message = found[-1] if found else message.splitlines()[-1]
    return " ".join(message.split("\n\n")[0].split())[:600]


def _located(message: str, traceback_text: str, *, show_code: bool) -> str:
    line = users_line(traceback_text, show_code=show_code)
    return f"{line}: {message}" if line else message


def is_users(file: str) -> bool:
    is_library = file.startswith(_NOT_THE_USERS) or "-packages/" in file
    return not is_library or is_installed_workload(file)


def users_line(traceback_text: str, *, show_code: bool) -> str | None:
    frames = [frame for frame in _FRAME.findall(traceback_text) if is_users(frame[0])]
    if not frames:
        return None
    file, line, code = frames[-1]
    shown = f" in `{code[:160]}`" if code and show_code else ""
    return f"{Path(file).name}:{line}{shown}"
