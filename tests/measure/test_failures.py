import pytest

from trainsweep.measure.failures import explain


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("unable to write to file </torch_1_2_0>: No space left on device (28)", "--shm-size"),
        ("unable to resize file </torch_1_2_0> to the right size: File too large", "--shm-size"),
        ("unable to allocate shared memory(shm) for file </torch_1_2_0>", "--shm-size"),
        ("DataLoader worker (pid 7) is killed by signal: Bus error.", "--shm-size"),
        ("unable to open shared memory object </torch_1_2_0>: Too many open files", "ulimit -n"),
        ("received 0 items of ancdata", "ulimit -n"),
    ],
)
def test_each_way_that_torch_words_a_shortage_gets_its_remedy(message, remedy):
    outcome = explain(RuntimeError(message))
    assert (outcome.status, remedy in outcome.reason) == ("failed", True)


def test_a_file_of_the_users_that_cannot_be_written_is_not_blamed_on_shared_memory():
    assert "--shm-size" not in explain(RuntimeError("unable to write to file <cache.bin>")).reason
