import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import trainsweep
from tests.support.commands import call
from tests.support.results import MACHINE, around, case, document
from trainsweep.cluster.gather import gather
from trainsweep.cluster.store import PLAN, SharedPlan, Store, task_count, trials_of_task
from trainsweep.result.header import RunHeader
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.merging import path_for

CASES = [case(around(100)), case("skipped", {"tf32": True}), case(around(300), {"batch_size": 8})]
WHOLE = document(*CASES)
ENTRIES = {e["name"]: e for e in (*WHOLE["benchmarks"], *WHOLE["trainsweep"]["not_ok"])}
PLANNED = [
    entry | {"params": ENTRIES[entry["name"]]["params"]} for entry in WHOLE["trainsweep"]["plan"]
]
HEADER = RunHeader.from_document(WHOLE["trainsweep"] | {"cases": PLANNED[:1]})


def shard(folder, index, count=2, **header):
    part = {"index": index, "count": count, "cases": PLANNED}
    header = {
        "scenario": WHOLE["trainsweep"]["scenario"],
        "run_id": WHOLE["trainsweep"]["run_id"],
    } | header
    path = folder / f"{index}.json"
    path.write_text(json.dumps(document(*CASES[index - 1 :: count], shard=part, **header)))
    return path


def test_shards_merge_into_the_result_of_one_run(tmp_path):
    assert (
        call(
            "merge", shard(tmp_path, 2), shard(tmp_path, 1), "--out", tmp_path / "r.json"
        ).returncode
        == 0
    )
    assert json.loads((tmp_path / "r.json").read_text()) == WHOLE


def test_merge_names_missing_shards_and_refuses_another_scenario(tmp_path):
    def error(*files):
        return call("merge", *files, "--out", tmp_path / "r.json").stderr

    assert "missing: 1/3, 3/3" in error(shard(tmp_path, 2, 3))
    assert "differ in the scenario" in error(
        shard(tmp_path, 1), shard(tmp_path, 2, scenario={"repeats": 3})
    )
    assert not (tmp_path / "r.json").exists()


def test_unlike_machines_never_share_a_result(tmp_path):
    files = shard(tmp_path, 1), shard(tmp_path, 2, machine={"gpu": "Other"})
    written = call("merge", *files, "--out", tmp_path / "r.json").stdout.split()
    assert [trainsweep.load(file).status.tolist() for file in written] == [
        ["ok", "not_run", "ok"],
        ["not_run", "skipped", "not_run"],
    ]


def test_generated_data_may_differ_in_its_last_bits_only_on_another_cpu(tmp_path):
    def merged(**header):
        data = {"net": {"kind": "generated", "size": 50_000, "fingerprint": "other"}}
        files = shard(tmp_path, 1), shard(tmp_path, 2, data=data, **header)
        return call("merge", *files, "--out", tmp_path / "r.json")

    assert merged(machine={"cpu": "Other"}).returncode == 0
    assert "differ in the data" in merged().stderr


def test_one_kind_of_machine_with_other_data_gets_another_file():
    paths = {path_for(Path("r.json"), replace(HEADER, data={"net": {"size": n}})) for n in (1, 2)}
    assert len(paths) == 2


def test_trials_from_unlike_nodes_are_gathered_apart(tmp_path):
    store = Store(tmp_path)
    store.write(PLAN, asdict(SharedPlan(HEADER, {}, [], [])))
    for task, gpu in enumerate("ABA"):
        node = replace(HEADER, machine=MACHINE | {"gpu": gpu})
        Journal.create(tmp_path / f"{task}.journal", node).append(
            Trial(case=PLANNED[0]["name"], number=task, status="ok", seconds_per_sample=task + 1)
        )
    assert [found["benchmarks"][0]["stats"]["data"] for found in gather(store, None)] == [
        [1, 3],
        [2],
    ]


@pytest.mark.parametrize(("cases", "repeats"), [(1, 1), (7, 3), (333, 3), (3334, 3)])
def test_every_trial_is_in_exactly_one_task_of_one_array(cases, repeats):
    count = task_count(cases, repeats)
    trials = [trial for task in range(count) for trial in trials_of_task(task, cases, repeats)]
    assert count <= 1000
    assert trials == [(index, number) for number in range(repeats) for index in range(cases)]
