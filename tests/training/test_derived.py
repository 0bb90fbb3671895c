"""Raw data sets and batch transforms that are derived from torchvision's transforms."""

import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Subset, default_collate, random_split
from torchvision import transforms as v1
from torchvision.datasets import FakeData, ImageFolder
from torchvision.transforms import v2

from tests.support.workloads import assert_same, images, train, weights
from trainsweep.errors import Unsupported
from trainsweep.runtime.derived.derive import derive
from trainsweep.runtime.derived.verify import PinnedDraws
from trainsweep.runtime.randomness import drawn_from, generator_states
from trainsweep.training.raw_data import has_raw_data

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")
both_versions = pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
STATS = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
ON_DEVICE = {"data_on": "device", "transform_on": "device"}


def pair(transform, image, index):
    return transform(image), index % 4


class Pictures:
    def __init__(self, *steps, size=20, shape=(7, 9, 3), sample=pair, t=v1):
        pixels = np.random.default_rng(0).integers(256, size=(size, *shape), dtype=np.uint8)
        self.pictures = [Image.fromarray(picture) for picture in pixels]
        self.prepare, self.sample = t.Compose(steps), sample

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        return self.sample(self.prepare, self.pictures[index], index)


def usual(t=v1, chance=0.5):
    flip = t.RandomHorizontalFlip(chance)
    return t.RandomCrop(6, padding=2), flip, t.ToTensor(), t.Normalize(*STATS)


def assert_exact(dataset, device="cpu"):
    raw, transform = pickle.loads(pickle.dumps(derive(dataset)))
    batch = default_collate([raw[index] for index in range(len(raw))])
    if device != "cpu":
        batch, transform = [field.to(device) for field in batch], transform.to(device)
    for fraction in (0.0, 0.25, 0.7, 0.99):
        with PinnedDraws(fraction):
            wanted = default_collate([dataset[index] for index in range(len(dataset))])
            got = transform(batch)
        tolerance = 0 if device == "cpu" else 1e-5
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, check_device=False)


CHAINS = {
    "usual": usual,
    "not random": lambda t: [t.ToTensor(), t.Normalize(*STATS, inplace=True)],
    "crop after Normalize": lambda t: [*usual(t)[2:], t.RandomCrop(6, 2, fill=0.5)],
    "four sides": lambda t: [t.RandomCrop((5, 8), (1, 2, 3, 4), fill=(9, 8, 7)), t.ToTensor()],
    "flips first": lambda t: [t.RandomVerticalFlip(0.3), t.RandomCrop(5, (1, 3)), t.ToTensor()],
    "two crops": lambda t: [t.RandomCrop(8, 1, fill=200), t.PILToTensor(), t.RandomCrop(4)],
    "fixed first": lambda t: [t.Resize(9), t.CenterCrop(8), t.Grayscale(3), t.Pad(1), *usual(t)],
    "fixed last": lambda t: [*usual(t), t.Pad((1, 2), 3), t.CenterCrop(7)],
    "resized tensor": lambda t: [t.ToTensor(), t.Resize(5), t.RandomHorizontalFlip()],
    "grey": lambda t: [t.Grayscale(), *usual(t)[:3], t.Normalize([0.1], [0.3])],
    "nested": lambda t: [t.Compose(usual(t)[:2]), t.PILToTensor(), t.ConvertImageDtype(torch.half)],
    **{
        mode: lambda t, mode=mode: [t.RandomCrop(12, 1, True, padding_mode=mode), t.ToTensor()]
        for mode in ("constant", "edge", "reflect", "symmetric")
    },
}


@both_versions
@pytest.mark.parametrize("chain", CHAINS)
def test_pinned_draws_give_torchvisions_values(t, chain, device):
    assert_exact(Pictures(*CHAINS[chain](t), size=3, t=t), device)


def test_v2_may_be_given_the_whole_sample():
    steps = v2.ToImage(), *usual(v2)[:2], v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()
    assert_exact(Pictures(*steps, sample=whole_dict, t=v2))
    assert_exact(Pictures(*steps, sample=two_arguments, t=v2))


def whole_dict(transform, image, index):
    return transform({"label": index, "image": image})


def two_arguments(transform, image, index):
    return transform(image, index)


def as_own_target(transform, image, index):
    return dict.fromkeys(("input", "target"), transform(image))


def from_array(transform, image, index):
    return transform(np.array(image))


def test_other_shapes_of_sample():
    assert_exact(Pictures(*usual(), sample=as_own_target))
    assert_exact(Pictures(v1.ToPILImage(), *usual(), sample=from_array))
    assert_exact(Pictures(v1.ToTensor(), nn.Sequential(v1.RandomCrop(4)), sample=from_array))


def test_wrapped_data_sets_are_left_as_they_were(tmp_path):
    (tmp_path / "cat").mkdir()
    for number, picture in enumerate(Pictures().pictures):
        picture.save(tmp_path / "cat" / f"{number}.png")
    transform = v1.Compose(usual())
    folder = ImageFolder(tmp_path, transform, target_transform=abs)
    dataset = ConcatDataset([random_split(folder, [15, 5])[0], Subset(Pictures(*usual()), [3, 1])])
    before, fields = generator_states(), dict(vars(folder))
    assert derive(dataset)[0][0][0].dtype == torch.uint8
    assert not drawn_from(before)
    assert vars(folder) == fields
    assert_exact(dataset)


@both_versions
def test_each_sample_draws_crops_and_flips_as_torchvision_does(t):
    torch.manual_seed(0)
    flips = t.RandomHorizontalFlip(0.3), t.RandomVerticalFlip()
    dataset = Pictures(t.RandomCrop((7, 8), (0, 1)), *flips, t.PILToTensor(), size=1, t=t)
    raw, transform = derive(dataset)
    batch = transform(default_collate([raw[0]] * 2000))[0]
    ours = Counter(image.numpy().tobytes() for image in batch)
    theirs = Counter(dataset[0][0].numpy().tobytes() for _ in batch)
    assert ours.keys() == theirs.keys()
    assert len(ours) == 3 * 2 * 4
    chi_square = sum((ours[key] - theirs[key]) ** 2 / (ours[key] + theirs[key]) for key in ours)
    assert chi_square < 50  # chance exceeds it once in a thousand seeds


class OwnCrop(v1.RandomCrop):
    pass


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (OwnCrop(4), "OwnCrop is a subclass of RandomCrop"),
        (v1.Lambda(lambda image: image), "a Lambda"),
        (v2.Lambda(lambda image: image), "a Lambda"),
        (torch.sigmoid, "sigmoid is not a stock transform"),
        (v1.ColorJitter(0.1), "ColorJitter has no batched form"),
        (v2.RandomResizedCrop(4), "RandomResizedCrop has no batched form"),
        (v1.Resize(4), "Resize comes after RandomCrop. Move it"),
        (v1.Pad(-1), "Pad has a negative padding"),
    ],
)
def test_a_step_that_cannot_be_batched_is_named(step, cause):
    workload = images(dataset=Pictures(*usual(), step))
    assert not has_raw_data(workload)
    with pytest.raises(Unsupported, match=f"{cause}.*raw_dataset and batch_transform"):
        train(workload, transform_on="device")


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (lambda f, x, i: f(x).clamp(-99, 99), "does more"),
        (lambda f, x, i: f(x).clamp_(0, 255), "does more"),
        (lambda f, x, i: f(x).view(3, 36), "does more"),
        (lambda f, x, i: (y := f(x), y.sum()), "comes out differently"),
        (lambda f, x, i: (f(x), f(x)), "runs 2 times"),
        (lambda f, x, i: (f(x), torch.rand(())), "also random"),
        (lambda f, x, i: f(x.resize((9 + i, 9))), "unequal size"),
        (lambda f, x, i: f.transforms[2](x), "raises AttributeError"),
        (lambda f, x, i: np.array(x), "applies no transform"),
    ],
)
def test_a_data_set_that_does_something_else_is_refused(sample, cause):
    with pytest.raises(Unsupported, match=cause):
        derive(Pictures(*usual(), sample=sample))


@pytest.mark.parametrize("settings", [ON_DEVICE, {"transform_on": "device", "num_workers": 1}])
def test_a_sample_that_was_not_probed_is_checked_when_it_is_read(settings):
    dataset = Pictures(*usual(), size=100)
    dataset.pictures[1] = dataset.pictures[1].resize((8, 8))
    with pytest.raises(Unsupported, match=r"^transform_on.*unequal size.*sample 1 is 3 × 8 × 8"):
        train(images(dataset=dataset), **settings)


def test_an_error_of_the_data_sets_own_is_not_a_refusal():
    with pytest.raises(ZeroDivisionError):
        derive(Pictures(*usual(), sample=lambda f, x, i: (f(x), 1 / i)))


def test_parts_with_different_transforms_are_refused():
    parts = [Pictures(*usual()), Pictures(*usual(chance=0.6), size=1), Pictures(*usual())]
    with pytest.raises(Unsupported, match="different transforms"):
        derive(ConcatDataset(parts))


def test_a_data_set_that_caches_is_refused_and_its_cache_stays_empty():
    class Caching(FakeData):
        def __getitem__(self, index):
            if index not in self.cache:
                self.cache[index] = super().__getitem__(index)
            return self.cache[index]

    dataset = Caching(4, (3, 6, 6), transform=v1.Compose(usual()))
    dataset.cache = {}
    with pytest.raises(Unsupported, match="runs 0 times"):
        derive(dataset)
    assert not dataset.cache


def test_a_custom_collate_is_refused():
    workload = images(dataset=Pictures(*usual()), collate=lambda samples: default_collate(samples))
    with pytest.raises(Unsupported, match="collate"):
        train(workload, transform_on="device")


def test_data_on_the_device_alone_says_what_unlocks_it():
    with pytest.raises(Unsupported, match='Also set transform_on = "device"'):
        train(images(dataset=Pictures(*usual())), data_on="device")
    with pytest.raises(Unsupported, match="Give a raw_dataset"):
        train(images(dataset=Pictures(*usual(), v1.RandomErasing())), data_on="device")


@pytest.mark.parametrize(
    "settings", [{"transform_on": "device", "num_workers": 1}, ON_DEVICE | {"channels_last": True}]
)
def test_it_trains_the_same(settings, device):
    dataset = Pictures(v1.CenterCrop(6), *usual(chance=1)[1:])
    assert_same(
        weights(images(dataset=dataset), device, **settings),
        weights(images(dataset=dataset), device),
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("steps", "settings"),
    [
        (usual(), ON_DEVICE | {"channels_last": True}),
        (
            [v2.ToImage(), v2.RandomCrop(6, 2, padding_mode="reflect"), v2.ToDtype(torch.float32)],
            {"transform_on": "device"},
        ),
    ],
)
def test_each_replay_of_a_graph_draws_anew(steps, settings):
    seen = torch.zeros(16, 3, 6, 6, device="cuda")

    def loss(model, batch):
        seen.copy_(batch[0])
        return model(batch[0] / 255).mean()

    workload = images(dataset=Subset(Pictures(*steps), [0] * 96), loss=loss)
    trainer, _ = train(workload, "cuda", 1, cuda_graph=True, **settings)
    assert trainer._loop.graph.captured
    crops = []
    for batch in trainer.batches():
        trainer.step(batch)
        crops.append(seen.cpu())
    assert len(torch.cat(crops).unique(dim=0)) > 24


def test_the_loop_does_not_import_torchvision():
    code = "import sys, trainsweep.training.loop; sys.exit('torchvision' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
