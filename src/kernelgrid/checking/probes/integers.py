"""Integer inputs at 0, at 1 and at their largest valid value. The reference alone says what is valid."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import torch

from kernelgrid.backend.nested import instances_in
from kernelgrid.backend.tensors import Inputs, floats_in, map_tensors, replaced, same_bits, tensors_in
from kernelgrid.checking.probes.names import LARGEST_INTEGER
from kernelgrid.checking.probes.values import are_offsets, named_tensors, results_on_the_cpu
from kernelgrid.compat.torch_dispatch import is_index
from kernelgrid.contract.operation import Operation


def integer_changes(edge: str, operation: Operation, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """The name of each integer input that lacks the edge's value, and the inputs with it put in."""
    for name, x in named_tensors(operation, inputs):
        if not is_index(x) or not x.numel() or are_offsets(x):
            continue
        if edge == LARGEST_INTEGER:
            value = largest_valid(operation, inputs, x)
        else:
            value = min(int(edge.removeprefix("integer_")), int(x.max()))
        if value is not None and not (x == value).any():
            yield name, replaced(inputs, {id(x): with_value(x, value, _are_counts(x, inputs))})


def with_value(x: torch.Tensor, value: int, keep_sum: bool = False) -> torch.Tensor:
    """A copy with one element replaced, so that distinct values stay distinct and sorted ones sorted."""
    flat = x.flatten().clone()
    is_sorted = bool((flat.diff() >= 0).all())
    place = min(int((flat < value).sum()), len(flat) - 1) if is_sorted else 0
    if keep_sum:
        flat[place - 1] += flat[place] - value
    flat[place] = value
    return flat.view(x.shape)


def _are_counts(x: torch.Tensor, inputs: Inputs) -> bool:
    """Whether they divide another input's rows among them, as the groups of a grouped matmul do."""
    return x.numel() > 1 and any(each.shape[:1] == (int(x.sum()),) for each in floats_in(inputs))


def largest_valid(operation: Operation, inputs: Inputs, x: torch.Tensor) -> int | None:
    """The last value that means something new to the reference, or None if that cannot be told.

    That it takes a value is not enough: a slice takes any length, which would send a kernel out of bounds.
    """
    drawn, beyond = int(x.max()), max(each.numel() for each in tensors_in(inputs)) + 1
    own = x.cpu()
    on_cpu = map_tensors(lambda each: own if each is x else each.cpu(), inputs)

    @lru_cache(maxsize=4)
    def results(value: int) -> list[torch.Tensor] | None:
        try:
            return results_on_the_cpu(operation, replaced(on_cpu, {id(own): with_value(own, value)}))
        except Exception:
            return None

    def means_nothing_new(value: int) -> bool:
        return results(value) is None or same_bits(results(value), results(value - 1))

    if drawn >= beyond or are_offsets(x) or _are_counts(x, inputs):
        return None
    if is_limited := means_nothing_new(beyond):
        value = drawn + bisect_left(range(drawn + 1, beyond), True, key=means_nothing_new)
    else:  # As for a length that it masks with and divides by. The least size that fits is surely valid.
        sizes = (size for each in floats_in(inputs) for size in each.shape if size >= drawn)
        value = min(sizes, default=drawn)
    # A reference that compares indices lets all invalid ones match nothing, and the first of them looks new.
    if is_limited and value > drawn and results(value + 1) is not None:
        unmatched = x.flatten().cpu().clone()
        unmatched[(with_value(own, value) != own).flatten()] = -1
        with suppress(Exception):
            negative = results_on_the_cpu(operation, replaced(on_cpu, {id(own): unmatched.view(x.shape)}))
            value -= same_bits(results(value), negative)
    # A number beside it may be a promise that only the kernel uses, such as the longest length.
    return min([value, *(each for each in instances_in(inputs, int) if each >= drawn)])
