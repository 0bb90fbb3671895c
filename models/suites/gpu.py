"""The workloads of `trainsweep run hardware` on a GPU. Each baseline is as usually written."""

from typing import Any

import suite_parts as parts
import torch
import torchvision

from trainsweep import Settings, Workload

_MEMORY_SHARE = 0.6  # the rest is for cuDNN, a CUDA graph's pool and the data


def fitted(
    device: torch.device, batch: int, fixed_gib: float, gib_each: float, **more: Any
) -> Settings:
    """The batch, in the largest equal parts that fit. The sizes are estimates for fp32."""
    size = batch
    if device.type == "cuda":
        gib = torch.cuda.get_device_properties(device).total_memory / 2**30
        while size > 1 and fixed_gib + size * gib_each > _MEMORY_SHARE * gib:
            size //= 2
    return Settings(batch_size=size, accumulation_steps=batch // size, **more)


def lenet() -> Workload:
    return parts.on_pixels(
        parts.lenet(), 32, 51_200, parts.SGD, Settings(batch_size=64, num_workers=4)
    )


def resnet50_jpeg(device: torch.device) -> Workload:
    return parts.on_files(
        torchvision.models.resnet50(), 224, fitted(device, 256, 0.5, 0.09, num_workers=4)
    )


def resnet50(device: torch.device) -> Workload:
    """Without a loader."""
    baseline = fitted(device, 256, 0.5, 0.09, data_on="device", transform_on="device")
    return parts.on_pixels(torchvision.models.resnet50(), 224, 4096, parts.SGD, baseline)


def vit(device: torch.device) -> Workload:
    """ViT-B/16."""
    baseline = fitted(device, 64, 1.5, 0.14, num_workers=4)
    return parts.on_pixels(
        parts.VisionTransformer(12, 768, 224, 16), 224, 4096, parts.ADAMW, baseline
    )


def gpt2(device: torch.device) -> Workload:
    """GPT-2's 124 million weights, with its 50,257 words rounded up to a multiple of 64."""
    return parts.on_tokens(parts.Decoder(12, 768, 1024, 50_304), fitted(device, 8, 2.5, 1.5))
