"""An optimisation that finds work which a script need not do, and takes it out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, ClassVar

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import Optimization
from trainsweep.optimizations.records import Edit, Move, Script, Situation, Stage, Waste, waste_in
from trainsweep.optimizations.run import ScriptFacts

LEAST_SHARE = 0.05
"""Of the time. What costs less is not named."""


class WasteRemover(Optimization):
    """Its evidence is what `find` gives, as JSON. The `notice_` methods only ever look."""

    for_workloads = is_flag = False
    not_for_scripts = (False,)
    nothing: ClassVar[str]
    """That there is no such waste, as a clause."""

    @classmethod
    def found_in(cls, evidence: Mapping[str, Any]) -> list[dict[str, Any]]:
        return waste_in({cls.setting: evidence.get(cls.setting)})

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        if any(found["is_removable"] for found in cls.found_in(at.evidence)):
            yield Move([{cls.setting: True}], stage=Stage.FIRST)

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        found = (own for own in cls.found_in(script.evidence) if own["is_removable"])
        return [Edit("line", code=own["code"], at=own["place"], title=own["cure"]) for own in found]

    @classmethod
    def before_script(cls, *, is_chosen: bool, is_real: bool) -> None:
        """Before the script's first line, and so without torch."""

    def after_import(self, run: ScriptFacts) -> None:
        """Once torch is imported."""

    def detect(self, run: Any) -> Any:
        if not (run.is_script and run.looks):
            return None
        try:
            found = self.find(run)
        except Exception:  # a look that fails finds nothing, and stops nothing else
            return None
        if not found:
            raise Unsupported(self.nothing)
        return {"waste": [asdict(own) for own in found]}

    def find(self, run: ScriptFacts) -> list[Waste]:
        raise NotImplementedError

    def notice_pass(self, run: ScriptFacts, loader: Any, record: Any) -> None:
        """Before each pass over any loader."""

    def notice_validation(self, run: ScriptFacts, record: Any) -> None:
        """Before a validation's forward pass that tracks gradients."""

    def notice_call(self, run: ScriptFacts, model: Any, inputs: Any) -> None:
        """Before a forward pass that trains. This and the next two come in the first steps only."""

    def notice_backward(self, run: ScriptFacts, loss: Any) -> None:
        pass

    def notice_update(self, run: ScriptFacts, optimizer: Any) -> None:
        pass

    def around_modules(self, run: ScriptFacts) -> Any:
        """Asked before each of the first two steps: what is to make every module's call in it."""
        return None


class CacheOfWork(WasteRemover):
    """It pays from the second epoch on, so `hook/filling.py` fills it before a trial's clock."""

    def find(self, run: ScriptFacts) -> list[Waste]:
        return self.find_repeated(run) if run.epochs != 1 and run.ranks == 1 else []

    def find_repeated(self, run: ScriptFacts) -> list[Waste]:
        raise NotImplementedError

    def hits(self, run: ScriptFacts) -> int:
        raise NotImplementedError

    def fit_share(self, run: ScriptFacts) -> float:
        """Of an epoch's samples, those that there is room for."""
        raise NotImplementedError
