"""One batch again and again: what the model could do if data cost nothing."""

from __future__ import annotations

from typing import Any

from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.records import Edit, Script

CEILING = {"reuse_batch": True}


class ReuseBatch(LoaderOption):
    setting = "reuse_batch"
    is_flag = False

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        return []
