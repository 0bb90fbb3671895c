"""Whether a machine's GPUs perform as they should, from their measured limits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from trainsweep.analysis.published import published_for
from trainsweep.result.limits import MATMUL
from trainsweep.sensors.check_result import CheckResult

# Healthy GPUs of one node differ by 5%, and a short search finds 80 to 90% of the published best.
_SLOWER, _LEAST_OF_PUBLISHED = 0.9, 0.7
_WARMER_DEGREES = 5
_POWER_CAP = "power cap"
# On an H100, ResNet-50 trains on one image for each 195 GFLOP that it could multiply.
_FLOPS_FOR_AN_IMAGE, _LEAST_FED = 195e9, 0.3
_EXCHANGE = "Ask for another machine, or check"
_Gpu = Mapping[str, Any]


def health(limits: Mapping[str, Any]) -> list[CheckResult]:
    gpus, found = [gpu for gpu in limits.get("gpus", ()) if gpu["flops_per_second"]], []
    for number, gpu in enumerate(gpus):
        others = [own for own in gpus if own is not gpu and own["name"] == gpu["name"]]
        own = (
            _throttled(gpu),
            _power(gpu),
            _link(gpu),
            _warming(gpu),
            *_neighbours(gpu, others),
            _against_published(gpu, limits if not number else {}),
        )
        name = f"GPU {number}: " if len(gpus) > 1 else ""
        found += [replace(each, text=name + each.text) for each in own]
    if len(gpus) > 1 and not limits["all_reduce_bytes_per_second"]:
        remedy = "Training on several will fail too. Run it with NCCL_DEBUG=INFO."
        found.append(CheckResult("All-reduce", "It fails among these GPUs.", remedy))
    return [*found, *_host(gpus, limits)]


def _throttled(gpu: _Gpu) -> CheckResult:
    """Any healthy GPU meets its power cap while it multiplies, so that is judged apart."""
    if not (samples := gpu["throttling"]):
        return CheckResult("Under load", "Its throttling cannot be read.", is_known=False)
    counts = Counter(reason for sample in samples for reason in sample if reason != _POWER_CAP)
    if reasons := [reason for reason, count in counts.items() if count >= len(samples) / 5]:
        text = f"It is throttled: {', '.join(reasons)}."
        return CheckResult("Under load", text, f"{_EXCHANGE} its cooling and its power supply.")
    return CheckResult("Under load", "It is not throttled.")


def _power(gpu: _Gpu) -> CheckResult:
    limit, default = gpu["power_limit_watts"], gpu["default_power_limit_watts"]
    remedy = f"{_EXCHANGE} nvidia-smi -q -d POWER. Root can raise the limit with nvidia-smi -pl."
    if limit and default and limit < 0.95 * default:
        return CheckResult(
            "Power", f"It is power-capped at {limit:.0f} W, of {default:.0f} W.", remedy
        )
    is_capped = 2 * sum(_POWER_CAP in sample for sample in gpu["throttling"]) > len(
        gpu["throttling"]
    )
    drawn = max(gpu["power_watts"], default=None)
    if is_capped and drawn and default and drawn < 0.7 * default:
        return CheckResult(
            "Power",
            f"It is power-capped, though it draws {drawn:.0f} W of {default:.0f} W.",
            remedy,
        )
    text = (
        f"It may draw its full {default:.0f} W."
        if limit and default
        else "Its limit cannot be read."
    )
    return CheckResult("Power", text, is_known=bool(limit and default))


def _link(gpu: _Gpu) -> CheckResult:
    lanes, most = gpu["pcie_lanes"], gpu["pcie_most_lanes"]
    generation, latest = gpu["pcie_generation"], gpu["pcie_latest_generation"]
    if not (lanes and most):
        return CheckResult("PCIe", "Its link cannot be read.", is_known=False)
    remedy = f"Batches reach it more slowly. {_EXCHANGE} its slot and any riser."
    if lanes < most:
        return CheckResult("PCIe", f"Its link is too narrow: {lanes:g} of {most:g} lanes.", remedy)
    if generation and latest and generation < latest:
        return CheckResult(
            "PCIe", f"Its link is slow: generation {generation:g}, of {latest:g}.", remedy
        )
    return CheckResult("PCIe", f"It has all {lanes:g} lanes.")


def _warming(gpu: _Gpu) -> CheckResult:
    """The first fifth is left out, in which a healthy GPU settles under its power cap."""
    rates, degrees = gpu["flops_per_second"], gpu["temperature_celsius"]
    if not (fifth := len(rates) // 5):
        return CheckResult(
            "Warming", "It was not under load for long enough to tell.", is_known=False
        )
    kept = median(rates[-fifth:]) / median(rates[fifth : 2 * fifth])
    if kept < _SLOWER and degrees and degrees[-1] - degrees[0] >= _WARMER_DEGREES:
        text = (
            f"It slows as it warms: by {1 - kept:.0%}, from {degrees[0]:g} to {degrees[-1]:g} °C."
        )
        return CheckResult("Warming", text, f"{_EXCHANGE} its fans and the air around it.")
    if kept < _SLOWER:
        return CheckResult(
            "Warming", f"It slowed by {1 - kept:.0%}, but was not seen to warm.", is_known=False
        )
    return CheckResult("Warming", "It keeps its speed.")


def _neighbours(gpu: _Gpu, others: Sequence[_Gpu]) -> Iterator[CheckResult]:
    """Round by round, against the fastest of its kind."""
    rounds = zip(
        gpu["flops_per_second"], *(own["flops_per_second"] for own in others), strict=False
    )
    shares = sorted(own / max(rest) for own, *rest in rounds if rest)
    if shares and shares[len(shares) * 4 // 5] < _SLOWER:
        text = f"It is slower than its neighbours, at {median(shares):.0%} of their speed."
        yield CheckResult("Neighbours", text, "Several GPUs wait for the slowest. Leave it out.")
    elif shares:
        yield CheckResult("Neighbours", "It keeps up with the others.")


def _against_published(gpu: _Gpu, limits: Mapping[str, Any]) -> CheckResult:
    """`limits` are given for the GPU that their search over shapes ran on."""
    rate = max(*gpu["flops_per_second"], limits.get(MATMUL, {}).get(gpu["precision"], 0)) / 1e12
    text, known = (
        f"It multiplies {rate:,.4g} TFLOP/s in {gpu['precision']}",
        published_for(gpu["name"]),
    )
    if known is None or known.precision != gpu["precision"]:
        return CheckResult(
            "Published", f"{text}. No measurement of a {gpu['name']} is known here.", is_known=False
        )
    share = rate / known.tera_flops
    text += f", which is {share:.0%} of the {known.tera_flops:,g} at {known.source}."
    remedy = f"It underperforms its kind. {_EXCHANGE} its clocks, and for other users."
    return CheckResult("Published", text, remedy if share < _LEAST_OF_PUBLISHED else None)


def _host(gpus: Sequence[_Gpu], limits: Mapping[str, Any]) -> Iterator[CheckResult]:
    if not (gpus and limits["cores"] and limits["core_images_per_second"]):
        return
    supply = limits["cores"] * limits["core_images_per_second"]
    demand = sum(median(gpu["flops_per_second"]) for gpu in gpus) / _FLOPS_FOR_AN_IMAGE
    text = f"Its {limits['cores']:g} cores decode at most {supply:,.0f} JPEG files a second"
    if supply < _LEAST_FED * demand:
        text = f"It is starved by its host. {text}, and ResNet-50 would take about {demand:,.0f}."
        yield CheckResult(
            "Host", text, 'Get more cores, or decode on the GPU: transform_on = "device".'
        )
    else:
        yield CheckResult("Host", f"{text}, which is no unusual lack.")
