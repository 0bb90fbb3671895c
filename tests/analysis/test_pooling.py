"""Files as one column, and files from other releases."""

import pytest

from tests.support.results import around, case, document, result
from trainsweep.analysis.gate import Rules, gate
from trainsweep.analysis.pooling import columns
from trainsweep.analysis.ranking import rank
from trainsweep.plan.axes import Change
from trainsweep.result.read import parse_result
from trainsweep.result.readings import require_listed


def test_files_of_different_code_never_share_a_column():
    before = result(case(around(100)), code={"net": "a"}, file="before.json")
    after = result(case(around(200)), code={"net": "b"}, file="after.json")
    assert [column.name for column in columns([before, after])] == ["test (before)", "test (after)"]


def test_pooled_files_combine_each_reading_as_its_table_entry_says():
    def file(rate, **readings):
        return result(
            case(around(rate), compile_seconds=[60, 3, 3], flops_per_sample=2, **readings)
        )

    quiet = file(100, other_gpu_processes=0, host_leak_bytes_per_step=0, throttling=())
    shared = file(
        104, other_gpu_processes=[0, 1, 0], host_leak_bytes_per_step=[0, 0, 9], throttling=("hot",)
    )
    (pooled,) = columns([quiet, shared])[0].cases
    names = "compile_seconds", "other_gpu_processes", "host_leak_bytes_per_step", "throttling"
    assert [pooled.readings[name] for name in names] == [60, 1, 9, ["hot"]]
    assert pooled.number("flops_per_second") == pytest.approx(2 * pooled.rate)


def test_a_reading_that_the_table_lacks_cannot_be_recorded():
    with pytest.raises(KeyError, match="novel"):
        require_listed(["cpu_cores", "novel"])


def from_another_release(change, rate=100, **options):
    found = document(case(around(rate)), case(around(2 * rate), {"num_workers": 8}), **options)
    for entry in found["benchmarks"]:
        change(entry["params"])
    change(found["trainsweep"]["baselines"]["net"])
    return parse_result(found, "other.json")


@pytest.mark.parametrize(
    "change", [lambda s: s.update(novel=False), lambda s: s.pop("sleep_on_sync")], ids=["+", "-"]
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_setting_that_one_release_lacks_is_no_changed_baseline(change, order):
    sides = [[from_another_release(change)], [from_another_release(dict, rate=100.1)]][::order]
    found = gate(*sides, Rules())
    assert not found.count("regressed", "missing", "new")
    assert not [note for note in found.notes if "baseline of" in note]


def test_a_changed_baseline_is_paired_although_a_setting_is_unknown():
    later = from_another_release(lambda s: s.update(novel=False), baseline={"batch_size": 32})
    assert not gate([from_another_release(dict)], [later], Rules()).count("missing", "new")


def test_a_case_with_an_unknown_setting_is_not_called_speed_only():
    later = from_another_release(lambda s: s.update(novel=s["num_workers"] == 8))
    assert [row.change for row in rank(later)[0].rows] == [Change.UNRANKED, Change.SPEED]


def test_a_copy_of_a_run_from_before_it_was_resumed_is_not_pooled_with_it():
    whole = result(case([100, 101, 102]), run_id="one")
    part = result(case([100, 101]), run_id="one", scenario={"repeats": 3})
    assert part.partial
    assert [len(column.cases[0].trials) for column in columns([part, whole])] == [3]
