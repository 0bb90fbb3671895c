import pytest

from trainsweep.process.jobs import Failure
from trainsweep.run.fitting import accumulation_advice, largest_batch


def memory_for(most, skipped=()):
    def attempt(size, steps=1):
        if size in skipped:
            return Failure("skipped", "")
        return None if size <= most else Failure("out_of_memory", "")

    return attempt


@pytest.mark.parametrize("limit", [1, 10, 16, 100, 300])
def test_the_search_is_exact(limit):
    assert all(largest_batch(memory_for(most), limit) == min(most, limit) for most in range(1, 320))


def test_a_size_ruled_out_by_its_last_batch_does_not_end_the_search():
    assert largest_batch(memory_for(200, skipped={16, 60}), 1000) == 200
    assert largest_batch(memory_for(200, skipped={100}), 100) == 99


def test_where_nothing_fits_the_outcome_says_so():
    assert largest_batch(memory_for(0), 100).status == "out_of_memory"
    assert "Even batch_size = 1" in accumulation_advice(memory_for(0), 8, 1)


def test_advice_keeps_the_effective_batch_exactly():
    assert "batch_size = 15 with accumulation_steps = 6" in accumulation_advice(
        memory_for(20), 45, 2
    )
