"""Matmul rates that others have measured and published, by the name that the driver gives a GPU."""

import re
from typing import NamedTuple

_BOOK = "github.com/stas00/ml-engineering, compute/accelerator"
_USERS = "github.com/zzc0721/torch-performance-test-data, database.md"


class Published(NamedTuple):
    tera_flops: float
    precision: str
    source: str


_BY_NAME = {  # where a source has several, the lowest
    "B200": Published(1696, "bf16", _USERS),
    "H200": Published(790, "bf16", _USERS),
    "H100 80GB HBM3": Published(784, "bf16", _USERS),
    "A100-SXM4-[48]0GB": Published(271, "bf16", _BOOK),
    "A100(-PCIE-40GB| 80GB PCIe)": Published(253, "bf16", _BOOK),
    "L40S": Published(269, "bf16", _USERS),
    "GeForce RTX 5090": Published(236, "bf16", _USERS),
    "GeForce RTX 4090": Published(161, "bf16", _USERS),
    "RTX A6000": Published(123, "bf16", _USERS),
    "GeForce RTX 3090": Published(76, "bf16", _USERS),
    "T4": Published(42, "fp16", _USERS),
}


def published_for(name: str) -> Published | None:
    """Only for that very model: not for its laptop version, or a MIG instance of it."""
    found = (
        own for model, own in _BY_NAME.items() if re.fullmatch(f"(NVIDIA |Tesla )?{model}", name)
    )
    return next(found, None)
