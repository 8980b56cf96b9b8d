"""Random tensors for a case."""

from collections.abc import Callable
from typing import Any

import torch

_FILLS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda memory: memory.normal_(),
    "uniform": lambda memory: memory.uniform_(),
    "near_one": lambda memory: memory.normal_(1, 0.1),
    "integers": lambda memory: memory.random_(1, 100),
}


def random_tensor(case: Any, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    """Drawn from the case's `distribution`. Without `shape` it has the case's shape and strides."""
    fill = _FILLS[case.options.get("distribution", "normal")]
    if shape is not None or case.strides is None or 0 in case.shape:
        return fill(torch.empty(case.shape if shape is None else shape, dtype=case.dtype, device=case.device))
    last = sum((size - 1) * stride for size, stride in zip(case.shape, case.strides, strict=True))
    return fill(torch.empty(last + 1, dtype=case.dtype, device=case.device)).as_strided(
        case.shape, case.strides
    )
