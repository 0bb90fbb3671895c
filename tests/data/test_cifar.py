import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from trainsweep import suite
from trainsweep.data.cifar import read_cifar
from trainsweep.data.generated import generate_cifar
from trainsweep.errors import InputError
from trainsweep.plan.settings import Settings
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.training.loading import build_workload

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
LABELS = [0, 0, 1, 1, 2, 2]
ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(6, -1)
RECORDS = np.column_stack([LABELS, ROWS]).astype(np.uint8).tobytes()


def write_images(folder):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (folder / f"class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"class{label}" / f"{number}.png")


def assert_is_the_sample(images, kind):
    assert images.kind == kind
    assert np.array_equal(images.pixels, PIXELS)
    assert images.labels.tolist() == LABELS


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickles(tmp_path, protocol):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    for name in ("data_batch_1", "test_batch"):
        (folder / name).write_bytes(pickle.dumps({b"data": ROWS, b"labels": LABELS}, protocol))
    splits = read_cifar(tmp_path)
    assert_is_the_sample(splits.train, "cifar10-python")
    assert_is_the_sample(splits.test, "cifar10-python")


def test_a_pickle_from_python_2_as_the_original_is(tmp_path):
    raw = (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x06M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + ROWS.size.to_bytes(4, "little")
        + ROWS.tobytes()
        + b"tbU\x06labels](K\x00K\x00K\x01K\x01K\x02K\x02eu."
    )
    (tmp_path / "data_batch_1").write_bytes(raw)
    assert_is_the_sample(read_cifar(tmp_path).train, "cifar10-python")


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Payload(), "labels": []}))
    with pytest.raises(InputError, match=r"data_batch_1.*mkdir, which is refused"):
        read_cifar(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_binary_records(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(RECORDS)
    assert_is_the_sample(read_cifar(tmp_path).train, "cifar10-binary")
    (tmp_path / "data_batch_1.bin").write_bytes(RECORDS[:-1])
    with pytest.raises(InputError, match="cut short"):
        read_cifar(tmp_path)


@pytest.mark.parametrize("place", [".", "train", "cifar10/train"])
def test_image_folders(tmp_path, place):
    write_images(tmp_path / place)
    (tmp_path / place / "class0" / "notes.txt").write_text("stray")
    (tmp_path / place / "class0" / "._0.png").write_text("stray")
    assert_is_the_sample(read_cifar(tmp_path).train, "image-folder")


def test_grey_and_transparent_images_are_read_and_a_broken_one_is_named(tmp_path):
    write_images(tmp_path)
    Image.new("L", (32, 32), 9).save(tmp_path / "class2" / "grey.JPG", "JPEG")
    Image.new("RGBA", (32, 32), (1, 2, 3, 4)).save(tmp_path / "class2" / "rgba.png")
    assert read_cifar(tmp_path).train.pixels[-2:, 0, 0].tolist() == [[9, 9, 9], [1, 2, 3]]
    (tmp_path / "class1" / "bad.jpg").write_bytes(b"no")
    with pytest.raises(InputError, match=r"class1/bad.jpg: this image is broken"):
        read_cifar(tmp_path)


def test_a_folder_without_data_lists_the_forms(tmp_path):
    with pytest.raises(InputError, match=r"data_batch_1.*train/CLASS"):
        read_cifar(tmp_path)


def test_generated_classes_can_be_learned():
    splits = generate_cifar(2000, 200)
    train, test = (
        s.pixels.reshape(len(s.labels), -1).astype(float) for s in (splits.train, splits.test)
    )
    means = np.stack([train[splits.train.labels == label].mean(0) for label in range(10)])
    guesses = ((test[:, None] - means) ** 2).sum(2).argmin(1)
    assert (guesses == splits.test.labels).mean() > 0.9


def test_small_cnn_is_the_tutorial_and_both_its_transforms_agree(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(RECORDS)
    ref = WorkloadRef(str(suite.workloads()["small_cnn"]))
    workload = build_workload(
        ref, settings=Settings(), data=str(tmp_path), device=torch.device("cpu"), seed=0
    )
    assert workload.baseline == Settings(batch_size=64, num_workers=4)
    assert sum(p.numel() for p in workload.model.parameters()) == 448 + 4640 + 8_388_864 + 2570
    per_sample = torch.stack([workload.dataset[i][0] for i in range(6)])
    assert torch.equal(workload.batch_transform(workload.raw_dataset[:])[0], per_sample)


@pytest.mark.parametrize("form", ["gztar", "xztar", "zip"])
def test_archives_are_read_unopened(tmp_path, form):
    write_images(tmp_path / "images" / "cifar10" / "train")
    archive = Path(shutil.make_archive(tmp_path / "data" / "cifar", form, tmp_path / "images"))
    assert_is_the_sample(read_cifar(archive).train, "image-folder")
    assert_is_the_sample(read_cifar(archive.parent).train, "image-folder")
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_cifar(archive)


def test_parquet(tmp_path):
    pa = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    write_images(tmp_path / "images")
    cells = [{"bytes": f.read_bytes(), "path": None} for f in sorted(tmp_path.rglob("*.png"))]
    folder = tmp_path / "set" / "plain_text"
    folder.mkdir(parents=True)
    for split in ("train", "test"):
        table = pa.table({"img": cells, "label": LABELS})
        parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    splits = read_cifar(folder.parent)
    assert_is_the_sample(splits.train, "cifar10-parquet")
    assert_is_the_sample(splits.test, "cifar10-parquet")
