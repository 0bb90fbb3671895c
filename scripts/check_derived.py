"""Check derived batch transforms against the same training batched by hand. Run on an idle machine.

    python scripts/check_derived.py DATA

DATA holds CIFAR-10 as train/ and test/, each with a folder for each class. The two sides take turns
epoch by epoch, so a slow spell hits both. The ratio is the median over those pairs. Accuracy is
the mean of the last three epochs, since one epoch's moves by a point or so. Exits 1 on a miss.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision import transforms
from torchvision.datasets import ImageFolder

from trainsweep import Settings, Trainer, Workload

MEAN, STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)
SIDE, PADDING, BATCH = 32, 4, 128
LEAST_RATIO, MOST_POINTS = 0.9, 2.0
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Side = tuple[nn.Module, Callable[[], Iterator[Tensor]]]
"""A model, and a function that trains it for an epoch and yields each step's loss."""


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 6), (6, 16)):
        layers += [nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 10))


def derived(folder: Path, seed: int) -> Side:
    steps = [
        transforms.RandomCrop(SIDE, padding=PADDING),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    workload = Workload(
        model=network(seed),
        dataset=ImageFolder(folder, transforms.Compose(steps)),
        loss=lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
        optimizer=partial(torch.optim.Adam, lr=1e-3),
    )
    settings = Settings(
        batch_size=BATCH,
        data_on="device",
        transform_on="device",
        channels_last=True,
        fused_optimizer=True,
    )
    trainer = Trainer(workload, settings, device=DEVICE, seed=seed)
    return trainer.model, lambda: map(trainer.step, trainer.batches())


def read_bytes(folder: Path) -> tuple[Tensor, Tensor]:
    """All the images, shaped (count, height, width, 3), and their labels."""
    files = ImageFolder(folder, transforms.PILToTensor())
    pixels = torch.stack([files[index][0].movedim(0, -1) for index in range(len(files))])
    return pixels.to(DEVICE), torch.tensor(files.targets, device=DEVICE)


def normalizer() -> Callable[[Tensor], Tensor]:
    shift, scale = (255 * torch.tensor(values, device=DEVICE) for values in (MEAN, STD))
    return lambda pixels: pixels.float().sub_(shift).div_(scale).movedim(-1, 1)


def by_hand(folder: Path, seed: int) -> Side:
    """Pads the whole set once, and looks each crop up in a view of all possible ones."""
    pixels, labels = read_bytes(folder)
    padded = nn.functional.pad(pixels, [0, 0] + [PADDING] * 4)
    windows = padded.unfold(1, SIDE, 1).unfold(2, SIDE, 1).movedim(3, -1)
    normalize = normalizer()
    model = network(seed).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)

    def epoch() -> Iterator[Tensor]:
        for chosen in torch.randperm(len(labels), device=DEVICE).split(BATCH):
            down, across = torch.randint(2 * PADDING + 1, (2, len(chosen)), device=DEVICE)
            crops = windows[chosen, down, across]
            mirrored = torch.rand(len(chosen), device=DEVICE).view(-1, 1, 1, 1) < 0.5
            inputs = normalize(torch.where(mirrored, crops.flip(2), crops))
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), labels[chosen])
            loss.backward()
            optimizer.step()
            yield loss.detach()

    return model, epoch


@torch.no_grad()
def accuracy_percent(model: nn.Module, inputs: Tensor, labels: Tensor) -> float:
    guesses = torch.cat([model(part).argmax(1) for part in inputs.split(500)])
    return 100 * float((guesses == labels).float().mean())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=30, help="at most")
    parser.add_argument("--seconds", type=float, default=165, help="start no epoch to end later")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    train = args.data / "train"
    samples = len(ImageFolder(train))
    pixels, labels = read_bytes(args.data / "test")
    inputs = normalizer()(pixels)
    sides = {"derived": derived(train, args.seed), "by hand": by_hand(train, args.seed)}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    scores: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(args.epochs):
        for name in sorted(sides, reverse=bool(number % 2)):
            model, epoch = sides[name]
            began = time.perf_counter()
            for loss in epoch():
                loss.item()  # as a script that reports its loss does
            rates[name].append(samples / (time.perf_counter() - began))
            scores[name].append(accuracy_percent(model, inputs, labels))
        both = (f"{n} {rates[n][-1]:,.0f} samples/s, {scores[n][-1]:.1f}%" for n in sides)
        print(f"epoch {number + 1}: {'; '.join(both)}", flush=True)
        if time.monotonic() + sum(samples / rates[name][-1] for name in sides) > deadline:
            break
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    ours, theirs = (mean(values[-3:]) for values in scores.values())
    print(
        f"rate: {median(ratios):.3f} of by hand ({min(ratios):.2f} to {max(ratios):.2f});"
        f" the target is {LEAST_RATIO}"
    )
    print(f"accuracy: {ours:.1f}% against {theirs:.1f}%; the target is within {MOST_POINTS} points")
    return int(median(ratios) < LEAST_RATIO or abs(ours - theirs) > MOST_POINTS)


if __name__ == "__main__":
    sys.exit(main())
