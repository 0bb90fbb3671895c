"""The one wording for transforms that cannot be batched."""

from __future__ import annotations

from typing import NoReturn

from trainsweep.errors import Unsupported


def refuse(cause: str, remedy: str) -> NoReturn:
    raise Unsupported(
        f'transform_on = "device" cannot batch the data set\'s transforms: {cause}. {remedy}, or'
        " give the workload raw_dataset and batch_transform."
    )
