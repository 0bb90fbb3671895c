"""What is trained: model, data, loss and optimizer."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from trainsweep.errors import InputError, UnknownField, choices_hint
from trainsweep.plan.axes import checked, number, one_of, whole_number
from trainsweep.plan.settings import AXES, Settings
from trainsweep.runtime.datasets import is_stream, length

_FUNCTIONS = {
    "loss": "lambda model, batch: cross_entropy(model(batch[0]), batch[1])",
    "optimizer": "partial(torch.optim.Adam, lr=1e-3)",
    "collate": "lambda samples: ...",
    "batch_transform": "lambda batch: ...",
    "score": "lambda model, batches: ...",
    "scheduler": "lambda optimizer: StepLR(optimizer, 10)",
    "batch_sampler": "lambda batch_size: BatchSampler(sampler, batch_size, drop_last=False)",
    "worker_init_fn": "lambda worker_id: ...",
    "loss_weight": "lambda batch: (batch[1] != -100).sum()",
}


class _Default(str):
    """A default value, which can be told from the same value given on purpose."""


_EACH_UPDATE: Any = _Default("update")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One training, apart from its settings. `docs/workloads.md` describes each field."""

    model: nn.Module
    dataset: Any
    loss: Callable[[Any, Any], Tensor]
    optimizer: Callable[..., Optimizer]
    baseline: Settings = field(default_factory=Settings)
    collate: Callable[[list[Any]], Any] | None = None
    shuffle: bool = True
    drop_last: bool = False
    sampler: Iterable[Any] | None = None
    batch_sampler: Callable[[int], Iterable[Iterable[Any]]] | None = None
    worker_init_fn: Callable[[int], None] | None = None
    loss_weight: Callable[[Any], float | Tensor] | None = None
    steps_per_epoch: int | None = None
    raw_dataset: Any = None
    batch_transform: Callable[[Any], Any] | None = None
    validation: Any = None
    score: Callable[[Any, Iterable[Any]], float | Tensor] | None = None
    higher_is_better: bool = True
    scheduler: Callable[[Optimizer], Any] | None = None
    scheduler_interval: Literal["update", "epoch", "score"] = _EACH_UPDATE
    clip_grad_norm: float | None = None
    clip_grad_value: float | None = None
    tokens_per_sample: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"model is {_kind(self.model)}. Give an nn.Module, as in MyNet().")
        if not isinstance(self.baseline, Settings):
            raise InputError(f"baseline is {_kind(self.baseline)}. Give Settings(batch_size=...).")
        for name, example in _FUNCTIONS.items():
            value = getattr(self, name)
            if (value is not None or name in ("loss", "optimizer")) and not callable(value):
                raise InputError(f"{name} is {_kind(value)}. Give a function, such as {example}.")
        if type(self.loss).__module__ == "torch.nn.modules.loss":
            raise InputError(f"loss is called with (model, batch). Write {_FUNCTIONS['loss']}.")
        for name in ("dataset", "raw_dataset", "validation"):
            if getattr(self, name) is not None or name == "dataset":
                _check_dataset(name, getattr(self, name))
        for name, read in (
            ("steps_per_epoch", whole_number(1)),
            ("tokens_per_sample", whole_number(1)),
            ("scheduler_interval", one_of("update", "epoch", "score")),
            ("clip_grad_norm", number(above=0)),
            ("clip_grad_value", number(above=0)),
        ):
            if not isinstance(getattr(self, name), _Default | None):
                object.__setattr__(self, name, checked(read, getattr(self, name), name))
        self._check_pairs()
        self._check_samplers()

    @property
    def has_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def names_interval(self) -> bool:
        """Whether `scheduler_interval` was given."""
        return not isinstance(self.scheduler_interval, _Default)

    def _check_samplers(self) -> None:
        if self.has_sampler and is_stream(self.dataset):
            raise InputError("An IterableDataset sets its own order. Leave the sampler out.")
        if self.batch_sampler is not None and (self.sampler is not None or self.drop_last):
            raise InputError(
                "batch_sampler decides the batches alone. Give sampler and drop_last to the batch"
                " sampler that it returns."
            )
        iterable = hasattr(type(self.sampler), "__iter__")
        if self.sampler is not None and (not iterable or isinstance(self.sampler, Iterator)):
            raise InputError(
                f"sampler is {_kind(self.sampler)}. Give a Sampler or a list of indices, which each"
                " epoch can read anew."
            )

    def _check_pairs(self) -> None:
        for first, second in (("raw_dataset", "batch_transform"), ("validation", "score")):
            if (getattr(self, first) is None) != (getattr(self, second) is None):
                raise InputError(f"{first} and {second} work only together. Give both or neither.")
        if self.raw_dataset is not None and length(self.raw_dataset) != length(self.dataset):
            raise InputError(
                f"raw_dataset has {length(self.raw_dataset)} samples and dataset has"
                f" {length(self.dataset)}. They must be the same data."
            )
        if self.scheduler_interval == "score" and self.score is None:
            raise InputError('scheduler_interval="score" needs validation and score.')
        if self.steps_per_epoch is not None and not (is_stream(self.dataset) or self.has_sampler):
            raise InputError(
                "steps_per_epoch is for an IterableDataset or a sampler. To shorten this data set's"
                " epochs, wrap it in torch.utils.data.Subset."
            )


def _naming_unknown_fields(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def checked_init(self: Workload, *args: Any, **given: Any) -> None:
        known = [entry.name for entry in fields(Workload)]
        for name in given:
            if name not in known:
                setting = f"It is a setting: give baseline=Settings({name}=...)."
                hint = setting if name in AXES else choices_hint(name, known)
                raise UnknownField(f"Workload has no field `{name}`. {hint}")
        init(self, *args, **given)

    return checked_init


Workload.__init__ = _naming_unknown_fields(Workload.__init__)  # type: ignore[method-assign]


def _check_dataset(name: str, dataset: Any) -> None:
    indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if not is_stream(dataset) and not (indexed and isinstance(dataset, Sized)):
        raise InputError(
            f"{name} is {_kind(dataset)}. Give a data set with __getitem__ and __len__, or an"
            " IterableDataset. trainsweep builds the DataLoader itself."
        )
    if length(dataset) == 0:
        raise InputError(f"{name} is empty. Check its path and filters: it needs a sample or more.")


def _kind(value: object) -> str:
    return "a class" if isinstance(value, type) else f"of type {type(value).__name__}"
