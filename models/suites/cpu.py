"""The workloads of `trainsweep run hardware` on a CPU: the same kinds as a GPU's, far smaller."""

import suite_parts as parts
import torchvision

from trainsweep import Settings, Workload


def lenet() -> Workload:
    return parts.on_pixels(parts.lenet(), 32, 2048, parts.SGD, Settings(batch_size=16))


def resnet18_jpeg() -> Workload:
    return parts.on_files(torchvision.models.resnet18(), 64, Settings(batch_size=8, num_workers=1))


def resnet18() -> Workload:
    """Without a loader."""
    baseline = Settings(batch_size=16, data_on="device", transform_on="device")
    return parts.on_pixels(torchvision.models.resnet18(), 64, 2048, parts.SGD, baseline)


def vit() -> Workload:
    model = parts.VisionTransformer(4, 192, 64, 8)
    return parts.on_pixels(model, 64, 2048, parts.ADAMW, Settings(batch_size=8))


def decoder() -> Workload:
    return parts.on_tokens(parts.Decoder(4, 256, 128, 4096), Settings(batch_size=4))
