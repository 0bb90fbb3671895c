"""`trainsweep show`."""

from typing import Annotated

from trainsweep.cli.options import Data, OneValue, WorkloadName, option


def show(
    workload: WorkloadName,
    overrides: OneValue = None,
    data: Data = None,
    depth: Annotated[int, option("N", "Levels of layers to list.", min=0)] = 2,
) -> None:
    """Print a workload's layers, shapes, parameters and FLOPs per sample."""
    from trainsweep.process.tasks import DescribeWorkload
    from trainsweep.trial.in_process import users_code, workload_job

    job = workload_job(DescribeWorkload(), workload, overrides or (), data)
    from trainsweep.report import blocks, numbers
    from trainsweep.training.layers import describe_model
    from trainsweep.trial.setup import workload_for

    with users_code(2):
        built, _, device = workload_for(job)
        samples, flops, layers = describe_model(built, device, depth)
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
    counted = "unknown, since one of its operators cannot be counted"
    if flops is not None:
        whole = numbers.metric(flops.forward + flops.backward)
        counted = f"{numbers.metric(flops.forward)} forward, {whole} with the backward pass"
    blocks.show(
        [
            blocks.Table(("Layer", f"Output for {samples} samples", "Parameters"), rows, (0, 1)),
            f"Parameters: {sum(p.numel() for p in parameters):,}, of which {trained:,} are trained",
            f"FLOPs per sample: {counted}",
        ]
    )
