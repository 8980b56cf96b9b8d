"""Values that real data has and random draws lack, each tried only where the reference defines a result."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from kernelgrid.backend.nested import instances_in
from kernelgrid.backend.tensors import (
    Inputs,
    bits,
    copy_of,
    floats_in,
    map_tensors,
    replaced,
    same_bits,
    tensors_in,
)
from kernelgrid.checking.probes.names import INDICES, INTEGERS
from kernelgrid.checking.reference.float64 import Wide, Widening
from kernelgrid.compat.torch_dispatch import IndexWatch, is_index
from kernelgrid.contract.failures import Unsuitable, unsuitable_for
from kernelgrid.contract.operation import Operation
from kernelgrid.contract.results import result_tensors

Change = Callable[[torch.Tensor], torch.Tensor | None]  # None where it does not apply

_FAR = 400.0  # beyond drawn values, and within the range of fp8


def changeable(tree: Any) -> list[torch.Tensor]:
    """The tensors that a probe may replace. An object's constructor may have tied its own together."""
    bundles = (torch.Tensor, tuple, list, deque, dict, SimpleNamespace)
    constructed = [
        each
        for each in instances_in(tree, object)
        if not isinstance(each, bundles) and (not is_dataclass(each) or hasattr(each, "__post_init__"))
    ]
    tied = set(map(id, tensors_in(constructed)))
    return [each for each in tensors_in(tree) if id(each) not in tied]


def named_tensors(operation: Operation, inputs: Inputs) -> Iterator[tuple[str, torch.Tensor]]:
    """Each changeable tensor with the name of its input, without the upstream gradients."""
    names = operation.input_names(inputs)
    for name, value in zip(names[: len(names) - operation.backward], inputs, strict=False):
        yield from ((name, tensor) for tensor in changeable(value))


def structured(edge: str, operation: Operation, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """The name of each input that one of `CHANGES` applies to, and the inputs with that one changed."""
    for name, tensor in named_tensors(operation, inputs):
        if tensor.numel() > 1 and (changed := CHANGES[edge](tensor.contiguous().clone())) is not None:
            yield name, replaced(inputs, {id(tensor): changed})


def with_unread_nan(operation: Operation, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """The name of each input that the reference reads only in part, and the inputs with NaN in the rest.

    A gradient of zero suggests such places. They count if no value there changes a bit of the results.
    """
    with unsuitable_for("the reference"):
        usual, gradients = reference_results(operation, inputs), _gradients(operation, inputs)
    by_id = dict(zip(map(id, floats_in(inputs)), gradients, strict=False))
    for name, x in named_tensors(operation, inputs):
        if id(x) not in by_id or not (unread := by_id[id(x)] == 0).any() or unread.all():
            continue
        tried = [
            replaced(inputs, {id(x): x.double().masked_fill(unread, value).to(x.dtype)})
            for value in (_FAR, -_FAR, math.nan)
        ]
        with suppress(Exception):
            if all(same_bits(usual, reference_results(operation, each)) for each in tried):
                yield name, tried[-1]


def _gradients(operation: Operation, inputs: Inputs) -> list[torch.Tensor]:
    """Of the forward pass, for each floating-point input. In float64, so that none underflows to zero."""
    forward = operation.on_inputs(operation.declared("reference"))

    def gradients(wide: Inputs) -> list[torch.Tensor]:
        with torch.enable_grad():
            leaves = [each.requires_grad_() for each in floats_in(wide)]
            own = map_tensors(torch.clone, wide)  # which the reference may update
            results = [*result_tensors(forward(*own)), *operation.writable(own + inputs[len(own) :])]
            loss = sum((each * torch.rand_like(each)).sum() for each in results if each.requires_grad)
            return list(torch.autograd.grad(loss, leaves, materialize_grads=True))  # type: ignore[arg-type]

    return Wide(Widening()).evaluate(gradients, inputs[: len(inputs) - operation.backward])


def require_defined(edge: str, operation: Operation, usual: Inputs, changed: Inputs) -> None:
    """Raises Unsuitable unless the reference takes the changed inputs, and means what it returns."""
    with unsuitable_for("the reference"):
        doubt = _doubt_about_indices(edge, operation, usual, changed) if edge in INDICES + INTEGERS else ""
        results = [] if doubt else reference_results(operation, changed)
        if any(each.isnan().any() for each in results):
            doubt = "the reference gives NaN"
    if doubt:
        raise Unsuitable(doubt)


def require_integers_read(operation: Operation, inputs: Inputs) -> None:
    """Integers that only the kernel reads may repeat what others say, and would then contradict them."""
    indices = [
        (name, each) for name, each in named_tensors(operation, inputs) if is_index(each) and each.any()
    ]
    usual = results_on_the_cpu(operation, inputs) if indices else []
    for name, x in indices:
        try:
            results = results_on_the_cpu(operation, replaced(inputs, {id(x): torch.zeros_like(x)}))
        except Exception:
            continue
        if same_bits(usual, results):
            raise Unsuitable(f"the reference ignores {name}, so it cannot say which integers are valid")


def results_on_the_cpu(
    operation: Operation, inputs: Inputs, watch: IndexWatch | None = None
) -> list[torch.Tensor]:
    """The reference's. An invalid index raises there, while on a GPU it would end the process."""
    inputs = copy_of(map_tensors(torch.Tensor.cpu, inputs))
    with torch.device("cpu"), watch or IndexWatch():
        returned = operation.reference(*inputs)
    return tensors_in([returned, operation.writable(inputs)])


def reference_results(operation: Operation, inputs: Inputs) -> list[torch.Tensor]:
    """What the reference returns for a copy of the inputs, then the inputs that it may update."""
    inputs = copy_of(inputs)
    return tensors_in([operation.reference(*inputs), operation.writable(inputs)])


def _doubt_about_indices(edge: str, operation: Operation, usual: Inputs, changed: Inputs) -> str:
    """Why the reference's result for the changed integers binds no kernel; empty if it does."""
    before, after = IndexWatch(), IndexWatch()
    results_on_the_cpu(operation, usual, before)
    results = results_on_the_cpu(operation, changed, after)
    require_integers_read(operation, usual)
    nudged = results_on_the_cpu(operation, changed, IndexWatch(nudge=True))
    agree = all(torch.equal(a, b) or same_bits(a, b) for a, b in zip(results, nudged, strict=True))
    if edge != "repeated_index" and (after.from_the_end > before.from_the_end or not agree):
        return "the reference only counts a negative index from the end"
    if not edge.startswith("index_minus") and after.overwritten > before.overwritten:
        return "the reference assigns twice to one place"
    return ""


def are_offsets(x: torch.Tensor) -> bool:
    """Whether the integers start at 0 and rise, as the bounds of packed sequences do."""
    flat = x.flatten()
    return bool(flat[0] == 0 and (flat.diff() >= 0).all() and (flat.diff() > 1).any())


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1, x.shape[-1])


def _is_wide_float(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.itemsize > 1


def _is_mask(x: torch.Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex()) and bool(((x == 0) | (x == 1)).all())


def _zero_rows(x: torch.Tensor) -> torch.Tensor | None:
    if not x.is_floating_point():
        return None
    (_rows(bits(x))[::3] if x.dim() > 1 else bits(x)[: len(x) // 2]).zero_()
    return x


def _offset(x: torch.Tensor) -> torch.Tensor | None:
    """100 overflows exp. Half precision would round the values themselves away at 1,000."""
    return x + (1000 if x.itemsize > 2 else 100) if _is_wide_float(x) else None


def _masked_tile(x: torch.Tensor) -> torch.Tensor | None:
    """Either value may mean masked, so rows take turns. A tile's size is unknown, so one element is left."""
    if not _is_mask(x) or x.shape[-1] < 2:
        return None
    rarer = bool(x.float().mean() < 0.5)
    for rows, value in ((_rows(x)[::3], rarer), (_rows(x)[1::3], not rarer)):
        rows[:, :-1], rows[:, -1] = value, not value
    return x


def _minus_inf_tile(x: torch.Tensor) -> torch.Tensor | None:
    if not _is_wide_float(x) or x.shape[-1] < 2:
        return None
    rows = _rows(x)[::2]
    rows[:, :-1], rows[:, -1] = -math.inf, rows[:, -1].nan_to_num(0, 0, 0)
    return x


def _sentinel(value: int, x: torch.Tensor) -> torch.Tensor | None:
    if not is_index(x) or (x.dim() > 1 and _is_mask(x)) or are_offsets(x):
        return None
    x.view(-1)[1::3] = value
    return x


def _repeats(x: torch.Tensor) -> torch.Tensor | None:
    if not is_index(x):
        return None
    flat = x.view(-1)
    if (flat.diff() >= 0).all():  # it stays sorted and keeps its ends, as offsets must
        flat[1:-1:2] = flat[:-2:2].clone()
    else:  # neighbours meet in one program, and the ends in two
        flat[1::2], flat[-1] = flat[:-1:2].clone(), flat[0].clone()
    return x


CHANGES: dict[str, Change] = {
    "zero_rows": _zero_rows,
    "offset": _offset,
    "masked_tile": _masked_tile,
    "minus_inf_tile": _minus_inf_tile,
    "index_minus_1": partial(_sentinel, -1),
    "index_minus_100": partial(_sentinel, -100),
    "repeated_index": _repeats,
}
