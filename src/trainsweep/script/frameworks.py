"""What a framework does beneath the user's one call of it, and the argument behind each part."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from trainsweep.script.attribution import LineCost, framework_of

# By a word in a function's name, or else by the phase.
_ARGUMENTS = {
    "transformers": {
        "recompute_fn": "gradient_checkpointing",
        "clip_grad": "max_grad_norm",
        "_save_checkpoint": "save_strategy and save_steps",
        "evaluat": "eval_strategy and eval_steps",
        "log": "logging_steps",
        "data": "dataloader_num_workers and data_collator",
        "update": "optim",
        "forward": "the model, per_device_train_batch_size and the tokenizer's padding",
        "checkpoint": "save_strategy and save_steps",
        "validation": "eval_strategy and eval_steps",
    },
    "lightning": {
        "clip_grad": "gradient_clip_val",
        "save_checkpoint": "enable_checkpointing and ModelCheckpoint's every_n_epochs",
        "log_metrics": "log_every_n_steps",
        "refresh": "enable_progress_bar",
        "checkpoint": "enable_checkpointing and ModelCheckpoint's every_n_epochs",
        "validation": "check_val_every_n_epoch and limit_val_batches",
    },
}
_LEAST_SHARE = 0.01


def parts_of(costs: Sequence[LineCost]) -> list[dict[str, Any]]:
    """For one line's costs. Empty unless the line hands the training to a framework."""
    groups: dict[tuple[str, str | None], list[LineCost]] = defaultdict(list)
    for cost in costs:
        if framework := framework_of(cost.stack):
            groups[cost.phase, _argument(cost, _ARGUMENTS[framework])].append(cost)
    if len({phase for phase, _ in groups}) < 3:
        return []
    parts: list[dict[str, Any]] = []
    for (phase, argument), own in groups.items():
        beneath: Counter[str] = Counter()
        for cost in (cost for cost in own if cost.beneath):
            beneath[cost.beneath] += cost.share  # type: ignore[index,assignment]
        share = sum(cost.share for cost in own)
        parts.append(
            {
                "phase": phase,
                "share": share,
                "argument": argument,
                "beneath": dict(beneath.most_common(5)),
            }
        )
    return sorted(
        (part for part in parts if part["share"] >= _LEAST_SHARE), key=lambda part: -part["share"]
    )


def _argument(cost: LineCost, arguments: dict[str, str]) -> str | None:
    names = [frame.function for frame in cost.stack] if cost.phase in ("other", "backward") else []
    words = (word for word in arguments if word not in ("data", "update", "forward", "checkpoint"))
    found = next(
        (w for w in words if any(n == w or (len(w) > 3 and w in n) for n in names)), cost.phase
    )
    return arguments.get(found)
