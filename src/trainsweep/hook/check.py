"""The hook's part in checking a case against its baseline.

The script trains through its own loader, so that every run gets the same batches and their updates
can be compared. Beside that, the two sides' ways of feeding it read the same samples.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from trainsweep.errors import Unsupported
from trainsweep.hook import facts
from trainsweep.hook.feeding import FEED_SETTINGS, JOBS, WORKER_SETTINGS, Opener, set_workers
from trainsweep.hook.link import MOST_SKIPS, MOVED_FILE
from trainsweep.hook.loaders import LoaderPass, LoaderRecord, first_tensor
from trainsweep.hook.observer import Model, Observer
from trainsweep.hook.resident import make_feed, sampler_copy
from trainsweep.hook.trials import TrialCallback
from trainsweep.runtime.batches import digest, leaves
from trainsweep.runtime.checks import reads
from trainsweep.runtime.checks.dropout import without_dropout_calls, zero_dropout_rates
from trainsweep.runtime.checks.finding import CannotTell, Differs
from trainsweep.runtime.randomness import drawn_from, generator_states, generators_kept

UPDATES = 3
_KEPT_VALUES = 16_384  # of each weight
_STREAM_SECONDS = 4.0
_CPU = torch.device("cpu")


class CheckCallback(TrialCallback):
    compares_steps = True

    def __init__(self, observer: Observer) -> None:
        of_data = (*WORKER_SETTINGS, *FEED_SETTINGS)
        settings, self._options = observer.config.settings, observer.config.options
        super().__init__(observer, {k: v for k, v in settings.items() if k not in of_data})
        self._sides: list[dict[str, Any]] = self._options.get("feeds", [])
        """The case's settings of the data and the baseline's, if those are to be compared."""
        self._readers: dict[LoaderRecord, _Reader] = {}
        self._started: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._inputs: list[str] = []
        self._draws = False
        self._skipped: list[int] = []
        """The backward passes whose update a GradScaler skipped."""
        without_dropout_calls().__enter__()

    def before_pass(self, current: LoaderPass) -> Opener | None:
        opener = super().before_pass(current)
        if self._sides and self.observer.feeding is None and torch.is_grad_enabled():
            self._readers[current.record] = _Reader(current.loader, self._sides, self.observer)
        return opener

    def found_model(self, model: Model, module: Any) -> None:
        zero_dropout_rates(module)
        known, generator = {id(weight) for weight, _ in self._started}, torch.Generator()
        for weight in module.parameters():
            if (
                weight.requires_grad
                and id(weight) not in known
                and not torch.nn.parameter.is_lazy(weight)
            ):
                if error := self._options.get("error"):
                    noise = torch.randn(weight.shape, generator=generator).to(weight)
                    weight.data.add_(weight.data * noise, alpha=error)
                self._started.append((weight, _some_of(weight)))
        super().found_model(model, module)
        run = model.call or type(module)._wrapped_call_impl

        def call(own: Any, /, *arguments: Any, **options: Any) -> Any:
            if self.observer.captured is not None:  # nothing can be read from the GPU
                return run(own, *arguments, **options)
            if not self._inputs and torch.is_grad_enabled():
                self._inputs.append(digest(first_tensor((arguments, options))))
            before = _generators()
            result = run(own, *arguments, **options)
            self._draws |= _generators() != before
            return result

        model.call = call

    def after_skip(self) -> None:
        super().after_skip()
        self._skipped.append(self.observer.backwards)

    def after_step(self) -> None:
        super().after_step()
        seen = self.observer  # a second optimizer may still be skipped, with its weights unmoved
        if seen.steps >= UPDATES + (MOST_SKIPS if seen.skips else 0):
            self.finish()

    def answer(self) -> dict[str, Any]:
        moved = [_some_of(weight) - start for weight, start in self._started]
        if facts.world_size() == 1 or torch.distributed.get_rank() == 0:
            np.save(self.link.folder / MOVED_FILE, torch.cat([torch.zeros(0), *moved]).numpy())
        start = digest([*self._inputs, *(start for _, start in self._started)])
        found = {
            "losses": facts.step_losses(self.observer),
            "start": start,
            "draws": self._draws,
            "skipped": self._skipped,
        }
        feeding, inside = self.observer.feeding, self.observer.inside
        if not self._sides:
            return found
        self.observer.inside = True
        try:
            if feeding is None or feeding.record not in self._readers:
                raise CannotTell("its training loader was not known in time")
            self._readers[feeding.record].compare()
        except (Differs, CannotTell, Unsupported) as finding:
            return {**found, "differs" if isinstance(finding, Differs) else "doubt": str(finding)}
        finally:
            self.observer.inside = inside
        return found


def _some_of(weight: torch.Tensor) -> torch.Tensor:
    flat = weight.detach().reshape(-1)
    return flat[:: -(-len(flat) // _KEPT_VALUES) or 1].to("cpu", torch.float32, copy=True)


def _generators() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
    return torch.get_rng_state().tolist(), on_gpu


class _Reader:
    """Reads a loader's samples in each side's way.

    A side with workers reads at once. Once this process has read a sample, workers would inherit
    the files that it opened for that. The other sides read last, when they can disturb nothing.
    """

    def __init__(self, loader: Any, sides: list[dict[str, Any]], observer: Observer) -> None:
        self._loader, self._sides, self._observer = loader, sides, observer
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._loaded = sides[0].get("transform_on") == sides[1].get("transform_on")
        self._found: dict[int, Any] = {}
        for number, side in enumerate(sides):
            if side.get("data_on") != "device" and side.get("num_workers", loader.num_workers):
                self._read(number)

    def compare(self) -> None:
        for number in {0, 1} - set(self._found):
            self._read(number)
        found, wanted = self._found[0], self._found[1]
        for side in (found, wanted):
            if isinstance(side, Exception):
                known = isinstance(side, (CannotTell, Unsupported))
                raise CannotTell(
                    str(side) if known else f"reading its samples again raises {side!r}"
                )
        if self._is_stream:
            _compare_streams(found, wanted)
            return
        before = generator_states()
        if not self._loader.worker_init_fn and self._loader.batch_sampler is not None:
            self._loader.dataset[self._groups[0][0]]
        remedy = reads.SHARED_FILES
        if not self._loaded or self._sides[0].get("data_on") != self._sides[1].get("data_on"):
            remedy = "Keep the script's own loader."
        draws = bool(drawn_from(before))
        reads.compare_fields(found, wanted, remedy, draws=draws, loaded=self._loaded)

    def _read(self, number: int) -> None:
        side, loader = self._sides[number], object.__new__(DataLoader)
        vars(loader).update(vars(self._loader), _iterator=None, generator=None)
        set_workers(loader, {key: side[key] for key in WORKER_SETTINGS if key in side})
        try:
            with generators_kept(_CPU):
                self._found[number] = (
                    _read_stream(loader) if self._is_stream else self._fields(loader, side)
                )
        except Exception as error:
            self._found[number] = error

    @cached_property
    def _groups(self) -> reads.Groups:
        if self._loader.batch_sampler is None:
            raise CannotTell("its data set makes its own batches")
        with generators_kept(_CPU):
            batches = iter(sampler_copy(self._loader))
            first = next(batches)
            keys = itertools.chain(first, itertools.chain.from_iterable(batches))
            samples = self._observer.config.options["samples"]
            return reads.in_groups(list(itertools.islice(keys, samples)), len(first))

    def _fields(self, loader: Any, side: dict[str, Any]) -> Any:
        groups = self._groups
        keys = [key for group in groups for key in group]
        wanted = [JOBS[key] for key in FEED_SETTINGS if side.get(key) == "device"]
        feed = make_feed(loader, wanted, self._observer, keys) if wanted else None

        def feeder(batches: reads.Groups) -> Any:
            vars(loader)["batch_sampler"] = batches
            if feed is None:
                return lambda _: iter(loader)
            return lambda _: map(feed.finish, feed.start(loader, iter))

        copies = [] if self._loaded else reads.copies_of(groups)
        return reads.read_fields(
            feeder, groups, copies, 0 if feed and feed.read else loader.num_workers
        )


def _read_stream(loader: Any) -> tuple[Counter[str], bool]:
    """A stream's samples by their hashes, and whether that is a whole epoch."""
    vars(loader).update(batch_sampler=None, batch_size=None, drop_last=False, collate_fn=_hash)
    hashes, deadline = Counter[str](), None
    for found in loader:
        hashes[found] += 1
        deadline = deadline or time.monotonic() + _STREAM_SECONDS
        if time.monotonic() > deadline:
            return hashes, False
    return hashes, True


def _hash(sample: Any) -> str:
    return digest(leaves(sample))


def _compare_streams(found: tuple[Counter[str], bool], wanted: tuple[Counter[str], bool]) -> None:
    (ours, our_whole), (theirs, their_whole) = found, wanted
    count, size = sum(ours.values()), sum(theirs.values())
    if their_whole and (count > size or (our_whole and count < size)):
        some = f"{count:,}" if our_whole else f"at least {count:,}"
        raise Differs(
            f"An epoch gives it {some} samples, and the baseline {size:,}. {reads.SPLIT_STREAM}"
        )
    repeated, usual = 1 - len(ours) / max(count, 1), 1 - len(theirs) / max(size, 1)
    if repeated > usual + 0.3 and size >= count / 2:
        raise Differs(f"{repeated:.0%} of its samples are repeats. {reads.SPLIT_STREAM}")
    if not (our_whole and their_whole):
        raise CannotTell("an epoch of the stream is too long to count whether the workers split it")
    if ours != theirs:
        raise CannotTell("the stream gives other samples each time that it is read")
