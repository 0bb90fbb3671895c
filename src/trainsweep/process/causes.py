"""Errors that are known by their text, each with its status and its remedy."""

import re
import sysconfig

OUT_OF_MEMORY = (
    r"out of memory|DefaultCPUAllocator: can't allocate|_ALLOC(ATION|ATOR)?_FAIL|_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|Failed to CUDA (host )?c?alloc"
)
KERNEL_TOO_LARGE = r"out of resource: "  # Triton's words, which Inductor raises as out of memory

# What the message holds, the status, and the remedy.
_KNOWN = (
    (
        KERNEL_TOO_LARGE,
        "skipped",
        "A Triton kernel needs more on-chip memory or threads than this GPU has. Turn compile"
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
        " batch or replica, or set drop_last=True.",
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


def known_cause(text: str) -> tuple[str, str] | None:
    return next(((status, cure) for form, status, cure in _KNOWN if re.search(form, text)), None)
