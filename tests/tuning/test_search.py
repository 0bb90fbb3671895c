"""The tuner on a simulated machine and clock, to test its choices. No figure comes from this."""

import contextlib
import itertools
import re
import tomllib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.support.results import MACHINE
from trainsweep import Settings
from trainsweep.analysis.ranking import changed
from trainsweep.errors import OUT_OF_BUDGET
from trainsweep.plan.next_steps import KnownTraining, moves
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.settings import to_flat
from trainsweep.plan.support import Hardware, skip_reason
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef
from trainsweep.process.tasks import Launch, Learned, Profiled
from trainsweep.report.blocks import plain_text
from trainsweep.result.header import RunHeader
from trainsweep.result.journal import Trial
from trainsweep.run.command_target import CommandTarget
from trainsweep.run.target import WorkloadTarget
from trainsweep.tuning import budget as trial_budget
from trainsweep.tuning import tune
from trainsweep.tuning.advice import tuning_blocks
from trainsweep.tuning.probe import ResourceLimits
from trainsweep.tuning.progress import Progress
from trainsweep.tuning.snippets import best_scenario, flag_lines

TUNED = {"data_on": "device", "fused_optimizer": True, "cuda_graph": True, "sleep_on_sync": True}


def small_network(s):
    """The rates that the loader, Python and the GPU would each allow."""
    size = s.batch_size / 64
    loader = (
        np.inf if s.data_on == "device" or s.reuse_batch else 5000 * min(max(s.num_workers, 0.6), 5)
    )
    host = size * (400_000 if s.cuda_graph else 33_000 * (1.1 if s.fused_optimizer else 1))
    gpu = 107_000 * size**0.5 * (1 if s.fused_optimizer else 0.6)
    gpu *= (
        (1.4 if s.channels_last else 0.95) if s.amp == "bf16" else (0.9 if s.channels_last else 1)
    )
    return loader, host, gpu * (1.2 if s.compile else 1)


class Machine:
    """Stands in for the runner, its plan and the clock."""

    def __init__(
        self, rates, baseline, seed=0, seconds=2.0, breaks=lambda s: None, spoils=lambda s: False
    ):
        self.rates, self.seconds, self.breaks, self.spoils = rates, seconds, breaks, spoils
        self.now, self.rng, self.compiled = 12.0, np.random.default_rng(seed), False
        self.scenario = Scenario(name="tune", source="", workloads=(WorkloadRef("/x/net.py"),))
        facts = WorkloadFacts(to_flat(baseline), {}, {"size": 50_000}, True, {}, has_score=True)
        self.facts, self.hardware, self.machine = lambda _: facts, Hardware(1, 9), MACHINE
        self.plan, self.began = self, 0
        self.targets = {
            ref: WorkloadTarget(facts, None, self.scenario, ref) for ref in self.scenario.workloads
        }
        self.header = lambda cases: RunHeader(label="", scenario={}, machine={})
        self.forker = SimpleNamespace(afresh=contextlib.nullcontext)

    def monotonic(self):
        return self.now

    def skip_reason(self, case):
        return skip_reason(case.settings, self.hardware)

    def trial(self, case, number, deadline):
        s = case.settings
        loader, host, gpu = self.rates(s)
        rate = min(loader, host, gpu) * self.rng.lognormal(
            0, 0.003 if gpu < min(loader, host) else 0.03
        )
        compiling = (3 if self.compiled else 25) * s.compile
        self.compiled |= s.compile
        setup = self.seconds + 3 * (s.data_on == "device" and s.transform_on == "cpu")
        self.now += setup + compiling + min(max(50_000 / rate, 1.2), 3)
        if self.now > deadline:
            self.now = deadline
            return Trial(case=case.id, number=number, status="timeout", reason=OUT_OF_BUDGET)
        if status := self.breaks(s):
            return Trial(case=case.id, number=number, status=status, reason="planted")
        readings = {
            "gpu_utilization": min(100 * rate / gpu, 100),
            "data_wait_share": max(1 - rate / min(host, gpu), 0) * (loader < min(host, gpu)),
            "cpu_cores": (rate / 400_000 if s.sleep_on_sync and s.cuda_graph else 1)
            + (loader < np.inf) * rate / 7000,
            "cpu_seconds_per_sample": 2e-4,
            "peak_reserved_bytes": 2**28 * (1 + 4 * (s.data_on == "device")),
            "setup_seconds": setup - 1.5,
            "compile_seconds": compiling,
            "epoch_samples": 50_000,
        }
        return Trial(
            case=case.id, number=number, status="ok", seconds_per_sample=1 / rate, readings=readings
        )

    def check(self, case, seconds_per_sample, limits):
        self.now += self.seconds
        if self.now > limits.deadline:
            self.now = limits.deadline
            return {"checked": None, "check": OUT_OF_BUDGET}
        return {"checked": not self.spoils(case.settings), "check": "Its batches differ."}

    def ask(self, case, task, limits, seed_offset):
        self.now += self.seconds
        epochs = {64: 1, 256: 1, 1024: 3}[case.settings.batch_size]
        return Learned(0, [0.6] * epochs, 1.0 if epochs <= task.max_epochs else None)


class ScriptMachine(Machine):
    """Its `seconds` are the script's start, which a fork spares."""

    def __init__(self, *arguments, gpu=False, epochs=None, **options):
        super().__init__(*arguments, **options)
        ref = WorkloadRef("/x/train.py", command=("python", "train.py"))
        self.scenario = Scenario(name="tune", source="", workloads=(ref,))
        if not gpu:
            self.hardware, self.machine = Hardware(), {"usable_cores": 2}
        places = {"loader": [None], "model": [None], "optimizer": []}
        seen = SimpleNamespace(
            frameworks=[], evidence={}, uuids=[], places=places, speed="9/s", epochs=epochs
        )
        seen.wait_share = 0.8
        launch = Launch(words=ref.command, folder="", timeout=1, setup_timeout=1)
        self.targets = {ref: CommandTarget(self.facts(ref), seen, None, launch)}
        self.start, self.seconds, self.is_afresh, self.tried = self.seconds, 0.5, False, []
        self.forker = SimpleNamespace(afresh=lambda: mock.patch.object(self, "is_afresh", True))

    def trial(self, case, number, deadline, min_time=0):
        self.now += self.start * self.is_afresh
        self.tried.append((case.cell, self.is_afresh))
        found = super().trial(case, number, deadline)
        found.readings["fork_saved_seconds"] = None if self.is_afresh else self.start
        if found.status == "skipped":
            return replace(found, reason="transform_on = ... did not take effect.")
        return found


@pytest.fixture
def tuned(monkeypatch, tmp_path, capsys):
    def run(
        rates=small_network,
        baseline=None,
        budget=120,
        allow=(),
        limits=None,
        kind=Machine,
        resumes=False,
        **options,
    ):
        machine = kind(rates, baseline or Settings(batch_size=64, num_workers=4), **options)
        monkeypatch.setattr(
            trial_budget, "profile_case", lambda *_: Profiled({"lines": []}, [], {}, {})
        )
        for module in (trial_budget, tune):
            monkeypatch.setattr(module, "time", machine)
        monkeypatch.setattr(tune, "open_journal", lambda *_: mock.Mock())
        monkeypatch.setattr(tune, "save_result", lambda *_: None)
        progress = Progress(tmp_path / "progress.json", machine.header([]), resumes=resumes)
        given = {"allow": frozenset(allow), "limits": ResourceLimits(**limits or {}), "path": None}
        found = tune.tune(machine, progress, budget=budget, **given)
        budget = budget or int(re.search(r"the budget is (\d+) s", capsys.readouterr().err)[1])
        assert machine.now <= budget
        changes = found.winner and changed(
            found.winner.probe.settings, found.baseline.probe.settings
        )
        text = " ".join(plain_text(tuning_blocks(found, tmp_path / "best.toml")).split())
        return SimpleNamespace(
            found=found, changes=changes, text=text, machine=machine, budget=budget
        )

    return run


@pytest.mark.parametrize("seed", range(10))
def test_it_reaches_the_tuned_path_unaided(tuned, seed):
    done = tuned(seed=seed)
    assert done.changes.items() >= TUNED.items()
    assert not {"amp", "tf32", "batch_size", "channels_last"} & set(done.changes)
    assert "Trainer(workload()" in done.text


def test_it_finds_changes_that_pay_only_together_and_compiles_if_there_is_time(tuned):
    done = tuned(allow=["precision"], budget=180)
    assert (
        done.changes.items()
        >= (TUNED | {"amp": "bf16", "channels_last": True, "compile": True}).items()
    )
    assert "cudnn_benchmark" not in done.changes  # it came with bf16, and adds nothing here
    assert "DataLoader(dataset, ..., num_workers=" in done.text


def test_with_a_score_the_batch_is_the_quickest_to_it_and_not_the_fastest(tuned):
    assert tuned(allow=["batch"], budget=400).changes["batch_size"] == 256


def test_limits_hold(tuned):
    assert "data_on" not in tuned(limits={"memory_bytes": 2**29}).changes
    assert "Nothing keeps within the limits" in tuned(limits={"cores": 0.01}).text


def test_a_crash_only_steers_the_search(tuned):
    done = tuned(breaks=lambda s: "failed" if s.cuda_graph else None)
    assert "data_on" in done.changes
    assert "cuda_graph" not in done.changes
    assert "cuda_graph, sleep_on_sync: failed. planted" in done.text


def test_a_winner_that_trains_differently_is_set_aside(tuned):
    done = tuned(spoils=lambda s: s.data_on == "device")
    assert "data_on" not in done.changes
    assert "set aside. It does not train as the baseline does. Its batches differ." in done.text


def test_the_flags_alone_are_checked_too(tuned):
    done = tuned(spoils=lambda s: s.num_workers > 4 or s.persistent_workers)
    assert done.changes["data_on"] == "device"
    assert "From flags alone: no gain was confirmed" in done.text


def test_a_skipped_candidate_is_explained_where_the_ceiling_is_far_above(tuned):
    def starved(s):
        return (np.inf if s.reuse_batch else 1000), 30_000, 10**6

    done = tuned(starved, breaks=lambda s: "skipped" if s.data_on == "device" else None)
    assert re.search(
        r"it would be \S+× as fast again. What was left out.*skipped. planted", done.text
    )


def test_the_runner_up_stands_if_the_best_cannot_be_confirmed(tuned):
    seen = []

    def breaks(s):
        seen.append(s.compile)
        return "failed" if s.compile and sum(seen) > 1 else None

    done = tuned(breaks=breaks, budget=240)
    assert (done.changes["data_on"], "compile" in done.changes) == ("device", False)
    assert "led the search, but" in done.text


def test_one_change_gets_one_figure(tuned):
    def only_fusing_pays(s):
        return np.inf, 10**6, 50_000 * (2 if s.fused_optimizer else 1)

    done = tuned(only_fusing_pays, Settings(batch_size=64, **TUNED | {"fused_optimizer": False}))
    assert list(done.changes) == ["fused_optimizer"]
    assert len(set(re.findall(r"(?:gain:|fused_optimizer|script:) (\S+×)", done.text))) == 1


def test_workers_that_others_starve_are_not_taken_for_sleeping_ones():
    readings = {"data_wait_share": 0.8, "cpu_cores": 0.6, "other_cpu_cores": 1.4, "disturbed": True}
    machine = {"usable_cores": 2}
    at = KnownTraining(settings={"num_workers": 4}, machine=machine, readings=readings, headroom=9)
    assert max(move.options[0].get("num_workers", 0) for move in moves(at)) <= 4


def test_noise_alone_is_rarely_called_a_gain(tuned):
    found = [
        tuned(lambda s: (np.inf, 30_000, 10**6), Settings(batch_size=64, **TUNED), seed=n)
        for n in range(40)
    ]
    assert sum(done.changes is not None for done in found) <= 2
    assert "Nothing beats the baseline" in found[0].text


@pytest.mark.parametrize("kind", [Machine, ScriptMachine])
@pytest.mark.parametrize("start", [1, 10, 30, 200])
def test_without_a_budget_it_chooses_one_that_is_enough(tuned, kind, start):
    done = tuned(kind=kind, seconds=start, budget=None)
    assert done.changes["data_on"] == "device"
    assert done.budget >= 120
    assert done.budget <= 340 or start > 10


@pytest.mark.parametrize(("kind", "budget"), [(Machine, 200), (ScriptMachine, 100)])
def test_a_budget_that_is_too_small_gives_its_best_and_resume_confirms_it(
    tuned, tmp_path, kind, budget
):
    first = tuned(kind=kind, seconds=30, budget=budget)
    assert first.changes is None
    assert re.search(r"^Unconfirmed: \S+× as fast.*data_on=device.*tune --resume", first.text)
    assert re.search(
        r'(?s)^# Unconfirmed.*data_on = "device"', best_scenario(first.found, tmp_path)
    )
    later = tuned(kind=kind, seconds=30, budget=900, resumes=True)
    assert later.changes["data_on"] == "device"
    if kind is ScriptMachine:
        assert ({}, False) not in later.machine.tried


def test_short_resumes_add_up_to_a_confirmation(tuned):
    found = [tuned(kind=ScriptMachine, seconds=30, budget=100, resumes=bool(n)) for n in range(6)]
    assert (found[0].changes, bool(found[-1].changes)) == (None, True)


def test_a_budget_that_ends_with_the_first_run_still_tells_what_that_showed(tuned):
    text = tuned(kind=ScriptMachine, budget=14).text
    assert re.search(r"Unconfirmed.* about 9/s.*neither measured nor checked: .*data_on", text)


def test_best_toml_also_turns_off_what_the_workloads_baseline_has_on(tuned, tmp_path):
    settings = tomllib.loads(best_scenario(tuned().found, tmp_path))["baseline"]
    assert settings.items() >= (TUNED | {"batch_size": 64, "num_workers": 0}).items()


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_the_lines_to_paste_are_python(amp):
    changes = to_flat(
        Settings(amp=amp, tf32=True, channels_last=True, pin_memory=True, compile=True)
    )
    assert compile("\n".join(flag_lines(changes, on_gpu=True)), "", "exec").co_names.count(
        "autocast"
    )


def small_gains(s):
    return (
        np.inf,
        np.inf,
        1000 * (1.025 if s.fused_optimizer else 1) * (1.025 if s.channels_last else 1),
    )


def test_a_scripts_likeliest_gains_are_tried_together_and_confirmed_afresh(tuned):
    done = tuned(kind=ScriptMachine, gpu=True)
    assert done.machine.tried[1][0].items() >= TUNED.items()
    assert done.changes.items() >= TUNED.items()
    assert [afresh for _, afresh in done.machine.tried[-7:]] == [False, *[True] * 6]


def test_changes_that_are_each_too_small_are_proved_together(tuned):
    done = tuned(small_gains, kind=ScriptMachine)
    assert done.changes == {"fused_optimizer": True, "channels_last": True}
    assert done.text.count("not told apart") == 2


def test_a_large_gain_that_was_never_tried_alone_is_not_said_to_need_the_rest(tuned):
    def rates(s):
        return np.inf, np.inf, 1000 * (5 if s.fused_optimizer else 1)

    done = tuned(rates, kind=ScriptMachine, seconds=10, budget=30)
    assert [len(cell) for cell, _ in done.machine.tried] == [0, 2]
    assert "fused_optimizer not told apart" in done.text


@pytest.mark.parametrize("loss", [0.3, 0.9])
def test_a_change_that_costs_is_taken_out_of_those_tried_together(tuned, loss):
    def rates(s):
        return np.inf, np.inf, 1000 * (1.5 if s.fused_optimizer else 1) * loss**s.channels_last

    assert tuned(rates, kind=ScriptMachine, budget=200).changes == {"fused_optimizer": True}


def test_what_does_not_take_effect_is_left_out_and_the_rest_is_tried_again(tuned):
    done = tuned(kind=ScriptMachine, breaks=lambda s: "skipped" * (s.transform_on == "device"))
    first, second = (cell for cell, _ in done.machine.tried[1:3])
    assert {key: first[key] for key in first if key != "transform_on"} == second != first


def test_a_scripts_change_that_lost_to_drift_gets_a_second_look(tuned):
    slow_spells = iter([0.8])

    def rates(s):
        drift = next(slow_spells, 1) if s.fused_optimizer else 1
        return np.inf, np.inf, 1000 * (1.2 if s.fused_optimizer else 1) * drift

    baseline = Settings(batch_size=64, channels_last=True)
    assert tuned(rates, baseline, kind=ScriptMachine).changes["fused_optimizer"]


def test_a_lead_is_judged_beside_the_baseline_of_its_own_time(tuned):
    quick_spell = iter([1.3])

    def rates(s):
        return np.inf, np.inf, 1000 * (1.25 if s.fused_optimizer else 1) * next(quick_spell, 1)

    baseline = Settings(batch_size=64, channels_last=True)
    assert tuned(rates, baseline, kind=ScriptMachine, budget=None).changes["fused_optimizer"]


def test_a_likely_gain_that_too_few_rounds_cannot_prove_is_given_as_unconfirmed(tuned):
    gains = itertools.cycle([1.5, 1.05, 1.4])

    def rates(s):
        return np.inf, np.inf, 1000 * (next(gains) if s.fused_optimizer else 1)

    done = tuned(rates, kind=ScriptMachine, seconds=10)
    assert re.search(r"Unconfirmed: 1.\d+× as fast \(95%.*fused_optimizer.*--resume", done.text)


def test_time_that_nothing_needs_for_confirming_goes_back_to_the_search(tuned):
    done = tuned(lambda s: (np.inf, np.inf, 1000), kind=ScriptMachine, seconds=10)
    assert any(cell.get("compile") for cell, _ in done.machine.tried)


@pytest.mark.parametrize("seconds", range(20, 40, 2))
def test_a_chosen_budget_always_holds_three_rounds(tuned, seconds):
    def slow(*arguments, **options):
        machine = ScriptMachine(*arguments, **options)
        machine.seconds = seconds
        return machine

    done = tuned(lambda s: (np.inf, np.inf, 1000 * 1.5**s.fused_optimizer), kind=slow, budget=None)
    assert len(done.found.winner.trials) >= 3


@pytest.mark.parametrize(
    ("epochs", "gain", "is_chosen", "is_named"),
    [
        (2, 1.5, True, True),
        (2, 1.1, False, False),
        (9999, 1.1, True, False),
        (None, 1.1, True, False),
    ],
)
def test_a_set_up_that_the_scripts_epochs_do_not_repay(tuned, epochs, gain, is_chosen, is_named):
    def rates(settings):
        return np.inf, np.inf, 20_000 * (gain if settings.compile else 1)

    done = tuned(rates, kind=ScriptMachine, gpu=True, epochs=epochs, budget=400)
    assert ("compile" in (done.changes or ())) == is_chosen
    assert ("Leave compile out of a run as short as this" in done.text) == is_named


class FrozenBackbone(ScriptMachine):
    """Its first epoch is a little slower than the baseline's, and fills the cache."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        waste = {"is_removable": True, "share": 0.9, "code": "", "place": None, "cure": "keep it"}
        self.facts(None).evidence["cache_frozen"] = {"waste": [waste]}

    def trial(self, case, number, deadline, min_time=0):
        found = super().trial(case, number, deadline)
        if case.settings.cache_frozen:
            found.readings["first_epoch_samples_per_second"] = 900
        return found


@pytest.mark.parametrize(("gain", "chosen"), [(10, "cache_frozen"), (1.3, "cuda_graph")])
def test_a_frozen_parts_cache_is_tried_in_place_of_its_rivals(tuned, gain, chosen):
    def rates(s):
        return np.inf, np.inf, 1000 * gain**s.cache_frozen * 3**s.cuda_graph

    done = tuned(rates, kind=FrozenBackbone, gpu=True, budget=400)
    assert {"cache_frozen", "cuda_graph"} & set(done.changes) == {chosen}
    cached = [cell for cell, _ in done.machine.tried if cell.get("cache_frozen")]
    assert cached
    assert not any(cell.get("compile") or cell.get("cuda_graph") for cell in cached)


def test_filling_a_cache_is_set_up_that_epochs_must_repay(tuned):
    done = tuned(lambda s: (np.inf, np.inf, 1000 * 10**s.cache_frozen), kind=FrozenBackbone)
    seconds, epochs = re.search(r"\+([\d.]+) s ([\d.]+)", done.text).groups()
    assert float(seconds) == pytest.approx(50_000 / 900 - 5, abs=1)
    assert epochs == "1.1"
