"""Making the device, the model and the optimizer what the settings ask, or saying why not."""

import inspect

import torch
from torch import nn
from torch.optim import Optimizer

from trainsweep.errors import InputError, Unsupported
from trainsweep.optimizations.run import Run
from trainsweep.plan.settings import Settings
from trainsweep.plan.support import Hardware
from trainsweep.runtime.fusion import hide_flags
from trainsweep.sensors.containers import available_memory
from trainsweep.training.workload import Workload


def choose_device(wanted: str | torch.device | None) -> torch.device:
    """The device that `find_device` names, made the current one."""
    device = find_device(wanted)
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        torch.cuda.set_device(device)
    return device


def find_device(wanted: str | torch.device | None) -> torch.device:
    """`cpu`, `cuda` or `cuda:N`. By default the GPU, if there is one.

    Unlike `torch.cuda.set_device`, this opens no context on the GPU.
    """
    name = str(wanted or "auto").lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f'"{wanted}" is not a device. Valid choices: auto, cpu, cuda, cuda:N.')
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "it finds no usable GPU" if torch.version.cuda else "it is a build without CUDA"
        raise InputError(f"The device is {name}, but torch {torch.__version__} cannot: {cause}.")
    device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    if device.index > (last := torch.cuda.device_count() - 1):
        raise InputError(f"The device is {name}, but the last is cuda:{last}.")
    return device


def hardware_of(device: torch.device) -> Hardware:
    if device.type == "cpu":
        return Hardware()
    return Hardware(torch.cuda.device_count(), torch.cuda.get_device_capability(device)[0])


def shares_host_memory(device: torch.device) -> bool:
    return device.type == "cpu" or bool(torch.cuda.get_device_properties(device).is_integrated)


def free_memory(device: torch.device) -> int:
    """The bytes that training may still take on the device, within any container's limit."""
    if device.type == "cpu":
        return available_memory()
    if shares_host_memory(device):  # the system and the loader need their part of it too
        return available_memory() * 3 // 4
    return torch.cuda.mem_get_info(device)[0]


def has_lazy_modules(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def place_model(model: nn.Module, settings: Settings, device: torch.device) -> None:
    model.to(device)
    if settings.parallel == "ddp" and has_lazy_modules(model):
        raise Unsupported(
            "ddp needs the weights' shapes, and this model has lazy modules. Run one batch"
            " through it in the workload's function."
        )
    if not model.training:  # as from_pretrained leaves it
        _start_training(model)


def _start_training(module: nn.Module) -> None:
    """Like `train()`, but a frozen network keeps its mode."""
    parameters = list(module.parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        module.training = True
        for child in module.children():
            _start_training(child)


def make_optimizer(workload: Workload, settings: Settings, run: Run) -> Optimizer:
    parameters = [p for p in workload.model.parameters() if p.requires_grad]
    if not parameters:
        raise InputError("model has no parameter that requires a gradient. Unfreeze some.")

    def build(**options: bool) -> Optimizer:
        try:
            optimizer = workload.optimizer(parameters, **options)
        except (TypeError, ValueError, RuntimeError) as error:
            if not options or isinstance(error, torch.OutOfMemoryError):
                raise
            raise Unsupported(_rejected(options, f"rejects it ({error})")) from error
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer returned {type(optimizer).__name__}. Return an Optimizer.")
        if not all(group.get(key) for group in optimizer.param_groups for key in options):
            raise Unsupported(_rejected(options, "ignores it"))
        return optimizer

    options = {k: v for each in run.chosen for k, v in each.optimizer_options(run).items()}
    optimizer = build(**options)
    # SGD has no such option and needs none: it keeps no step count on the host.
    if captures_update(settings) and optimizer.defaults.get("capturable") is False:
        optimizer = build(**(options := {**options, "capturable": True}))
    if options:
        hide_flags(optimizer, list(options))
    evaluates_once = settings.cuda_graph or settings.amp == "fp16" or settings.parallel == "ddp"
    if needs_closure(optimizer) and evaluates_once:
        raise Unsupported(
            f"{type(optimizer).__name__} evaluates the loss again inside its step, which a CUDA"
            " graph, fp16's loss scaling and ddp do not allow."
        )
    if isinstance(optimizer, torch.optim.SGD):
        _prepare_sgd(optimizer, settings)
    return optimizer


def _prepare_sgd(optimizer: torch.optim.SGD, settings: Settings) -> None:
    for group in optimizer.param_groups:
        if captures_update(settings) and torch.is_tensor(group["lr"]) and not group["fused"]:
            raise Unsupported(
                "Unfused, SGD reads a tensor learning rate back to the host, which a CUDA graph"
                " cannot capture. Also set fused_optimizer."
            )
        if settings.amp == "fp16" and group["fused"] and group["momentum"]:
            # Fused SGD leaves its momentum uninitialised if loss scaling skips the first update.
            # Starting from zero gives the usual first update, but only without dampening.
            if group["dampening"]:
                raise Unsupported("Fused SGD with dampening is not safe under fp16. Unfuse it.")
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def require_sparse_support(workload: Workload, settings: Settings, device: torch.device) -> None:
    """Refuse what cannot work with the sparse gradients that the model has."""
    conflicts = {
        "fused_optimizer": settings.fused_optimizer,
        "cuda_graph": settings.cuda_graph,
        'parallel = "ddp" on GPUs': settings.parallel == "ddp" and device.type == "cuda",
        "gradient clipping": workload.clip_grad_norm or workload.clip_grad_value,
    }
    if found := [name for name, used in conflicts.items() if used]:
        raise Unsupported(
            f"The model has sparse gradients, which {found[0]} does not support. Build its"
            " embeddings with sparse=False, or do without that."
        )


def captures_update(settings: Settings) -> bool:
    """Whether the graph holds the update. Unless fused, loss scaling reads back to the host."""
    return settings.cuda_graph and (settings.amp != "fp16" or settings.fused_optimizer)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _rejected(options: dict[str, bool], problem: str) -> str:
    return (
        f"This case needs the optimizer option {' and '.join(f'{key}=True' for key in options)},"
        f" and the workload's optimizer {problem}. If the optimizer has that option, pass it on:"
        " lambda params, **options: Adam(params, **options)."
    )
