"""Settings that change only speed must give the baseline's weights."""

import gc
import threading
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.workloads import assert_same, classify, images, train, weights
from trainsweep import Settings, Trainer
from trainsweep.errors import Unsupported
from trainsweep.training.objective import Objective
from trainsweep.training.order import Order, Pass
from trainsweep.training.parallel import split_batch

cuda = pytest.mark.cuda
ON_DEVICE = {"data_on": "device", "transform_on": "device"}


def dropout():
    return nn.Dropout(0.2)


def test_the_loop_is_plain_pytorch():
    workload = images(shuffle=False)
    optimizer = workload.optimizer(workload.model.parameters())
    for batch in [*torch.utils.data.DataLoader(workload.dataset, 16)] * 2:
        optimizer.zero_grad()
        classify(workload.model, batch).backward()
        optimizer.step()
    plain = torch.cat([p.detach().flatten() for p in workload.model.parameters()])
    assert torch.equal(weights(images(shuffle=False)), plain)
    assert (weights(images()) - plain).abs().max() > 1e-3  # so the comparisons below can fail


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 4},
        {"transform_on": "device"},
        {"data_on": "device"},
        ON_DEVICE,
        {"channels_last": True},
        {"fused_optimizer": True},
        ON_DEVICE | {"fused_optimizer": True, "channels_last": True},
        pytest.param({"pin_memory": True, "num_workers": 2}, marks=cuda),
        pytest.param({"cudnn_benchmark": True}, marks=cuda),
        pytest.param({"sleep_on_sync": True}, marks=cuda),
        pytest.param({"parallel": "dp"}, marks=cuda),
        pytest.param({"compile": True, "cuda_graph": True, **ON_DEVICE}, marks=cuda),
    ],
    ids=str,
)
def test_speed_settings_give_the_baselines_weights(settings):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_same(weights(images(), device, **settings), weights(images(), device))


@cuda
def test_a_worker_does_not_free_what_an_earlier_training_left_on_the_gpu(forked_workers):
    gc.disable()
    try:
        cycle = [torch.cuda.Event()]
        cycle[0].record()
        cycle.append(cycle)
        del cycle
        found = weights(images(worker_init_fn=lambda _: gc.collect()), "cuda", num_workers=1)
    finally:
        gc.enable()
    assert_same(found, weights(images(), "cuda"))


@pytest.mark.slow
def test_compile_gives_the_baselines_weights(device):
    def loss(model, batch):
        flag = torch.compiler.is_compiling()
        return classify(model, batch) + (100.0 if flag else 0.0)

    trainer, losses = train(images(loss=loss), device, compile=True)
    compiled = (losses > 50).tolist()
    assert compiled == [False, *[True] * 5, False, *[True] * 6, False]  # not first or short batches
    plain = train(images(), device)[0].model
    for ours, theirs in zip(trainer.model.parameters(), plain.parameters(), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("settings", [{"num_workers": 2}, ON_DEVICE], ids=str)
def test_the_feed_does_not_disturb_dropout(device, settings):
    assert_same(
        weights(images(middle=dropout), device, **settings), weights(images(middle=dropout), device)
    )


@pytest.mark.parametrize("size", [128, 64 + 40, 64 + 32, 64 + 55, 64 + 3])
@pytest.mark.parametrize("fields", [{}, {"clip_grad_norm": 0.1}], ids=str)
def test_4_times_16_gives_the_weights_of_1_times_64(device, size, fields):
    accumulated = weights(images(size, **fields), device, batch_size=16, accumulation_steps=4)
    assert_same(accumulated, weights(images(size, **fields), device, batch_size=64))


@pytest.mark.parametrize("parallel", ["none", pytest.param("dp", marks=cuda)])
@pytest.mark.parametrize(("amp", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_amp_computes_in_its_own_dtype(amp, dtype, parallel):
    seen, workload = set(), images()
    workload.model[3].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    train(workload, "cuda" if torch.cuda.is_available() else "cpu", amp=amp, parallel=parallel)
    assert seen == {dtype}


def test_a_replicas_thread_gets_the_dtype_too():
    seen, workload = [], images()
    workload.model.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    objective = Objective(workload, Settings(amp="bf16"), torch.device("cpu"))
    thread = threading.Thread(
        target=objective, args=[(torch.rand(2, 3, 6, 6), torch.ones(2).long())]
    )
    thread.start()
    thread.join()
    assert seen == [torch.bfloat16]


def test_uneven_replicas_sum_to_the_batchs_loss():
    workload = images()
    objective = Objective(workload, Settings(), torch.device("cpu"))
    batch = [torch.rand(7, 3, 6, 6), torch.randint(0, 4, (7,)), list("abcdefg")]
    shards = split_batch(batch, 7, 3)
    assert [shard[2] for shard, _ in shards] == [["a", "b"], ["c", "d"], ["e", "f", "g"]]
    assert_same(sum(objective(*shard) for shard in shards)[0], objective(batch))
    with pytest.raises(Unsupported, match="first dimension"):
        split_batch([torch.rand(20, 7)], 7, 2)


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_scales_the_loss_and_counts_skipped_updates(device, fused):
    def steep(model, batch):
        return classify(model, batch) * 1000

    workload = images(loss=steep, optimizer=partial(torch.optim.Adam, lr=1e-3))
    trainer, _ = train(workload, device, amp="fp16", fused_optimizer=fused, epochs=3)
    applied = int(next(iter(trainer.optimizer.state.values()))["step"])
    assert 0 < applied < 21
    assert int(trainer._loop.learner.skipped) == 21 - applied


@pytest.mark.parametrize(
    ("fields", "settings", "reason"),
    [
        ({"raw_dataset": None, "batch_transform": None}, {"transform_on": "device"}, "raw_dataset"),
        ({"optimizer": torch.optim.RMSprop}, {"fused_optimizer": True}, "fused=True.*rejects"),
        ({"optimizer": lambda p, **_: torch.optim.Adam(p)}, {"fused_optimizer": True}, "ignores"),
        ({"model": nn.Linear(6, 4)}, {"channels_last": True}, "no effect"),
        ({"loss": lambda model, _: model[0].weight.sum()}, {"amp": "bf16"}, "float32 alone"),
        ({}, {"cuda_graph": True}, "CUDA device is needed"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(fields, settings, reason):
    with pytest.raises(Unsupported, match=reason):
        train(images(**fields), **settings)


def test_step_returns_a_detached_loss_and_model_is_the_users_own(device):
    workload = images()
    trainer = Trainer(workload, Settings(batch_size=16), device=device)
    loss = trainer.step(next(trainer.batches()))
    assert (loss.shape, loss.requires_grad, loss.device.type) == ((), False, device)
    assert trainer.model is workload.model


def test_a_short_pass_leaves_out_whole_updates_and_keeps_the_tail():
    order = Order(size=107, batch_size=10, accumulation=2, shuffle=True, drop_last=False, seed=0)
    assert list(order.spans(Pass(0, max_updates=1))) == [(0, 10, 10), (10, 20, 10), (100, 107, 7)]
    whole, turned = order.indices(Pass(0)), order.indices(Pass(0, start=0.5))
    assert sorted(whole) == sorted(turned) == list(range(107))
    assert turned[:10].tolist() == whole[50:60].tolist()
    assert whole.tolist() != order.indices(Pass(1)).tolist()
