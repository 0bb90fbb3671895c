"""Tests and intervals where the sides differ in count or noise, drift together, or stall."""

import json
from dataclasses import replace

import numpy as np
import pytest

from scripts import check_gate
from tests.support.results import case, result
from trainsweep.analysis.gate import Rules, gate
from trainsweep.analysis.ranking import rank
from trainsweep.analysis.sequential import next_pair
from trainsweep.analysis.statistics import speedup
from trainsweep.report.gate import explanation, gate_document, junit, last_line

STEADY = [100, 101, 99, 100.5, 99.5, 100, 100.2, 99.8]
DRIFT = [1, 1.2, 0.85, 1.1, 0.9, 1.25, 0.8, 1.05]
CAUSE = "other processes used 1.0 of its 2 cores"


def scaled(factor, count=8):
    return [rate * factor for rate in STEADY[:count]]


def judged(old, new, **rules):
    (finding,) = gate([result(old)], [result(new)], Rules(**rules)).findings
    return finding


def disturbed(rates, flags):
    """A case as a result holds it, with these trials disturbed."""
    found = result(case(rates))
    readings = found.cases[0].readings
    readings |= {"disturbed": any(flags), "disturbance": CAUSE, "per_trial": {"disturbed": flags}}
    return found


@pytest.mark.parametrize(("n", "a", "m", "b"), check_gate.UNLIKE)
def test_error_rates_hold_with_unequal_noise(n, a, m, b):
    rng = np.random.default_rng(0)
    worlds = (check_gate.World(rng, [(a, a)], noisier=b / a) for _ in range(50))
    assert sum(check_gate.stored(n, m)(world).count("regressed") for world in worlds) <= 1
    assert check_gate.coverage(n, a, m, b, runs=3000, paired=False) >= 0.925


@pytest.mark.parametrize("count", [3, 5, 8])
@pytest.mark.parametrize("stall", [2, 10])
@pytest.mark.parametrize(("side", "name"), [(0, "baseline"), (1, "candidate")])
@pytest.mark.parametrize(("slower", "verdict"), [(1.5, "regressed"), (1, "unchanged")])
@pytest.mark.parametrize("sequential", [False, True])
def test_a_stall_neither_hides_nor_makes_a_regression(
    count, stall, side, name, slower, verdict, sequential
):
    sides = scaled(1, count), scaled(1 / slower, count)
    sides[side][1] /= stall
    found = judged(*map(case, sides), sequential=sequential)
    assert found.verdict == verdict or (count, slower, found.verdict) == (3, 1, "unclear")
    assert found.readings["seconds"].change == found.after.seconds / found.before.seconds - 1
    assert f"A trial of the {name} stalled" in explanation(found, "trial")


@pytest.mark.parametrize("rates", [[10], [100, 10]])
def test_a_stall_among_one_or_two_trials_is_unclear(rates):
    assert judged(case(STEADY), case(rates)).verdict == "unclear"


@pytest.mark.parametrize("counts", [(2, 2), (3, 3), (8, 3), (8, 2), (2, 3)])
def test_a_large_gap_shows_with_few_trials(counts):
    old, new = scaled(1, counts[0]), scaled(0.5, counts[1])
    assert judged(case(old), case(new)).verdict == "regressed"
    assert speedup(new, old).differs
    assert speedup(new, old, paired=True).differs


def test_drift_that_interleaved_trials_share_hides_nothing():
    old, new = case([100 * d for d in DRIFT]), np.multiply(scaled(0.9), DRIFT).tolist()
    assert judged(old, case(new)).verdict == "unclear"
    assert judged(old, case(new), sequential=True).verdict == "regressed"
    for count in (8, 5):
        (ranking,) = rank(result(old, case(new[:count], {"pin_memory": True})))
        assert [row.differs for row in ranking.rows] == [False, True]


@pytest.mark.parametrize("factor", [0.3, 1, 3])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("files", [1, 3])
def test_a_disturbed_file_makes_the_verdict_unclear(factor, side, files):
    sides = [[result(case(scaled(f + (n + 1) / 1000))) for n in range(files)] for f in (1, factor)]
    sides[side][-1] = disturbed(scaled((1, factor)[side]), [False] * 7 + [True])
    found = gate(*sides, Rules())
    (entry,) = json.loads(json.dumps(gate_document(found, strict=True)))["cases"]
    assert (entry["verdict"], entry["disturbed"]) == ("unclear", True)
    assert f"{('baseline', 'candidate')[side]} was disturbed: {CAUSE}" in entry["explanation"]
    assert "disturbed 1 of them" in last_line(found, strict=False)
    assert found.exit_status(strict=False) == 3


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize(
    "new",
    [
        case(STEADY, disturbed=True, peak_memory_bytes=9),
        case(STEADY, timed="steps"),
        case([100]),
        case("failed"),
    ],
    ids=["disturbed", "timed otherwise", "one trial", "allowed missing"],
)
def test_a_gate_that_could_judge_nothing_does_not_pass(new, sequential):
    old = case(STEADY, peak_memory_bytes=9)
    rules = Rules(sequential=sequential, allow_missing=["*"])
    found = gate([result(old)], [result(new)], rules)
    assert found.exit_status(strict=False) == 3
    assert last_line(found, strict=False).endswith("No case could be judged.")
    assert 'failures="1"' in junit(found, strict=False)
    sound = case(STEADY, {"pin_memory": True})
    mixed = replace(result(new, sound), partial=False)
    assert gate([result(old, sound)], [mixed], rules).exit_status(strict=False) == 0


@pytest.mark.parametrize(("table", "status"), [({}, 3), ({"operators_threshold": "1%"}, 0)])
def test_a_count_with_a_threshold_is_judged_on_a_busy_machine(table, status):
    sides = (result(case(STEADY, disturbed=True, operators_per_step=9)) for _ in range(2))
    old, new = (replace(side, scenario={"gate": table}) for side in sides)
    assert gate([old], [new], Rules()).exit_status(strict=False) == status


@pytest.mark.parametrize("known", [False, None])
def test_an_idle_process_on_the_gpu_leaves_the_verdict(known):
    new = case(scaled(0.5), other_gpu_processes=1, disturbed=known)
    assert judged(case(STEADY), new).verdict == "regressed"


def test_a_shared_gpu_makes_the_verdict_unclear():
    found = judged(case(STEADY), case(scaled(0.5), other_gpu_processes=1))
    assert found.verdict == "unclear"
    assert "another process used its GPU" in explanation(found, "trial")


@pytest.mark.parametrize(("clean", "verdict"), [(0, "unclear"), (2, "unclear"), (8, "unchanged")])
def test_against_a_commit_disturbed_pairs_are_no_evidence(clean, verdict):
    busy = 250  # more than a case would otherwise get
    new = disturbed([30] * busy + STEADY[:clean], [True] * busy + [False] * clean)
    found = gate([result(case([100] * busy + STEADY[:clean]))], [new], Rules(sequential=True))
    text = explanation(found.findings[0], "trial")
    assert found.findings[0].verdict == verdict
    assert f"250 of its {busy + clean} pairs of trials ({CAUSE})" in text
    assert (next_pair(found) is not None) == ("could not tell" in text) == (verdict == "unclear")
