"""The step as a CUDA graph: recorded once, then replayed without Python."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from trainsweep.errors import InputError, Unsupported
from trainsweep.runtime import capture
from trainsweep.runtime.batches import is_text, leaves, leaves_like, map_leaves, with_leaves
from trainsweep.runtime.randomness import seed_rnn_dropout
from trainsweep.training.graph_checks import (
    ReplayCheck,
    Step,
    frozen,
    host_side_unchanged,
    options_of,
    require_unchanged,
)
from trainsweep.training.learner import Learner
from trainsweep.training.packing import Packing
from trainsweep.training.preparation import captures_update
from trainsweep.training.snapshot import OTHER_STATE, Snapshot, step_state

# One to build the optimizer's state, one to compile and tune, and one to look for waits.
WARM_UP_UPDATES = 3


class GraphedLearner:
    """Runs a `Learner`'s full batches by replay, and its short ones eagerly.

    The warm-up that capture needs is the training's own first updates, on its own batches, so it
    leaves no trace to undo. There is a graph for a batch that ends an update and, with
    accumulation, one for a batch that does not.
    """

    def __init__(self, learner: Learner, packing: Packing | None) -> None:
        self._learner, self._packing = learner, packing
        self._row: Tensor | None = None
        """The memory of all the inputs, where the feed packs its batches."""
        self._host_inputs: list[tuple[Tensor, int]] = []
        self._dropout_states: set[torch.UntypedStorage] = set()
        """Kept alive, since the graphs write to them."""
        self._cuda = capture.CudaCapture(learner.device)
        self._whole = captures_update(learner.settings)
        self._inputs: Any = None
        self._slots: list[Any] = []
        self._graphs: dict[bool, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._warm_updates = self._replays = 0
        self._snapshot: Snapshot | None = None
        """The Python state that the graphs were recorded with."""
        self._between_updates = True
        self._options: dict[str, Any] = {}
        if self._whole and learner.workload.scheduler is not None:
            self._require_tensor_rates()
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")

    @property
    def captured(self) -> bool:
        return bool(self._graphs)

    def run(
        self, batch: Any, count: int, update: bool, correction: float, keep_loss: bool
    ) -> Tensor:
        """Train on one batch. Without `keep_loss`, the next replay may overwrite the loss."""
        if count != self._learner.batch_size:
            self.require_current()
            loss = self._learner.run(batch, count, update=False)
            self._take_snapshot()  # the step may note its batch's size
            inside = False
        else:
            template = batch if self._inputs is None else self._inputs
            row = self._packing.row_of(batch, template) if self._packing else None
            if row is not None and self._row is not None:
                self._row.copy_(row)
            else:
                self._load(batch, packed=row is not None)
            inside = update and self._whole and correction == 1.0
            if not self._graphs and self._between_updates and self._warm_updates >= WARM_UP_UPDATES:
                self._capture()
            if self._graphs:
                if self._host_inputs:
                    require_unchanged(self._host_inputs)
                self._replays += 1
                if not self._replays & (self._replays - 1):  # ever more rarely, as it is slow
                    self.require_current()
                graph, loss = self._graphs[inside]
                graph.replay()
                loss = loss.clone() if keep_loss else loss
            else:
                loss = self._warm_up(inside)
                self._warm_updates += update and correction == 1.0
        if update and not inside:
            self._learner.update(correction)
        self._between_updates = update
        return loss

    def update(self, correction: float = 1.0) -> None:
        self._learner.update(correction)
        self._between_updates = True

    def begin_pass(self) -> None:
        """Drop the graphs if Python state has changed since the last pass, to record them anew."""
        if self._snapshot is not None and self._snapshot.changed():
            self._graphs, self._snapshot, self._warm_updates = {}, None, 0
            self._cuda = capture.CudaCapture(self._learner.device)
            for weight in self._learner.workload.model.parameters():
                if not weight.requires_grad:  # a kept gradient would let momentum move it
                    weight.grad = None

    def require_current(self) -> None:
        if self._snapshot is not None and (name := self._snapshot.changed()):
            raise frozen(f"{name}, which changed within an epoch", "Change it between epochs")

    def after_scheduler_step(self) -> None:
        if self._graphs and self._whole:
            for name, value in options_of(self._learner.optimizer).items():
                if self._options.get(name) != value:
                    raise Unsupported(
                        f"A CUDA graph would freeze {name}, which the scheduler changes."
                        " Schedule the learning rate alone, or leave cuda_graph off."
                    )

    def _take_snapshot(self) -> None:
        if self._graphs and (self._snapshot is None or self._snapshot.changed()):
            workload = self._learner.workload
            optimizer = self._learner.optimizer if self._whole else None
            self._snapshot = Snapshot(workload.model, optimizer, step_state(workload))

    def _eager(self, update: bool) -> Tensor:
        batch = with_leaves(self._inputs, self._slots)  # the loss may change its containers
        return self._learner.run(batch, self._learner.batch_size, update=update)

    def _warm_up(self, update: bool) -> Tensor:
        with self._cuda.aside():
            if self._warm_updates < WARM_UP_UPDATES - 1:
                try:
                    return self._eager(update)
                except (TypeError, AttributeError) as error:
                    if _Text.__name__ in str(error):
                        _Text().refuse()
                    raise
            seed_rnn_dropout(self._learner.workload.model, self._learner.device)
            with host_side_unchanged(self._learner), _explained(), self._cuda.waits_forbidden():
                return self._eager(update)

    def _capture(self) -> None:
        learner = self._learner
        steps = learner.settings.accumulation_steps
        inputs = [(slot, slot.clone()) for slot in self._slots if isinstance(slot, Tensor)]

        def reload() -> None:
            for slot, values in inputs:  # the step may have transformed them in place
                slot.copy_(values)

        def one_update(step: Step) -> Tensor:
            for number in range(1, steps + 1):
                reload()
                loss = step(self._whole and number == steps)
            if not self._whole:
                learner.update()
            return loss

        with self._cuda.aside():
            seed_rnn_dropout(learner.workload.model, learner.device)
            state = step_state(learner.workload)
            check = ReplayCheck(learner, one_update, self._eager)
        if state.changed():
            raise frozen(
                f"{OTHER_STATE}, which each step changes", "Keep it in a tensor on the GPU"
            )
        endings = {self._whole, self._whole and steps == 1}
        with _explained():
            graphs = {e: self._cuda.record(partial(self._eager, e)) for e in sorted(endings)}

        def replayed(update: bool) -> Tensor:
            graph, loss = graphs[update]
            graph.replay()
            return loss

        check.require_same(replayed)
        self._graphs, self._options = graphs, options_of(learner.optimizer)
        self._dropout_states = check.dropout_states
        self._host_inputs = [(tensor, tensor._version) for tensor in check.host_inputs]
        self._take_snapshot()
        reload()

    def _load(self, batch: Any, *, packed: bool) -> None:
        """Copy the batch, field by field, to the addresses that the graph reads."""
        if self._inputs is None and packed and self._packing:
            self._row, self._slots = self._packing.new_row()
            self._inputs = with_leaves(batch, self._slots)
        elif self._inputs is None:
            self._inputs = map_leaves(batch, _slot_for)
            self._slots = leaves(self._inputs)
            return
        fields = leaves_like(self._inputs, batch)
        if fields is None:
            _refuse_change("its keys or its number of fields")
        for slot, field in zip(self._slots, fields, strict=True):
            if isinstance(slot, Tensor):
                if not isinstance(field, Tensor) or field.dtype != slot.dtype:
                    _refuse_change("a field's type")
                if field.shape != slot.shape:
                    _refuse_change(f"its shape, from {tuple(slot.shape)} to {tuple(field.shape)}")
                slot.copy_(field)
            elif not isinstance(slot, _Text) and not _same_constant(field, slot):
                _refuse_change(f"a field of type {type(field).__name__}")

    def _require_tensor_rates(self) -> None:
        rates = [group.get("lr") for group in self._learner.optimizer.param_groups]
        if not all(isinstance(r, Tensor) and r.device == self._learner.device for r in rates):
            raise Unsupported(
                "A CUDA graph would freeze the scheduler's learning rate. Give the optimizer a"
                " tensor, lr=torch.tensor(1e-3, device=device), or leave cuda_graph off."
            )


class _Text:
    """Stands where a batch has strings. A step that reads them would replay the first batch's."""

    def refuse(self, *_: object) -> NoReturn:
        raise Unsupported(
            "The step reads strings from the batch, which a CUDA graph would freeze. Turn them"
            " into tensors in the data set or in collate, or leave cuda_graph off."
        )

    __iter__ = __getitem__ = __len__ = __eq__ = __hash__ = refuse


def _slot_for(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return _Text() if is_text(leaf) else leaf


def _same_constant(field: Any, slot: Any) -> bool:
    """Whether the field is the same plain value. Another object might hide tensors."""
    return isinstance(field, int | float | str | bytes | None) and bool(field == slot)


def _refuse_change(what: str) -> NoReturn:
    raise Unsupported(
        f"A CUDA graph replays fixed shapes, and the batch changes {what}. Pad every batch to one"
        " shape, hold what varies in tensors inside tuples or dicts, or leave cuda_graph off."
    )


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Turn an error into `Unsupported`: the step has run eagerly, so the graph is the cause."""
    try:
        yield
    except (Unsupported, InputError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, AssertionError) as error:
        cause: BaseException = error
        while cause.__context__ is not None:  # ending a broken capture raises over the real error
            cause = cause.__context__
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
        raise Unsupported(
            f"A CUDA graph cannot capture this step: {str(cause).partition(chr(10))[0]}. Remove"
            " what waits for the GPU (.item(), .cpu(), print, `if` on a tensor, boolean masks,"
            " tensors made from Python values), or leave cuda_graph off."
        ) from cause
