"""The yardstick: the tutorial's training in plain PyTorch, timed over whole epochs.

It shares no code with trainsweep, so the suite's figures can be checked against it on the same
machine. Each call prints one JSON line. The `tuned` cases need CUDA.
"""

import argparse
import json
import os
import statistics
import time
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

Epoch = Callable[[], int]  # trains once over the data and returns the samples seen


class Images(Dataset[tuple[torch.Tensor, int]]):
    """Random pixels at the per-sample cost of torchvision's CIFAR10: array, PIL, transform."""

    def __init__(self, size: int) -> None:
        rng = np.random.default_rng(0)
        self.pixels = rng.integers(0, 256, (size, 32, 32, 3), dtype=np.uint8)
        self.labels = rng.integers(0, 10, size).tolist()
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize((0.5,) * 3, (0.5,) * 3)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU(),
        nn.Flatten(), nn.Linear(32 * 32 * 32, 256), nn.ReLU(), nn.Linear(256, 10),
    )  # fmt: skip


def through_loader(
    images: Images, batch_size: int, workers: int, pin: bool, parts: int = 1
) -> Epoch:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    loader = DataLoader(images, batch_size, shuffle=True, num_workers=workers, pin_memory=pin)

    def epoch() -> int:
        for number, (x, y) in enumerate(loader, start=1):
            x, y = x.to(device, non_blocking=pin), y.to(device, non_blocking=pin)
            loss = cross_entropy(model(x), y)
            (loss / parts if parts > 1 else loss).backward()
            if number % parts == 0 or number == len(loader):
                optimizer.step()
                optimizer.zero_grad()
        return len(images)

    return epoch


def in_memory(images: Images, fused: bool, channels_last: bool, bf16: bool = False) -> Epoch:
    """The tuned path on a CPU: bytes in one tensor, normalised a batch at a time."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    pixels = torch.from_numpy(images.pixels).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    labels, model = torch.tensor(images.labels), network().to(memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=fused)

    def epoch() -> int:
        for index in torch.randperm(len(labels)).split(64):
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = cross_entropy(model(pixels[index].div(127.5).sub_(1)), labels[index])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return len(labels)

    return epoch


def tuned(images: Images, batch_size: int, bf16: bool, compiled: bool) -> Epoch:
    """Data on the GPU, one captured step replayed, and a host that sleeps while it waits."""
    layout = torch.channels_last if bf16 else torch.contiguous_format
    torch.backends.cudnn.benchmark = bf16
    x = torch.from_numpy(images.pixels).cuda().permute(0, 3, 1, 2) / 127.5 - 1
    x, y = x.contiguous(memory_format=layout), torch.tensor(images.labels, device="cuda")
    model = network().cuda().to(memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=True)
    forward = torch.compile(model) if compiled else model
    index = torch.arange(batch_size, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss = cross_entropy(forward(x[index]), y[index])
        loss.backward()
        optimizer.step()

    # Capture needs warm-up steps on a side stream. They train; a timing can ignore that.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()

    # A graph holds only addresses: `step` keeps the data, the model and the optimizer alive.
    def epoch(_alive: object = step) -> int:
        order = torch.randperm(len(y), device="cuda")[: len(y) // batch_size * batch_size]
        marks: deque[torch.cuda.Event] = deque()
        for number, batch in enumerate(order.view(-1, batch_size)):
            index.copy_(batch)
            graph.replay()
            if number % 16 == 15:
                # Sleep on the previous mark, so that 16 steps are always queued.
                marks.append(torch.cuda.Event(blocking=True))
                marks[-1].record()
                if len(marks) > 1:
                    marks.popleft().synchronize()
        return len(order)

    return epoch


CASES: dict[str, Callable[[Images], Epoch]] = {
    "tutorial": lambda images: through_loader(images, 64, workers=4, pin=False),
    "no-workers": lambda images: through_loader(images, 64, workers=0, pin=False),
    "many-workers": lambda images: through_loader(images, 512, workers=14, pin=True),
    "two-workers": lambda images: through_loader(images, 64, workers=2, pin=False),
    "large-batch": lambda images: through_loader(images, 256, workers=0, pin=False),
    "accumulation": lambda images: through_loader(images, 64, workers=0, pin=False, parts=4),
    "in-memory": lambda images: in_memory(images, fused=False, channels_last=False),
    "in-memory-fused": lambda images: in_memory(images, fused=True, channels_last=False),
    "in-memory-tuned": lambda images: in_memory(images, fused=True, channels_last=True),
    "in-memory-bf16": lambda images: in_memory(images, fused=True, channels_last=True, bf16=True),
    "tuned": lambda images: tuned(images, 64, bf16=False, compiled=False),
    "tuned-bf16": lambda images: tuned(images, 64, bf16=True, compiled=False),
    "tuned-compiled": lambda images: tuned(images, 64, bf16=True, compiled=True),
}


def timed(epoch: Epoch) -> tuple[float, float]:
    """Samples per second, and CPU cores in use (loader workers included)."""
    began, cpu_began = time.perf_counter(), sum(os.times()[:4])
    samples = epoch()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return samples / seconds, (sum(os.times()[:4]) - cpu_began) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--samples", type=int, default=50_000, help="size of the data set")
    parser.add_argument("--epochs", type=int, default=3, help="timed, after one to warm up")
    args = parser.parse_args()
    epoch = CASES[args.case](Images(args.samples))
    timed(epoch)
    rates, cores = zip(*(timed(epoch) for _ in range(args.epochs)), strict=True)
    rate, cpu_cores = round(statistics.median(rates)), round(statistics.median(cores), 2)
    print(json.dumps({"case": args.case, "samples_per_second": rate, "cpu_cores": cpu_cores}))


if __name__ == "__main__":
    main()
