from dataclasses import fields

import pytest

from trainsweep import Settings, suite
from trainsweep.errors import InputError
from trainsweep.plan.cases import Case, expand
from trainsweep.plan.scenario import find_scenario, read_scenario, with_overrides
from trainsweep.plan.scenario_file import read_overrides
from trainsweep.plan.settings import AXES
from trainsweep.plan.support import Hardware, skip_reason
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef

FACTS = WorkloadFacts({"batch_size": 64, "num_workers": 4}, {"width": 1}, {})


@pytest.fixture
def ids(tmp_path):
    def plan(text, *overrides):
        (tmp_path / "s.toml").write_text(f'workload = "small_cnn"\n{text}')
        scenario = with_overrides(read_scenario(tmp_path / "s.toml"), read_overrides(overrides))
        return [c.id.removeprefix("small_cnn") for c in expand(scenario, {"small_cnn": FACTS})]

    return plan


def test_every_setting_has_an_axis_in_the_same_order():
    assert [field.name for field in fields(Settings)] == [*AXES, "args"]


def test_id_lists_what_is_not_default_in_the_tables_order():
    settings = Settings(
        amp="bf16", pin_memory=True, num_workers=4, batch_size=64, args={"width": 2}
    )
    assert (
        Case(WorkloadRef("/x/small_cnn.py"), settings).id
        == "small_cnn[batch_size=64,num_workers=4,pin_memory,amp=bf16,args.width=2]"
    )
    assert Case(WorkloadRef("/x/net.py", "big"), Settings()).id == "net:big"


def test_arguments_that_differ_have_ids_that_differ():
    values = [1, 1.0, "1", True, "true", "a,args.b=c", "/one/data", "/two/data"]
    found = {Case(WorkloadRef("n.py"), Settings(args={"a": value})).id for value in values}
    assert len(found) == len(values)
    assert not any("/one" in name for name in found)


def test_baseline_is_first_and_layers_apply_in_order(ids):
    assert ids("[baseline]\nnum_workers = 2\n[grid]\nbatch_size = [8, 64]") == [
        "[batch_size=64,num_workers=2]",
        "[batch_size=8,num_workers=2]",
    ]


def test_cases_that_mean_the_same_run_once(ids):
    text = """
    [[grid]]
    num_workers = 0
    prefetch_factor = [2, 8]
    persistent_workers = [false, true]
    devices = [1, 2]
    [[grid]]
    data_on = "device"
    num_workers = [0, 8]
    pin_memory = [false, true]
    args.width = 1
    """
    assert ids(text)[1:] == ["[batch_size=64]", "[batch_size=64,data_on=device]"]


def test_set_replaces_the_key_in_every_grid_and_leaves_the_baseline(ids):
    assert ids("[[grid]]\nbatch_size = [8, 16]\n[[grid]]\ntf32 = true", "batch_size=2") == [
        "[batch_size=64,num_workers=4]",
        "[batch_size=2,num_workers=4]",
        "[batch_size=2,num_workers=4,tf32]",
    ]


def test_set_forms_the_only_grid(ids):
    assert ids("", "amp=off,BF16", "num_workers=0")[1:] == [
        "[batch_size=64]",
        "[batch_size=64,amp=bf16]",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[grid]\namp = ["off", "bf61"]',
            r's.toml: grid.amp\[1\] is "bf61".*off, fp16, bf16.*bf16\?',
        ),
        ("[grid]\nnum_worker = 1", r"s.toml: grid.num_worker is not a setting.*mean num_workers"),
        ("[[grid]]\n[[grid]]\nbatch_size = 0", r"grid\[1\].batch_size is 0.*from 1 up"),
        ("[grid]\nbatch_size = true", "whole number"),
        ("[grid]\nbatch_size = 1.5", "whole number"),
        ("[grid]\npin_memory = 1", "true or false"),
        ("[grid]\namp = []", "empty list"),
        ("[baseline]\namp = ['off']", "baseline is one case"),
        ("repeat = 3", "Did you mean repeats"),
        ("min_time = nan", "a number above 0"),
        ("grid = 3", "must be a table"),
        ("[grid", "not valid TOML"),
        (f"[grid]\nbatch_size = {list(range(1, 102))}\nnum_workers = {list(range(100))}", "10,100"),
    ],
)
def test_mistakes_name_the_file_the_key_and_the_choices(ids, text, message):
    with pytest.raises(InputError, match=message):
        ids(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_settings_load_however_the_file_was_saved(tmp_path, encoding):
    text = '[baseline]\r\nbatch_size = "32"\r\namp = "BF16"\r\nargs.name = "é"\r\n'
    (tmp_path / "s.toml").write_bytes(text.encode(encoding))
    assert Settings.load(tmp_path / "s.toml") == Settings(
        batch_size=32, amp="bf16", args={"name": "é"}
    )


@pytest.mark.parametrize("text", ["batch_size = 32", "[basline]\nbatch_size = 32"])
def test_settings_outside_the_baseline_are_not_passed_over(tmp_path, text):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=r"Settings go under \[baseline\]"):
        Settings.load(tmp_path / "s.toml")


def test_a_workload_alone_gets_the_default_grid():
    assert find_scenario("small_cnn", "cpu").grids == find_scenario("cpu", "default").grids


@pytest.mark.parametrize("name", suite.scenarios())
def test_shipped_scenarios_expand(name):
    scenario = find_scenario(name, "default")
    assert len(expand(scenario, {ref.name: FACTS for ref in scenario.workloads})) > 1


def test_the_cpu_scenario_runs_whole_on_a_cpu_and_the_default_on_one_gpu():
    for name, hardware in (("cpu", Hardware()), ("default", Hardware(1, 9))):
        cases = expand(find_scenario(name, name), {"small_cnn": FACTS})
        assert not any(skip_reason(case.settings, hardware) for case in cases)


@pytest.mark.parametrize(
    ("settings", "hardware", "reason"),
    [
        ({"pin_memory": True}, Hardware(), "pin_memory"),
        ({"parallel": "dp"}, Hardware(), 'parallel = "dp"'),
        ({"amp": "bf16"}, Hardware(1, 7), "compute capability 8"),
        ({"parallel": "dp", "devices": 4}, Hardware(2, 9), "devices = 4, but this machine has 2"),
        ({"parallel": "dp", "cuda_graph": True}, Hardware(2, 9), "cannot capture"),
        ({"parallel": "dp", "batch_size": 3}, Hardware(4, 9), "cannot be split"),
    ],
)
def test_what_a_machine_cannot_run_has_a_reason(settings, hardware, reason):
    assert reason in skip_reason(Settings(**settings), hardware)
