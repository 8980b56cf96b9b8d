"""What a baseline really does, from the operators that one call of it dispatches."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from kernelgrid.compat.torch_dispatch import OutsideCompiledCode
from kernelgrid.failures import is_out_of_memory
from kernelgrid.tensors import Inputs, distinct_bytes, floats_in, map_tensors, tensors_in

# torch.compile unrolls a Python loop, and takes minutes over this many operators.
MOST_OPERATORS = 2000

_CASTS = {"_to_copy", "copy_", "to"}
# These touch only as much of their first argument as they return, or as they are given.
_GATHERS = {"index", "index_select", "gather", "take", "embedding", "_embedding_bag"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "put_"}
_SCATTERS |= {"scatter_", "scatter_add_", "scatter_reduce_", "index_reduce_"}


@dataclass(frozen=True)
class Survey:
    operators: int = 0  # counted up to one more than MOST_OPERATORS
    upcasts: bool = False  # it converts to a wider type than its inputs', and computes in that
    partly_used: tuple[int, ...] = ()  # the positions of inputs of which it touches less than half


class _Enough(Exception):
    pass


class _Tally(OutsideCompiledCode):
    """Of the operators that are not mere views."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.itemsize, self.operators, self.upcasts = dtype.itemsize, 0, False
        self.wider: set[torch.dtype] = set()
        self.touched: Counter[int] = Counter()

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if not getattr(operator, "is_view", False):
            self._count(operator.__name__.partition(".")[0], (args, kwargs), result)
        return result

    def _count(self, name: str, arguments: Any, result: Any) -> None:
        self.operators += 1
        if self.operators > MOST_OPERATORS:
            raise _Enough
        read = [each for each in tensors_in(arguments) if each.layout == torch.strided]
        made = next(iter(tensors_in(result)), None)
        if made is None or not read:
            return
        self.upcasts |= name not in _CASTS and any(each.dtype in self.wider for each in read)
        narrow = [each for each in read if each.is_floating_point() and each.itemsize <= self.itemsize]
        if made.is_floating_point() and made.itemsize > self.itemsize and narrow and made.numel() > 1:
            self.wider.add(made.dtype)
        sizes = [distinct_bytes(each) for each in read]
        if name in _GATHERS:
            sizes[0] = made.numel() * made.itemsize
        elif name in _SCATTERS:
            sizes[0] = max(sizes[1:], default=0)
        for tensor, size in zip(read, sizes, strict=True):
            self.touched[_memory(tensor)] += size


def survey(function: Callable[..., Any], inputs: Inputs, dtype: torch.dtype) -> Survey:
    """Calls `function`: again on meta tensors if memory runs out. Any other failure ends the survey."""
    floats = floats_in(inputs)
    if floats and all(each.dtype != dtype for each in floats):
        dtype = max(floats, key=torch.numel).dtype
    tally = _Tally(dtype)

    try:
        with tally:
            function(*inputs)
    except Exception as error:
        if is_out_of_memory(error):  # compiled, it may fit, and is then timed
            tally.operators = 0
            with suppress(Exception):
                empty = map_tensors(lambda each: torch.empty_like(each, device="meta"), inputs)
                with tally:
                    function(*empty)
        return Survey(tally.operators, tally.upcasts)
    total, touched = sum(map(distinct_bytes, tensors_in(inputs))), tally.touched
    partly_used = tuple(
        position
        for position, value in enumerate(inputs)
        # An input that no operator touches may be a Triton kernel's, and a small one changes little.
        if any(
            0 < 2 * touched[_memory(each)] < distinct_bytes(each) > total / 8 for each in tensors_in(value)
        )
    )
    return Survey(tally.operators, tally.upcasts, partly_used)


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
