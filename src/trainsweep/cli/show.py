"""`trainsweep show`."""

from typing import Annotated

import typer

from trainsweep.cli.options import Data, OneValue, WorkloadName

_SAMPLES = 2  # the fewest that BatchNorm trains on


def show(
    workload: WorkloadName,
    overrides: OneValue = None,
    data: Data = None,
    depth: Annotated[int, typer.Option(metavar="N", min=0, help="Levels of layers to list.")] = 2,
) -> None:
    """Print a workload's layers, shapes, parameters and FLOPs per sample."""
    from trainsweep.trial.in_process import users_code, workload_job

    job = workload_job(workload, overrides or (), data)
    from trainsweep.plan.settings import Settings
    from trainsweep.report import blocks, numbers
    from trainsweep.training.flops import count_flops, example_batch
    from trainsweep.training.layers import describe_layers
    from trainsweep.training.objective import Objective
    from trainsweep.training.preparation import place_model
    from trainsweep.trial.setup import workload_for

    with users_code(2):
        built, _, device = workload_for(job)
        place_model(built.model, Settings(), device)
        objective = Objective(built, Settings(), device)
        samples, batch = example_batch(built, _SAMPLES, device)
        flops = count_flops(objective, batch, samples)
        layers = describe_layers(objective, batch, depth)
    rows = [
        [
            f"{'· ' * layer.depth}{layer.name} ({layer.kind})",
            " × ".join(map(str, layer.output_shape or ())),
            f"{layer.parameters:,}" if layer.parameters else "",
        ]
        for layer in layers
    ]
    parameters = list(built.model.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    blocks.show(
        [
            blocks.Table(("Layer", f"Output for {samples} samples", "Parameters"), rows, (0, 1)),
            f"Parameters: {sum(p.numel() for p in parameters):,}, of which {trained:,} are trained",
            f"FLOPs per sample: {numbers.metric(flops.forward)} forward,"
            f" {numbers.metric(flops.forward + flops.backward)} with the backward pass",
        ]
    )
