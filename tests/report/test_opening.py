"""The opening is true and complete, in the report and in the terminal."""

from dataclasses import replace

import pytest

from tests.support.results import (
    NO_GPU,
    around,
    case,
    gpu_run,
    large_grid,
    result,
    save_foreign,
    scaling_run,
)
from tests.support.sentences import opening, terminal
from trainsweep.analysis.ranking import rank
from trainsweep.analysis.table import long_table
from trainsweep.report.blocks import Item, Table
from trainsweep.report.names import row_words
from trainsweep.report.ranked import ranked_blocks
from trainsweep.result.read import read_results

WORKERS, BF16 = {"num_workers": 8}, {"amp": "bf16"}


def machine(label, rates, **options):
    return result(case(rates), label=label, **options)


def test_a_gain_is_credited_to_the_settings_that_made_it():
    text = opening(
        result(
            case(around(100)), case(around(222), WORKERS), case(around(226, -0.02), WORKERS | BF16)
        )
    )
    assert "The best case is #1 (num_workers=8). It trains 222 samples/s, 2.22× as fast" in text
    assert (
        "With other precision, #3 (num_workers=8, amp=bf16) is 2.26× as fast as the baseline, which"
        " is within the noise of #1. From #1: amp=bf16 gives no gain beyond the noise."
    ) in text


def test_a_setting_that_slows_a_winner_is_not_praised():
    text = opening(
        result(
            case(around(100)),
            case(around(400), WORKERS),
            case(around(200), WORKERS | {"batch_size": 8}),
        )
    )
    assert (
        "2.00× as fast as the baseline, but slower than #1. From #1: batch_size=8 gives 0.50×"
        in text
    )


def test_settings_that_were_not_measured_apart_share_the_credit():
    text = opening(result(case(around(100)), case(around(226), WORKERS | BF16)))
    assert "The best case is #2 (num_workers=8, amp=bf16)" in text
    assert "but with other precision. Its settings were measured only together" in text


def test_a_case_that_changes_what_is_learned_is_never_the_best_case():
    text = opening(result(case(around(100)), case(around(300), {"batch_size": 512})))
    assert "best case" not in text
    assert "#2 (batch_size=512) is 3.00× as fast as the baseline. Check that it learns" in text


def test_a_faster_case_that_could_not_be_tested_is_mentioned():
    found = result(case(around(100)), case(around(200), WORKERS), case([900], {"compile": True}))
    assert "The best case is #2 (num_workers=8)" in opening(found)
    assert "could not tell whether #1 would be faster" in opening(found)


def test_every_workload_is_covered():
    def run(label, factor):
        gains = [case(around(n * factor), workload=f"w{n}") for n in range(1, 7)]
        return result(*gains, case("failed", workload="broken"), label=label)

    alone, both = opening(run("A", 1)), opening(run("A", 1), run("B", 2))
    for n in range(1, 7):
        assert f"w{n} on A The baseline trains {n}.00 samples/s." in alone
        assert f"w{n} At fp32, batch 64, B is the fastest, with {2 * n:#.3g} samples/s" in both
    assert "broken on A No case was measured (failed)" in alone
    assert "broken On A: No case was measured (failed)" in both


def test_it_carries_the_warnings_and_the_terminal_gives_each_once():
    found = result(
        case(around(100)),
        case(around(300), WORKERS, note="The GPU was throttled: hot."),
        case(around(90), {"tf32": True}, gpu_leak_bytes_per_step=2**20, note="A detail."),
        case("failed", {"compile": True}),
    )
    found = replace(found, partial=True)
    warnings = "This result is partial", "throttled: hot", "grows by 1.0 MiB", "[compile]: failed"
    for machines in ([found], [machine("other", around(9)), found]):
        assert all(text in opening(*machines) for text in warnings)
        assert "A detail" not in opening(*machines)
        assert [terminal(*machines).count(text) for text in (*warnings, "A detail")] == [1] * 5


def test_the_time_to_a_target_is_told_and_a_case_that_misses_it_is_not_the_best():
    text = opening(scaling_run())
    assert "The best case is #2 (parallel=ddp, devices=2)" in text
    assert (
        "devices=2) has the shortest median time to a score of 0.6: 55 s. #1 did not reach" in text
    )


def test_the_fastest_machine_is_tested_against_every_other():
    a, b, noisy = machine("A", around(200)), machine("B", around(100)), machine("C", [60, 90, 250])
    assert "A is the fastest, with 200 samples/s in its baseline: 2.00× the speed of B." in opening(
        a, b
    )
    assert "A reaches 200 samples/s in its baseline, which is within the noise of C." in opening(
        a, b, noisy
    )


def test_the_cheapest_has_its_prices_its_terms_and_who_was_left_out():
    machines = [machine(name, around(rate)) for name, rate in (("A", 1000), ("B", 500), ("C", 9))]
    text = opening(*machines, machine("D", "out_of_memory"), A=3.6, B=0.9, D=0.1)
    assert (
        "At fp32, batch 64, a million samples cost 0.500 on B at 0.90 an hour and 1.00 on A at 3.60"
        " an hour. B, in its baseline, is the cheapest."
        " Left out: D (none measured) and C (no price)."
    ) in text


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (case(around(501)), "is within the noise of that on A"),
        (case([900]), "cannot be told from that on A"),
        (case(around(900), disturbed=True), "cannot be told from that on A"),
    ],
)
def test_the_cheapest_is_tested_against_the_noise(other, verdict):
    text = opening(machine("A", around(1000)), result(other, label="B"), A=2.0, B=1.0)
    assert f"The cost on B, in its baseline, {verdict}" in text
    assert "cheapest" not in text


def test_another_winner_at_another_precision_is_told():
    def run(label, plain, bf16):
        return result(case(around(plain)), case(around(bf16), BF16), label=label)

    text = opening(run("A", 200, 300), run("B", 100, 900))
    assert "At fp32, batch 64, A is the fastest" in text
    assert "At bf16, batch 64, B is the fastest, with 900 samples/s" in text


def test_each_of_other_projects_benchmarks_counts(tmp_path):
    files = [
        save_foreign(tmp_path / "old.json", a=1.0, b=1.0, c=1.0, gone=1.0),
        save_foreign(tmp_path / "new.json", a=1.0, b=1.02, c=10.0),
        save_foreign(tmp_path / "next.json", a=0.5, b=0),
    ]
    text = opening(machine("A", around(9)), *read_results(files))
    assert "The baseline trains 9.00 samples/s" in text
    assert (
        "new against old, 3 in common. 1 is slower: c at 0.10× the speed. 2 are within 10%."
        " 1 is timed in only one of the two."
    ) in text
    assert "next against old, 1 in common. 1 is faster: a at 2.00× the speed." in text
    assert "In next, there is no timing for b." in text


def test_a_gpu_run_leads_with_its_answer_and_repeats_no_list_of_settings():
    blocks = ranked_blocks(result(*gpu_run()))
    assert blocks[1].text.startswith("The best case is #1 (transform_on=device, data_on=device,")
    assert blocks[2].text == (
        "Step by step from the baseline: transform_on=device, data_on=device together give 1.94×;"
        " fused_optimizer gives 1.15×; cuda_graph gives 2.82×; sleep_on_sync gives no gain beyond"
        " the noise."
    )
    (table,) = (block for block in blocks if isinstance(block, Table))
    changes = [row[1] for row in table.rows if not isinstance(row, str)]
    assert changes[:4] == [
        "#2 + sleep_on_sync",
        "#3 + cuda_graph",
        "#4 + fused_optimizer",
        "transform_on=device, data_on=device",
    ]
    assert changes[7:9] == ["#9 + compile", "#1 + amp=bf16, channels_last, cudnn_benchmark"]
    assert sum(isinstance(block, Item) for block in blocks[blocks.index(table) :]) == 5


def test_a_long_table_spells_its_rows_out():
    (ranking,) = rank(result(*large_grid()))
    assert row_words(ranking) == {row.case.id: row.words for row in ranking.rows}


def test_advice_goes_beyond_the_best_case_and_not_to_the_rows_below_it():
    text = terminal(result(*gpu_run()[:9]))
    assert text.count("Try ") == 1
    assert "#1 is held back by its Python code" in text
    assert "Try cuda_graph with" in text


def test_without_a_gpu_computation_is_not_called_device_except_in_the_stored_column():
    found = result(case(around(100), data_wait_share=0.01, cpu_cores=2), machine=NO_GPU)
    (table,) = (block for block in ranked_blocks(found) if isinstance(block, Table))
    assert (table.rows[1][-1], "GPU" in table.columns) == ("compute", False)
    assert "device" not in terminal(found, replace(found, label="other"))
    assert long_table([found], {})[1][0]["bottleneck"] == "device"
