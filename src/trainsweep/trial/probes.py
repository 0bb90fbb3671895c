"""Short jobs that ask torch about the machine and a workload, so that planning needs no torch."""

import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

from trainsweep import suite
from trainsweep.data.images import PilImages
from trainsweep.data.photos import DecodedPhotos
from trainsweep.data.text import Windows
from trainsweep.plan import sources
from trainsweep.plan.settings import Settings, to_flat
from trainsweep.plan.workloads import WorkloadFacts
from trainsweep.process.failures import is_users
from trainsweep.process.jobs import Channel, Job
from trainsweep.process.tasks import DescribeWorkload, DeviceFacts
from trainsweep.process.torch_facts import torch_facts
from trainsweep.runtime.batches import digest
from trainsweep.runtime.datasets import length
from trainsweep.runtime.machine import device_facts
from trainsweep.training.loading import (
    argument_defaults,
    check_arguments,
    seed_everything,
    supplied_arguments,
)
from trainsweep.training.preparation import choose_device
from trainsweep.training.raw_data import has_raw_data
from trainsweep.training.reading import read_example
from trainsweep.training.run import WorkloadRun
from trainsweep.trial.setup import workload_for

_FINGERPRINTED_SAMPLES = 8


def describe_device(wanted: str) -> DeviceFacts:
    found = device_facts(choose_device(wanted))
    other = torch.accelerator.current_accelerator(check_available=True)
    unused = other.type if other and not found["uuids"] else None
    return DeviceFacts(**found, torch=torch_facts(), other_accelerator=unused)


def _is_in_suite(file: str) -> bool:
    return Path(file).resolve().parent == suite.SUITES.resolve()


def _users_modules(workload: str) -> set[str]:
    own = filter(is_users, sources.loaded_files())
    if _is_in_suite(workload):  # what else a machine loads must not part its scores
        return set(filter(_is_in_suite, own))
    roots = [root for root in sys.path if Path(root).is_absolute() and is_users(f"{root}/")]
    return sources.with_imports(own, roots, is_users)


def describe_workload(job: Job, task: DescribeWorkload, channel: Channel) -> WorkloadFacts:
    assert job.workload is not None
    check_arguments(job.workload, list(task.arguments))
    workload, _, device = workload_for(job)
    files = sources.hash_files(_users_modules(job.workload.file))
    known = WorkloadFacts(
        baseline=to_flat(workload.baseline),
        arg_defaults=argument_defaults(job.workload),
        data={"kind": "workload", "size": length(workload.dataset), "fingerprint": None},
        shuffled=workload.shuffle and not workload.has_sampler,
        evidence=WorkloadRun(workload, Settings(), device).evidence(),
        code=sources.fingerprint(files),
        files=files,
        supplied=supplied_arguments(job.workload),
        has_score=workload.score is not None,
        has_epochs=bool(length(workload.dataset) or workload.steps_per_epoch),
    )

    def facts(**data: str | None) -> WorkloadFacts:
        return replace(known, data={**known.data, **data})

    # If reading a sample crashes or hangs, that is for the trials to record, case by case.
    channel.send("fallback", **asdict(known))
    channel.progress()
    known = replace(known, evidence={**known.evidence, "transform_on": has_raw_data(workload)})
    # By exact type: a subclass or a wrapper may serve other samples than its source holds.
    if type(workload.dataset) in (PilImages, DecodedPhotos, Windows):
        source = workload.dataset.source
        return facts(kind=source.kind, fingerprint=source.fingerprint())

    def fingerprint() -> str:
        seed_everything(0)
        return digest(read_example(workload, workload.dataset, _FINGERPRINTED_SAMPLES)[1])

    first = fingerprint()  # samples that no seed fixes would make every run's data look new
    return facts(fingerprint=first if first == fingerprint() else None)
