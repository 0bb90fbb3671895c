import numpy as np
import pytest
from scipy import stats

import trainsweep
from tests.support.results import around, case, result, save
from trainsweep.analysis.ranking import rank
from trainsweep.analysis.statistics import rate_interval, speedup
from trainsweep.plan.axes import Change
from trainsweep.report.blocks import plain_text
from trainsweep.report.ranked import ranked_blocks


def text_of(*cases):
    return plain_text(ranked_blocks(result(*cases)))


def test_the_statistics_agree_with_scipy():
    first, second = [1.0, 1.1, 0.95, 1.0], [1.3, 1.2, 1.25, 1.4]
    test = stats.ttest_ind(np.log(second), np.log(first), equal_var=False)
    ratio = speedup(first, second)
    assert (ratio.low, ratio.high) == pytest.approx(np.exp(test.confidence_interval()))
    assert (ratio.value, ratio.p_value) == pytest.approx((1.275, test.pvalue))
    expected = stats.ttest_1samp(-np.log(first), 0).confidence_interval()
    assert rate_interval(first) == pytest.approx(np.exp(expected))


def test_gains_are_kept_apart_by_what_they_change():
    (ranking,) = rank(
        result(
            case(around(100)),
            case(around(200), {"pin_memory": True}),
            case(around(300), {"pin_memory": True, "tf32": True}),
            case(around(400), {"amp": "bf16", "accumulation_steps": 2}),
            case(around(500), {"parallel": "dp", "devices": 2}, batch_norm=True),
            case(around(600), {"parallel": "dp"}, overhead_only=True),
            case(around(700), {"reuse_batch": True}),
        )
    )
    assert [[round(row.case.rate) for row in ranking.section(change)] for change in Change] == [
        [200, 100],
        [300],
        [500, 400],
        [700, 600],
    ]


def test_a_gap_within_the_noise_names_no_winner():
    text = text_of(case(around(100, 0.05)), case(around(104, -0.05), {"pin_memory": True}))
    assert "nothing beats the baseline" in text
    assert "best case" not in text


@pytest.mark.parametrize(
    ("rate", "spread", "sign"), [(101, 0.01, "~"), (104, 0.05, "1.04×?"), (160, 0.2, "1.60×?")]
)
def test_the_same_speed_is_not_written_like_too_few_trials(rate, spread, sign):
    other = case(around(rate, -spread), {"pin_memory": True})
    text = text_of(case(around(100, spread)), other)
    assert f" {sign} " in next(line for line in text.splitlines() if "1  pin_memory" in line)
    assert ("~" in text) == (sign == "~")


def test_two_leaders_within_the_noise_share_the_lead():
    cases = [case(around(100)), case(around(300), {"pin_memory": True})]
    assert "best case is #1 (pin_memory). It trains 300 samples/s, 3.00× as fast" in text_of(*cases)
    assert "within the noise" not in text_of(*cases)
    tied = text_of(*cases, case(around(301), {"num_workers": 8}))
    assert "It is within the noise of #2." in " ".join(tied.split())


def test_one_trial_names_no_winner():
    text = text_of(case([100]), case([300], {"pin_memory": True}))
    assert "3.00×?" in text
    assert "best case" not in text
    assert "one trial is too few to tell #1 from the baseline" in " ".join(text.split())


def test_equal_cases_rarely_get_a_winner_however_many_there_are():
    rng = np.random.default_rng(0)

    def has_winner():
        cases = [case(list(rng.lognormal(5, 0.03, 3)), {"num_workers": n}) for n in range(4, 24)]
        return bool(rank(result(*cases))[0].leader(Change.SPEED))

    assert sum(has_winner() for _ in range(100)) <= 5


def test_the_table_fits_100_columns_with_every_setting_changed():
    everything = dict.fromkeys(
        ["tf32", "channels_last", "cudnn_benchmark", "fused_optimizer"], True
    )
    everything |= {"data_on": "device", "transform_on": "device", "batch_size": 4096, "amp": "bf16"}
    text = text_of(case(around(100)), case(around(1_234_567), everything, gpu_utilization=100))
    assert max(map(len, text.splitlines())) <= 100
    assert all(word in text for word in [*everything, "1,234,567", "100%"])


def test_speedup_never_crosses_workloads_or_arguments(tmp_path):
    path = save(
        tmp_path / "r.json",
        case(around(100)),
        case(around(50), {"args.width": 2}),
        case(around(150), {"args.width": 2, "tf32": True}),
        case(around(70), {"args.width": 3, "tf32": True}),
        case(around(10), workload="other"),
        case("skipped", {"tf32": True}, workload="other"),
    )
    speedups = trainsweep.load(path).speedup.fillna(-1).tolist()
    assert speedups == pytest.approx([1, 1, 3, -1, 1, -1])


def test_every_case_that_a_budget_left_out_is_named_and_so_are_too_few_trials():
    others = [case("not_run", {"num_workers": n}) for n in range(5, 10)]
    found = result(
        case(around(100)), *others, scenario={"repeats": 3, "max_repeats": 9, "budget": 5}
    )
    text = " ".join(plain_text(ranked_blocks(found)).split())
    assert all(f"[num_workers={n}]" in text for n in range(5, 10))
    assert "left out 5 of 6 cases, and had time for only 3 trials" in text


@pytest.mark.parametrize(("gain", "is_best"), [(1.004, False), (1.03, True)])
def test_a_gain_under_one_percent_is_the_same_speed(gain, is_best):
    rates = [100] * 8 + [97] * 7
    faster = [100 * gain] * 8 + [101 * gain] * 7
    found = result(case(rates), case(faster, {"fused_optimizer": True}))
    assert (rank(found)[0].leader(Change.SPEED) is not None) == is_best
