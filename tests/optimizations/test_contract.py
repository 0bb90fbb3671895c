"""What every optimisation must do, for a workload and for a script alike."""

import ast
import contextlib
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from tests.support.commands import ENVIRONMENT
from tests.support.hooked import hooked
from trainsweep import Settings, Trainer, Workload, suite
from trainsweep.errors import Unsupported
from trainsweep.optimizations import BY_SETTING
from trainsweep.optimizations.records import Script
from trainsweep.plan.axes import Change
from trainsweep.plan.commands import outside_skip_reason
from trainsweep.plan.next_steps import KnownTraining, moves
from trainsweep.plan.settings import AXES, DEFAULTS

SOURCE = suite.ROOT / "src" / "trainsweep"
# For each setting: a value, and the settings that it has no effect without.
EXAMPLES = {
    "batch_size": (4, {}),
    "accumulation_steps": (2, {}),
    "num_workers": (2, {}),
    "prefetch_factor": (3, {"num_workers": 1}),
    "pin_memory": (True, {}),
    "persistent_workers": (True, {"num_workers": 1}),
    "transform_on": ("device", {}),
    "data_on": ("device", {}),
    "amp": ("bf16", {}),
    "tf32": (True, {}),
    "channels_last": (True, {}),
    "cudnn_benchmark": (True, {}),
    "fused_optimizer": (True, {}),
    "compile": (True, {}),
    "cuda_graph": (True, {}),
    "sleep_on_sync": (True, {}),
    "flush_denormal": (True, {}),
    "trim_padding": (True, {}),
    "cache_samples": (True, {}),
    "cache_frozen": (True, {}),
    "drop_leftovers": (True, {}),
    "parallel": ("dp", {}),
    "devices": (2, {"parallel": "dp"}),
    "reuse_batch": (True, {}),
}
OF_THE_CPU = ("flush_denormal",)
NEEDS_ITS_WASTE = ("trim_padding", "cache_frozen")  # which their own tests have
MARKS = {"compile": pytest.mark.slow}
EACH = [pytest.param(key, marks=MARKS.get(key, ())) for key in AXES]


class Pictures(Dataset):
    def __init__(self):
        self.pixels = np.random.default_rng(0).integers(0, 256, (36, 8, 8, 3), dtype=np.uint8)
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), index % 3


def network(dropout):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Dropout(dropout), nn.Conv2d(4, 4, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def as_script(settings, device, dropout, folder):
    with hooked(folder, settings) if settings else contextlib.nullcontext() as run:
        model, loader = network(dropout).to(device), DataLoader(Pictures(), 8, shuffle=True)
        optimizer, batches = torch.optim.Adam(model.parameters(), eps=1e-3), []
        for batch in (batch for _ in range(2) for batch in loader):
            batches.append(batch := [field.to(device) for field in batch])
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        assert (loader.num_workers, loader.persistent_workers) == (0, False)
        return outcome(run, model, optimizer, batches)


def as_workload(settings, device, dropout, folder):
    adam = partial(torch.optim.Adam, eps=1e-3)
    workload = Workload(model=network(dropout), dataset=Pictures(), loss=loss_of, optimizer=adam)
    trainer = Trainer(workload, Settings(**{"batch_size": 8} | settings), device=device, seed=0)
    batches, transform = [], trainer._loop.source.workload.batch_transform
    for batch in (batch for _ in range(2) for batch in trainer.batches()):
        batches.append([field.clone() for field in (transform(batch) if transform else batch)])
        trainer.step(batch)
    return outcome(trainer._loop.run, trainer.model, trainer.optimizer, batches)


def outcome(run, model, optimizer, batches):
    saved = optimizer.state_dict()
    return SimpleNamespace(
        in_use=run and run.in_use(),
        unapplied=run and (run.unapplied() if run.is_script else run.idle_reason() or {}),
        batches=batches,
        tensors=[model.state_dict(), saved["state"]],
        groups=saved["param_groups"],
    )


@pytest.fixture(autouse=True)
def _switches_as_they_were(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    yield
    Trainer(Workload(model=network(0), dataset=Pictures(), loss=loss_of, optimizer=torch.optim.SGD))


@pytest.mark.filterwarnings("ignore:DataParallel ran")
@pytest.mark.parametrize("train", [as_script, as_workload])
@pytest.mark.parametrize("setting", EACH)
def test_it_is_applied_and_read_back_or_else_refused(setting, train, device, tmp_path):
    kind, (value, beside) = BY_SETTING[setting], EXAMPLES[setting]
    wanted = {setting: value, **beside}
    dropout = 0 if "dp" in wanted.values() or (setting, device) == ("compile", "cuda") else 0.25
    run = partial(train, device=device, dropout=dropout, folder=tmp_path)
    if train is as_script and not kind.for_scripts:
        assert "cannot be applied from outside" in outside_skip_reason(wanted)
        return
    lacks = device == "cpu" and any(v in BY_SETTING[k].needs_cuda for k, v in wanted.items())
    is_foreign = device == "cuda" and setting in OF_THE_CPU
    if train is as_workload and (lacks or is_foreign or not kind.for_workloads):
        with pytest.raises(Unsupported, match=r"CUDA|no effect|for a script"):
            run(wanted)
        return
    plain, found = run({}), run(wanted)
    if lacks or is_foreign or setting in NEEDS_ITS_WASTE:
        assert re.search("CUDA|GPU|all padding|is frozen", found.unapplied[setting])
        assert found.in_use[setting] == DEFAULTS[setting]
        return
    assert (found.in_use[setting], found.unapplied) == (value, {})
    # The rule of the real run: the same batches, updates and saved state.
    if AXES[setting].changes in (Change.SPEED, Change.PRECISION):
        close = {"rtol": 1e-3, "atol": 2e-5 if AXES[setting].changes is Change.SPEED else 2e-2}
        torch.testing.assert_close(found.batches, plain.batches, check_stride=True)
        torch.testing.assert_close(found.tensors, plain.tensors, check_stride=True, **close)
        assert found.groups == plain.groups


@pytest.mark.parametrize("framework", [None, "transformers", "lightning", "accelerate"])
@pytest.mark.parametrize("setting", [key for key in AXES if BY_SETTING[key].is_flag])
def test_a_flag_has_an_edit_that_is_python(setting, framework):
    edits = BY_SETTING[setting].explain(EXAMPLES[setting][0], Script(framework, {}, on_gpu=True))
    assert edits
    assert all(edit.keywords or ast.parse(edit.code).body for edit in edits)


@pytest.mark.cuda
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv3d])
def test_cudnn_benchmark_applies_to_any_convolution_on_both_paths(layer, tmp_path):
    model, shape = layer(1, 1, 1), (4, 1, *[3] * len(layer(1, 1, 1).kernel_size))
    workload = Workload(
        model=model,
        dataset=list(torch.ones(shape)),
        loss=lambda own, x: own(x).sum(),
        optimizer=torch.optim.SGD,
    )
    trainer = Trainer(workload, Settings(cudnn_benchmark=True))
    run = trainer._loop.run
    assert (run.evidence()["cudnn_benchmark"], run.unapplied()) == (1, {})
    with hooked(tmp_path, {"cudnn_benchmark": True}) as run:
        model(torch.ones(shape, device="cuda")).sum().backward()
        assert (run.evidence()["cudnn_benchmark"], run.unapplied()) == (1, {})


def test_a_loop_refuses_a_setting_that_is_for_scripts_only(monkeypatch, tmp_path):
    monkeypatch.setattr(BY_SETTING["channels_last"], "for_workloads", False)
    with pytest.raises(Unsupported, match="channels_last is for a script"):
        as_workload({"channels_last": True}, "cpu", 0, tmp_path)


def nodes_in(pattern):
    return [node for file in SOURCE.glob(pattern) for node in ast.walk(ast.parse(file.read_text()))]


@pytest.mark.parametrize("folder", ["hook", "tuning"])
def test_the_hook_and_the_search_name_no_setting(folder):
    texts = {node.value for node in nodes_in(f"{folder}/*.py") if isinstance(node, ast.Constant)}
    assert texts & set(AXES) == set()


def test_no_two_classes_share_a_name():
    names = Counter(node.name for node in nodes_in("**/*.py") if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_each_setting_has_one_and_planning_needs_no_torch():
    assert set(BY_SETTING) == set(AXES) == set(EXAMPLES)
    code = "import sys, trainsweep.tuning.advice; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code], env=ENVIRONMENT) == 0


def test_flush_denormal_reaches_threads_that_have_worked_already(tmp_path):
    tiny, threads = torch.full((2**18,), 1e-40), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for on in (False, True, False):
            as_workload({"flush_denormal": on}, "cpu", 0, tmp_path)
            assert (tiny * 2).view(torch.int32).count_nonzero() == len(tiny) * (not on)
    finally:
        torch.set_num_threads(threads)


class Noisy(Pictures):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + torch.randn(()), label


@pytest.mark.parametrize(
    ("setting", "loader", "compiler", "is_advised"),
    [
        ("data_on", lambda: DataLoader(Pictures(), 8), "sh", True),
        ("data_on", lambda: DataLoader(Noisy(), 8), "sh", False),
        ("batch_size", lambda: DataLoader(Pictures(), 1), "sh", True),
        ("batch_size", lambda: DataLoader(Pictures(), 2), "sh", False),  # too few updates are left
        ("batch_size", lambda: DataLoader(Pictures(), batch_sampler=[[0]] * 36), "sh", False),
        ("compile", lambda: DataLoader(Pictures(), 8), "sh", True),
        ("compile", lambda: DataLoader(Pictures(), 8), "no-such-compiler", False),
    ],
)
def test_a_script_is_advised_only_what_it_could_be_given(
    setting, loader, compiler, is_advised, tmp_path, monkeypatch
):
    monkeypatch.setenv("CXX", compiler)
    with hooked(tmp_path, {}) as run:
        model, run.may_read_samples = network(0), True
        for batch in loader():
            loss_of(model, batch).backward()
        known = KnownTraining(
            settings=run.in_use(),
            machine={},
            readings={"data_wait_share": 0.5},
            evidence=run.evidence(),
            is_script=True,
        )
    assert any(setting in move.options[0] for move in moves(known)) == is_advised
