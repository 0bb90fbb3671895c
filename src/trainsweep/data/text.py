"""Text as bytes, in windows for a language model: the user's file, or generated prose."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainsweep.data.containers import read_bytes
from trainsweep.errors import InputError


@dataclass(frozen=True)
class Text:
    content: bytes
    kind: str

    def fingerprint(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:16]


class Windows(Dataset[Tensor]):
    """Each sample is `context` bytes and the one after. In a short text the windows overlap."""

    def __init__(self, text: Text, context: int, min_windows: int = 4096) -> None:
        self.source = text
        tokens = torch.frombuffer(bytearray(text.content), dtype=torch.uint8)
        stride = min(max((len(tokens) - context) // min_windows, 1), context)
        self._windows = tokens.unfold(0, context + 1, stride)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Tensor:
        return self._windows[index].clone()


def load_text(path: str | Path | None, context: int) -> tuple[Windows, Windows]:
    """Return a training set, and a validation set of the text's last tenth (at most 100 KB)."""
    content, kind = (_generate(), "generated") if path is None else (read_bytes(Path(path)), "text")
    held_out = max(min(len(content) // 10, 100_000), context + 1)
    if len(content) < held_out + context + 1:
        raise InputError(
            f"{path}: it has {len(content):,} bytes, and a context of {context} needs at least"
            f" {2 * (context + 1):,}. Give a longer text, or lower args.context."
        )
    return (
        Windows(Text(content[:-held_out], kind), context),
        Windows(Text(content[-held_out:], kind), context, min_windows=1),
    )


def _generate() -> bytes:
    """About 5 MB of made-up words, with the frequencies that Zipf's law gives real ones."""
    rng = np.random.default_rng(0)
    words = [bytes(rng.integers(97, 123, rng.integers(2, 9), dtype=np.uint8)) for _ in range(2000)]
    weights = 1 / np.arange(1, len(words) + 1)
    return b" ".join(words[i] for i in rng.choice(len(words), 850_000, p=weights / weights.sum()))
