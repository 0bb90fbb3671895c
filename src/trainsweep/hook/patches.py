"""The wrappers around torch's own functions, through which the observer sees a program.

A fault in the observer switches it off, and never reaches the program. Profiles read the phase of
a stack from the names of these functions.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
from collections import deque
from functools import wraps
from threading import get_ident
from typing import Any, Callable

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainsweep.hook import phases, steady
from trainsweep.hook.imports import when_imported
from trainsweep.hook.loaders import LoaderPass, samples_in
from trainsweep.hook.observer import Observer
from trainsweep.runtime.datasets import length
from trainsweep.runtime.loaders import DRAWN

_compiler = getattr(torch, "compiler", None)
_is_compiling: Callable[[], bool] = getattr(_compiler, "is_compiling", bool)
_is_traced: Callable[[], bool] = getattr(_compiler, "is_dynamo_compiling", _is_compiling)
_Loss = torch.nn.modules.loss._Loss

observer: Observer
_off = False


def report_to(new: Observer) -> None:
    global observer
    observer = new
    steady.follow(new)


def patch_torch() -> None:
    """Once there is an observer."""
    atexit.register(lambda: _safely(observer.at_exit))
    _patch_loaders()
    _patch_modules()
    _patch_backward()
    _patch_optimizers()
    _patch_scaler()
    _patch_graphs()
    time_as(phases.CHECKPOINT, torch, "save")
    for name, function in (
        ("safetensors.torch", "save_file"),
        ("torch.distributed.checkpoint", "save"),
    ):
        when_imported(name, lambda module, own=function: time_as(phases.CHECKPOINT, module, own))  # type: ignore[misc]
    time_copies_if_profiled()


def time_copies_if_profiled() -> None:
    if observer.config.purpose == "profile":
        time_as(phases.COPY, torch.Tensor, "to")
        time_as(phases.COPY, torch.Tensor, "cuda")


def _safely(function: Callable[..., Any], *arguments: Any) -> Any:
    global _off
    if _off:
        return None
    try:
        return function(*arguments)
    except Exception as error:
        _off, observer.steady = True, None
        with contextlib.suppress(Exception):
            observer.callback.fail(error)
        return None


def _with_short_cut(short_cut: Callable[..., Any], full: Any, *more: Any) -> Any:
    return short_cut(full, *more) if observer.config.purpose == "watch" else full


def _is_outermost() -> bool:
    return not (_is_compiling() or _off or observer.inside or get_ident() != observer.thread)


def time_as(phase: int, holder: Any, name: str) -> None:
    original = getattr(holder, name)

    def run(*arguments: Any, **options: Any) -> Any:
        seen = observer
        before, seen.inside = seen.phases.switch(phase), True
        try:
            return original(*arguments, **options)
        finally:
            seen.inside = False
            seen.phases.switch(before)

    def checkpoint(*arguments: Any, **options: Any) -> Any:
        return (run if _is_outermost() else original)(*arguments, **options)

    def copy(*arguments: Any, **options: Any) -> Any:
        timed = _is_outermost() and observer.phases.current == phases.OTHER
        return (run if timed and not observer.phases.validating else original)(
            *arguments, **options
        )

    setattr(holder, name, wraps(original)(copy if phase == phases.COPY else checkpoint))


def _patch_modules() -> None:
    original = torch.nn.Module.__call__

    @wraps(original)
    def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
        if _is_traced():
            return original(module, *arguments, **options)
        seen = observer
        if seen.inside:
            if seen.nested is None:
                return original(module, *arguments, **options)
            return seen.nested(original, module, arguments, options)
        model = _safely(seen.model_of, module) if _is_outermost() else None
        if model is None:
            is_loss = isinstance(module, _Loss) and _is_outermost() and not seen.phases.validating
            if not is_loss:
                return original(module, *arguments, **options)
            return forward(phases.FORWARD, original, module, arguments, options)
        # An export gets the model as the script has it.
        run = model.call if model.call and not torch._C._is_tracing() else original
        if _safely(seen.begin_forward, model, module, (arguments, options)):
            return validation(run, module, arguments, options)
        return forward(phases.FORWARD, run, module, arguments, options)

    def forward(phase: int, run: Any, module: Any, arguments: Any, options: Any) -> Any:
        seen = observer
        before, seen.inside = seen.phases.switch(phase), True
        try:
            if seen.nested is not None:
                return seen.nested(run, module, arguments, options)
            return run(module, *arguments, **options)
        finally:
            seen.inside = False
            # An optimizer may run the forward pass in a closure, which is no part of its update.
            seen.phases.switch(phases.OTHER if before == phases.UPDATE else before)

    def validation(*call: Any) -> Any:
        return forward(phases.VALIDATION, *call)

    chosen = _with_short_cut(steady.module_call, call, original, _is_traced)
    torch.nn.Module.__call__ = chosen  # type: ignore[method-assign]


def _patch_backward() -> None:
    def wrapped(original: Callable[..., Any], *, accumulates: bool) -> Callable[..., Any]:
        @wraps(original)
        def backward(*arguments: Any, **options: Any) -> Any:
            if _is_compiling() or _off or observer.inside:
                return original(*arguments, **options)
            seen, loss = observer, arguments[0] if arguments else None
            _safely(seen.begin_backward, loss[0] if isinstance(loss, tuple) else loss)
            before, seen.inside = seen.phases.switch(phases.BACKWARD), True
            try:
                run = seen.callback.wrap_backward(original) if accumulates else original
                result = run(*arguments, **options)
            finally:
                seen.inside = False
                seen.phases.switch(phases.UPDATE if seen.stepping else before)
            _safely(seen.end_backward)
            return result

        return _with_short_cut(steady.backward, backward, original, _is_traced)  # type: ignore[no-any-return]

    torch.autograd.backward = wrapped(torch.autograd.backward, accumulates=True)
    torch.autograd.grad = wrapped(torch.autograd.grad, accumulates=False)


def _patch_optimizers() -> None:
    build = torch.optim.Optimizer.__init__

    @wraps(build)
    def built(optimizer: Any, /, *arguments: Any, **options: Any) -> None:
        build(optimizer, *arguments, **options)
        _safely(observer.optimizer_built, optimizer)

    def before_update(optimizer: Any, *_: Any) -> None:
        if _is_outermost():
            observer.stepping.append(optimizer)
            observer.phases.switch(phases.UPDATE)
            _safely(observer.callback.before_update, optimizer)

    def after_update(optimizer: Any, *_: Any) -> None:
        if _is_outermost() and observer.stepping:
            observer.stepping.pop()
            _safely(observer.callback.after_update, optimizer)
            if not observer.stepping:
                observer.phases.switch(phases.OTHER)
                _safely(observer.end_update, id(optimizer), vars(optimizer).get("found_inf"))

    torch.optim.Optimizer.__init__ = built  # type: ignore[assignment,method-assign]
    register_optimizer_step_pre_hook(
        _with_short_cut(steady.before_update, before_update, _is_traced)
    )
    register_optimizer_step_post_hook(
        _with_short_cut(steady.after_update, after_update, _is_traced)
    )


def _patch_scaler() -> None:
    kind = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # before torch 2.3
    original = kind.step

    @wraps(original)
    def step(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_outermost() or not scaler.is_enabled():
            return original(scaler, optimizer, *arguments, **options)
        seen = observer
        updates, seen.scaled = seen.updates, optimizer
        try:
            result = original(scaler, optimizer, *arguments, **options)
            # Where steps are backward passes, the optimizer's calls cannot be seen.
            if seen.updates == updates and (updates or not seen.steps) and seen.captured is None:
                _safely(note_skip, scaler, optimizer)
        finally:
            seen.scaled = None
        return result

    def note_skip(scaler: Any, optimizer: Any) -> None:
        if any(scaler._found_inf_per_device(optimizer).values()):
            # A wrapper's update is seen as that of the optimizer in it, which has the same groups.
            built = (reference() for reference, _ in observer.optimizers)
            own = [o for o in built if o is not None and o.param_groups is optimizer.param_groups]
            observer.skip_update(id(optimizer if optimizer in own or not own else own[0]))

    kind.step = step  # type: ignore[method-assign]


def _patch_graphs() -> None:
    kind: Any = torch.cuda.CUDAGraph
    begin, end, run = kind.capture_begin, kind.capture_end, kind.replay

    @wraps(begin)
    def capture_begin(graph: Any, /, *arguments: Any, **options: Any) -> None:
        begin(graph, *arguments, **options)
        graph._trainsweep, observer.has_graphs = [], True
        if _is_outermost():
            observer.captured, observer.steady = graph._trainsweep, None

    @wraps(end)
    def capture_end(graph: Any) -> None:
        try:
            end(graph)
        finally:
            if observer.captured is vars(graph).get("_trainsweep", ()):
                _safely(observer.end_capture)

    @wraps(run)
    def replay(graph: Any) -> None:
        run(graph)
        if (calls := vars(graph).get("_trainsweep")) and _is_outermost():
            _safely(observer.replay, calls)

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay


def _patch_loaders() -> None:
    build, start, measure = DataLoader.__init__, DataLoader.__iter__, DataLoader.__len__
    base: Any = _BaseDataLoaderIter
    advance, draw, reset = base.__next__, base._next_index, base._reset

    @wraps(build)  # frameworks read its signature to rebuild a loader
    def built(loader: Any, /, *arguments: Any, **options: Any) -> None:
        build(loader, *arguments, **options)
        if not observer.inside:
            _safely(observer.loaders.built, loader, sys._getframe(1).f_code.co_filename)

    @wraps(measure)
    def measured(loader: Any) -> int:
        if not observer.inside:
            _safely(observer.callback.before_length, loader)
        return measure(loader)

    @wraps(start)
    def start_pass(loader: Any) -> Any:
        seen, on_thread = observer, get_ident() == observer.thread
        if _off or (seen.inside and on_thread):
            return start(loader)
        with _inside(seen, on_thread):  # what a setting prepares is no part of an epoch
            current = _safely(new_pass, loader)
            if seen.parker is not None and current is not None:
                seen.parker.before_pass(current)
            _safely(seen.callback.before_pass, current)
        if current is None or _off:
            return start(loader)
        current.began = _safely(seen.stamp, "epoch")
        before = seen.phases.switch(phases.UNDECIDED) if on_thread else None
        began = seen.phases.now
        try:
            with _inside(seen, on_thread):
                iterator = current.feeding.start(start) if current.feeding else start(loader)
        finally:
            if before is not None:
                seen.phases.switch(before)
        _safely(note_start, current, iterator, seen.phases.now - began if on_thread else 0.0)
        return iterator

    def new_pass(loader: Any) -> LoaderPass:
        return LoaderPass(observer.loaders.begin(loader), loader, None)

    def note_start(current: LoaderPass, iterator: Any, seconds: float) -> None:
        iterator._trainsweep = current
        if workers := getattr(iterator, "_workers", None):
            kept = current.record.workers if observer.callback.is_trial else set()
            current.record.workers = kept | {worker.pid for worker in workers}
        if observer.callback.is_trial:  # a sampler's length can be costly
            indexed = not isinstance(current.loader.dataset, IterableDataset)
            current.length = length(current.loader._index_sampler) if indexed else None
        observer.begin_pass(current, seconds)

    @wraps(advance)
    def next_batch(iterator: Any) -> Any:
        seen, current = observer, vars(iterator).get("_trainsweep")
        if current is None:
            return advance(iterator)
        on_thread = not seen.inside and get_ident() == seen.thread
        if on_thread:
            before, seen.inside = seen.phases.switch(phases.UNDECIDED), True
        began, ended = seen.phases.now, False
        try:
            trains = current.record.trains or seen.feeding is None
            batch = advance(iterator) if trains else validation(iterator)
            keys = waiting.popleft() if (waiting := vars(iterator).get(DRAWN)) else None
            if current.feeding is not None:
                batch = current.feeding.finish(batch, keys)
        except StopIteration:
            ended = not current.spent
            raise
        finally:
            if on_thread:
                seen.inside = False
                seen.phases.switch(before)
            seconds = seen.phases.now - began if on_thread else 0.0
            if ended:
                _safely(seen.pass_ended, current, seconds)
        _safely(seen.batch_arrived, current, _safely(samples_in, batch, keys, iterator), seconds)
        return batch

    def validation(iterator: Any) -> Any:
        return advance(iterator)

    @wraps(draw)
    def drawn(iterator: Any) -> Any:
        keys = draw(iterator)
        if iterator._auto_collation:
            keys = observer.callback.keys_to_read(iterator._index_sampler, keys)
            vars(iterator).setdefault(DRAWN, deque(maxlen=2**12)).append(keys)
        return keys

    @wraps(reset)
    def was_reset(iterator: Any, *arguments: Any, **options: Any) -> None:
        vars(iterator).pop(DRAWN, None)
        reset(iterator, *arguments, **options)

    for holder, name, wrapper in (
        (DataLoader, "__init__", built),
        (DataLoader, "__len__", measured),
        (DataLoader, "__iter__", start_pass),
        (_BaseDataLoaderIter, "__next__", _with_short_cut(steady.next_batch, next_batch, advance)),
        (_BaseDataLoaderIter, "_next_index", draw if observer.config.purpose == "watch" else drawn),
        (_BaseDataLoaderIter, "_reset", was_reset),
    ):
        setattr(holder, name, wrapper)


@contextlib.contextmanager
def _inside(seen: Observer, on_thread: bool) -> Any:
    seen.inside = seen.inside or on_thread
    try:
        yield
    finally:
        seen.inside = seen.inside and not on_thread
