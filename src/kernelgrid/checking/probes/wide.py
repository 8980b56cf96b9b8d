"""The probe past 2**31 elements, where no float64 copy fits.

It looks for offsets that overflow, whose errors are gross. So the kernel is held against eager, a chunk at a
time, and may differ from it a few times as much as it does on a small input.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil
import torch

from kernelgrid.backend.device import Device
from kernelgrid.backend.tensors import Inputs, copy_of, flat, real_valued, tensors_in
from kernelgrid.checking.accuracy import has_poison
from kernelgrid.checking.driver import Progress
from kernelgrid.checking.guarded_runner import FIRST_FILL, GuardedRunner
from kernelgrid.checking.probes.integers import largest_valid, with_value
from kernelgrid.checking.probes.values import changeable, require_integers_read
from kernelgrid.compat.torch_dispatch import is_index
from kernelgrid.contract.failures import KernelFault, Unsuitable, describe, unsuitable_for
from kernelgrid.contract.operation import FileOperation
from kernelgrid.store.enums import Stage
from kernelgrid.store.spec import Cell

Pair = tuple[torch.Tensor, torch.Tensor]  # the kernel's result and eager's

_CHUNK = 1 << 26
# Among billions of elements, the worst differs more than among thousands.
_MARGIN = 8
_LEAST, _MOST = 2**-9, 0.5


def check_wide(
    sized: Callable[[int], FileOperation], few: int, many: int, cell: Cell, device: Device, progress: Progress
) -> None:
    """`sized` gives the operation with another first size. Raises KernelFault or Unsuitable."""
    small, wide = sized(few), sized(many)
    try:
        pairs, small_bytes = _run(small, cell, device, progress)
        limits = [_limit(*pair) for pair in pairs]
        # Some tensors do not grow, such as the rows that are gathered from a table.
        growth = _run(sized(2 * few), cell, device, progress)[1] - small_bytes
        needed, free = small_bytes + growth * (many / few - 1), _free_bytes(device)
        if needed > free:
            raise Unsuitable(f"needs {needed / 1e9:.0f} GB of memory, and {free / 1e9:.0f} GB are free")
        pairs, _ = _run(wide, cell, device, progress, small)
        for index, (pair, limit) in enumerate(zip(pairs, limits, strict=True)):
            _require_close(*pair, limit, "the output" if len(pairs) == 1 else f"output {index}")
    except torch.OutOfMemoryError as error:
        raise Unsuitable(f"too little memory: {describe(error)}") from error


def _free_bytes(device: Device) -> int:
    device.release_memory()
    return psutil.virtual_memory().available if device.type == "cpu" else device.api.mem_get_info()[0]


def _reach_the_last_rows(inputs: Inputs, small: FileOperation, seed: int) -> None:
    """Puts its largest valid value into each integer input that grows with a size, since few draws hit it.

    The reference can say which value that is only on the small inputs.
    """
    few = small.draw(seed)
    require_integers_read(small, few)
    pairs = list(zip(changeable(few), changeable(inputs), strict=True))
    grown = {(a, b) for old, new in pairs for a, b in zip(old.shape, new.shape, strict=True) if a < b}
    for old, new in pairs:
        if is_index(old) and old.numel() and (largest := largest_valid(small, few, old)) is not None:
            # An index ends one short of its size, and a length at its size.
            limits = [b - (a - largest) for a, b in grown if a - largest in (0, 1)]
            if limits and largest < int(new.max()) < min(limits) <= torch.iinfo(new.dtype).max:
                new.copy_(with_value(new, min(limits)))


def _run(
    operation: FileOperation,
    cell: Cell,
    device: Device,
    progress: Progress,
    small: FileOperation | None = None,
) -> tuple[list[Pair], int]:
    """The results, then the inputs updated in place; and the bytes that all of it takes."""
    progress.enter(Stage.REFERENCE)
    with unsuitable_for("inputs()"):
        inputs = operation.draw(cell.seed)
    if small:
        with suppress(Exception):  # the drawn integers are valid anyway
            _reach_the_last_rows(inputs, small, cell.seed)
    updated = operation.in_place(inputs)
    theirs = copy_of(inputs) if updated else inputs
    with unsuitable_for("the reference"):
        returned = tensors_in(operation.reference(*theirs))
        device.synchronize()

    progress.enter(Stage.FIRST_CHECK)
    result = GuardedRunner(operation, cell.tuning).run(inputs, returned, FIRST_FILL)
    ours, eagers = operation.writable(inputs), operation.writable(theirs)
    if result is not None or not updated:
        ours, eagers = tensors_in(result)[: len(returned)] + ours, returned + eagers
    if [(each.shape, each.dtype) for each in ours] != [(each.shape, each.dtype) for each in eagers]:
        raise KernelFault("its results differ from the reference's in number, shape or dtype")
    held = sum(each.nbytes for each in (*tensors_in(inputs), *ours, *eagers))
    return list(zip(ours, eagers, strict=True)), held


def _distances(got: torch.Tensor, eager: torch.Tensor) -> torch.Tensor:
    """Relative to the element's size plus the typical size. Infinite where only one side is finite."""
    ours, theirs = got.detach().float(), eager.detach().float()
    size = theirs.abs().nan_to_num_(0, 0)
    distance = (ours - theirs).abs_().div_(size + size.mean()).nan_to_num_(math.inf, math.inf)
    return distance.masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)


def _limit(got: torch.Tensor, eager: torch.Tensor) -> float:
    got, eager = flat(got), flat(eager)
    seen = _distances(got, eager).max().item() if len(got) else 0.0
    rounding = torch.finfo(got.dtype).eps if got.is_floating_point() else 0.0
    return min(_MARGIN * max(seen, rounding, _LEAST / _MARGIN), _MOST)


def _require_close(got: torch.Tensor, eager: torch.Tensor, limit: float, name: str) -> None:
    shape, got, eager = real_valued(got).shape, flat(got), flat(eager)
    count, unwritten, first = 0, 0, None
    for start in range(0, len(got), _CHUNK):
        ours, theirs = got[start : start + _CHUNK], eager[start : start + _CHUNK]
        off = _distances(ours, theirs) > limit
        if found := int(off.sum()):
            count += found
            unwritten += int(
                (off & has_poison(ours, FIRST_FILL.poison) & ~has_poison(theirs, FIRST_FILL.poison)).sum()
            )
            first = start + int(off.byte().argmax()) if first is None else first
    if first is not None:
        index = ", ".join(map(str, np.unravel_index(first, shape)))
        fault = "were never written" if unwritten == count else "are off"
        raise KernelFault(
            f"{count} of {len(got)} elements of {name} {fault}; "
            f"the first is at [{index}]: got {got[first].double().item():.9g}, "
            f"and eager {eager[first].double().item():.9g}"
        )
