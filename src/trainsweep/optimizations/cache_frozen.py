"""Keeping the outputs of a model's frozen part. `runtime/caches/frozen.py` is the cache."""

from __future__ import annotations

from typing import Any

from trainsweep.optimizations.records import Waste
from trainsweep.optimizations.remover import LEAST_SHARE, CacheOfWork
from trainsweep.optimizations.run import ScriptFacts

_EPOCHS_TO_REPEAT = 1.25
_CALLS_TO_STAY_CHANGED = 4
_IN_ORDER = "torch.utils.data.DataLoader({dataset}, 64, generator=torch.Generator())"
_WITHIN = f"""\
# Before the loader is made, where a sample is (x, y) and x goes straight to that part:
kept, part = [], {{model}}.get_submodule({{last!r}})
hook = part.register_forward_hook(lambda _, x, out: kept.append(out.cpu()))
with torch.no_grad():
    in_order = {_IN_ORDER}
    labels = [({{model}}({{x}}), y)[1] for x, y in in_order]
hook.remove()
{{dataset}} = torch.utils.data.TensorDataset(torch.cat(kept), torch.cat(labels))
for name in {{names}}:
    {{model}}.set_submodule(name, torch.nn.Identity())"""
_WHOLE = f"""\
# Before the loader is made, where a sample is (x, y). Each batch then brings the output too:
with torch.no_grad():
    in_order = {_IN_ORDER}
    batches = [(x, y, {{model}}({{x}}).cpu()) for x, y in in_order]
{{dataset}} = torch.utils.data.TensorDataset(*map(torch.cat, zip(*batches)))"""
_NO_REPEATS = "The frozen part's input does not repeat."
_CHANGED = (
    "The frozen part has changed: its mode, its hooks, which weights train, or an attribute or a"
    " variable that it reads."
)
_SHARED = "Each of its ranks or replicas gets other samples in each epoch."


class CacheFrozen(CacheOfWork):
    setting = "cache_frozen"
    rivals = ("compile", "cuda_graph")
    nothing = "no costly part of its models is frozen, and gets the same input in every epoch"
    idle_cause = (
        "no costly part of its models is frozen. One with dropout or BatchNorm in training mode is"
        " not, nor is one that reads a variable that changes. A compiled one cannot be reached"
    )

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._look: Any = None
        self._cache: Any = None
        self._found: list[tuple[Waste, Any, Any]] = []
        """Each with its chain of modules, and the sums of their weights in the second step."""

    def around_modules(self, run: ScriptFacts) -> Any:
        """The setting needs the first step. A look waits for the second, which is timed better."""
        if self._look is not None and self.value:
            self._begin(run)
        elif self._look is not None:
            self._note(run)
        self._look = None
        if run.steps == (0 if self.value else 1) and (self.value or run.looks):
            from trainsweep.runtime.caches.frozen_look import FrozenLook

            self._look = FrozenLook(keeps_inputs=bool(self.value))
        return self._look and self._look.call

    def _begin(self, run: ScriptFacts) -> None:
        from trainsweep.runtime.caches.frozen import FrozenCache

        if run.ranks > 1 or run.replicas > 1:
            run.refusals[self.setting] = _SHARED
        elif chains := self._look.chains():
            self._cache = FrozenCache(
                chains, run.free_bytes, lambda why: run.refusals.setdefault(self.setting, why)
            )
        elif rival := next((key for key in self.rivals if run.wanted.get(key)), None):
            run.refusals[self.setting] = f"It does not work together with {rival}."

    def _note(self, run: ScriptFacts) -> None:
        names = {id(part): name for model in run.models for name, part in model.named_modules()}
        for chain in self._look.chains():
            # Without a loader, a draw may well choose the batch's samples.
            share = min(chain.seconds / run.seconds, 1) if chain.repeats or not run.loader else 0
            ends = (names.get(id(p)) or type(p).__name__ for p in (chain.parts[0], chain.parts[-1]))
            part = " to ".join(dict.fromkeys(ends))
            text = f"The frozen part ({part}) computes the same again for a sample that it has seen"
            cure = f"if {part} treats each row by itself, compute its output once and train on that"
            if share >= LEAST_SHARE:
                code = _edit(run, chain, [names.get(id(each)) for each in chain.parts])
                waste = Waste("frozen", text, cure, chain.place, share, ("forward",), code)
                self._found.append((waste, chain, _sums(chain)))

    def find_repeated(self, run: ScriptFacts) -> list[Waste]:
        found = [waste for waste, chain, sums in self._found if _sums(chain) == sums]
        return [] if not found or run.replicas > 1 or _has_random_samples(run) else found

    def after_update(self, run: Any, optimizer: Any) -> None:
        chains = list(self._cache.chains.values()) if self._cache else []
        if chains and all(chain.changed_calls >= _CALLS_TO_STAY_CHANGED for chain in chains):
            self._cache.stop(_CHANGED)
        elif chains and not self.hits(run):
            most = _EPOCHS_TO_REPEAT * (run.epoch_samples() or float("inf"))
            if all(chain.misses > most or (chain.is_full and not run.loader) for chain in chains):
                from trainsweep.runtime.caches.chain import MOVES

                self._cache.stop(MOVES if any(own.has_moved for own in chains) else _NO_REPEATS)

    def in_effect(self, run: Any) -> bool:
        chains = self._cache.chains.values() if self._cache else ()
        return self.setting not in run.refusals and any(chain.stores for chain in chains)

    def hits(self, run: ScriptFacts) -> int:
        return sum(chain.hits for chain in self._cache.chains.values()) if self._cache else 0

    def fit_share(self, run: ScriptFacts) -> float:
        return float(self._cache.fit_share(run.epoch_samples() or 0)) if self._cache else 0.0


def _edit(run: ScriptFacts, chain: Any, names: list[str | None]) -> str:
    """`names` are those of its parts within their model. A whole model has none."""
    from trainsweep.runtime.places import users_name

    owners = (own for own in run.models if any(part is chain.parts[0] for part in own.modules()))
    dataset = run.training_pass.loader.dataset if run.training_pass else None
    model = users_name(next(owners) if all(names) else chain.parts[0], dataset)
    return (_WITHIN if all(names) else _WHOLE).format(
        model=model or ("model" if all(names) else "frozen"),
        dataset=(dataset is not None and users_name(dataset)) or "dataset",
        x="x.cuda()" if next(chain.parts[0].parameters()).is_cuda else "x",
        last=names[-1],
        names=names,
    )


def _sums(chain: Any) -> Any:
    from trainsweep.runtime.caches.frozen_state import weight_sums

    return weight_sums([weight for part in chain.parts for weight in part.parameters()])


def _has_random_samples(run: ScriptFacts) -> bool:
    from trainsweep.runtime.caches.sample_look import fixed_part
    from trainsweep.runtime.stand_in import is_random

    if (current := run.training_pass) is None:
        return False
    if run.may_read_samples:
        return is_random(current.loader)
    return bool((part := fixed_part(current.loader, may_read=False)) and part.is_random)
