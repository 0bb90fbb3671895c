"""The highest rate of matrix multiplication that a short search over shapes finds."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_LARGEST = 8192
_LONG_ENOUGH_SECONDS = 0.008  # for one product, to stop doubling its side
# Each side against the square's. On large GPUs, oblong shapes are often the fastest.
_SHAPES = ((1, 1, 1), (1 / 4, 1 / 4, 13 / 8), (1 / 8, 5 / 4, 5 / 8), (1 / 2, 1 / 2, 1 / 2))


def usable_precisions(device: torch.device) -> list[str]:
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return (
        ["fp32", "fp16"] if is_old else [p for p in _DTYPES if p != "tf32" or device.type == "cuda"]
    )


def seconds_for(work: Callable[[], Any], device: torch.device) -> float:
    return start_timing(work, device)()


def start_timing(work: Callable[[], Any], device: torch.device) -> Callable[[], float]:
    """Start the work. The result waits for it, and gives the seconds that the device took."""
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        return lambda: seconds
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        start.record()
        work()
        end.record()

    def wait() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return wait


@dataclass
class Product:
    left: torch.Tensor
    right: torch.Tensor
    out: torch.Tensor

    @classmethod
    def of(cls, device: torch.device, precision: str, *sides: int) -> "Product":
        """Of random values, since a GPU multiplies zeros with less power, and so faster."""
        rows, columns, inner = sides
        shapes = (rows, inner), (columns, inner), (rows, columns)
        left, right, out = (
            torch.randn(own, device=device).to(_DTYPES[precision]) for own in shapes
        )
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        return cls(left, right.T, out)

    @property
    def flops(self) -> int:
        return 2 * self.left.numel() * self.out.shape[1]

    def start(self, times: int = 1) -> Callable[[], float]:
        """As `start_timing`, but the result gives FLOPs a second."""
        wait = start_timing(
            lambda: [torch.mm(self.left, self.right, out=self.out) for _ in range(times)],
            self.out.device,
        )
        return lambda: times * self.flops / wait()

    def times_in(self, seconds: float) -> int:
        self.start()()
        return math.ceil(seconds * self.start()() / self.flops)


def side_for(device: torch.device, precision: str) -> int:
    side = 256
    while (
        side < _LARGEST
        and Product.of(device, precision, side, side, side).times_in(_LONG_ENOUGH_SECONDS) > 1
    ):
        side *= 2
    return side


def best_rate(device: torch.device, precision: str, seconds: float) -> float:
    side, rates = side_for(device, precision), []
    for shape in _SHAPES:
        product = Product.of(device, precision, *(int(side * share) for share in shape))
        times, end = product.times_in(0.02), time.monotonic() + seconds / len(_SHAPES)
        rates.append(product.start(times)())
        while time.monotonic() < end:
            rates.append(product.start(times)())
    return max(rates)
