"""The rule of the real run: a setting leaves the batches, updates and saved files as they were."""

import contextlib
import io
import itertools
import os
import random
import sqlite3
import time
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate
from torchvision import transforms

from tests.support import changing
from tests.support.changing import AT_ONCE, CHANGES, Data, other_collate, plan
from tests.support.hooked import hooked
from trainsweep import Settings, Trainer, Workload

pytestmark = pytest.mark.usefixtures("forked_workers")
EPOCHS = 4
HELD, KEPT = {"data_on": "device"}, {"persistent_workers": True}


def seeded():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002


def script(folder, settings, data, before=lambda *_: None, device="cpu", epochs=EPOCHS, **options):
    """The batches that it gets, and the settings' `Run`. `before` precedes each batch and epoch."""
    seeded()
    with hooked(folder, settings) if settings else contextlib.nullcontext() as run:
        shuffle = not isinstance(data, IterableDataset)
        loader, model = DataLoader(data, 16, shuffle, **options), nn.Linear(1, 1).to(device)
        optimizer, batches = torch.optim.SGD(model.parameters()), []
        for epoch in range(epochs):
            before(epoch, None, loader)
            for number, batch in enumerate(loader):
                batches.append(batch.cpu())
                model(batch.to(device).float().reshape(-1, 1)).mean().backward()
                optimizer.step()
                before(epoch, number, loader)
    return batches, run


def trainer(folder, settings, data, before=lambda *_: None, epochs=EPOCHS, **own):
    seeded()
    workload = Workload(
        model=nn.Linear(1, 1),
        dataset=data,
        loss=lambda model, batch: model(batch.float().reshape(-1, 1)).mean(),
        optimizer=torch.optim.SGD,
        baseline=Settings(batch_size=16, **own),
    )
    batches = []
    with warnings.catch_warnings(action="ignore"):
        training = Trainer(workload, Settings(batch_size=16, **own | settings), device="cpu")
        for epoch in range(epochs):
            before(epoch, None, None)
            for number, batch in enumerate(training.batches()):
                batches.append(batch.clone())
                training.step(batch)
                before(epoch, number, None)
    return batches, training._loop.run


def both(train, folder, settings, make, before=lambda *_: None, **options):
    """Require the same batches with and without the settings. Returns why any was left off."""
    found = []
    for own in ({}, settings):
        data = make()
        found.append(train(folder, own, data, lambda *at, d=data: before(d, *at), **options))
    torch.testing.assert_close(found[1][0], found[0][0], rtol=0, atol=1e-6)
    return " ".join(found[1][1].refusals.values())


@pytest.mark.parametrize("train", [script, trainer])
@pytest.mark.parametrize(("settings", "workers"), [(HELD, 0), (HELD, 1), (KEPT, 2)], ids=str)
@pytest.mark.parametrize("seed", range(len(CHANGES) + 4))
def test_changes_between_epochs_reach_the_batches(seed, settings, workers, train, tmp_path):
    changes = plan(seed, EPOCHS)

    def before(data, epoch, number, loader):
        for change, row, value in changes[epoch] if number is None else ():
            change(data, row, value)

    both(train, tmp_path, settings, lambda: Data(tmp_path), before, num_workers=workers)


@pytest.mark.parametrize("train", [script, trainer])
@pytest.mark.parametrize("settings", [HELD, {"num_workers": 2}], ids=str)
@pytest.mark.parametrize("name", AT_ONCE)
def test_a_change_within_an_epoch_reaches_the_next_batch(name, settings, train, tmp_path):
    def before(data, epoch, number, loader):
        for row in range(changing.SIZE) if (epoch, number) == (1, 2) else ():
            CHANGES[name](data, row, 7)

    refusal = both(train, tmp_path, settings, lambda: Data(tmp_path), before, epochs=3)
    assert "within an epoch" in refusal


TABLES = {  # how to make it, to read a row, and to change every row
    "dicts": (
        lambda: [{"y": 0} for _ in range(20_000)],
        lambda table, n: table[n]["y"],
        lambda table: [row.update(y=1) for row in table],
    ),
    "wide array": (
        lambda: np.zeros((300, 20_001), "f"),
        lambda table, n: table[n, 77],
        lambda table: table[:, 77].fill(1),
    ),
    "short, wide array": (
        lambda: np.zeros((64, 100_000), "f"),
        lambda table, n: table[n % 64, 77],
        lambda table: table[:, 77].fill(1),
    ),
    "frame": (
        lambda: pd.DataFrame({"y": np.zeros(2_000_000), "name": "a"}),
        lambda table, n: table.y.iat[n],
        lambda table: table.loc.__setitem__((slice(None), "y"), 1),
    ),
}


@pytest.mark.parametrize("train", [script, trainer])
@pytest.mark.parametrize("settings", [HELD, {"num_workers": 2}], ids=str)
@pytest.mark.parametrize("name", TABLES)
def test_a_change_to_a_large_table_reaches_the_next_batch(name, settings, train, tmp_path):
    build, read, change = TABLES[name]

    class Long(Reads):
        def __len__(self):
            return 256

    def make():
        return Subset(Long(lambda own, n: read(own.table, n), table=build()), range(16, 256))

    def before(data, epoch, number, loader):
        if number == 11:
            change(data.dataset.table)

    assert "within an epoch" in both(train, tmp_path, settings, make, before, epochs=1)


@pytest.mark.parametrize("train", [script, trainer])
@pytest.mark.parametrize("settings", [HELD, {"num_workers": 2}], ids=str)
def test_an_iterator_in_the_data_set_is_not_moved_on(settings, train, tmp_path):
    def make():
        return Reads(lambda own, n: next(own.count), count=itertools.count())

    if (train, settings) == (trainer, HELD):
        with pytest.raises(RuntimeError, match="iterator"):
            trainer(tmp_path, settings, make())
    else:
        assert "iterator" in both(train, tmp_path, settings, make)


@pytest.mark.parametrize("train", [script, trainer])
@pytest.mark.parametrize("settings", [HELD, KEPT], ids=str)
def test_unchanged_data_is_kept_and_one_change_does_not_end_that(settings, train, tmp_path):
    class Counted(Data):
        def __getitem__(self, place):
            return torch.tensor([changing.helper(), os.getpid()], dtype=torch.float64)

    def before(epoch, number, loader):
        changing.set_global(int(epoch >= 2))

    batches, run = train(tmp_path, settings, Counted(tmp_path), before, num_workers=1)
    readers = [tuple(batch[0].tolist()) for batch in batches[::6]]
    assert (readers[0], readers[2], run.refusals) == (readers[1], readers[3], {})
    assert [level for level, _ in readers] == [0, 0, 1, 1]


@pytest.mark.parametrize("settings", [HELD, KEPT], ids=str)
@pytest.mark.parametrize("what", ["collate_fn", "dataset"])
def test_the_loader_may_get_other_parts(what, settings, tmp_path):
    def before(data, epoch, number, loader):
        if (epoch, number) == (2, None):
            vars(loader)[what] = other_collate if what == "collate_fn" else list(torch.ones(96))

    both(script, tmp_path, settings, lambda: Data(tmp_path), before, num_workers=1)


class Reads(Dataset):
    def __init__(self, read, **attributes):
        self.read = read
        vars(self).update(attributes)

    def __len__(self):
        return 48

    def __getitem__(self, n):
        return torch.tensor(float(self.read(self, n)))


def seed_worker(_):
    np.random.seed(torch.initial_seed() % 2**32)  # noqa: NPY002


@pytest.mark.parametrize("train", [script, trainer])
def test_kept_workers_draw_what_new_ones_would(train, tmp_path):
    def read(*_):
        return torch.rand(()) + random.random() + np.random.rand()  # noqa: NPY002

    options = {"worker_init_fn": seed_worker} if train is script else {}
    assert not both(train, tmp_path, KEPT, lambda: Reads(read), num_workers=2, **options)


def test_kept_workers_survive_an_epoch_that_is_broken_off(tmp_path):
    found = []
    for settings in ({}, KEPT):
        seeded()
        with hooked(tmp_path, settings) as run:
            loader = DataLoader(Reads(lambda *_: torch.rand(())), 4, True, num_workers=2)
            for _ in range(3):
                found.append(next(iter(loader)).requires_grad_())
                found[-1].sum().backward()
    torch.testing.assert_close(found[3:], found[:3])
    assert run.refusals == {}


@pytest.mark.parametrize("train", [script, trainer])
def test_a_file_that_a_worker_loads_once_is_loaded_again(train, tmp_path):
    def read(own, n):
        own.labels = np.load(tmp_path / "y.npy") if own.labels is None else own.labels
        return own.labels[n]

    def before(data, epoch, number, loader):
        if number is None:
            np.save(tmp_path / "y.npy", np.full(48, epoch // 2))

    np.save(tmp_path / "y.npy", np.zeros(48))
    for settings in (HELD, KEPT):
        both(train, tmp_path, settings, lambda: Reads(read, labels=None), before, num_workers=1)


def test_a_file_that_is_read_without_python_is_watched(tmp_path):
    from torchvision.io import read_file

    (root := tmp_path / "labels").mkdir()

    def before(data, epoch, number, loader):
        for n in range(48) if number is None and epoch in (0, 2) else ():
            (root / str(n)).write_bytes(bytes([epoch]))

    def make():
        return Reads(lambda own, n: read_file(f"{own.root}/{n}")[0], root=str(root))

    assert not both(script, tmp_path, HELD, make, before)


@pytest.mark.parametrize("train", [script, trainer])
def test_such_a_file_is_found_however_its_name_is_made(train, tmp_path, monkeypatch):
    files = pytest.importorskip("safetensors.torch")
    load_file, save_file = files.load_file, files.save_file
    (tmp_path / "labels").mkdir()
    monkeypatch.chdir(tmp_path)

    def write(value):
        for n in range(48):
            save_file({"y": torch.tensor(value)}, f"labels/soft_{n}.st")

    def make():
        write(0)
        return Reads(lambda own, n: load_file("/".join(["lab" + "els"[:3], f"soft_{n}.st"]))["y"])

    both(train, tmp_path, HELD, make, lambda _, *at: at[:2] == (2, None) and write(1))


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda own, n: np.random.default_rng().random() < 1e-9, "does not seed"),
        (lambda own, n: random.Random().random() < 1e-9, "does not seed"),
        (lambda own, n: torch.initial_seed() < 0, "process's seed"),
        (lambda own, n: time.time() < 0, "reads the clock"),
        (lambda own, n: n == 41 and torch.rand(()) < 0, "torch's generator"),
        (lambda own, n: n == 41 and np.random.default_rng().random() < 0, "does not seed"),
        (lambda own, n: n == 41 and time.time() < 0, "reads the clock"),
        (lambda own, n: sqlite3.connect(":memory:").execute("select 1").fetchone()[0], "sqlite3"),
        (lambda own, n: eval("n"), "any variable"),
    ],
)
def test_what_cannot_be_known_is_not_kept(read, cause, tmp_path):
    assert cause in both(script, tmp_path, HELD, lambda: Reads(read))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(40.0))


@pytest.mark.parametrize("train", [script, trainer])
@pytest.mark.parametrize(
    "make",
    [
        Stream,
        lambda: Reads(lambda own, n: own.rng.random(), rng=random.Random(0)),
        lambda: Reads(lambda own, n: own.seen.append(n) or len(own.seen), seen=[]),
    ],
)
def test_workers_are_not_added_where_each_would_have_its_own_state(make, train, tmp_path):
    assert "could change the training" in both(train, tmp_path, {"num_workers": 2}, make)


def test_a_trial_measures_such_a_setting_and_says_that_it_is_for_an_edit(tmp_path):
    with hooked(tmp_path, {"num_workers": 2}, "time") as run:
        for batch in DataLoader(Stream(), 8):
            batch.requires_grad_().sum().backward()
        assert run.unapplied() == {}
    assert "A real run will not apply num_workers" in run.notes[0]


@pytest.mark.parametrize("train", [script, trainer])
def test_another_transform_is_followed(train, tmp_path):
    class Pictures(Dataset):
        def __init__(self):
            self.pixels = torch.arange(32 * 12.0).reshape(32, 3, 2, 2)
            self.transform = transforms.Compose([transforms.Normalize(0, 2)])

        def __len__(self):
            return 32

        def __getitem__(self, n):
            return self.transform(self.pixels[n])

    model_inputs = []

    def run(settings):
        data = Pictures()

        def before(epoch, number, loader):
            data.transform.transforms[0].mean = 8 * (epoch >= 2)

        hook = nn.modules.module.register_module_forward_pre_hook(
            lambda m, x: model_inputs.append(x[0].clone()) if isinstance(m, nn.Linear) else None
        )
        with hook:
            return train(tmp_path, settings, data, before)[1]

    run({})
    assert run(HELD | {"transform_on": "device"}).refusals == {}
    torch.testing.assert_close(model_inputs[8:], model_inputs[:8])


class Whole(Reads):
    def __getitems__(self, keys):
        return [torch.tensor(float(key - min(keys))) for key in keys]


def test_samples_that_depend_on_their_batch_are_not_held(tmp_path):
    assert "makes each batch as a whole" in both(script, tmp_path, HELD, lambda: Whole(None))


@pytest.mark.cuda
def test_a_collate_that_fails_on_the_gpu_leaves_the_script_its_loader(tmp_path):
    def collate(samples):
        return default_collate(samples) + torch.ones(len(samples))

    def make():
        return Reads(lambda own, n: n)

    assert "collate fails" in both(script, tmp_path, HELD, make, device="cuda", collate_fn=collate)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.second, self.middle = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3), middle

    def forward(self, x):
        return self.second(self.middle(self.first(x)))


def weights_after(folder, settings, middle, optimizer=torch.optim.Adam, saved=None, during=None):
    seeded()
    with hooked(folder, settings) as run:
        model, x = Net(middle), torch.randn(4, 1, 8, 8)
        own = optimizer(model.parameters())
        if saved:
            state = torch.load(io.BytesIO(saved))
            model.load_state_dict(state[0]), own.load_state_dict(state[1])
        for step in range(5):
            own.zero_grad()
            (during or (lambda *_: None))(step, model)
            model(x).view(-1).square().mean().backward()
            own.step()
        torch.save([model.state_dict(), own.state_dict()], file := io.BytesIO())
        return nn.utils.parameters_to_vector(model.parameters()), file.getvalue(), run


@pytest.mark.parametrize(
    ("middle", "refusal"),
    [
        (nn.Dropout(0.5), ""),
        (nn.Dropout(0.5, inplace=True), ""),
        (nn.Dropout2d(0.5), ""),
        (lambda x: x + torch.randn_like(x), "order of memory"),
        (lambda x: nn.functional.dropout(x.transpose(1, 3)).transpose(1, 3), "order of memory"),
        (lambda x: x.view(4, -1).view(x.shape), ".view()"),
    ],
)
def test_channels_last_changes_no_update(middle, refusal, tmp_path):
    plain, _, _ = weights_after(tmp_path, {}, middle)
    found, _, run = weights_after(tmp_path, {"channels_last": True}, middle)
    torch.testing.assert_close(found, plain)
    assert bool(run.refusals) == bool(refusal)
    assert refusal in run.refusals.get("channels_last", "")


def test_channels_last_keeps_noise_that_begins_late(tmp_path):
    def during(step, model):
        model.middle = torch.tanh if step < 3 else lambda x: x + torch.randn_like(x)

    plain, found = (
        weights_after(tmp_path, settings, torch.tanh, during=during)[0]
        for settings in ({}, {"channels_last": True})
    )
    torch.testing.assert_close(found, plain)


def test_channels_last_leaves_a_kept_feature_map_alone(tmp_path):
    class Keeps(nn.Module):
        def forward(self, x):
            self.features = x.detach()
            return x

    run = weights_after(tmp_path, {"channels_last": True}, keeps := Keeps())[2]
    assert (keeps.features.is_contiguous(), list(run.refusals)) == (True, ["channels_last"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_is_traced_as_the_script_has_it(tmp_path):
    graphs = []
    for settings in ({}, {"channels_last": True}):
        with hooked(tmp_path, settings):
            model, x = Net(nn.Tanh()), torch.randn(4, 1, 8, 8)
            for _ in range(3):
                model(x).sum().backward()
            graph = torch.jit.trace(model.eval(), x).inlined_graph
            graphs.append([node.kind() for node in graph.nodes()])
    assert graphs[0] == graphs[1]


def test_a_checkpoint_resumes_alike_with_and_without_the_settings(tmp_path):
    ours = {"channels_last": True, "fused_optimizer": True}
    ends = [
        weights_after(
            tmp_path, second, torch.tanh, saved=weights_after(tmp_path, first, torch.tanh)[1]
        )
        for first, second in (({}, {}), (ours, {}), ({}, ours))
    ]
    torch.testing.assert_close([end[0] for end in ends[1:]], [ends[0][0]] * 2)


def test_fused_sgd_takes_a_layer_that_is_unfrozen_later(tmp_path):
    def during(step, model):
        model.first.requires_grad_(step > 2)

    def sgd(weights):
        return torch.optim.SGD(weights, 0.1, momentum=0.9)

    plain, found = (
        weights_after(tmp_path, settings, torch.tanh, sgd, during=during)[0]
        for settings in ({}, {"fused_optimizer": True})
    )
    torch.testing.assert_close(found, plain)


def test_a_trainer_stays_fused_after_it_loads_a_plain_state():
    model = nn.Linear(1, 1)
    workload = Workload(
        model=model,
        dataset=list(torch.ones(4, 1)),
        loss=lambda own, x: own(x).mean(),
        optimizer=torch.optim.Adam,
    )
    training = Trainer(workload, Settings(fused_optimizer=True), device="cpu")
    training.step(next(training.batches()))
    training.optimizer.load_state_dict(saved := training.optimizer.state_dict())
    assert (saved["param_groups"][0]["fused"], training.optimizer.param_groups[0]["fused"]) == (
        None,
        True,
    )
