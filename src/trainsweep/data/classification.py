"""A loss and a score for images. Kept because copies of release 0.1.0's workloads import them."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn


def cross_entropy(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def accuracy(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> float:
    counts = [
        ((model(images).argmax(1) == labels).sum(), len(labels)) for images, labels in batches
    ]
    return int(sum(right for right, _ in counts)) / sum(total for _, total in counts)
