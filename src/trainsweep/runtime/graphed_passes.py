"""A model's forward and backward pass as two CUDA graphs, behind one node of autograd.

`torch.cuda.make_graphed_callables` has that design. But its warm-up moves BatchNorm's statistics
and the generator, and its next replay overwrites the results and gradients that a script may keep.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from trainsweep.errors import Unsupported, first_sentence
from trainsweep.runtime.batches import leaves, map_leaves, tensors, with_leaves
from trainsweep.runtime.capture import CudaCapture
from trainsweep.runtime.leaves import leaves_among, nodes_beneath
from trainsweep.runtime.model_state import ModelState, keep_for_undo
from trainsweep.runtime.randomness import default_generator, generators_kept
from trainsweep.runtime.step_trace import StepTrace

_REHEARSALS = 2  # the second finds cuDNN's search and any compilation done


class GraphedPasses:
    def __init__(
        self, model: nn.Module, call: Callable[..., Any], given: Any, used: Collection[int]
    ) -> None:
        """Capture the call, and leave no trace of that. `used` numbers the results to train on."""
        self._model, self._call, self._used = weakref.ref(model), call, sorted(used)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._device = next(model.parameters()).device
        self._given = map_leaves(given, _own_copy)
        self._inputs = tensors(self._given)
        self.replays, self._misses = 0, 0
        self._awaiting: Callable[[], Any] = lambda: None
        """Gives the node of the last replay, while its backward pass may yet come."""
        # Stand-ins on the same memory, since the weights' own nodes belong to the script's stream.
        names = {id(weight): name for name, weight in model.named_parameters()}
        stand_ins = {names[id(weight)]: nn.Parameter(weight.detach()) for weight in self._weights}
        self._leaves = [*self._inputs, *stand_ins.values()]
        try:
            with (
                _reparametrize_module(model, dict(stand_ins), tie_weights=True),
                generators_kept(self._device),
                torch.cuda.device(self._device),
                _without_autocast_cache(),
            ):
                host_inputs = self._capture(model)
        except RuntimeError as error:
            cause = first_sentence(error)
            if "synchronizing" in cause:
                cause = "it waits for the GPU, as .item(), a copy or an `if` on a tensor does"
            raise Unsupported(f"The model's call cannot be captured: {cause}.") from None
        self._state = ModelState(model, host_inputs)

    def is_in_use(self) -> bool:
        return self._awaiting() is not None

    def is_stale(self) -> bool:
        return self._misses > 1 or self._state.changed()

    def replay(self, given: Any) -> Any:
        results = iter(_Replay.apply(self, *tensors(given), *self._weights))
        return map_leaves(self._result, lambda v: next(results) if isinstance(v, Tensor) else v)

    def _capture(self, model: nn.Module) -> list[Tensor]:
        capture, trace = CudaCapture(self._device), StepTrace()
        versions = [tensor._version for tensor in self._inputs]
        trace.save(model.buffers())
        try:
            with capture.aside():
                with _eagerly(), capture.waits_forbidden(), trace:
                    trace.updates.append([])
                    trace.in_graph = True
                    self._require_replayable(self._forward(model), versions)
                if trace.changes_host_tensor:
                    raise Unsupported("The model's call changes a tensor on the host.")
                for _ in range(_REHEARSALS):
                    outputs = tensors(self._forward(model))
                    self._seeds = [torch.zeros_like(outputs[number]) for number in self._used]
                    self._backward(outputs)
        finally:
            torch.cuda.synchronize()
            trace.restore()
        self._forward_graph, result = capture.record(lambda: self._forward(model))
        self._backward_graph, self._gradients = capture.record(
            lambda: self._backward(tensors(result))
        )
        self._is_fixed = [not tensor.requires_grad for tensor in tensors(result)]
        self._kept = result  # with what its backward pass reads
        self._result = map_leaves(result, lambda v: v.detach() if isinstance(v, Tensor) else v)
        self._outputs = tensors(self._result)
        return list(trace.host_inputs.values())

    def _forward(self, model: nn.Module) -> Any:
        return self._call(model, *self._given[0], **self._given[1])

    def _backward(self, outputs: list[Tensor]) -> Any:
        roots = [outputs[number] for number in self._used]
        return _gradients(roots, self._seeds, self._leaves, retain_graph=True)

    def _require_replayable(self, result: Any, versions: list[int]) -> None:
        if versions != [tensor._version for tensor in self._inputs]:
            raise Unsupported("The model changes its input in place, which a replay would not.")
        for leaf in leaves(result):
            is_plain = leaf is None or isinstance(leaf, (bool, int, float, str))
            if not (is_plain or (isinstance(leaf, Tensor) and leaf.is_cuda)):
                raise Unsupported(f"The model returns a {type(leaf).__name__} on the host.")
        trained = leaves_among(nodes_beneath(tensors(result)))
        if not set(map(id, trained)) <= set(map(id, self._leaves)):
            raise Unsupported("The model trains a tensor that is not among its own parameters.")

    def run_forward(self, node: Any, inputs: Any) -> list[Tensor]:
        for own, tensor in zip(self._inputs, inputs):
            own.copy_(tensor)
        self.replays += 1
        node.draws, self._awaiting = default_generator(self._device).get_state(), weakref.ref(node)
        self._forward_graph.replay()
        results = [output.clone() for output in self._outputs]  # the script may keep them
        node.mark_non_differentiable(*(r for r, fixed in zip(results, self._is_fixed) if fixed))
        return results

    def run_backward(self, node: Any, seeds: Any) -> list[Tensor | None]:
        sources = node.saved_tensors  # which raises, as autograd does, if they are gone or changed
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._awaiting = lambda: None
        used = [number for number, seed in enumerate(seeds) if seed is not None]
        if torch.is_grad_enabled() or used != self._used:
            self._misses += not torch.is_grad_enabled()
            return self._backward_anew(node, sources, seeds)
        self._misses = 0
        for own, number in zip(self._seeds, used):
            own.copy_(seeds[number])
        self._backward_graph.replay()
        found = [gradient for gradient in self._gradients if gradient is not None]
        copies = iter(torch._foreach_mul(found, 1))
        return [None if gradient is None else next(copies) for gradient in self._gradients]

    def _backward_anew(self, node: Any, sources: Any, seeds: Any) -> list[Tensor | None]:
        """For a gradient's own gradient, or other results than the graph's: the call, run again."""
        model: Any = self._model()
        undo, goes_deeper = keep_for_undo(model), torch.is_grad_enabled()
        with torch.enable_grad(), node.autocast:
            default_generator(self._device).set_state(node.draws)
            # Views, so that no hook on an input or a weight is called twice.
            views = [source.view_as(source) for source in sources]
            inputs, names = iter(views), {id(w): name for name, w in model.named_parameters()}
            own = (next(inputs) if isinstance(v, Tensor) else v for v in leaves(self._given))
            arguments, options = with_leaves(self._given, own)
            weights = {names[id(weight)]: next(inputs) for weight in self._weights}
            with _reparametrize_module(model, weights, tie_weights=True):
                outputs = tensors(self._call(model, *arguments, **options))
        undo()
        pairs = [(output, seed) for output, seed in zip(outputs, seeds) if seed is not None]
        roots, given = map(list, zip(*pairs))
        return _gradients(roots, given, views, create_graph=goes_deeper)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, passes: GraphedPasses, *sources: Tensor) -> tuple[Tensor, ...]:
        node.passes = passes
        is_cast, dtype = torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")
        node.autocast = torch.autocast("cuda", dtype) if is_cast else contextlib.nullcontext()
        node.set_materialize_grads(False)
        node.save_for_backward(*sources)
        return tuple(passes.run_forward(node, sources))

    @staticmethod
    def backward(node: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *node.passes.run_backward(node, seeds)


def _gradients(roots: Any, seeds: Any, sources: list[Tensor], **options: bool) -> list[Any]:
    wanted = [source for source in sources if source.requires_grad]
    found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True, **options))
    return [next(found) if source.requires_grad else None for source in sources]


def _own_copy(leaf: Any) -> Any:
    is_tensor = isinstance(leaf, Tensor)
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_tensor else leaf


def _eagerly() -> Any:
    """Compiled code would hide its operators from the trace."""
    is_compiled = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """A weight's cast must be part of the graph."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
