"""State that a step keeps, and batches that the user changes, under a CUDA graph."""

import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from tests.support.workloads import assert_same, classify, images, train, weights
from trainsweep import Settings, Trainer, Workload
from trainsweep.errors import Unsupported
from trainsweep.runtime.capture import CudaCapture, idle_pool_bytes

pytestmark = pytest.mark.cuda
FUSED = {"fused_optimizer": True}
GRAPH = FUSED | {"cuda_graph": True}
RESIDENT = {"data_on": "device", "transform_on": "device"}


def scaled_by(factor):
    return images(loss=lambda model, batch: classify(model, batch) * factor(batch))


def counter(device):
    count = torch.zeros((), device=device)
    return scaled_by(lambda _: 1 + count.add_(1) / 3000)


def replaced(device):
    state = [torch.zeros((), device=device)]

    def factor(_):
        state[0] = state[0] + 1
        return 1 + state[0] / 3000

    return scaled_by(factor)


def python_number():
    numbers = iter(range(1000))
    return scaled_by(lambda _: 1 + next(numbers) / 3000)


def own_generator():
    generator = torch.Generator().manual_seed(0)
    return scaled_by(lambda _: 1 + torch.rand((), generator=generator) / 3000)


def running_statistics():
    mean, variance = torch.zeros(3, device="cuda"), torch.ones(3, device="cuda")

    def factor(batch):
        nn.functional.batch_norm(batch[0], mean, variance, training=True)
        return 1 + mean.sum()

    return scaled_by(factor)


def held_by_the_optimizer():
    scale = nn.Parameter(torch.ones((), device="cuda"))
    return images(
        loss=lambda model, batch: classify(model, (batch[0] * scale, batch[1])),
        optimizer=lambda given, **options: torch.optim.SGD([*given, scale], lr=0.5, **options),
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(counter, "cpu"), "on the host that each step changes"),
        (partial(replaced, "cpu"), "replaces with a new one"),
        (partial(replaced, "cuda"), "replaces with a new one"),
        (python_number, "Python state.*aten.mul"),
        (own_generator, "Python state.*aten.mul"),
    ],
    ids=range(5),
)
def test_a_change_too_small_to_show_in_the_loss_is_still_refused(make, reason):
    with pytest.raises(Unsupported, match=reason):
        train(make(), "cuda", **GRAPH)


@pytest.mark.parametrize(
    "make", [partial(counter, "cuda"), running_statistics, held_by_the_optimizer], ids=range(3)
)
def test_the_replay_check_leaves_no_trace_in_tensors_outside_the_model(make):
    assert_same(weights(make(), "cuda", **GRAPH), weights(make(), "cuda", **FUSED))


def test_a_host_tensor_may_be_read_until_it_is_changed():
    temperature = torch.tensor(2.0)
    trainer, _ = train(scaled_by(lambda _: temperature), "cuda", epochs=1, **GRAPH)
    temperature.fill_(1)
    with pytest.raises(Unsupported, match="changes between steps"):
        trainer.step(next(trainer.batches()))


def lower_rate(trainer):
    trainer.optimizer.param_groups[0]["lr"] *= 0.1


def lower_scale(trainer):
    trainer.model.scale *= 0.1


def freeze_a_weight(trainer):
    next(trainer.model.parameters()).requires_grad_(False)


def steered(**settings):
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.5)
    workload = images(loss=lambda m, b: classify(m, b) * m.scale, optimizer=optimizer)
    workload.model.scale = 1.0
    return Trainer(workload, Settings(batch_size=8, **settings), seed=0)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("change", [lower_rate, lower_scale, freeze_a_weight])
def test_a_change_between_epochs_is_followed(change, steps):
    def trained(**settings):
        trainer = steered(accumulation_steps=steps, **settings)
        for epoch in range(4):
            if epoch == 2:
                change(trainer)
            for batch in trainer.batches():
                trainer.step(batch)
        return trainer

    graphed = trained(**GRAPH)
    assert graphed._loop.graph.captured
    assert_same(graphed.model.state_dict(), trained(**FUSED).model.state_dict())


@pytest.mark.parametrize("change", [lower_rate, lower_scale, freeze_a_weight])
def test_a_change_within_an_epoch_is_refused(change):
    trainer = steered(**GRAPH)
    for batch in trainer.batches():
        trainer.step(batch)
    batches = trainer.batches()
    trainer.step(next(batches))
    change(trainer)
    with pytest.raises(Unsupported, match="changed within an epoch"):
        list(map(trainer.step, batches))


def regression_on_dicts(**settings):
    def loss(model, batch):
        wanted = batch.pop("y")
        batch["x"] = batch["x"] * 2
        return (model(batch["x"]) - wanted).square().mean()

    torch.manual_seed(0)
    samples = [{"x": x, "y": y} for x, y in torch.randn(64, 2, 4)]
    optimizer = partial(torch.optim.SGD, lr=0.1)
    workload = Workload(model=nn.Linear(4, 4), dataset=samples, loss=loss, optimizer=optimizer)
    return Trainer(workload, Settings(batch_size=8, **settings), seed=0)


@pytest.mark.parametrize("data_on", ["cpu", "device"])
@pytest.mark.parametrize("swapped", [False, True])
def test_fields_are_matched_by_key_and_the_loss_may_change_its_dict(data_on, swapped):
    def edited(number, batch):
        first, second = ("y", "x") if swapped else ("x", "y")
        return {"y": batch[second], "x": batch[first]} if number % 2 else batch

    def losses(**settings):
        trainer = regression_on_dicts(data_on=data_on, **settings)
        return torch.stack([trainer.step(edited(*pair)) for pair in enumerate(trainer.batches())])

    assert_same(losses(**GRAPH), losses(**FUSED))


def test_a_batch_with_other_keys_is_refused():
    trainer = regression_on_dicts(data_on="device", **GRAPH)
    batches = trainer.batches()
    trainer.step(next(batches))
    with pytest.raises(Unsupported, match="changes its keys"):
        trainer.step(dict(zip("xz", next(batches).values(), strict=True)))


def in_place(batch):
    batch[0].bitwise_not_()
    return batch


def transposed_in_place(batch):
    batch[0].transpose_(2, 3)
    return batch


def one_field_replaced(batch):
    batch[0] = batch[0].flip(3)
    return batch


@pytest.mark.parametrize("edit", [list, in_place, transposed_in_place, one_field_replaced])
def test_a_batch_that_the_user_edits_is_trained_on_as_edited(edit):
    def losses(**settings):
        trainer = Trainer(images(), Settings(batch_size=16, **RESIDENT, **settings), seed=0)
        return torch.stack([trainer.step(edit(b)) for _ in range(2) for b in trainer.batches()])

    assert_same(losses(**GRAPH), losses(**FUSED))


def test_nested_batches_of_mixed_types_are_packed():
    def make():
        pixels, labels = images().raw_dataset.tensors
        return images(
            dataset=[
                {"pair": (x / 255, y), "kept": y != 0} for x, y in zip(pixels, labels, strict=True)
            ],
            loss=lambda model, b: classify(model, b["pair"]) * b["kept"].float().mean(),
        )

    packed = weights(make(), "cuda", data_on="device", channels_last=True, **GRAPH)
    assert_same(packed, weights(make(), "cuda", channels_last=True, **FUSED))


def test_a_replayed_step_launches_one_copy_in_and_one_for_the_loss():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **(kwargs or {}))

    trainer, _ = train(images(), "cuda", epochs=1, **RESIDENT, **GRAPH)
    names, batches = [], trainer.batches()
    trainer.step(next(batches))
    with Names():
        trainer.step(next(batches))
    work = [name for name in names if not name.startswith(("aten.view", "aten.detach"))]
    assert work == ["aten.copy_.default", "aten.clone.default"]


def test_the_memory_that_a_graph_keeps_for_itself_is_counted():
    def loss(model, batch):
        return model(batch[0]).mean() + torch.ones(2**23, device="cuda").mean()

    workload = images(model=nn.Linear(4, 1), dataset=TensorDataset(torch.ones(96, 4)), loss=loss)
    gc.collect()
    torch.cuda.empty_cache()
    before = idle_pool_bytes(0)
    trainer, _ = train(workload, "cuda", epochs=1, **GRAPH)
    assert trainer._loop.graph.captured
    assert idle_pool_bytes(0) - before >= 4 * 2**23


def test_a_failed_capture_leaves_the_process_usable_and_on_its_stream():
    stream, values = torch.cuda.current_stream(), torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError):
        CudaCapture(values.device).record(lambda: values * values.sum().item())
    assert torch.cuda.current_stream() == stream
    assert torch.randn(2, device="cuda").isfinite().all()


def late_term():
    steps = 0

    def factor(_):
        nonlocal steps
        steps += 1
        return 2 if steps > 1000 else 1

    return scaled_by(factor)


def logging_loss():
    seen = []
    return scaled_by(lambda batch: seen.append(len(batch[0])) or 1)


@pytest.mark.parametrize("make", [late_term, logging_loss])
def test_python_state_that_would_show_only_later_is_refused(make):
    with pytest.raises(Unsupported, match=r"a variable, list or object.*each step changes"):
        train(make(), "cuda", **GRAPH)


def test_a_variable_of_the_loss_is_followed_from_epoch_to_epoch():
    found = []
    for settings in (FUSED, GRAPH):
        config = {}
        workload = scaled_by(lambda _, config=config: config["weight"])
        trainer = Trainer(workload, Settings(batch_size=10, **settings), device="cuda", seed=0)
        for config["weight"] in (1.0, 0.1):
            for batch in trainer.batches():
                trainer.step(batch)
        found.append(trainer.model.state_dict())
    assert_same(*found)
