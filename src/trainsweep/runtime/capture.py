"""The calls into CUDA that graph capture needs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Run the block on the side stream, as the steps before a capture must."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)

    def waits_forbidden(self) -> contextlib.AbstractContextManager[None]:
        """Makes `.item()` and the like raise. Inside a capture they would spoil the process."""
        return sync_mode("error")

    def record(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Capture `work` without running it. Returns its graph, and the tensors that it fills."""
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                result = work()
        except Exception:
            # The GPU's generator refuses to draw until some capture has ended well.
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._pool = torch.cuda.graph_pool_handle()
                with self._capturing(torch.cuda.CUDAGraph()):
                    pass
            raise
        return graph, result

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        with (
            # Where a capture fails, torch.cuda.graph does not leave its stream.
            torch.cuda.stream(torch.cuda.current_stream()),
            # In the default mode, the loader's pinning thread could break the capture.
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            yield


@contextlib.contextmanager
def sync_mode(mode: str) -> Iterator[None]:
    """Set what happens when the block waits for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def idle_pool_bytes(gpu: int) -> int:
    """The memory that graphs keep for their replays, which PyTorch does not count as allocated."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == gpu and any(segment["segment_pool_id"])
    )
