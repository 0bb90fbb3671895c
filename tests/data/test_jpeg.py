"""Which decoder reads JPEG files, and when."""

import io
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torchvision
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor

from tests.support.workloads import images, train
from trainsweep.data import jpeg
from trainsweep.training.pacing import Pacer


def turned_file():
    """A gradient whose EXIF data asks for a quarter turn."""
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((64, 48)).convert("RGB").save(file, "JPEG", exif=exif)
    return file.getvalue()


def decoded():
    batch, _ = jpeg.collate_photos([(turned_file(), 0, "a")], side=8)
    return batch._decoded(torch.device("cpu"))[0].float()


def as_pil():
    return pil_to_tensor(Image.open(io.BytesIO(turned_file()))).float()


def photos():
    files = [(turned_file(), 0, "a")] * 32
    return images(
        dataset=files,
        raw_dataset=files,
        batch_transform=lambda batch: (batch[0] / 255, batch[1]),
        collate=partial(jpeg.collate_photos, side=6),
    )


@pytest.fixture
def _no_decoder(monkeypatch):
    monkeypatch.delattr(torchvision.io, "decode_jpeg", raising=False)
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [DeprecationWarning, FutureWarning, UserWarning])
def test_the_deprecation_is_not_shown(monkeypatch, kind):
    def decode(files, **_):
        warnings.warn("deprecated", kind, stacklevel=2)
        return [torch.ones(1)]

    monkeypatch.setattr(torchvision.io, "decode_jpeg", decode, raising=False)
    assert decoded() == 1


@pytest.mark.usefixtures("_no_decoder")
def test_torchcodec_takes_over_and_does_not_turn_the_image(monkeypatch):
    def decode(files, *, mode, device):
        opened = (Image.open(io.BytesIO(file.numpy().tobytes())) for file in files)
        return [pil_to_tensor(ImageOps.exif_transpose(image)) + 1.0 for image in opened]

    monkeypatch.setitem(sys.modules, "torchcodec.decoders", SimpleNamespace(decode_jpeg=decode))
    assert torch.equal(decoded(), as_pil() + 1)


@pytest.mark.usefixtures("_no_decoder")
def test_without_a_decoder_pil_decodes():
    assert torch.equal(decoded(), as_pil())


@pytest.mark.cuda
@pytest.mark.usefixtures("_no_decoder")
def test_decoding_on_the_cpu_is_not_passed_off_as_the_gpus():
    with pytest.warns(UserWarning, match="The CPU decoded.*Install torchcodec"):
        train(photos(), "cuda", transform_on="device")


def test_files_are_decoded_before_the_wait_for_the_gpu(monkeypatch, device):
    events, decode = [], jpeg._decode
    monkeypatch.setattr(jpeg, "_decode", lambda *given: events.append("decode") or decode(*given))
    monkeypatch.setattr(Pacer, "before_blocking_call", lambda _: events.append("wait"))
    train(photos(), device, epochs=1, transform_on="device")
    assert events == ["decode", "wait"] * 2
