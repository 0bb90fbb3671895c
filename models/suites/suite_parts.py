"""The networks and data of both suites. A change here changes every score: see docs/hardware.md."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms

from trainsweep import Settings, Workload
from trainsweep.inputs import load_image_folder

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4)
ADAMW = partial(torch.optim.AdamW, lr=1e-4)
_HEAD_WIDTH = 64
_Optimizer = Callable[..., torch.optim.Optimizer]


class Layer(nn.Module):
    def __init__(self, width: int, *, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x: Tensor) -> Any:
        heads = self.before(x).unflatten(2, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(*heads.unbind(), is_causal=self.is_causal)  # type: ignore[misc]
        x = x + self.after(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Stack(nn.Module):
    def __init__(self, layers: int, width: int, length: int, *, is_causal: bool) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        each = (Layer(width, is_causal=is_causal) for _ in range(layers))
        self.layers = nn.Sequential(*each, nn.LayerNorm(width))

    def forward(self, x: Tensor) -> Any:
        return self.layers(x + self.positions)


class VisionTransformer(nn.Module):
    def __init__(self, layers: int, width: int, side: int, patch: int) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, width, patch, patch), nn.Linear(width, 1000)
        self.stack = Stack(layers, width, (side // patch) ** 2, is_causal=False)

    def forward(self, images: Tensor) -> Any:
        return self.head(self.stack(self.patches(images).flatten(2).transpose(1, 2)).mean(1))


class Decoder(nn.Module):
    def __init__(self, layers: int, width: int, length: int, words: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.stack = Stack(layers, width, length, is_causal=True)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Any:
        return self.stack(self.words(tokens)) @ self.words.weight.T


class Scaled(Dataset[tuple[Tensor, Tensor]]):
    """Scales each image by itself, as a transform does."""

    def __init__(self, raw: TensorDataset) -> None:
        self.raw = raw

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return scaled(self.raw[index])


def scaled(batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return batch[0].div(127.5).sub_(1), batch[1]


def image_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return cross_entropy(model(batch[0]), batch[1])


def next_token_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return cross_entropy(model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())


def on_pixels(
    model: nn.Module, side: int, count: int, optimizer: _Optimizer, baseline: Settings
) -> Workload:
    """Random images in memory."""
    draw = torch.Generator().manual_seed(0)
    words = torch.randint(-(2**63), 2**63 - 1, (count, 3, side, side // 8), generator=draw)
    raw = TensorDataset(words.view(torch.uint8), torch.arange(count) % 10)
    return Workload(
        model=model,
        dataset=Scaled(raw),
        raw_dataset=raw,
        batch_transform=scaled,
        loss=image_loss,
        optimizer=optimizer,
        baseline=baseline,
    )


def on_files(model: nn.Module, side: int, baseline: Settings) -> Workload:
    """Generated JPEG files of ImageNet's size, each cropped and flipped at random."""
    steps = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    photos = load_image_folder(None, transform, transform, side=side)
    return Workload(
        model=model,
        dataset=photos.dataset,
        raw_dataset=photos.raw_dataset,
        collate=photos.collate,
        batch_transform=scaled,
        loss=image_loss,
        optimizer=SGD,
        baseline=baseline,
    )


def on_tokens(model: Decoder, baseline: Settings) -> Workload:
    """Random tokens."""
    length, draw = len(model.stack.positions), torch.Generator().manual_seed(0)
    tokens = torch.randint(model.words.num_embeddings, (4096, length + 1), generator=draw)
    return Workload(
        model=model,
        dataset=TensorDataset(tokens),
        loss=next_token_loss,
        optimizer=ADAMW,
        clip_grad_norm=1.0,
        tokens_per_sample=length,
        baseline=baseline,
    )


def lenet() -> nn.Module:
    """So small that starting its operators takes longer than they do."""
    first = nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    head = nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    return nn.Sequential(*first, *second, *head)
