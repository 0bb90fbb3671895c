"""Files that users stored with an earlier release must open, whole, in every later one."""

import pytest

import trainsweep
from tests.support.commands import call
from trainsweep import suite
from trainsweep.plan.cases import expand
from trainsweep.plan.scenario import read_scenario
from trainsweep.plan.workloads import WorkloadFacts

FORMAT_1 = suite.ROOT / "tests" / "fixtures" / "format-1"


def test_a_format_1_result_reads_whole(tmp_path):
    table = trainsweep.load(FORMAT_1 / "result.json")
    assert table.status.tolist() == ["ok", "ok", "ok", "skipped"]
    assert table.seconds[:2].tolist() == [0.0030589628237320363, 0.0008577098508067557]
    assert table.tokens_per_second[0] == pytest.approx(8 / table.seconds[0])
    assert (table.label[0], table["args.context"][0], table.amp[2]) == ("fixture", 8, "bf16")
    assert "Time to a validation score of 3.0" in call("compare", FORMAT_1).stdout
    later = tmp_path / "later.json"
    later.write_text((FORMAT_1 / "result.json").read_text().replace('"run_id": "', '"run_id": "2'))
    assert call("gate", FORMAT_1, later).returncode == 0


def test_a_format_1_scenario_plans_the_cases_that_it_did():
    scenario = read_scenario(FORMAT_1 / "scenario.toml")
    cases = expand(scenario, {"transformer": WorkloadFacts({}, {}, {})})
    assert [case.id for case in cases] == trainsweep.load(FORMAT_1).case.tolist()
    assert (scenario.seed, scenario.target, scenario.gate["threshold"]) == (7, 3.0, "10%")
