"""The opening stays true where files are uneven, disturbed or short of trials."""

from dataclasses import replace
from itertools import permutations

import pytest

from tests.support.results import around, case, result
from tests.support.sentences import opening, terminal
from trainsweep.analysis.pooling import columns
from trainsweep.report.all_cases import all_cases
from trainsweep.report.blocks import plain_text
from trainsweep.report.glossary import glossary_blocks

WORKERS, BF16 = {"num_workers": 8}, {"amp": "bf16"}
A = result(case(around(1000)), case(around(2000), WORKERS), label="a")
B = result(
    case(around(1000)), case(around(1500), WORKERS), case(around(9000), WORKERS | BF16), label="b"
)


def script(file, rate, *, code, size, name="main", batch=64, **options):
    readings = {"batch_size_used": batch} if batch else {}
    found = result(
        case(around(rate), workload=name, **readings),
        baseline={"batch_size": batch or 1},
        code={name: code},
        data={name: {"kind": "script", "size": size}},
        file=f"{file}.json",
        **options,
    )
    return replace(found, cases=tuple(replace(own, is_command=True) for own in found.cases))


def test_a_faster_figure_on_terms_that_the_winner_lacks_is_told():
    text = opening(B, A)
    assert "At fp32, batch 64, a is the fastest, with 2,000 samples/s" in text
    assert "At bf16, batch 64, which a did not measure, b reaches 9,000 samples/s" in text
    assert "On b: The best case is [num_workers=8]. It trains 1,500 samples/s" in text


def test_a_machine_is_ranked_and_priced_on_an_undisturbed_case():
    cases = case(around(1200)), case(around(2000), WORKERS, disturbed=True)
    text = opening(result(*cases, label="dist"), B, dist=1, b=1)
    assert (
        "b is the fastest, with 1,500 samples/s in its best case: 1.25× the speed of dist" in text
    )
    assert "0.185 on b at 1.00 an hour and 0.231 on dist" in text
    assert "a faster case on dist was disturbed, and is left out" in text


def test_a_step_of_unknown_noise_gets_no_figure():
    both = WORKERS | {"fused_optimizer": True}
    text = opening(result(case(around(100)), case([550], WORKERS), case(around(520), both)))
    assert "cannot tell the effect of num_workers=8 or of fused_optimizer" in text
    assert "0.95" not in text
    assert "5.50" not in text


def test_a_note_that_every_measured_case_has_lists_no_rows():
    cases = [case(around(100 + n), {"num_workers": n}, note="Timed so.") for n in range(8)]
    text = terminal(result(*cases, case("skipped", BF16)))
    assert text.count("Timed so.") == text.count("- Every measured case: Timed so.") == 1
    assert "#6 and 1 more: Timed so." in terminal(result(*cases[:7], case(around(9), BF16)))


def test_different_scripts_of_one_name_on_one_machine_are_workloads():
    (column,) = columns(
        [
            script("mnist", 100, code="a", size=3000, machine={"torchvision": "1"}),
            script("words", 200, code="b", size=None, batch=None),
            script("hf", 300, code="c", size=10, name="hf"),
        ]
    )
    text = opening(column)
    for title, rate in (("main (mnist)", 100), ("main (words)", 200), ("hf", 300)):
        assert f"{title} on test The baseline trains {rate} samples/s." in text


def test_an_edited_script_is_compared_and_a_column_is_named_for_all_its_files():
    found = columns(
        [
            script("before", 100, code="a", size=10),
            script("after", 200, code="b", size=10),
            script("hf", 1000, code="c", size=10, name="hf"),
        ]
    )
    assert [column.name for column in found] == ["test (before + hf)", "test (after)"]
    text = opening(*found, test=3.6)
    assert "2.00× the speed of test (before + hf)" in text
    assert "hf On test (before + hf): The baseline trains 1,000 samples/s." in text
    assert text.endswith("a million samples cost 1.00 with the baseline.")
    assert "Left out" not in text
    assert "none measured" not in terminal(*found)


def test_a_scripts_unseen_batch_size_is_not_given_as_1():
    known = script("a", 100, code="a", size=10, label="a")
    unknown = script("b", 200, code="a", size=10, label="b", batch=None)
    assert "batch_size=1" not in terminal(known, unknown)
    lines = all_cases([known, unknown], {})[1]
    assert [line.fields["batch_size"] for line in lines] == [["64"], ["unknown"]]


def test_the_cause_of_a_missing_figure_is_in_the_opening():
    found = result(
        case("out_of_memory"), case(around(9), WORKERS), case("skipped", workload="skip"), label="n"
    )
    assert "the baseline was not measured (out of memory)." in opening(found)
    assert "skip On n: No case was measured (skipped)" in opening(found, A)
    assert "trains for real" not in opening(found, A)


OTHER_BATCH = result(case(around(5000)), baseline={"batch_size": 128}, label="c")


@pytest.mark.parametrize("machines", list(permutations([A, B, OTHER_BATCH])))
def test_a_machine_at_another_batch_is_said_to_be_that_in_any_order(machines):
    text = opening(*machines)
    assert text.startswith("net At fp32, batch 64, a is the fastest, with 2,000 samples/s")
    assert "Left out: c (measured only at batch 128)." in text


def test_a_praised_case_is_named_by_its_settings_before_any_note_on_it():
    cases = case(around(200), WORKERS), case(around(400), WORKERS | BF16, note="It varies.")
    text = terminal(result(case(around(100)), *cases))
    assert text.index("#3 (num_workers=8, amp=bf16) is 4.00×") < text.index("#3: It varies.")


def test_the_glossary_has_no_markup():
    text = plain_text(
        glossary_blocks([result(case(around(9), {"parallel": "ddp", "devices": 2}))], [])
    )
    assert "How many devices parallel uses" in text
