"""A stand-in for CIFAR-10: the same size, shape and cost, with classes that can be learned."""

import numpy as np

from trainsweep.data.images import SIDE, Images, Splits

_CLASSES = 10
_PATTERN_LEVELS = 32  # of 256; the rest is noise, so learning takes more than a step or two


def generate_cifar(train: int = 50_000, test: int = 10_000) -> Splits:
    """Generate the same images every time: a faint 4 × 4 pattern for each class, under noise."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, _PATTERN_LEVELS, (_CLASSES, 4, 4, 3), dtype=np.uint8)
    patterns = blocks.repeat(SIDE // 4, axis=1).repeat(SIDE // 4, axis=2)

    def split(count: int) -> Images:
        labels = rng.integers(0, _CLASSES, count)
        pixels = rng.integers(0, 256 - _PATTERN_LEVELS, (count, SIDE, SIDE, 3), dtype=np.uint8)
        pixels += patterns[labels]
        return Images(pixels, labels, "generated")

    return Splits(split(train), split(test))
