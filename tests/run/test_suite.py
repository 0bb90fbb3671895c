"""The suite behind a score: its work, its FLOPs, and when it gives a score."""

import hashlib
import json
import sys
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.commands import call, spawn, words
from tests.support.results import suite_run
from trainsweep import load, suite
from trainsweep.analysis.score import score_of
from trainsweep.result.limits import matmul_share
from trainsweep.result.read import parse_result
from trainsweep.run.request import Request, resolve_scenario
from trainsweep.training.flops import count_flops

SUITES = suite.SUITES


@pytest.fixture
def gpu_suite(monkeypatch):
    monkeypatch.syspath_prepend(SUITES)
    yield __import__("gpu")
    del sys.modules["gpu"], sys.modules["suite_parts"]


def flops(model, loss, batch):
    counted = count_flops(partial(loss, model), batch, 1)
    return counted and counted.forward + counted.backward


def test_resnet50_and_gpt2_are_counted_as_their_formulas_have_it(gpu_suite):
    parts = gpu_suite.parts
    with torch.device("meta"):
        resnet, gpt2 = gpu_suite.torchvision.models.resnet50(), parts.Decoder(12, 768, 1024, 50_304)
        images = torch.empty(1, 3, 224, 224), torch.zeros(1, dtype=torch.long)
        tokens = (torch.zeros(1, 1025, dtype=torch.long),)
    assert flops(resnet, parts.image_loss, images) == pytest.approx(6 * 4.089e9, rel=0.03)
    weights = sum(w.numel() for w in gpt2.parameters()) - gpt2.stack.positions.numel()
    assert weights == pytest.approx(124e6, rel=0.01)
    formula = 1024 * (6 * weights + 12 * 12 * 768 * 1024)
    assert flops(gpt2, parts.next_token_loss, tokens) == pytest.approx(formula, rel=0.03)


def test_a_cpus_attention_and_grouped_convolutions_count_and_a_fused_rnn_gives_null(gpu_suite):
    layer, x = gpu_suite.parts.Layer(64, is_causal=True), torch.ones(1, 256, 64, requires_grad=True)
    formula = 256 * (6 * 12 * 64**2 + 12 * 64 * 256)
    assert flops(layer, lambda own, x: own(x).sum(), x) == pytest.approx(formula, rel=0.001)
    grouped, x = nn.Conv2d(8, 8, 3, 1, 1, groups=8), torch.ones(1, 8, 4, 4, requires_grad=True)
    assert flops(grouped, lambda own, x: own(x).sum(), x) == 3 * 2 * 8 * 9 * 16
    assert flops(nn.LSTM(8, 8), lambda own, x: own(x)[0].sum(), torch.ones(4, 2, 8)) is None


@pytest.mark.parametrize(("gib", "size"), [(14.6, 64), (24, 128), (79, 256)])
def test_a_smaller_gpu_does_the_same_batch_in_parts(gib, size, gpu_suite, monkeypatch):
    gpu = SimpleNamespace(total_memory=gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    found = gpu_suite.fitted(torch.device("cuda"), 256, 0.5, 0.09)
    assert (found.batch_size, found.accumulation_steps) == (size, 256 // size)


def test_a_changed_suite_needs_a_new_version():
    def code_of(scenario, kind):
        files = suite.scenarios()[scenario], SUITES / f"{kind}.py", SUITES / "suite_parts.py"
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]

    found = {version: code_of(name, version[:3]) for name, version in suite.VERSIONS.items()}
    assert found == {"gpu-1": "6025dd0ba06d", "cpu-1": "800f79056a14"}


@pytest.mark.parametrize(
    ("options", "default", "version"),
    [
        ({}, "default", "gpu-1"),
        ({"repeats": 2}, "cpu", "cpu-1"),
        ({"overrides": ["batch_size=2"]}, "cpu", None),
        ({"shard": (1, 2)}, "cpu", None),
    ],
)
def test_options_that_change_the_work_end_the_suite(options, default, version):
    assert resolve_scenario(Request(scenario="hardware", **options), default).suite == version


def test_the_score_is_the_geometric_mean_and_needs_every_case():
    score = score_of(parse_result(suite_run(), ""))
    assert (score.suite, score.as_written.value, score.tuned.value) == (
        "gpu-1",
        pytest.approx(200),
        pytest.approx(600),
    )
    assert score.tuned.low < 600 < score.tuned.high < 620
    broken, fewer = suite_run(last="out_of_memory"), suite_run()
    del fewer["benchmarks"][-1]
    assert [score_of(parse_result(own, "")) for own in (broken, fewer)] == [None, None]


def compared(folder, *documents, prices=()):
    for number, document in enumerate(documents):
        (folder / f"{number}.json").write_text(json.dumps(document))
    done = call("compare", folder, *(f"--price={price}" for price in prices))
    assert done.returncode == 0, done.stderr
    return words(done.stdout)


def test_compare_opens_with_the_fastest_the_cheapest_the_least_energy_and_why(tmp_path):
    text = compared(
        tmp_path, suite_run("small"), suite_run("big", 2, joules=3), prices=["small=1", "big=3"]
    )
    assert text.startswith("Score on the suite gpu-1")
    assert (
        "Tuned, big is the fastest: 2.00× the speed of small."
        " - The lead of big over small goes with its matrix multiplication (2.00× as fast)."
    ) in text
    assert "small is the cheapest: the same work costs 1.50× as much on big" in text
    assert "small takes the least GPU energy. Against it, the same work takes 3.00× on big" in text


def test_the_long_table_has_each_files_score(tmp_path):
    compared(tmp_path, suite_run("a"), suite_run("b", last="timeout"))
    table = load(tmp_path).set_index("label")
    assert table.score_tuned["a"].tolist() == pytest.approx([600] * 4)
    assert (table.score_as_written_low["a"] < table.score_as_written["a"]).all()
    assert table.loc["b", ["suite", "score_tuned"]].isna().all(axis=None)


def test_a_stated_score_is_not_trusted(tmp_path):
    stated, partial = suite_run("b"), suite_run("c")
    stated["trainsweep"]["score"] = asdict(score_of(parse_result(suite_run(speed=10), "")))
    partial["trainsweep"] |= {"score": stated["trainsweep"]["score"], "partial": True}
    assert "none is the fastest" in compared(tmp_path, suite_run("a"), stated, partial)
    scores = load(tmp_path).groupby("label").score_tuned.max().fillna(0)
    assert scores.tolist() == pytest.approx([600, 600, 0])


def test_a_run_of_one_trial_does_not_keep_the_others_from_being_ranked(tmp_path):
    once = suite_run("once", 3)
    for case in once["benchmarks"]:
        del case["stats"]["data"][1:]
    text = compared(tmp_path, suite_run("a"), suite_run("b", 2), once)
    assert "once has one trial a case, so it is not ranked. - Tuned, b is the fastest" in text


def test_runs_of_one_code_are_ranked_whatever_their_datas_fingerprint(tmp_path):
    runs = suite_run("a"), suite_run("b", 2)
    for number, run in enumerate(runs):
        run["trainsweep"]["data"] = {"a": {"kind": "own", "size": 9, "fingerprint": str(number)}}
    assert "Tuned, b is the fastest" in compared(tmp_path, *runs)


def test_a_limit_within_its_own_noise_explains_nothing(tmp_path):
    runs = suite_run("a"), suite_run("b", 1.3)
    for run, rate, torch_version in zip(runs, (4e10, 6e10), ("2.1", "2.2"), strict=True):
        run["trainsweep"]["limits"] = {"memory_bytes_per_second": rate}
        run["trainsweep"]["machine"] = run["trainsweep"]["machine"] | {"torch": torch_version}
    text = compared(tmp_path, *runs)
    assert "No measured limit explains the lead of b over a. It has torch 2.2, against 2.1." in text


def test_machines_with_one_label_are_priced_by_their_names(tmp_path):
    runs = suite_run("box"), suite_run("box", 2)
    for cores, run in enumerate(runs, 1):
        run["trainsweep"]["machine"] = run["trainsweep"]["machine"] | {"usable_cores": cores}
    text = compared(tmp_path, *runs, prices=["box (Cores 1)=1", "box (Cores 2)=4"])
    assert "box (Cores 1) is the cheapest: the same work costs 2.00×" in text
    for prices, cause in ((["box=1e308"], "must lie between"), (["box=1", "box=2"], "two prices")):
        assert cause in call("compare", tmp_path, *(f"--price={own}" for own in prices)).stderr


def test_a_tie_a_partial_suite_and_unlike_suites_have_no_winner(tmp_path):
    runs = suite_run("a"), suite_run("b", 1.01), suite_run("c", 9, suite="cpu-1")
    text = compared(tmp_path, *runs, suite_run("d", last="timeout"), prices=["a=1", "b=1"])
    assert "none is the fastest: b cannot be told from a" in text
    assert "none is the cheapest" in text
    assert "their scores are not compared" in text
    assert "No score for d: 1 of its cases cannot count" in text


def test_a_lead_beside_unsteady_cases_says_why_it_holds(tmp_path):
    noisy = suite_run("noisy", 10)
    noisy["benchmarks"][0]["stats"]["data"][0] *= 2
    text = compared(tmp_path, suite_run("a"), noisy)
    assert "The interval of noisy allows for its unsteady cases" in text
    assert "The interval of a " not in text


def test_pooled_files_give_their_best_limits_in_any_order(tmp_path):
    runs = suite_run("a", 2), suite_run("a", 2.1), suite_run("b")
    for order in (runs, runs[::-1]):
        text = compared(tmp_path, *order)
        assert "a is the mean of 2 files" in text
        assert "matrix multiplication (2.10× as fast)" in text


def test_a_disturbed_or_edited_run_is_not_ranked_and_one_label_may_have_two_suites(tmp_path):
    busy, edited = suite_run("busy", 0.1), suite_run("edited", 2, suite="cpu-1")
    busy["benchmarks"][0]["extra_info"] |= {"disturbed": True, "disturbance": "others ran"}
    edited["trainsweep"]["code"] = {"a": "other"}
    text = compared(
        tmp_path, suite_run("a"), suite_run("b", 2), busy, suite_run("a", 3, suite="cpu-1"), edited
    )
    assert "busy was disturbed, so it is not ranked. - Tuned, b is the fastest" in text
    assert "ranked apart: a (" in text
    assert "); edited." in text
    assert "No score" not in text


@pytest.mark.parametrize(
    ("amp", "readings", "share"),
    [
        ("off", {}, 0.5),
        ("off", {"tf32_convolution": True}, 0.1),
        ("off", {"tf32_convolution": True, "unfit_settings": ["cudnn_benchmark"]}, 0.5),
        ("bf16", {"devices_used": 2}, 0.025),
        ("fp16", {}, None),
    ],
)
def test_a_case_is_held_against_its_own_precision_and_devices(amp, readings, share):
    limits = {"matmul_flops_per_second": {"fp32": 10, "tf32": 50, "bf16": 100}}
    assert matmul_share(limits, amp, readings | {"flops_per_second": 5}, on_gpu=True) == share


@pytest.mark.slow
def test_a_cpu_gets_a_score_and_limits_in_a_file_that_names_nobody(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("# Some machines load such a file.")
    command = "run", "hardware", "--device=cpu", "--repeats=1", "--out=a.json"
    done = spawn(*command, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{suite.ROOT / 'src'}")
    assert "Score on the suite cpu-1" in done.stdout, done.stderr
    document = json.loads(text := (tmp_path / "a.json").read_text())
    assert set(document["trainsweep"]["score"]["tuned"]) == {"value", "low", "high"}
    assert document["trainsweep"]["limits"]["memory_bytes_per_second"] > 1e8
    assert all(case["extra_info"]["matmul_share"] > 0 for case in document["benchmarks"])
    assert not any(str(folder) in text for folder in (suite.ROOT, tmp_path))
    reference = suite.ROOT / "results" / "reference" / "hardware-epyc-2-cores.json"
    assert document["trainsweep"]["code"] == json.loads(reference.read_text())["trainsweep"]["code"]


@pytest.mark.slow
def test_a_budget_that_leaves_no_score_is_named(tmp_path):
    done = spawn("run", "hardware", "--device=cpu", "--budget=5", "--out=a.json", cwd=tmp_path)
    assert "its budget ended before each case had a trial" in words(done.stdout), done.stderr
