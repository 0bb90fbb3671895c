"""`train` and `show` on a GPU."""

import re
import runpy

import pytest
import torch

from tests.support.commands import GPU_WORKLOAD, call, spawn

pytestmark = pytest.mark.cuda


def train(folder, name, *settings, options=()):
    """Returns what it printed, and the weights that it saved."""
    overrides = [f"--set={setting}" for setting in settings]
    done = spawn("train", GPU_WORKLOAD, *overrides, *options, f"--logdir={name}", cwd=folder)
    assert done.returncode == 0, done.stderr
    return done, torch.load(folder / name / "weights.pt")


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return train(tmp_path_factory.mktemp("cpu"), "logs", options=["--device=cpu", "--epochs=2"])[1]


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cuda:0", ["cuda_graph=true", "fused_optimizer=true", "data_on=device"]),
        pytest.param(
            "cuda:1", ["cuda_graph=true", "fused_optimizer=true"], marks=pytest.mark.two_gpus
        ),
        pytest.param("cuda:0", ["parallel=ddp", "devices=2"], marks=pytest.mark.two_gpus),
    ],
    ids=["graph", "second GPU", "ddp"],
)
def test_train_saves_the_weights_that_the_cpu_gives(tmp_path, on_the_cpu, device, settings):
    done, weights = train(tmp_path, "logs", *settings, options=["--epochs=2", f"--device={device}"])
    assert f" on {device}" in done.stderr
    assert float(re.findall(r"accuracy (\S+)", done.stdout)[1]) > 0.9
    # This also checks that they are on the host. The tolerance is for TF32 convolutions.
    torch.testing.assert_close(weights, on_the_cpu, atol=0.02, rtol=0)


def test_train_with_max_takes_the_largest_batch_that_fits(tmp_path):
    limits = "args.mib_limit=1024", "args.mib_per_sample=32", "args.step_seconds=0.1"
    done, weights = train(tmp_path, "logs", "batch_size=max", *limits)
    assert 24 <= int(re.search(r"batch_size=(\d+)", done.stderr)[1]) < 32
    assert re.search(r"epoch 1/1 .* GPU (\d+%|n/a)", done.stdout)
    model = runpy.run_path(GPU_WORKLOAD)["workload"](torch.device("cpu")).model
    assert not model.load_state_dict(weights).missing_keys


def test_train_with_max_says_so_when_nothing_fits(tmp_path):
    settings = "batch_size=max", "args.mib_limit=256", "args.mib_per_sample=512"
    done = spawn("train", GPU_WORKLOAD, *(f"--set={s}" for s in settings), cwd=tmp_path)
    assert done.returncode == 2
    assert "no batch size runs. Out of memory" in done.stderr


def test_show_counts_the_flops_of_a_model_on_the_gpu():
    pytest.importorskip("torchinfo")
    lines = call("show", GPU_WORKLOAD).stdout.splitlines()
    assert lines[-2] == "Parameters: 307, of which 307 are trained"
    # Forward, 2 × (27 × 64 + 64 × 3). The input needs no gradient.
    assert lines[-1] == "FLOPs per sample: 3.84 k forward, 8.06 k with the backward pass"
