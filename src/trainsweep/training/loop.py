"""The one training loop: the loop that is timed, and the loop behind `Trainer`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainsweep.errors import InputError, Unsupported
from trainsweep.plan.settings import Settings, effective
from trainsweep.plan.support import replica_count, skip_reason
from trainsweep.runtime.batches import digest
from trainsweep.runtime.datasets import is_stream
from trainsweep.runtime.randomness import generators_kept
from trainsweep.training.feeds import Feed, Source
from trainsweep.training.graph import GraphedLearner
from trainsweep.training.group import join
from trainsweep.training.learner import Learner
from trainsweep.training.order import Pass
from trainsweep.training.pacing import Pacer
from trainsweep.training.parallel import replica_devices
from trainsweep.training.preparation import captures_update, hardware_of, place_model
from trainsweep.training.run import WorkloadRun
from trainsweep.training.sanity_checks import schedule_warning
from trainsweep.training.supply import Supply
from trainsweep.training.validation import ValidationBatches
from trainsweep.training.workload import Workload

_UPDATES_OF_AN_ENDLESS_EPOCH = 200


class Loop:
    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        device: torch.device,
        seed: int,
        *,
        is_real: bool = False,
    ) -> None:
        """If it `is_real`, it leaves off what could change the training. A trial notes that."""
        self.settings = settings = effective(settings)
        self.source = _source(workload, settings, device, seed)
        self.run = run = WorkloadRun(workload, settings, device, is_real=is_real)
        if workload.has_sampler:
            _check_sampler(self.source)
        place_model(workload.model, settings, device)
        run.require_fit()
        run.start()
        self.pacer = run.pacer = Pacer(device, sleep=settings.sleep_on_sync)
        self.replicas: list[int] = []
        """The GPU that each copy of the model runs on."""
        if device.type == "cuda":
            count = replica_count(settings, hardware_of(device)) if settings.parallel == "dp" else 1
            self.replicas = replica_devices(device, count)
        self.group = self.source.group
        run.counts, run.passes = (
            (self.group.size, len(self.replicas) or 1),
            settings.accumulation_steps,
        )
        if self.group.rank:  # or every rank would draw the same dropout and crops
            torch.manual_seed(hash((seed, self.group.rank)) % 2**63)
        self.learner = Learner(self.source, self.replicas, self.pacer, run)
        self.objective = self.learner.objective
        self._supply = Supply(self.source, self.pacer, run, self._follow_supply)
        self._follow_supply()
        self.samples = 0
        self.updates = 0
        self._scheduler = workload.scheduler(self.learner.optimizer) if workload.scheduler else None
        by_score = isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if by_score and workload.scheduler_interval != "score":
            raise InputError('ReduceLROnPlateau follows a score. Give scheduler_interval="score".')
        self.warnings = self._schedule_warnings()
        """The notes that are known before the first step, and may be worth stopping for."""
        self._count = self.source.batch_size
        self._pending_batches = self._pending_samples = 0

    def _follow_supply(self) -> None:
        self.source = source = self._supply.source
        self.learner.workload, self.learner.settings = source.workload, source.settings
        graphs = self.settings.cuda_graph
        self.graph = GraphedLearner(self.learner, self.feed.packing) if graphs else None
        self.run.graph = self.graph

    @property
    def feed(self) -> Feed:
        return self._supply.feed

    @property
    def skipped_updates(self) -> int:
        """How many of `updates` fp16's loss scaling skipped. Reading it waits for the device."""
        return int(self.learner.skipped)

    def notes(self) -> list[str]:
        """What someone who reads this training's figures should know."""
        run = self.run
        notes = [*run.notes, *(f"{key} is not applied. {why}" for key, why in run.refusals.items())]
        unsaid = {
            "fused_optimizer": not self.settings.fused_optimizer
            and any(group.get("fused") for group in self.learner.optimizer.param_groups),
            "amp": self.settings.amp == "off" and self.objective.dtypes,
        }
        notes += [
            f"This case has {key} off, but the workload does the same by itself. Put it in the"
            " baseline's Settings instead."
            for key, found in unsaid.items()
            if found
        ]
        is_split = self.settings.accumulation_steps > 1 or self.group.size > 1
        if is_split and self.source.workload.loss_weight is None:
            notes += [
                f"The loss is a mean over {what}, and an update's parts are weighted by samples."
                " If those differ, it trains unlike one batch: give the workload loss_weight."
                for what in sorted(self.objective.uneven_means)
            ]
        if self.feed.repeats_samples:
            notes.append(
                "Two workers sent the same batch, so each sample is trained on once for each"
                " worker. Split the stream by torch.utils.data.get_worker_info()."
            )
        if self.settings.parallel == "dp" and len(set(self.replicas)) == 1:
            copies = "two replicas" if len(self.replicas) > 1 else "no replica"
            notes.append(f"DataParallel ran {copies} on one GPU: that shows overhead, not scaling.")
        if self.settings.cuda_graph and not captures_update(self.settings):
            notes.append("The update ran outside the graph: fp16 needs fused_optimizer for that.")
        return [*self.warnings, *notes, *self.learner.notes, *self.feed.notes]

    def begin(self, epoch: int) -> None:
        self._supply.begin(epoch)

    def batches(self, plan: Pass) -> Iterator[Any]:
        """Yield one pass's batches. At its end, those too few for a full update still make one."""
        self.begin(plan.epoch)
        if self.graph is not None:
            self.graph.begin_pass()
        empty = True
        for count, batch in self._supply.batches(plan):
            self._count, empty = count, False
            yield batch
        if empty:
            raise InputError("dataset gave no batch. It is empty, or drop_last dropped it all.")
        self._count = self.source.batch_size
        if self.graph is not None:
            self.graph.require_current()
        if self._pending_batches:
            (self.graph or self.learner).update(self._correction())
            self._after_update()
        self._schedule("epoch")

    def step(self, batch: Any, *, keep_loss: bool = True) -> Tensor:
        """Train on one batch. Without `keep_loss`, a graph's next replay overwrites the loss."""
        count, self._count = self._count, self.source.batch_size
        self.samples += count
        self._pending_samples += count
        self._pending_batches += 1
        update = self._pending_batches == self.settings.accumulation_steps
        correction = self._correction() if update and self._pending_batches > 1 else 1.0
        if self.graph is None:
            loss = self.learner.run(batch, count, update=update, correction=correction)
        else:
            loss = self.graph.run(batch, count, update, correction, keep_loss)
        if update:
            self._after_update()
        self.pacer.after_step()
        return loss

    def validate(self, on_batch: Callable[[], None] = lambda: None) -> float:
        workload, source = self.source.workload, self.source
        if workload.score is None:
            raise InputError("The workload has no validation and score. Give it both.")
        modes = [(module, module.training) for module in workload.model.modules()]
        workload.model.eval()
        try:
            with torch.no_grad(), self.objective.autocast(), generators_kept(source.device):
                score = workload.score(workload.model, ValidationBatches(source, on_batch))
        finally:
            for module, mode in modes:
                module.training = mode
        try:
            result = float(score)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"score returned {type(score).__name__}. Return one number for the whole set."
            ) from None
        result = self.group.gather(result)[0]  # every rank must decide alike
        self._schedule("score", result)
        return result

    def _schedule_warnings(self) -> list[str]:
        source = self.source
        if self._scheduler is None or source.workload.names_interval:
            return []
        updates = source.epoch_updates or _UPDATES_OF_AN_ENDLESS_EPOCH
        warning = schedule_warning(self._scheduler, self.learner.optimizer, updates)
        return [warning] if warning else []

    def _correction(self) -> float:
        steps = self.settings.accumulation_steps
        return 1.0 if steps == 1 else self.source.batch_size * steps / self._pending_samples

    def _after_update(self) -> None:
        self.updates += 1
        self._pending_batches = self._pending_samples = 0
        if self._scheduler is not None:
            self._schedule("update")

    def _schedule(self, interval: str, *score: float) -> None:
        scheduler = self._scheduler
        if scheduler is None or self.source.workload.scheduler_interval != interval:
            return
        # OneCycleLR raises past its last step, and a timing may well run that long.
        if hasattr(scheduler, "total_steps") and scheduler.last_epoch + 1 >= scheduler.total_steps:
            return
        # A replay steps the optimizer unseen, and the scheduler would warn that nothing had.
        self.learner.optimizer._opt_called = True  # type: ignore[attr-defined]
        scheduler.step(*score)
        if self.graph is not None:
            self.graph.after_scheduler_step()


def _source(workload: Workload, settings: Settings, device: torch.device, seed: int) -> Source:
    # The ranks exist by now, on however many nodes, so their number is no longer in question.
    checked = replace(settings, devices=1) if settings.parallel == "ddp" else settings
    if reason := skip_reason(checked, hardware_of(device)):
        raise Unsupported(reason)
    if settings.parallel == "ddp" and is_stream(workload.dataset):
        raise Unsupported('parallel = "ddp" cannot split a stream. Give a data set with indexes.')
    if settings.batch_size == "max":
        raise Unsupported(
            'batch_size = "max" is found by `trainsweep run` and `trainsweep train`, in processes'
            " that can afford to run out of memory. Give Trainer the number that they report."
        )
    group = join(settings, device)
    return Source(
        workload=workload,
        settings=settings,
        batch_size=settings.batch_size,
        device=device,
        seed=group.gather(seed)[0],  # unseeded, each rank would shuffle in its own way
        group=group,
    )


def _check_sampler(source: Source) -> None:
    """Draw the first epoch, and refuse the settings that cannot follow it."""
    source.begin(0)
    order = source.order(len(source.dataset), 0)
    if source.group.size > 1:
        assert order.keys is not None
        keys = order.keys.tolist() if order.keys.dtype == object else order.keys
        if len(set(source.group.gather(digest([keys, repr(order.counts)])))) > 1:
            raise Unsupported(
                'The sampler gives each rank another order, and parallel = "ddp" splits each batch'
                " by itself. Give the sampler of a single process, without DistributedSampler or"
                " an unseeded generator."
            )
    for key in ("cuda_graph", "cudnn_benchmark"):
        if getattr(source.settings, key) and source.sizes_vary:
            raise Unsupported(
                f"{key} works on batches of batch_size, and batch_sampler gives most another size."
                f" Make them one size, or leave {key} off."
            )
