"""Finding the training in a program, from its calls into torch.

A step is an update by the first optimizer or, in a program that has none, a backward pass. Where
one update calls its closure very often, each call is a step. What a CUDA graph captures is kept,
and counts each time that the graph is replayed.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any, Callable

import torch

from trainsweep.hook import phases
from trainsweep.hook.callback import Callback, Model
from trainsweep.hook.link import HookConfig, Link, Tick
from trainsweep.hook.loaders import LoaderPass, Loaders, first_tensor
from trainsweep.hook.ticks import TICK_SECONDS, Stamped, Ticks
from trainsweep.runtime.machine import compiled_graphs
from trainsweep.runtime.places import Place, users_line

_LAST_LOSSES = 10
_SECONDS_BETWEEN_LOSSES = 0.002  # copying one takes a GPU's host some microseconds
_MOST_CAPTURES = 8  # that count as start-up, since a program may capture anew for each epoch
_UPDATES_TO_TAKE_OVER = 8  # by another optimizer, with none by the first
_PASSES_TO_IGNORE_OPTIMIZERS = 256  # backward ones, with no update
_MOST_CALLS_IN_A_STEP = 32  # of a closure. L-BFGS makes up to 25 by default
_PAUSE_SECONDS, _PAUSE_STEPS = 0.02, 3
_TOKEN_TYPES = (torch.int32, torch.int64)

Captured = list[tuple[Callable[..., Any], tuple[Any, ...]]]
"""The observer's methods that a graph's capture put off, each with its arguments."""


class Observer:
    callback: Callback
    parker: Any = None
    has_graphs = False
    """Whether any CUDA graph has been captured, by the program or for a setting."""
    fills = 0
    """Rises for as long as a cache is being filled, and keeps the clock from starting."""
    counts_closures = False
    """Whether a step is a call of the optimizer's closure, and not its update."""
    earlier_peak_bytes = 0
    """The most memory that the script held before this process was forked from it."""

    def __init__(self, link: Link, config: HookConfig) -> None:
        self.link, self.config = link, config
        self.phases, self.loaders, self.ticks = phases.Phases(), Loaders(), Ticks(link)
        self.thread = threading.get_ident()
        self.inside = False
        """Whether the training thread is within a call that is observed as a whole."""
        self.nested: Callable[..., Any] | None = None
        """Where it is set, it makes the calls of modules within that."""
        self.steady: int | None = None
        """The training thread, while its calls may take the short cuts in `steady.py`."""
        self.driven = False
        """Whether the program reports its steps itself."""
        self.steps = self.samples = self.rows = self.tokens = self.batches = self.backwards = 0
        self.updates = self.replays = self.uncounted_steps = 0
        self.progress = 0
        """Rises with the steps, and with the finite work between two of them."""
        self.captured: Captured | None = None
        """Set while the program captures a CUDA graph."""
        self.scaled: Any = None
        """The optimizer, during a GradScaler's `step`."""
        self.skips: dict[int, int] = {}
        """For each optimizer whose latest update a GradScaler skipped, how many in a row."""
        self.models: dict[int, Model] = {}
        self.optimizers: list[tuple[weakref.ref[Any], Place | None]] = []
        self.lead: Model | None = None
        """The first model to be trained, whose input is counted."""
        self.feeding: LoaderPass | None = None
        """The latest pass of the first training loader."""
        self.losses: deque[list[torch.Tensor]] = deque([[]], maxlen=_LAST_LOSSES + 1)
        """Those of each of the last steps that kept any, and then of the one that is under way."""
        self._keeps_losses, self._next_losses = True, 0.0
        self._closure_calls = self._captures = self._backwards_at_step = self._backwards_at_skip = 0
        self.stepping: list[Any] = []
        """The optimizers that are in their `step`. One may wrap another."""
        self._pending: list[LoaderPass] = []
        self._pending_rows = self._pending_tokens = 0
        self._evaluated: LoaderPass | None = None
        self._resumed: Stamped | None = None
        self._leader: int | None = None
        self._by_others = self.fed_at = self._pass_steps = 0
        self._step_end = self._step_wait = self._usual_step = self.next_tick = self._next_beat = 0.0

    def begin_pass(self, current: LoaderPass, seconds: float) -> None:
        """A loader has been started, which took these seconds of undecided time."""
        current.pending_seconds = current.start_seconds = seconds
        current.repeats, current.record.begun_at = current.record.begun_at == self.steps, self.steps
        current.record.wait_seconds += seconds
        current.record.first = current.record.first or self.phases.now - seconds

    def batch_arrived(self, current: LoaderPass, samples: int, seconds: float) -> None:
        record, self.steady = current.record, None
        if self._evaluated is not None:
            self._set_aside(self._evaluated)
        if not current.delivered:
            current.first_samples = samples
            current.start_seconds += seconds
        current.delivered += 1
        current.pending_samples += samples
        current.pending_batches += 1
        current.pending_seconds += seconds
        record.batches += 1
        record.wait_seconds += seconds
        record.last = self.phases.now
        if current in self._pending:
            self._pending.remove(current)
        self._pending.append(current)
        if len(self._pending) > 16:  # no step follows, as in a program that only reads data
            self._set_aside(self._pending[0])
        self.beat()

    def pass_ended(self, current: LoaderPass, seconds: float) -> None:
        current.spent = True
        current.record.wait_seconds += seconds
        current.record.last = self.phases.now
        trained = current.record.trains and current.began is None
        self.phases.decide(seconds, phases.DATA if trained else phases.VALIDATION)
        if current is self._evaluated:
            self._set_aside(current)
        if current is self.feeding and not current.pending_batches:
            self._tick("spent")

    def model_of(self, module: Any) -> Model | None:
        """What is known of a module that the program calls. None if it has no parameters."""
        key = id(module)
        if (model := self.models.get(key)) is not None:
            return model
        if not isinstance(module, torch.nn.Module) or next(module.parameters(), None) is None:
            return None
        if self.parker is not None:  # settings act from here on
            self.parker.park(last=True)
        reference = weakref.ref(module, lambda _: self.models.pop(key, None))
        model = self.models[key] = Model(reference, users_line())
        self.callback.found_model(model, module)
        return model

    def begin_forward(self, model: Model, module: Any, inputs: tuple[Any, Any]) -> bool:
        """Note a call of a model. Returns whether it is part of a validation."""
        has_gradients = torch.is_grad_enabled() and (
            model.trains or any(p.requires_grad for p in module.parameters())
        )
        if self.captured is None:
            validates = self._forward(model, has_gradients, module.training, inputs)
            if has_gradients and not validates:
                self.callback.before_forward(module, inputs)
            return validates
        tensor = first_tensor(inputs)
        shape = None if tensor is None else torch.empty_like(tensor, device="meta")
        self.captured.append((Observer._forward, (model, has_gradients, module.training, shape)))
        return False

    def _forward(self, model: Model, has_gradients: bool, training: bool, inputs: Any) -> bool:
        latest = self._pending[-1] if self._pending else None
        other_data = latest is not None and self.feeding is not None and not latest.record.trains
        if has_gradients and (training or not other_data):
            self._note_training(model, inputs)
            return False
        self._evaluated = latest
        if not (other_data or self.phases.validating or (model.trains and not training)):
            return False  # a teacher, for one
        self.phases.switch(self.phases.current)
        if not self.phases.validating and self.steps:
            if other_data and latest and latest.began:  # it began with its loader
                self.ticks.add((latest.began[0]._replace(kind="validation"), latest.began[1]))
            else:
                self._tick("validation")
        self.phases.go_on_validating()
        self.steady = None
        self.progress += latest is not None and not latest.repeats
        self.callback.in_validation(latest if has_gradients else None)
        self.beat()
        return True

    def _note_training(self, model: Model, inputs: Any) -> None:
        model.trains, self._evaluated = True, None
        if self.lead is None or self.lead.module() is None:
            self.lead = model
            self.link.send("training")
        if self.phases.validating:
            self.phases.validating = False
            self._resumed = self.stamp("resume")
        # Two views of a batch, or the time steps of one, are still one batch.
        if (
            model is self.lead
            and not self._pending_rows
            and (tensor := first_tensor(inputs)) is not None
        ):
            self._pending_rows += tensor.shape[0]
            if tensor.dtype in _TOKEN_TYPES and tensor.dim() > 1:
                self._pending_tokens += tensor.numel()

    def begin_backward(self, loss: Any) -> None:
        """Count what has arrived since the last backward pass as trained on."""
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            loss = None
        if self.captured is not None:  # each replay writes the loss to this same memory
            alias = None if loss is None else loss.detach()
            self.captured.append((Observer.begin_backward, (alias,)))
            return
        self.thread = threading.get_ident()
        self.phases.validating = False
        self.callback.before_backward(loss)
        pending, began, self._evaluated = self._pending, self._resumed, None
        for current in pending[:-1]:
            if current.spent and not current.record.trains:
                self._set_aside(current)
        for current in pending:
            current.record.trains = True
            if self.feeding is None or current.record is self.feeding.record or self.steps_unfed:
                if current is not self.feeding:
                    began, self._pass_steps = current.began or began, 0
                self.feeding = current
            samples, batches, seconds = current.take_pending()
            current.began = None
            self.samples += samples
            self.batches += batches if current is self.feeding else 0
            self.fed_at = self.steps
            self.phases.decide(seconds, phases.DATA)
        if began is not None:
            self.ticks.add(began)
            self._step_end, self._step_wait = began[0].seconds, began[0].phases[phases.DATA]
        self._pending, self._resumed = [], None
        self.rows += self._pending_rows
        self.tokens += self._pending_tokens
        self._pending_rows = self._pending_tokens = 0
        self.backwards += 1
        self.progress += self.backwards - self._backwards_at_step <= _PASSES_TO_IGNORE_OPTIMIZERS
        if loss is not None and self._keeps_losses and len(self.losses[-1]) < 1024:
            with torch.no_grad():  # a copy, since a CUDA graph may overwrite or free the loss
                self.losses[-1].append(loss.clone())

    def end_backward(self) -> None:
        if self.captured is not None:
            if not self.stepping:
                self.captured.append((Observer.end_backward, ()))
            return
        if self.stepping:  # a closure has made the gradients
            self.callback.before_update(self.stepping[-1])
            asked = self.stepping[-1].param_groups[0].get("max_iter") or 0
            self._closure_calls += 1
            self.counts_closures |= max(asked, self._closure_calls) > _MOST_CALLS_IN_A_STEP
            if self.counts_closures and not self.driven:
                self.end_step()
        passes = self.backwards - self._backwards_at_skip
        by_hand = not self.optimizers or passes > _PASSES_TO_IGNORE_OPTIMIZERS
        if not self.updates and by_hand and not self.driven and not self.stepping:
            self._end_step_unless_warm_up()
        else:
            self.beat()

    def end_update(self, optimizer: int, found_inf: torch.Tensor | None) -> None:
        """`optimizer` is its id. A fused one is called even to skip, which `found_inf` tells it."""
        if self.captured is not None:
            self.captured.append((Observer.end_update, (optimizer, found_inf)))
            return
        self.updates += 1
        self._closure_calls = 0
        if found_inf is not None and self.callback.compares_steps and found_inf.item():
            self.skip_update(optimizer)
            return
        self.skips.pop(optimizer, None)
        if self._leads(optimizer) and not self.counts_closures:
            self._end_step_unless_warm_up()

    def skip_update(self, optimizer: int) -> None:
        self.skips[optimizer] = self.skips.get(optimizer, 0) + 1
        self._backwards_at_skip = self.backwards
        self.callback.after_skip()
        if self._leads(optimizer):
            self._leave_step_out()

    def _leads(self, optimizer: int) -> bool:
        """Whether its updates are the steps."""
        self._by_others += 1
        if self._leader in (None, optimizer) or self._by_others > _UPDATES_TO_TAKE_OVER:
            self._leader, self._by_others = optimizer, 0
        return self._leader == optimizer and not self.driven

    def end_capture(self) -> None:
        calls, self.captured = self.captured, None
        if calls:
            self._captures = min(self._captures + 1, _MOST_CAPTURES)
            if not self.steps:  # the passes so far were its warm-up
                self._restart_step()

    def replay(self, calls: Captured) -> None:
        if self.captured is not None:
            self.captured += calls
            return
        self.replays += 1
        self.phases.switch(self.phases.current)
        for method, arguments in () if self.driven else calls:
            method(self, *arguments)

    def _end_step_unless_warm_up(self) -> None:
        if not self.steps and self.callback.is_warm_up():
            self._leave_step_out()
        else:
            self.end_step()

    def _leave_step_out(self) -> None:
        self.uncounted_steps += 1
        self._restart_step()
        self.beat()

    def _restart_step(self) -> None:
        self.losses[-1].clear()
        self.callback.restart_step()

    def optimizer_built(self, optimizer: Any) -> None:
        self.optimizers = [known for known in self.optimizers if known[0]() is not None]
        self.optimizers.append((weakref.ref(optimizer), users_line(builder_of=optimizer)))
        if self._leader is not None:  # a new phase of training may have a new one
            self._by_others = _UPDATES_TO_TAKE_OVER

    def count_step(self, optimizer: int) -> bool:
        """Count an update as a step, if nothing more is due."""
        if optimizer != self._leader or self.phases.now >= self.next_tick:
            return False
        self.updates += 1
        self.steps += 1
        self._pass_steps += 1
        self._by_others = 0
        return True

    def end_step(self) -> None:
        self.steps += 1
        self._pass_steps += 1
        self.progress += 1
        self._backwards_at_step = self.backwards
        now, waited, feeding = self.phases.now, self.phases.seconds[phases.DATA], self.feeding
        if self._keeps_losses:
            self.losses.append([])
            self._next_losses = now + _SECONDS_BETWEEN_LOSSES
        # The next step is taken to be as long as this one.
        self._keeps_losses = (
            2 * now - self._step_end >= self._next_losses
            or self.steps < _LAST_LOSSES
            or self.callback.compares_steps
        )
        own = now - self._step_end - (waited - self._step_wait)
        self._step_end, self._step_wait = now, waited
        usual = self._usual_step or own
        self._usual_step = min(own, 1.1 * usual)
        if feeding is not None and self._ends(feeding):
            self._tick("last")
        elif own > _PAUSE_SECONDS and own > _PAUSE_STEPS * usual:
            self._tick("pause")
        elif now >= self.next_tick and self._ends_burst(feeding):
            self._tick("step")
        self.callback.after_step()
        self.beat()

    @property
    def has_loose_ends(self) -> bool:
        """Whether a batch or a validation waits for what the next backward pass will show."""
        return bool(self._pending or self._resumed or self.phases.validating)

    @property
    def steps_unfed(self) -> int:
        spent = self.feeding is not None and self.feeding.spent
        return max(self.steps - self.fed_at - 1, 0) if spent else 0

    def _ends(self, feeding: LoaderPass) -> bool:
        return (feeding.spent or feeding.delivered == feeding.length) and self.steps_unfed < 2

    def _ends_burst(self, feeding: LoaderPass | None) -> bool:
        """Workers that the loop waits for deliver in bursts, and a window must span whole ones."""
        latest = self.ticks.latest
        if (
            feeding is None
            or latest is None
            or self._pass_steps % (feeding.loader.num_workers or 1) == 0
        ):
            return True
        waited = self.phases.seconds[phases.DATA] - latest.phases[phases.DATA]
        return waited < 0.05 * (self.phases.now - latest.seconds)

    def stamp(self, kind: str) -> Stamped:
        totals = self.phases.totals()
        counts = self.steps, self.samples, self.rows, self.tokens, self.steps_unfed
        graphs = compiled_graphs() + self._captures + self.fills
        return self.ticks.stamp(Tick(kind, self.phases.now, *counts, graphs, totals))

    def _tick(self, kind: str) -> None:
        self.ticks.add(self.stamp(kind))
        self.next_tick = self.phases.now + TICK_SECONDS
        self.ticks.send(self.phases.now)

    def beat(self) -> None:
        """Do what is due now and then. Any sign of life in the training thread calls this."""
        now = self.phases.now
        if self.ticks.waiting:
            self.ticks.send(now)
        if now >= self._next_beat and self.captured is None:
            self._next_beat = now + TICK_SECONDS
            self.callback.now_and_then()

    def at_exit(self) -> None:
        if self.steps:
            self.ticks.send(self.phases.now, finally_=True)
        self.callback.at_exit()

    def _set_aside(self, current: LoaderPass) -> None:
        """Count a pass's waiting batches as not trained on."""
        self._evaluated = None
        self.phases.decide(current.take_pending()[2], phases.VALIDATION)
        if current in self._pending:
            self._pending.remove(current)
