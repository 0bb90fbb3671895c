"""Debugging switches, clean-ups in every step, and other work that was never meant to be done."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import PurePath
from typing import Any, Callable

from trainsweep.optimizations.base import Call
from trainsweep.optimizations.records import Waste
from trainsweep.optimizations.remover import LEAST_SHARE, WasteRemover
from trainsweep.optimizations.run import EDIT_ONLY, ScriptFacts
from trainsweep.runtime.leftovers import switches
from trainsweep.runtime.places import users_line, users_name

_SAFE = {switches.BLOCKING, switches.ANOMALY, "gc.collect()", "torch.cuda.empty_cache()"}
_ONLY_BY_EDIT = {  # a trial takes these out too, and a real run does not
    "synchronize": "the script's own timings or streams may need the wait",
    "validation": "a later validation may use its gradients",
    "iterator": "one iterator gives other batches",
    "gradients": "the script may read those gradients later",
}
_LEAST_PASSES, _LEAST_UNUSED, _LEAST_IN_POOLS = 6, 0.3, 0.3
_MODEL = "forward", "backward"
_ONE_ITERATOR = """\
batches = (batch for _ in itertools.count() for batch in {loader})  # before the loop
batch = next(batches)"""
_ONLY_ITS_WEIGHTS = """\
trained = [w for g in {groups} for w in g["params"] if w.requires_grad]
{loss}.backward(inputs=trained)  # in place of this line's backward()"""


class DropLeftovers(WasteRemover):
    setting = "drop_leftovers"
    acts_early = True
    nothing = "it has no debugging switch on, and no clean-up in its steps"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._gradients: Any = None
        self._starts: dict[Any, list[Any]] = {}
        """For each loader's record: how many passes it began, and the line of the last."""
        self._validations: dict[Any, Any] = {}
        self._names: dict[Any, str] = {}
        """The script's own, for each optimizer's id, each loader's record and each line's loss."""
        self._float64: Any = None
        self._in_pools = 0.0
        self._has_anomaly = False

    @classmethod
    def before_script(cls, *, is_chosen: bool, is_real: bool) -> None:
        switches.dropped = (
            _SAFE | (set() if is_real else {switches.SYNCHRONIZE}) if is_chosen else set()
        )
        switches.follow_environment()

    def after_import(self, run: ScriptFacts) -> None:
        import torch

        from trainsweep.runtime.leftovers import iterators, threads

        switches.follow_torch(torch)
        if not self.value:
            return
        threads.limit_in_workers()
        for kind in (kind for kind in _ONLY_BY_EDIT if self._known(run, kind)):
            run.notes.append(
                f"{EDIT_ONLY} one part of {self.setting}, since {_ONLY_BY_EDIT[kind]}."
            )
        if self._known(run, "iterator") and run.compares:
            run.unchecked.append(_ONLY_BY_EDIT["iterator"])
        elif self._known(run, "iterator"):
            iterators.keep_one(lambda: bool(self._here(run, "iterator")))

    def _known(self, run: ScriptFacts, kind: str) -> list[Any]:
        """What the script's first run found. A real run has none."""
        return [own for own in self.found_in(run.known) if own["kind"] == kind]

    def _here(self, run: ScriptFacts, kind: str) -> Any:
        """The same, for the line that runs now. Each trial has the file in another folder."""
        known = [own for own in self._known(run, kind) if own["place"]]
        now = users_line() if known else None
        return next((own for own in known if now and _short(own["place"]) == _short(now)), None)

    def on_model(self, run: Any, model: Any, call: Call) -> Call:
        import torch

        def without_gradients(own: Any, /, *arguments: Any, **options: Any) -> Any:
            is_spared = run.is_validating and self._here(run, "validation")
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_spared):
                return call(own, *arguments, **options)

        return without_gradients if self.value and self._known(run, "validation") else call

    def on_backward(self, run: Any, backward: Callable[..., Any]) -> Callable[..., Any]:
        known = self.value and self._here(run, "gradients")
        if not (known or switches.stops_at_nan):
            return backward
        from trainsweep.runtime.leftovers.nans import stopping_at_nan

        def lean_backward(*arguments: Any, **options: Any) -> None:
            if known:
                groups = (
                    g for n in known["optimizers"] for g in run.built_optimizers[n].param_groups
                )
                options["inputs"] = [
                    w for group in groups for w in group["params"] if w.requires_grad
                ]
            with stopping_at_nan(run.built_optimizers) if switches.stops_at_nan else nullcontext():
                backward(*arguments, **options)

        return lean_backward

    def in_effect(self, run: Any) -> bool:
        return run.is_script and bool(switches.dropped)

    def around_modules(self, run: ScriptFacts) -> None:
        if run.steps == 1:  # from which on the run's time counts
            switches.calls.clear()

    def notice_pass(self, run: ScriptFacts, loader: Any, record: Any) -> None:
        from trainsweep.runtime.datasets import length

        start = self._starts.setdefault(record, [0, None])
        start[0] += 1
        if start[0] == _LEAST_PASSES and (length(loader) or 0) > 2:
            start[1], self._names[record] = users_line(), users_name(loader) or "loader"

    def notice_validation(self, run: ScriptFacts, record: Any) -> None:
        if record not in self._validations:
            self._validations[record] = users_line()

    def notice_call(self, run: ScriptFacts, model: Any, inputs: Any) -> None:
        import torch

        if getattr(next(model.parameters()), "dtype", None) is torch.float64:
            self._float64 = users_line()

    def notice_backward(self, run: ScriptFacts, loss: Any) -> None:
        import torch

        from trainsweep.runtime.leftovers.gradients import GradientLook

        self._has_anomaly = torch.is_anomaly_enabled()
        self._gradients = self._gradients or GradientLook()
        self._gradients.before_backward(loss, place := users_line())
        self._names[place] = users_name(loss) or "loss"

    def notice_update(self, run: ScriptFacts, optimizer: Any) -> None:
        self._names[id(optimizer)] = users_name(optimizer) or "optimizer"
        if self._gradients is not None:
            self._gradients.before_update(optimizer)

    def find(self, run: ScriptFacts) -> list[Waste]:
        return [
            *self._switches(run),
            *self._clean_ups(run),
            *self._of_loaders(run),
            *self._of_models(run),
        ]

    def _switches(self, run: ScriptFacts) -> Iterator[Waste]:
        if self._has_anomaly:
            text = (
                "Anomaly detection is on, so every operator records its stack and is checked for"
                " NaN"
            )
            yield Waste(
                "anomaly",
                text,
                "turn anomaly detection off",
                switches.asked.get(switches.ANOMALY),
                None,
                _MODEL,
            )
        if switches.BLOCKING in switches.asked and run.on_gpu and not self.value:
            text = f"{switches.BLOCKING} is 1, so the host waits for every kernel"
            yield Waste(
                "blocking",
                text,
                f"unset {switches.BLOCKING}",
                switches.asked[switches.BLOCKING],
                None,
                _MODEL,
            )

    def _clean_ups(self, run: ScriptFacts) -> Iterator[Waste]:
        for (name, place), tally in list(switches.calls.items()):
            share, waits = min(tally.seconds / run.seconds, 1.0), name == switches.SYNCHRONIZE
            # A wait's time is mostly the GPU's own work, so it is no size.
            matters = (
                run.on_gpu and 2 * tally.count >= run.steps if waits else share >= LEAST_SHARE / 2
            )
            if tally.count > 2 and matters:
                text = f"{name} ran {tally.count:,} times in {run.steps:,} steps"
                kind = "synchronize" if waits else "clean_up"
                yield Waste(kind, text, f"remove {name}", place, None if waits else share)

    def _of_loaders(self, run: ScriptFacts) -> Iterator[Waste]:
        from trainsweep.runtime.leftovers.threads import pools_share

        for record, (passes, place) in list(self._starts.items()):
            if place and record.trains and record.batches <= passes:
                text = (
                    f"Each batch starts a new iterator over the loader: {passes:,} for"
                    f" {record.batches:,} batches"
                )
                cure = "keep one iterator, and make a new one only when it is spent"
                code = _ONE_ITERATOR.format(loader=self._names[record])
                yield Waste("iterator", text, cure, place, run.share_of("data"), ("data",), code)
        if (current := run.training_pass) is not None and not self.value:
            self._in_pools = pools_share(current.record.workers) or self._in_pools
            if self._in_pools >= _LEAST_IN_POOLS:
                text = (
                    f"Thread pools take {self._in_pools:.0%} of the workers' CPU time, and fight"
                    " with them for the cores"
                )
                cure = (
                    "give each worker one thread, with OPENBLAS_NUM_THREADS=1 or"
                    " cv2.setNumThreads(1)"
                )
                yield Waste("threads", text, cure, current.record.place, None, ("data",))

    def _of_models(self, run: ScriptFacts) -> Iterator[Waste]:
        for place in {own for record, own in self._validations.items() if not record.trains}:
            text = (
                "Validation tracks gradients that nothing uses, in"
                f" {run.share_of('validation'):.0%} of the time"
            )
            yield Waste(
                "validation", text, "run it under torch.no_grad()", place, None, ("validation",)
            )
        if self._float64:
            text = (
                "The model computes in float64, which takes a CPU twice as long, and most GPUs"
                " far longer"
            )
            cure = "unless it needs that precision, give the model and its data float32"
            yield Waste("float64", text, cure, self._float64, None, _MODEL, is_removable=False)
        built = run.built_optimizers
        for place, share, users in self._gradients.unused(built) if self._gradients else ():
            if share >= _LEAST_UNUSED and all(user in built for user in users):
                text = (
                    "This backward pass computes gradients that no optimizer uses:"
                    f" {min(share, 0.99):.0%} of all"
                )
                cure = (
                    "unless the script reads them, detach what this pass does not train, or freeze"
                    " it with requires_grad_(False)"
                )
                groups = " + ".join(f"{self._names[id(u)]}.param_groups" for u in users)
                code = _ONLY_ITS_WEIGHTS.format(groups=groups, loss=self._names[place])
                yield Waste(
                    "gradients",
                    text,
                    cure,
                    place,
                    None,
                    _MODEL,
                    code,
                    optimizers=[built.index(u) for u in users],
                )


def _short(place: Any) -> tuple[str, int]:
    return PurePath(place[0]).name, place[1]
