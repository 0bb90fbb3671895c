import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from tests.support.workloads import built_in, images, train
from trainsweep import Settings
from trainsweep.data import jpeg
from trainsweep.data.text import load_text
from trainsweep.errors import InputError
from trainsweep.training.flops import count_flops
from trainsweep.training.objective import Objective


def encoded(form="JPEG", mode="RGB", **options):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((200, 150)).convert(mode).save(file, form, **options)
    return file.getvalue()


def test_resnet18s_augmentation_gives_every_crop_and_flip_and_nothing_else(device):
    image = torch.randint(1, 256, (3, 32, 32), dtype=torch.uint8)
    padded = torch.nn.functional.pad(image, [4] * 4)
    crops = torch.stack([padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)])
    torch.manual_seed(0)
    batch, _ = built_in("resnet18").augment((image.expand(2500, -1, -1, -1).to(device), None))
    found = (batch.cpu() + 1).mul(127.5).round().byte()
    assert batch.is_contiguous()
    assert {crop.numpy().tobytes() for crop in found} == {
        crop.numpy().tobytes() for crop in torch.cat([crops, crops.flip(3)])
    }


def test_files_decode_crop_and_flip_on_the_device_as_pil_would(device):
    files = [encoded(), encoded(mode="L"), encoded(mode="CMYK"), encoded("PNG", "RGBA")]
    files += [encoded(progressive=True)] * 20
    batch, _ = jpeg.collate_photos([(file, 0, "name") for file in files], side=64)
    flips = set()
    for file, box, ours in zip(files, batch.boxes, batch.to(torch.device(device)), strict=True):
        image = Image.open(io.BytesIO(file)).convert("RGB")
        crop = transforms.functional.resized_crop(image, *box, [64, 64])
        theirs = transforms.functional.pil_to_tensor(crop).float()
        errors = [
            float((ours.cpu() - version).abs().mean()) for version in (theirs, theirs.flip(2))
        ]
        assert min(errors) < 3
        flips.add(errors[0] < errors[1])
    assert flips == {True, False}


def test_a_file_that_the_decoder_fails_on_falls_back_to_the_cpu(monkeypatch):
    good, odd, real = encoded(), encoded(quality=30), jpeg._decode

    def decode(files, device):
        if any(len(file) == len(odd) for file in files):
            raise RuntimeError("nvjpeg")
        return real(files, device)

    monkeypatch.setattr(jpeg, "_decode", decode)
    batch, _ = jpeg.collate_photos([(good, 0, "a"), (odd, 0, "b")], side=8)
    assert batch.to(torch.device("cpu")).flatten(1).any(1).tolist() == [True, True]
    with pytest.raises(InputError, match=r"c\.jpg: this image is broken"):
        jpeg.collate_photos([(b"junk", 0, "c.jpg")], side=8)


@pytest.mark.parametrize("transform_on", ["cpu", "device"])
def test_resnet50_trains_from_a_folder(tmp_path, device, transform_on):
    for label in "ab":
        (tmp_path / label).mkdir()
        (tmp_path / label / "1.JPG").write_bytes(encoded())
    workload = built_in("resnet50").workload(torch.device(device), tmp_path)
    _, losses = train(workload, device, epochs=1, batch_size=2, transform_on=transform_on)
    assert float(losses[0]) == pytest.approx(np.log(1000), abs=2)


def test_small_cnn_grows_with_depth_and_width():
    layers = built_in("small_cnn").network(depth=3, width=2)
    assert [m.out_channels for m in layers if isinstance(m, torch.nn.Conv2d)] == [32, 64, 64]


def test_the_transformer_is_causal_and_its_flops_are_the_textbooks():
    module = built_in("transformer")
    model = module.LanguageModel(layers=2, heads=1, context=16)
    tokens = torch.randint(255, (1, 17))
    changed = torch.cat([tokens[:, :8], tokens[:, 8:] + 1], 1)
    differs = (model(tokens[:, :16]) - model(changed[:, :16])).abs().amax(2)[0] > 1e-6
    assert differs.tolist() == [False] * 8 + [True] * 8
    workload = images(model=model, loss=module.next_byte_loss)
    flops = count_flops(Objective(workload, Settings(), torch.device("cpu")), tokens, 1)
    assert flops.forward == 16 * (2 * (24 * 64**2 + 4 * 16 * 64) + 2 * 64 * 256)


def test_any_text_file_gives_windows_and_a_short_one_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("héllo wörld " * 100, encoding="utf-16")
    windows, validation = load_text(tmp_path / "a.txt", 8)
    assert bytes(windows[2].tolist()) == (tmp_path / "a.txt").read_bytes()[2:11]
    assert len(windows) > 5 * len(validation)
    with pytest.raises(InputError, match=r"lower args\.context"):
        load_text(tmp_path / "a.txt", 2000)
