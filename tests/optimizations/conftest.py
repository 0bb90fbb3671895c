import pytest
from torch import nn


@pytest.fixture
def widths(monkeypatch):
    """Of each batch that an embedding of 30 words is given."""
    seen, embed = [], nn.functional.embedding

    def embedding(ids, weight, *more, **options):
        seen.extend(ids.shape[1:] if len(weight) == 30 else ())
        return embed(ids, weight, *more, **options)

    monkeypatch.setattr(nn.functional, "embedding", embedding)
    return seen
