"""How tables, plots and sentences refer to cases."""

from collections.abc import Sequence

from trainsweep.analysis.effects import added, parents
from trainsweep.analysis.ranking import Ranking

_MOST_CHAINED = 40  # rows. In a longer table, the row that is referred to is too far to look up.


def row_words(ranking: Ranking) -> dict[str, str]:
    """Each measured case, by id, as the change from the row that it builds on: `#4 + compile`."""
    words = {row.case.id: row.words for row in ranking.rows}
    below = parents(ranking) if len(ranking.rows) <= _MOST_CHAINED else {}
    for row in ranking.rows:
        if (parent := below.get(row.case.id)) and not parent.is_baseline:
            words[row.case.id] = f"{ranking.places[parent.case.id]} + {added(ranking, row, parent)}"
    return words


def listed(names: Sequence[str], most: int = 6) -> str:
    """A few of the names, and how many more there are. Long names get less room."""
    most = most if all(len(name) < 8 for name in names) else 2
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def joined(parts: Sequence[str]) -> str:
    """All of the parts, as in `a, b and c`."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
