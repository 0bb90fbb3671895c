"""A small causal language model on bytes. Matrix products are the limit, so precision matters."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from trainsweep import Settings, Workload
from trainsweep.inputs import load_text, positive_int

HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.to_heads(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class LanguageModel(nn.Module):
    def __init__(self, layers: int, heads: int, context: int) -> None:
        super().__init__()
        width = heads * HEAD_WIDTH
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        return self.head(self.blocks(x))  # type: ignore[no-any-return]


def next_byte_loss(model: nn.Module, batch: Tensor) -> Tensor:
    tokens = batch.long()
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def validation_loss(model: nn.Module, batches: Iterable[Tensor]) -> float:
    sums = [(next_byte_loss(model, batch) * len(batch), len(batch)) for batch in batches]
    return float(sum(loss for loss, _ in sums)) / sum(count for _, count in sums)


def workload(
    device: torch.device,
    data: Path | None = None,
    layers: int = 6,
    heads: int = 6,
    context: int = 256,
) -> Workload:
    sizes = {"layers": layers, "heads": heads, "context": context}
    sizes = {name: positive_int(size, f"args.{name}") for name, size in sizes.items()}
    train, validation = load_text(data, sizes["context"])
    return Workload(
        model=LanguageModel(**sizes),
        dataset=train,
        loss=next_byte_loss,
        optimizer=partial(torch.optim.AdamW, lr=6e-4),
        clip_grad_norm=1.0,
        validation=validation,
        score=validation_loss,
        higher_is_better=False,
        tokens_per_sample=sizes["context"],
        # 64 sequences would take a CPU several seconds for each step.
        baseline=Settings(batch_size=64 if device.type == "cuda" else 4),
    )
