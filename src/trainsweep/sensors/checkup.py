"""What could be wrong with this machine for training, and the remedy for each finding."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainsweep.sensors.check_result import CheckResult
from trainsweep.sensors.containers import read
from trainsweep.sensors.disturbance import load_now
from trainsweep.sensors.gpu import Driver, read_driver
from trainsweep.sensors.machine import describe_host

_BUSY_SHARE = 0.25
_LEAST_SHARED_BYTES = 2**30
_VERSIONS = {"torch": "torch", "torchvision": "torchvision", "cuda": "CUDA", "cudnn": "cuDNN"}
_INSTALL = "Install the build for your CUDA version from https://pytorch.org/get-started/locally/"


def check_machine(torch: Mapping[str, Any]) -> list[CheckResult]:
    try:
        shared = shutil.disk_usage("/dev/shm").free
    except OSError:
        shared = None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = gpu_findings(torch, read_driver(), visible)
    return [*gpu, *host_findings(describe_host(), shared), *load_findings(load_now())]


def has_nvidia_gpu() -> bool:
    """Even one that has no driver, or is hidden."""
    driver, devices = read_driver(), Path("/sys/bus/pci/devices").glob("*")
    kinds = ((read(own / "vendor").strip(), read(own / "class")[:4]) for own in devices)
    return bool(driver.gpus or driver.broken) or ("0x10de", "0x03") in kinds


def load_findings(load: tuple[float, float] | None) -> Iterator[CheckResult]:
    if load is not None:
        used, cores = load
        busy = used >= max(_BUSY_SHARE * cores, min(0.5, cores / 2))
        remedy = "Timings may be disturbed. Stop them, or measure when the machine is idle."
        text = f"Other processes use {used:.1f} of {cores:g} cores."
        yield CheckResult("Load", text, remedy if busy else None)


def gpu_findings(
    torch: Mapping[str, Any], driver: Driver, visible: str | None
) -> Iterator[CheckResult]:
    if "error" in torch:
        yield CheckResult("torch", f"It does not import: {torch['error']}", f"{_INSTALL}.")
    else:
        found = [f"{name} {torch[key]}" for key, name in _VERSIONS.items() if torch.get(key)]
        version = driver.version or ("unknown" if driver.broken or driver.gpus else "none")
        yield CheckResult("Versions", ", ".join([*found, f"driver {version}"]))
        if "torchvision_error" in torch:
            remedy = "Install torch and torchvision in one command."
            text = f"It does not import: {torch['torchvision_error']}"
            yield CheckResult("torchvision", text, remedy)
        text, *remedies = _cuda_state(torch, driver, visible)
        yield CheckResult("CUDA", text, next(iter(remedies), None))
    gpus = torch.get("gpus", [])
    if gpus and min(gpu["capability"][0] for gpu in gpus) < 8:
        yield CheckResult("bf16", "This GPU only emulates it.", 'Use amp = "fp16".')
    elif gpus:
        yield CheckResult("bf16", "Supported.")
    if driver.broken:
        yield CheckResult("NVML", f"Not available: {_reason(driver)}.", _driver_remedy(driver))
    elif driver.error and gpus:
        remedy = "GPU readings will be null. In Docker, set NVIDIA_DRIVER_CAPABILITIES=all."
        yield CheckResult("NVML", f"Not available: {driver.error}.", remedy)
    elif not driver.error:
        yield CheckResult("NVML", "Available.")
    else:
        yield CheckResult("NVML", "Absent, and not needed without a GPU.")
    for number, gpu in enumerate(gpus := driver.visible_gpus(visible)):
        name = f"GPU {number} ({gpu.name})" if len(gpus) > 1 else gpu.name
        names = f": {', '.join(gpu.process_names)}" if gpu.process_names else ""
        if gpu.in_use:
            text = f"{gpu.processes} other process(es) use {name}{names}."
            remedy = "Stop them, or pick a GPU with CUDA_VISIBLE_DEVICES."
            yield CheckResult("Other users", text, remedy)
        elif gpu.processes:
            yield CheckResult("Other users", f"Only idle ones on {name}{names}.")
        elif gpu.processes == 0:
            yield CheckResult("Other users", f"None seen on {name}.")
        if gpu.throttling:
            text = f"{name}: {', '.join(gpu.throttling)}."
            remedy = "Check its cooling and power limit: nvidia-smi -q."
            yield CheckResult("Throttling", text, remedy)
        elif gpu.throttling is not None:
            yield CheckResult("Throttling", f"None on {name} now.")


def _cuda_state(torch: Mapping[str, Any], driver: Driver, visible: str | None) -> tuple[str, ...]:
    """Return whether CUDA works, in words, followed by the remedy if it does not."""
    gpus, build = torch["gpus"], torch["cuda"]
    known = [(c["name"], c["capability"]) for c in gpus] or [
        (gpu.name, gpu.capability) for gpu in driver.gpus if gpu.capability
    ]
    unsupported = [(n, c) for n, c in known if build and not _supports(torch["architectures"], c)]
    if gpus and not unsupported:
        return (f"Available: {', '.join(gpu['name'] for gpu in gpus)}.",)
    if not build:
        return "Not available: this torch is built without it.", f"{_INSTALL}."
    if not gpus and driver.broken:
        text = f"Not available: the NVIDIA driver does not answer ({_reason(driver)})."
        return text, _driver_remedy(driver)
    if not gpus and not driver.gpus:
        fix = "If this machine has an NVIDIA GPU, install its driver. In Docker, pass --gpus all."
        return "Not available: there is no NVIDIA driver, or it sees no GPU.", fix
    if not gpus and not driver.visible_gpus(visible):
        text = f'Not available: CUDA_VISIBLE_DEVICES="{visible}" hides every GPU.'
        return text, "Unset that variable, or name a GPU that exists."
    # Within one major version, an older driver runs a newer build.
    if not gpus and driver.cuda_major and driver.cuda_major < int(build.split(".")[0]):
        text = f"Not available: driver {driver.version} is too old for a CUDA {build} build."
        return text, f"Update it, or install torch for CUDA {driver.cuda_major}."
    if unsupported:
        name, (major, minor) = unsupported[0]
        built = " ".join(torch["architectures"])
        return f"{name} is sm_{major}{minor}, and this build is for {built}.", f"{_INSTALL}."
    cause = torch["complaint"] or "torch gives no cause"
    return f"Not available: {cause}", "Check nvidia-smi. After a driver update, reboot."


def _reason(driver: Driver) -> str:
    return str(driver.error).rstrip(".")


def _driver_remedy(driver: Driver) -> str:
    if "mismatch" in _reason(driver).lower():
        return (
            "The loaded driver and its library differ in version, as after an update. Reboot, or"
            " reload the nvidia kernel module."
        )
    return "GPU readings will be null. Check nvidia-smi, and that you may open /dev/nvidiactl."


def _supports(architectures: Sequence[str], capability: Sequence[int]) -> bool:
    """Whether the build runs on a GPU: sm_ code within its generation, PTX on any later GPU."""
    for name in architectures:
        kind, _, digits = name.partition("_")
        built = divmod(int("".join(filter(str.isdecimal, digits)) or 0), 10)
        if built <= tuple(capability) and (kind == "compute" or built[0] == capability[0]):
            return True
    return not architectures


def host_findings(host: Mapping[str, Any], shared_bytes: int | None) -> Iterator[CheckResult]:
    usable, cores, quota = host["usable_cores"], host["cores"], host["cpu_quota"]
    if cores and usable < cores:
        cause = f"a container's quota of {quota:g}" if quota and quota <= usable else "CPU affinity"
        text = f"Only {usable} of {cores} are usable, because of {cause}."
        remedy = f"Size num_workers and OMP_NUM_THREADS for {usable}, not {cores}."
        yield CheckResult("Cores", text, remedy)
    else:
        yield CheckResult("Cores", f"All {usable} are usable.")
    if shared_bytes is not None:
        remedy = "Loader workers pass batches through it. In Docker, use --shm-size=8g."
        text = f"{shared_bytes / 2**20:,.0f} MiB free."
        yield CheckResult("/dev/shm", text, remedy if shared_bytes < _LEAST_SHARED_BYTES else None)
