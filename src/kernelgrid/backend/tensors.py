"""Walking and copying the tensors among a kernel's arguments and results."""

import copy
import hashlib
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from kernelgrid.backend.nested import instances_in, map_instances, structure_restorers

CHUNK = 1 << 23

Inputs = tuple[Any, ...]
# A context in which new tensors get their memory from one place.
MemoryPool = Callable[[], AbstractContextManager[Any]]


_HOST_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_GENERATORS = (torch.Generator, *_HOST_GENERATORS)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in a value, also inside containers, dataclasses and plain objects."""
    return instances_in(tree, torch.Tensor)


def floats_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(tree) if each.is_floating_point()]


def narrowest_dtype(tree: Any) -> str:
    """The name of the least precise floating-point type among the tensors; empty if there is none."""
    dtypes = [each.dtype for each in floats_in(tree)]
    return dtype_name(max(dtypes, key=lambda each: torch.finfo(each).eps)) if dtypes else ""


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """A copy of the containers and objects, with `function` of each tensor in its place."""
    return map_instances(function, tree, torch.Tensor)


def replaced(inputs: Inputs, new: dict[int, torch.Tensor]) -> Inputs:
    """The inputs with a new tensor in place of each one whose `id` is a key."""
    return map_tensors(lambda each: new.get(id(each), each), inputs)


def generators_in(tree: Any) -> list[torch.Generator]:
    return instances_in(tree, torch.Generator)


def with_own_generators(tree: Any) -> Any:
    """With copies of torch's, Python's and NumPy's generators, so that every call draws the same."""
    if not instances_in(tree, _GENERATORS):
        return tree
    return map_instances(cache(_copy_of_generator), tree, _GENERATORS)


def _copy_of_generator(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return copy.deepcopy(generator)


def _generator_restorer(generator: Any) -> Callable[[], None]:
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state())
    return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)


def host_restorers(inputs: Any, writable: Any) -> list[Callable[[], None]]:
    """Calls that undo what a function does to its inputs outside their tensors' memory.

    That is a draw from Python's or NumPy's generators, or another tensor put into a `writable` object.
    """
    return [*map(_generator_restorer, instances_in(inputs, _HOST_GENERATORS)), *structure_restorers(writable)]


def generator_states(device: torch.device) -> list[bytes]:
    """Of torch's own generators, which change with each draw on the CPU or on this device."""
    owners = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    return [owner.get_rng_state().numpy().tobytes() for owner in owners]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def extent(tensor: torch.Tensor) -> int:
    """How many elements of memory lie from its first to its last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in steps) + 1 if tensor.numel() else 0


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory behind a tensor, gaps included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """A tensor laid out as `like`, on other memory."""
    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())


def copy_of(tree: Any) -> Any:
    """A copy that keeps strides, alignment and which tensors share memory; `clone` keeps none of them."""
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors_in(tree)}
    copies = {address: storage.clone() for address, storage in storages.items()}
    tree = with_own_generators(tree)
    return map_tensors(lambda each: view_on(copies[each.untyped_storage().data_ptr()], each), tree)


def restorer(tensors: list[torch.Tensor]) -> Callable[[], None] | None:
    """A call that gives the tensors their present values again, if there are any."""
    pairs = [(memory, memory.clone()) for memory in map(storage_bytes, tensors)]

    def restore() -> None:
        for memory, original in pairs:
            memory.copy_(original)

    return restore if pairs else None


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, in which NaN equals NaN and 0.0 differs from -0.0."""
    tensor = real_valued(tensor)
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def same_bits(before: object, after: object) -> bool:
    old, new = tensors_in(before), tensors_in(after)
    return len(old) == len(new) and all(map(torch.equal, map(bits, old), map(bits, new)))


def distinct_bytes(tensor: torch.Tensor) -> int:
    """What reading the tensor once costs: a broadcast dimension counts once."""
    count = 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= size if stride else min(size, 1)
    return count * tensor.itemsize


def layout_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same shape, strides and dtype that takes no memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def real_valued(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of real numbers. A conjugated or negated view is copied, and no other."""
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return real_valued(tensor).reshape(-1)


def minus(values: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
    """Without a float64 copy of `values`, where torch can mix the types."""
    return (values if values.is_floating_point() and values.itemsize > 1 else values.double()) - wide


def chunks(count: int, multiple: int = 1) -> list[slice]:
    """Parts of a flat tensor whose float64 temporaries take 64 MiB each."""
    step = max(CHUNK // multiple, 1) * multiple
    return [slice(start, start + step) for start in range(0, count, step)]


def fingerprint(tensors: list[torch.Tensor]) -> str:
    """Equal for equal bits. Summed on the device, because a hash on the host would copy gigabytes."""
    sums = []
    for values in (bits(flat(each)) for each in tensors):
        # In 64 bits, two changed signs would cancel.
        values = values[:, None].view(torch.int32).reshape(-1) if values.itemsize == 8 else values
        weights = _odd_numbers(values.device)
        for part in (values[each] for each in chunks(len(values), len(weights))):
            whole = len(part) // len(weights) * len(weights)
            rows = (part[:whole].view(-1, len(weights)) * weights).sum(1)
            sums.append(
                (rows * weights[: len(rows)]).sum() + (part[whole:] * weights[: len(part) - whole]).sum()
            )
    return hashlib.sha256(repr([each.item() for each in sums]).encode()).hexdigest()[:16]


@cache
def _odd_numbers(device: torch.device) -> torch.Tensor:
    return (
        torch.randint(1 << 62, (1 << 16,), generator=torch.Generator().manual_seed(0), device="cpu") | 1
    ).to(device)
