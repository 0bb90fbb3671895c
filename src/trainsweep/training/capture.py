"""The calls into CUDA that graph capture needs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Steps before a capture must run on a side stream."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)

    @contextlib.contextmanager
    def waits_forbidden(self) -> Iterator[None]:
        """Makes `.item()` and the like raise. Inside a capture they would spoil the process."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Capture `work` without running it. Returns its replay, and the tensor that it fills."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, the loader's pinning thread could break the capture.
        with torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        ):
            result = work()
        return graph.replay, result
