"""From an exception to a status and a sentence, with the user's line in place of our stack."""

import contextlib
import re
import sysconfig
import traceback
from pathlib import Path

import torch

import trainsweep
from trainsweep.errors import Diverged, InputError, RankFailed, Unsupported
from trainsweep.process.jobs import Failure
from trainsweep.result.readings import Readings

_FRAME = re.compile(r'^ *File "([^"]+)", line (\d+).*\n(?: {4,}(\S.*))?', re.MULTILINE)
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(trainsweep.__file__).parent}/",
    "<",
)
_OUT_OF_MEMORY = (
    r"out of memory|DefaultCPUAllocator: can't allocate|_ALLOC(ATION|ATOR)?_FAIL|_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|Failed to CUDA (host )?c?alloc"
)
_KERNEL_TOO_LARGE = r"out of resource: "  # Triton's words, which Inductor raises as out of memory

# What the message holds, the status, and the remedy.
_KNOWN = (
    (
        _KERNEL_TOO_LARGE,
        "skipped",
        "A Triton kernel needs more on-chip memory or threads than this card has. Turn compile"
        " off, or give the kernel smaller blocks.",
    ),
    (
        r"Python\.h\W+(No such file|file not found)",
        "skipped",
        "compile needs Python's headers, and Python.h is missing. Install them (apt install"
        f" python{sysconfig.get_python_version()}-dev, or dnf install python3-devel).",
    ),
    (
        r"Too many open files|received 0 items of ancdata",  # may name shared memory too
        "failed",
        "The limit on open files was reached. Raise it (ulimit -n), or lower num_workers or"
        " prefetch_factor.",
    ),
    (
        r"[Bb]us error|shared memory ?(\(shm\)|object|file)|(write to|resize) file </torch_",
        "failed",
        "Shared memory ran out. Enlarge /dev/shm (docker run --shm-size=8g), or lower"
        " num_workers or prefetch_factor.",
    ),
    (
        r"DataLoader worker .*(exited unexpectedly|killed by signal)",
        "failed",
        "A loader worker died. Run with num_workers = 0 to see its error; if it was killed, look"
        " at free memory and the size of /dev/shm.",
    ),
    (
        r"view size is not compatible with input tensor's size and stride",
        "skipped",
        "With channels_last, .view() cannot flatten an activation. Use torch.flatten or .reshape.",
    ),
    (
        r"Expected more than 1 value per channel",
        "skipped",
        "BatchNorm cannot train on a batch of one sample. Choose a batch_size that leaves no such"
        " batch or replica, or give the workload drop_last=True.",
    ),
    (
        r"InvalidCxxCompiler|TritonMissing|GPUTooOldForTriton|Failed to find C compiler",
        "skipped",
        "compile needs a C++ compiler and, on a GPU, Triton.",
    ),
    (
        r"Expected to have finished reduction in the prior iteration",
        "skipped",
        "ddp needs a gradient for every trained parameter. Freeze those that the loss leaves out.",
    ),
    (
        r"[Ss]parse (gradient|tensor|layout)|'Sparse(CPU|CUDA)' backend|SparseTensorImpl",
        "skipped",
        "This case cannot use sparse tensors. For sparse gradients, build the embeddings with"
        " sparse=False.",
    ),
    (
        r"FailOnRecompileLimitHit",
        "skipped",
        "compile met too many variants of the step, and would have run the rest uncompiled.",
    ),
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
    if (is_memory or re.search(_OUT_OF_MEMORY, whole)) and _KERNEL_TOO_LARGE not in whole:
        asked = re.search(r"ried to allocate ([\d.]+ \w+)", whole)
        reason = f"Out of memory when it asked for {asked[1]}." if asked else "Out of memory."
        return Failure("out_of_memory", reason, cuda_memory_summary())
    if isinstance(error, SystemExit):
        message = f"the workload called sys.exit({error.code!r}). Remove that call."
    reason = _located(f"{kind}: {message}" if message else kind, text, show_code=True)
    for pattern, status, remedy in _KNOWN:
        if re.search(pattern, whole):
            return Failure(status, f"{remedy} {reason}")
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
    return not file.startswith(_NOT_THE_USERS) and "-packages/" not in file


def users_line(traceback_text: str, *, show_code: bool) -> str | None:
    frames = [frame for frame in _FRAME.findall(traceback_text) if is_users(frame[0])]
    if not frames:
        return None
    file, line, code = frames[-1]
    shown = f" in `{code[:160]}`" if code and show_code else ""
    return f"{Path(file).name}:{line}{shown}"
