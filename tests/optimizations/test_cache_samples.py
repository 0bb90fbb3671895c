"""Keeping the fixed part of a read: the same batches, with each file decoded once."""

import random
import time
from datetime import datetime
from functools import partial
from time import monotonic_ns as ticks
from time import perf_counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, get_worker_info
from torchvision import datasets, transforms
from torchvision.transforms import v2

from tests.support.waste import same_as_alone, step, trained
from trainsweep.runtime.caches import samples

COUNT, EPOCHS = 24, 4


@pytest.fixture
def folder(tmp_path):
    for number in range(COUNT):
        (file := tmp_path / "images" / str(number % 2) / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (20, 20, 3), np.uint8)).save(
            file
        )
    return tmp_path / "images"


@pytest.fixture
def resizes(monkeypatch):
    """Counted in memory that workers share, and that no data set can reach."""
    count, resize = torch.zeros(()).share_memory_(), Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *a, **k: [count.add_(1), resize(*a, **k)][1])
    return count


class ByHand(Dataset):
    def __init__(self, folder):
        self.files, self.size, self.rng = sorted(folder.glob("*/*")), 12, np.random.default_rng(0)

    def __len__(self):
        return len(self.files)

    def load(self, index):
        with Image.open(self.files[index]) as image:
            return np.asarray(image.resize((self.size, self.size)), np.float32) / 255

    def __getitem__(self, index):
        pixels, label = self.load(index), index % 2
        top = random.randrange(4)
        pixels *= random.random()
        return torch.from_numpy(pixels[top : top + 8, :8]).permute(2, 0, 1), label


class Inherited(ByHand):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image * 2, label


class OwnGenerator(ByHand):
    def __getitem__(self, index):
        pixels = self.load(index)[:8, :8]
        return torch.from_numpy(pixels * np.float32(self.rng.random())), 0


class Fixed(ByHand):
    def __getitem__(self, index):
        return torch.from_numpy(self.load(index)[:8, :8]), 0


class RarelyRandom(ByHand):
    def __getitem__(self, index):
        return torch.from_numpy(self.load(index)[:8, :8]) + (torch.rand(1) if index == 7 else 0), 0


class KeywordCompose:
    """As albumentations has it."""

    def __init__(self, steps):
        self.transforms = steps

    def __call__(self, **data):
        for each in self.transforms:
            data = each(**data)
        return data


class Shrink:
    def __call__(self, image):
        return {"image": np.asarray(image.resize((8, 8)), np.float32) / 255}


class Dim:
    def __call__(self, image):
        return {"image": image * random.random()}


class Keywords(ByHand):
    transform = KeywordCompose([Shrink(), Dim()])

    def __getitem__(self, index):
        return torch.tensor(self.transform(image=Image.open(self.files[index]))["image"]), 0


def stock(library, folder):
    last = (
        [transforms.ToTensor()]
        if library is transforms
        else [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    )
    steps = [library.Resize(12), library.RandomCrop(8), library.RandomHorizontalFlip(), *last]
    return datasets.ImageFolder(folder, library.Compose(steps))


KINDS = {
    "by hand": ByHand,
    "inherited": Inherited,
    "own generator": OwnGenerator,
    "fixed": Fixed,
    "rarely random": RarelyRandom,
    "keywords": Keywords,
    "v1": partial(stock, transforms),
    "v2": partial(stock, v2),
    "subset": lambda folder: Subset(stock(transforms, folder), range(COUNT)[::-1]),
    "joined": lambda folder: ConcatDataset(
        [Subset(ByHand(folder), range(12)), Subset(stock(transforms, folder), range(12))]
    ),
}


def train(make, folder, workers=0, change=None, epochs=EPOCHS):
    dataset, model, batches = make(folder), nn.Linear(192, 2), []
    loader, optimizer = (
        DataLoader(dataset, 6, True, num_workers=workers),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    for epoch in range(epochs):
        for number, (x, y) in enumerate(loader):
            batches.append((x, x.stride()))
            step(optimizer, nn.functional.cross_entropy(model(x.flatten(1)), y))
            if change:
                change(dataset, epoch, number)
    return batches


@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 0) for kind in KINDS), ("v1", 2), ("by hand", 1)]
)
def test_later_epochs_skip_the_fixed_part_and_give_the_same(kind, workers, folder, resizes):
    counts = []

    def count(_, epoch, number):
        counts.append(int(resizes))

    script = partial(train, KINDS[kind], folder, workers, count)
    found = same_as_alone(folder.parent, script, "cache_samples", 0)
    assert not found.off
    later = counts[4 * EPOCHS - 1] - counts[3]
    assert later == ((EPOCHS - 1) if kind == "rarely random" else 0)


def grow(dataset, *moment):
    dataset.size += moment == (1, 3)


def grow_within(dataset, *moment):
    dataset.size += moment == (2, 1)


def rewrite(dataset, *moment):
    if moment == (1, 3):
        Image.new("RGB", (20, 20), "red").save(dataset.files[5])


@pytest.mark.parametrize(
    ("change", "workers"), [(grow, 0), (grow, 1), (grow_within, 0), (rewrite, 0), (rewrite, 1)]
)
def test_a_change_is_seen(change, workers, folder):
    kept = (file := sorted(folder.glob("*/*"))[5]).read_bytes()

    def script():
        file.write_bytes(kept)
        return train(ByHand, folder, workers, change)

    same_as_alone(folder.parent, script, "cache_samples", 0)


class Counting(ByHand):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)[0] + self.reads, 0


class Unseeded(ByHand):
    def __getitem__(self, index):
        return torch.full((192,), time.time() % 1), 0


class Dated(ByHand):
    when = ()

    def __getitem__(self, index):
        return torch.full((192,), time.localtime(*self.when).tm_sec / 60), 0


def test_a_stored_time_may_be_converted(folder, monkeypatch):
    monkeypatch.setattr(Dated, "when", (5,))
    assert not same_as_alone(folder.parent, partial(train, Dated, folder), "cache_samples").off


@pytest.mark.parametrize(
    ("make", "reason"), [(Counting, "changes itself"), (Unseeded, "clock"), (Dated, "clock")]
)
def test_what_is_not_fixed_is_refused(make, reason, folder):
    assert (
        reason in trained(folder.parent, partial(train, make, folder), {"cache_samples": True}).off
    )


@pytest.mark.parametrize(
    "chance",
    [
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: torch.initial_seed() % 997 + get_worker_info().id,
        lambda: get_worker_info().seed % 997,
        lambda: time.time() % 1,
        lambda: perf_counter() % 1,
        lambda: ticks() % 99_991,
        lambda: time.process_time() % 1,
        lambda: datetime.now().microsecond / 1e6,
        lambda: torch.Generator().seed() % 99_991,
    ],
)
def test_a_rare_sample_that_draws_past_the_generators_is_read_each_time(chance, folder):
    class Rare(Fixed):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + (2 + chance() if index == 7 else 0), 0

    found = trained(folder.parent, partial(train, Rare, folder, 1), {"cache_samples": True})
    assert len({x.max().item() for x, _ in found.value if x.max() > 1}) == EPOCHS
    assert found.run.sample_cache.store.hits == (COUNT - 1) * (EPOCHS - 1)


class Cutout(ByHand):
    def __getitem__(self, index):
        pixels = self.load(index)[:8, :8]
        image = torch.from_numpy(pixels)
        if random.random() < 0.1:
            pixels[2:4] = 0
        return image, 0


def test_variables_that_share_their_memory_are_not_kept(folder):
    found = same_as_alone(folder.parent, partial(train, Cutout, folder), "cache_samples", 0)
    assert f"test_cache_samples.py:{Cutout.__getitem__.__code__.co_firstlineno + 3}" in found.off


def test_it_keeps_within_its_memory(folder, resizes, monkeypatch):
    monkeypatch.setattr(samples, "MEMORY_SHARE", 20_000 / 2**32)
    found = same_as_alone(folder.parent, partial(train, ByHand, folder), "cache_samples", 0)
    assert 0.3 < found.run.sample_cache.fit_share < 0.5
    assert 0.3 < found.run.sample_cache.store.hits / (COUNT * (EPOCHS - 1)) < 0.5


class Slow(ByHand):
    def __getitem__(self, i):
        time.sleep(0.002)
        pixels = self.load(i)[:8, :8]
        scale = random.random()
        return torch.from_numpy(pixels * scale), i % 2


class SlowAfterItsDraw(ByHand):
    def __getitem__(self, index):
        scale = random.random()
        time.sleep(0.005)
        return torch.ones(192) * scale, 0


@pytest.mark.parametrize(("purpose", "workers"), [("describe", 0), ("watch", 0), ("watch", 1)])
def test_it_is_named_at_the_line_to_split(purpose, workers, folder):
    script = partial(train, Slow, folder, workers, epochs=2)
    found, first = (
        trained(folder.parent, script, {}, purpose),
        Slow.__getitem__.__code__.co_firstlineno,
    )
    assert found.waste["samples"]["place"] == [__file__, first + 3]
    assert f"lines {first + 1} to {first + 2}" in found.waste["samples"]["cure"]
    assert found.run.epochs == 2
    assert ("KEPT[i] = pixels\n" in found.waste["samples"]["code"]) == (purpose == "describe")
    torch.testing.assert_close(found.value, trained(folder.parent, script).value)


@pytest.mark.parametrize(("make", "epochs"), [(SlowAfterItsDraw, 2), (Slow, 1)])
def test_nothing_is_claimed_where_nothing_repeats(make, epochs, folder):
    assert not trained(
        folder.parent, partial(train, make, folder, epochs=epochs), {}, "describe"
    ).waste


class SeededByEpoch(ByHand):
    epoch = 0

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.ones(192) * np.random.default_rng([self.epoch, index]).random(), 0


@pytest.mark.parametrize("is_changed", [False, True])
def test_watch_claims_nothing_of_a_data_set_that_the_script_changes(is_changed, folder):
    def change(dataset, epoch, _):
        dataset.epoch = epoch * is_changed

    script = partial(train, SeededByEpoch, folder, change=change)
    assert bool(trained(folder.parent, script, {}, "watch").waste) != is_changed
