import json
from xml.etree import ElementTree

import numpy as np
import pytest

from scripts import check_gate
from tests.support.commands import call
from tests.support.results import around, case, save
from trainsweep.analysis.verdict import alpha_at, judge
from trainsweep.errors import InputError
from trainsweep.plan.thresholds import read_gate

STEADY = 0.002
TF32 = {"tf32": True}


@pytest.fixture
def gate(tmp_path):
    def run(old, new, *options, **candidate):
        save(tmp_path / "old.json", *old)
        save(tmp_path / "new.json", *new, **candidate)
        done = call("gate", tmp_path / "old.json", tmp_path / "new.json", *options)
        done.text = " ".join(done.stdout.split())
        return done

    return run


def steady(rate, cell=None, **readings):
    return case(around(rate, STEADY), cell, **readings)


@pytest.mark.parametrize(
    ("rate", "spread", "verdict", "status", "strict"),
    [
        (80, STEADY, "regressed", 1, 1),
        (97, STEADY, "unchanged", 0, 0),
        (100, STEADY, "unchanged", 0, 0),
        (125, STEADY, "improved", 0, 0),
        (90, 0.05, "unclear", 0, 3),
        (94, 0, "regressed", 1, 1),
        (96, 0, "unchanged", 0, 0),
    ],
)
def test_verdicts_and_exit_statuses(gate, rate, spread, verdict, status, strict):
    sides = [case(around(100, spread))], [case(around(rate, spread))]
    (found,) = json.loads(gate(*sides, "--format=json").stdout)["cases"]
    assert (found["verdict"], found["change"]) == (verdict, pytest.approx(100 / rate - 1))
    assert (gate(*sides).returncode, gate(*sides, "--strict").returncode) == (status, strict)


def test_an_unclear_case_says_what_would_settle_it_and_the_last_line_counts_it(gate):
    done = gate([case(around(100, 0.05))], [case(around(90, 0.05))])
    assert "could have shown +20.7% in time; about 6 repeats would settle it" in done.text
    assert "drift between runs is not covered" in done.text
    assert done.stdout.splitlines()[-1] == "Passed: 0 regressed, 1 unclear."


def test_the_repeats_that_it_names_do_settle_it():
    def sides(count):
        noise = np.arange(count) - (count - 1) / 2
        noise *= 0.04 / noise.std(ddof=1)
        return tuple(np.exp(noise)), tuple(1.1 * np.exp(noise))

    needed = judge(sides(3), 0.05, 1e-4).repeats_needed
    assert [judge(sides(n), 0.05, 1e-4).verdict for n in (needed - 1, needed)] == [
        "unclear",
        "regressed",
    ]


def test_one_trial_is_never_a_regression_in_time(gate):
    assert gate([case([100])], [case([50])], "--strict").returncode == 3


def test_memory_and_cpu_time_are_gated_and_what_moved_is_named(gate):
    old = steady(100, peak_memory_bytes=1000, cpu_seconds_per_sample=1.0, data_wait_share=0.04)

    def status(**readings):
        return gate([old], [steady(100, **old["readings"] | readings)]).returncode

    assert [status(peak_memory_bytes=size) for size in (1040, 1060)] == [0, 1]
    assert [status(cpu_seconds_per_sample=time) for time in (1.08, 1.12)] == [0, 1]
    assert (
        "waiting for data rose from 4% to 31%"
        in gate([old], [steady(70, data_wait_share=0.31)]).text
    )


def test_thresholds_come_from_the_scenario_the_flag_and_single_cases(gate):
    old, new = ([steady(rate), steady(rate, TF32)] for rate in (100, 90))

    def regressed(table, *options):
        scenario = {"repeats": 3, "gate": table}
        found = json.loads(gate(old, new, "--format=json", *options, scenario=scenario).stdout)
        return [entry["verdict"] == "regressed" for entry in found["cases"]]

    assert regressed({"threshold": "20%"}) == [False, False]
    assert regressed({"threshold": "20%"}, "--threshold=2.5%") == [True, True]
    assert regressed({"cases": {"net[*tf32]": {"threshold": "20%"}}}, "--threshold=5") == [
        True,
        False,
    ]
    with pytest.raises(InputError, match=r"gate\.threshold is 0\.05, but it must be a percentage"):
        read_gate({"threshold": 0.05}, "gate")


@pytest.mark.parametrize("now", [None, "skipped", "failed", "out_of_memory", "diverged", "timeout"])
def test_a_case_that_is_gone_fails_unless_it_is_allowed(gate, now):
    sides = [steady(100), steady(100, TF32)], [steady(100), *([case(now, TF32)] if now else [])]
    assert gate(*sides).returncode == gate(*sides, "--allow-missing=*bf16*").returncode == 1
    assert gate(*sides, "--allow-missing=net[batch_size=64,num_workers=4,tf32]").returncode == 0


def test_a_changed_baseline_pairs_cases_by_their_place(gate):
    old = [steady(100), steady(100, TF32), steady(40, {"num_workers": 0})]
    done = gate(old, [steady(40), steady(40, TF32)], baseline={"batch_size": 64})
    assert done.stdout.splitlines()[-1] == "Failed: 2 regressed, 0 unclear, 1 unchanged."
    assert "changed from [num_workers=4] to [num_workers=0]" in done.text


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("gpu", {"machine": {"gpu": None}}),
        ("cpu", {"machine": {"cpu": "Other"}}),
        ("cores", {"machine": {"usable_cores": 2}}),
        ("data", {"data": {"net": {"fingerprint": "other"}}}),
    ],
)
def test_another_machine_or_data_set_is_refused_unless_allowed(gate, field, change):
    done = gate([steady(100)], [steady(100)], **change)
    assert (done.returncode, f"--allow {field}" in done.stderr) == (2, True)
    assert gate([steady(100)], [steady(100)], f"--allow={field}", **change).returncode == 0


def test_new_software_is_shown_and_a_large_gain_asks_for_a_new_baseline(gate):
    done = gate([steady(100)], [steady(200)], machine={"torch": "3.0"}, label="other")
    assert done.returncode == 0
    assert "torch changed from 2.11.0 to 3.0" in done.text
    assert "Record a new baseline" in done.text


def test_no_false_comfort(gate, tmp_path):
    assert "nothing to compare" in gate([steady(100)], [steady(100, workload="other")]).stderr
    assert "partial" in gate([steady(100)], [steady(100), case([], TF32)]).stderr
    assert call("gate", tmp_path / "none.json", tmp_path / "old.json").returncode == 2


def test_the_same_run_on_both_sides_is_bad_input(tmp_path):
    run = save(tmp_path / "runs" / "a.json", steady(100))
    save(tmp_path / "runs" / "b.json", steady(101))
    copy = tmp_path / "copy.json"
    copy.write_text(run.read_text().replace('"label": "test"', '"label": "other"'))
    for baseline in (run, copy, tmp_path / "runs"):
        done = call("gate", baseline, run)
        assert (done.returncode, "the same run is on both sides" in done.stderr) == (2, True)


def test_with_several_files_a_side_drift_between_runs_counts_as_noise(tmp_path):
    for side, rates in (("old", (100, 115, 90)), ("new", (85, 100, 92))):
        for rate in rates:
            save(tmp_path / side / f"{rate}.json", steady(rate))
    assert call("gate", tmp_path / "old/100.json", tmp_path / "new/85.json").returncode == 1
    done = call("gate", tmp_path / "old", tmp_path / "new")
    assert (done.returncode, "3 against 3" in done.stdout) == (0, True)


def test_junit_keeps_names_as_text(gate, tmp_path):
    old, new = ([steady(100), steady(rate, {"args.x": "<&\x01"})] for rate in (100, 50))
    gate(old, new, "--junit", tmp_path / "j.xml")
    (suite,) = ElementTree.parse(tmp_path / "j.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "<&" in suite[1].get("name")
    assert suite[1][0].get("message").startswith("regressed, time +100.0%")
    assert suite[1][0].text.startswith("regressed, time +100.0%")  # all that GitLab shows


def test_a_missing_baseline_gets_its_remedy(tmp_path):
    done = call("gate", "no base.json", save(tmp_path / "new.json", steady(100)))
    assert (done.returncode, "--repeats 8 --out 'no base.json'" in done.stderr) == (2, True)


def test_other_projects_files_fall_back_to_the_threshold(shared_data):
    old, new = sorted((shared_data / "pytest-benchmark").glob("lagom*"))
    done = call("gate", old, new)
    assert (done.returncode, "fell back" in done.stdout) == (0, True)
    assert done.stdout.endswith("3 improved, 1 new.\n")
    assert call("gate", new, old).returncode == 1


def test_testing_after_every_trial_spends_no_more_than_the_whole_error_rate():
    assert 0.99 < sum(map(alpha_at, range(3, 1000))) <= 1


def test_noise_alone_rarely_fails_and_a_planted_slow_down_does():
    rng = np.random.default_rng(0)

    def failures(run, count, slower=0.0):
        worlds = (
            check_gate.World(rng, check_gate.read_spreads(check_gate.H100_NOISE), slower)
            for _ in range(count)
        )
        return sum(run(world).exit_status(strict=False) for world in worlds)

    assert failures(check_gate.stored(3), 300) <= 3
    assert failures(check_gate.against, 5, slower=0.15) == 5
