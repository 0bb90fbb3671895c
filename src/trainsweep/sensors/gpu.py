"""One GPU, through NVML. Support differs by GPU and by query, so any reading may be None."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pynvml

from trainsweep.sensors.driver import UNNAMED, Driver, GpuInfo
from trainsweep.sensors.processes import in_host_namespace, label

__all__ = ["Driver", "Gpu", "GpuInfo", "GpuSample", "read_driver"]

T = TypeVar("T")

# Bits 0x1 (idle) and 0x2 (a clock setting) are also "clock events", but not throttling.
_THROTTLING = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_STATE = {
    "pcie_lanes": "CurrPcieLinkWidth",
    "pcie_most_lanes": "MaxPcieLinkWidth",
    "pcie_generation": "CurrPcieLinkGeneration",
    "pcie_latest_generation": "MaxPcieLinkGeneration",
    "power_limit_watts": "EnforcedPowerLimit",
    "default_power_limit_watts": "PowerManagementDefaultLimit",
}


@dataclass(frozen=True)
class GpuSample:
    utilization: float | None
    memory_bytes: int | None
    power_watts: float | None
    temperature_celsius: int | None
    throttling: tuple[str, ...] | None


def read_driver() -> Driver:
    try:
        pynvml.nvmlInit()
        version = _text(pynvml.nvmlSystemGetDriverVersion)
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Driver(error=str(error))
    gpus = []
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # a GPU that this job may not open
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu = _describe(handle)
            gpus.append(replace(gpu, instances=tuple(_instances(handle, gpu))))
    return Driver(version, cuda // 1000, tuple(gpus))


def _describe(handle: Any) -> GpuInfo:
    uuid = re.sub("^(GPU|MIG)-", "", _text(pynvml.nvmlDeviceGetUUID, handle) or "")
    gpu, name = Gpu(uuid), UNNAMED
    with contextlib.suppress(pynvml.NVMLError):
        name = _text(pynvml.nvmlDeviceGetName, handle) or name
    processes = gpu.processes()
    users = None if processes is None else len(processes)
    names = tuple(label(pid) if in_host_namespace() else f"pid {pid}" for pid, _ in processes or ())
    now = gpu.sample()
    info = GpuInfo(uuid, name, gpu.capability(), users, now.throttling)
    return replace(info, utilization=now.utilization, process_names=names)


def _instances(handle: Any, parent: GpuInfo) -> Iterator[GpuInfo]:
    try:
        divided = pynvml.nvmlDeviceGetMigMode(handle)[0]
        places = pynvml.nvmlDeviceGetMaxMigDeviceCount(handle) if divided else 0
    except pynvml.NVMLError:  # most GPUs have no MIG
        return
    for place in range(places):
        try:
            own = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            gpu = _describe(own)
        except pynvml.NVMLError:  # an empty place, or another job's instance
            continue
        with contextlib.suppress(pynvml.NVMLError):
            ids = pynvml.nvmlDeviceGetGpuInstanceId(own), pynvml.nvmlDeviceGetComputeInstanceId(own)
            gpu = replace(gpu, mig_ids=ids)
        yield replace(gpu, capability=parent.capability, throttling=parent.throttling)


def _text(query: Callable[..., Any], *arguments: Any) -> str | None:
    """Ask for a string. Some drivers under WSL2 answer with bytes that are not text."""
    try:
        return str(query(*arguments))
    except UnicodeDecodeError:
        return None


class Gpu:
    """One GPU, found by UUID: NVML's index is not CUDA's, and ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self.missing: dict[str, str] = {}
        """For each query that failed, NVML's reason."""
        self._handle: Any = None
        self._activity_samples: list[Any] = []
        self._has_activity_start = False
        for prefix in ("GPU-", "MIG-"):
            try:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
            except pynvml.NVMLError as error:
                self.missing["nvml"] = str(error)
            else:
                self.missing.clear()
                break

    def sample(self) -> GpuSample:
        return GpuSample(
            self.utilization(),
            self._ask("memory", lambda h: int(pynvml.nvmlDeviceGetMemoryInfo(h).used)),
            self._ask("power", lambda h: float(pynvml.nvmlDeviceGetPowerUsage(h) / 1000)),
            self._ask("temperature", _temperature),
            self._ask("throttling", _throttling),
        )

    def utilization(self) -> float | None:
        return self._ask(
            "utilization", lambda h: float(pynvml.nvmlDeviceGetUtilizationRates(h).gpu)
        )

    def capability(self) -> tuple[int, int] | None:
        return self._ask("capability", pynvml.nvmlDeviceGetCudaComputeCapability)

    def link_and_power_limit(self) -> dict[str, float | None]:
        """Each as it is now, and at its best."""
        found = {
            key: self._ask(key, getattr(pynvml, f"nvmlDeviceGet{name}"))
            for key, name in _STATE.items()
        }
        return {key: own and (own / 1000 if "watts" in key else own) for key, own in found.items()}

    def energy_joules(self) -> float | None:
        """Read the running total of energy. This takes milliseconds, so polls leave it out."""
        millijoules = self._ask("energy", pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if millijoules is None else millijoules / 1000

    def processes(self) -> list[tuple[int, int | None]] | None:
        """Each compute process and its memory. In a container the ids may be the host's."""
        found = self._ask("processes", pynvml.nvmlDeviceGetComputeRunningProcesses)
        return None if found is None else [(p.pid, p.usedGpuMemory) for p in found]

    def sm_activity(self) -> float | None:
        """The percentage of multiprocessors busy since the last call. Hopper and later."""
        return self._ask("sm_activity", self._sm_activity)

    def close(self) -> None:
        while self._activity_samples:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlGpmSampleFree(self._activity_samples.pop())

    def _ask(self, name: str, query: Callable[[Any], T]) -> T | None:
        if self._handle is None:
            return None
        try:
            return query(self._handle)
        except pynvml.NVMLError as error:
            self.missing[name] = str(error)
            return None

    def _sm_activity(self, handle: Any) -> float | None:
        if not self._activity_samples:
            if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            self._activity_samples = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]
        had_start, self._has_activity_start = self._has_activity_start, False
        self._activity_samples.reverse()
        pynvml.nvmlGpmSampleGet(handle, self._activity_samples[1])
        self._has_activity_start = True
        if not had_start:
            return None
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        query.sample1, query.sample2 = self._activity_samples
        query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
        pynvml.nvmlGpmMetricsGet(query)
        if query.metrics[0].nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(query.metrics[0].nvmlReturn)
        return float(query.metrics[0].value)


def _temperature(handle: Any) -> int:
    names = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
    return int(_new_or_old(names, handle, pynvml.NVML_TEMPERATURE_GPU))


def _throttling(handle: Any) -> tuple[str, ...]:
    names = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
    mask = _new_or_old(names, handle)
    return tuple(name for bit, name in _THROTTLING.items() if mask & bit)


def _new_or_old(names: tuple[str, str], *arguments: Any) -> Any:
    """Call an NVML function by its new name, or on old drivers by its deprecated one."""
    try:
        return getattr(pynvml, names[0])(*arguments)
    except (AttributeError, pynvml.NVMLError_FunctionNotFound):
        if not hasattr(pynvml, names[1]):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) from None
        return getattr(pynvml, names[1])(*arguments)
