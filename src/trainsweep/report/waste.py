"""Wasted work, in words."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from trainsweep.analysis.remedies import showed_no_gain
from trainsweep.analysis.statistics import times
from trainsweep.optimizations import BY_SETTING
from trainsweep.optimizations.remover import CacheOfWork
from trainsweep.report.blocks import Block, Item


def waste_items(found: Sequence[Mapping[str, Any]]) -> list[Block]:
    return [Item(_sentences(waste, found)) for waste in found]


def _sentences(waste: Mapping[str, Any], all_found: Sequence[Mapping[str, Any]]) -> str:
    place, setting = waste["place"], waste["setting"]
    text = f"{PurePath(place[0]).name}:{place[1]}: " if place else ""
    text += waste["text"] + (f" ({waste['share']:.0%} of the time)." if waste["share"] else ".")
    if refusal := waste.get("refusal"):
        return f"{text} It cannot be taken out as it stands. {refusal}"
    if (gain := waste.get("most_gain")) and showed_no_gain(waste):
        return f"{text} A trial with {setting} showed no gain: it was {times(gain)} as fast."
    text += f" {waste['cure'][0].upper()}{waste['cure'][1:]}."
    if gain:
        together = sum(own["setting"] == setting and own["is_removable"] for own in all_found) > 1
        when = ", once the first epoch has filled it" * issubclass(BY_SETTING[setting], CacheOfWork)
        what = f"{setting}, which takes out the other leftovers too" if together else setting
        text += f" Measured with {what}: {times(gain)} as fast{when}."
    return str(text)
