"""Modules as functions of their parameters and buffers, so that those are checked like any other input."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import triton
from torch import nn

from kernelgrid.backend.nested import structure_restorers
from kernelgrid.backend.tensors import same_bits

_CODE = (ModuleType, type, FunctionType, BuiltinFunctionType, MethodType, partial, triton.KernelInterface)
_HOLD_NO_COPY = (*_CODE, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Buffer:
    """An input that stands for a buffer which the reference updates, such as a running mean."""

    name: str  # in the reference
    value: torch.Tensor


class _Place(NamedTuple):
    owner: nn.Module
    attribute: str

    def tensor(self) -> torch.Tensor:
        return getattr(self.owner, self.attribute)


def count_buffers(inputs: Sequence[Any]) -> int:
    return list(map(type, inputs)).count(Buffer)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has values in memory of its own, unlike a lazy, sparse, quantized or meta tensor."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_meta and not tensor.is_quantized and tensor.numel() > 0


def trained_parameters(function: Any) -> dict[str, torch.Tensor]:
    named = function.named_parameters() if isinstance(function, nn.Module) else ()
    return {name: each for name, each in named if each.requires_grad}


def state_buffers(function: Any) -> dict[str, torch.Tensor]:
    """A module's buffers, without those that only count a batch norm's calls."""
    if not isinstance(function, nn.Module):
        return {}
    # `F.batch_norm` leaves the count alone, and only a norm without a momentum reads it.
    norms = (each for each in function.modules() if getattr(each, "momentum", None) is not None)
    counts = {id(getattr(each, "num_batches_tracked", None)) for each in norms}
    return {
        name: each for name, each in function.named_buffers() if id(each) not in counts and is_dense(each)
    }


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those of them that a checkpoint holds."""
    saved = set(map(id, module.state_dict(keep_vars=True).values()))
    return {name: each for name, each in state_buffers(module).items() if id(each) in saved}


def named_values(function: Any) -> list[Any]:
    """What a function names, as `norm` in `lambda x: norm(x)`, and what the functions that it names do."""
    found, pending = {}, [function]
    while pending:
        if id(each := pending.pop()) in found:
            continue
        found[id(each)] = each
        if isinstance(each, partial):
            pending += [each.func, *each.args, *each.keywords.values()]
        elif inspect.ismethod(each):
            pending.append(each.__self__)
        elif inspect.isfunction(each):
            with suppress(ValueError):  # a name has no value yet
                names = inspect.getclosurevars(each)
                pending += [*names.nonlocals.values(), *names.globals.values()]
            defaults = (*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values())
            pending += [default for default in defaults if default is not None]
    return list(found.values())


class Closure(nn.Module):
    """A function as the module that holds what it names, as `norm` in `lambda x: fused(x, norm.weight)`."""

    def __init__(self, function: Callable[..., Any], named: Sequence[Any]) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(each for each in named if isinstance(each, nn.Module))
        # The function reads these very tensors, so no others can stand in for them.
        self.bound = nn.ParameterList(each for each in named if isinstance(each, nn.Parameter))

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def as_module(function: Any, given: Sequence[nn.Module] = ()) -> nn.Module | None:
    """None for a function that names no weights, or anything else in which it could keep a copy of them.

    `given` are the modules among its inputs.
    """
    if isinstance(function, nn.Module):
        return function
    named = [each for each in (*named_values(function), *given) if not isinstance(each, _HOLD_NO_COPY)]
    holds_only_weights = named and all(isinstance(each, nn.Module | nn.Parameter) for each in named)
    return Closure(function, named) if holds_only_weights else None


@contextmanager
def values_restored(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Afterwards each has its memory and its values again. Autograd does not notice."""
    distinct = {id(each): each for each in tensors if is_dense(each)}.values()
    saved = [(each, each.data, each.data.clone()) for each in distinct]
    try:
        yield
    finally:
        for tensor, memory, original in saved:
            if not same_bits(memory, original):
                memory.copy_(original)
            if tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory


@contextmanager
def modules_restored(modules: Iterable[nn.Module], parameters: bool = True) -> Iterator[None]:
    """Afterwards their attributes and buffers are as before, and their `parameters`."""
    parts = {id(part): part for each in modules for part in each.modules()}.values()
    with ExitStack() as stack:
        for part in parts:
            buffers, own = list(part.buffers(recurse=False)), list(part.parameters(recurse=False))
            if not any(map(nn.parameter.is_lazy, buffers + own)):  # its first call changes it for good
                stack.enter_context(values_restored(buffers + own * parameters))
                for restore in structure_restorers(vars(part)):
                    stack.callback(restore)
        yield


class WithParameters(nn.Module):
    """For a backward case: takes the named parameters after the arguments, and then any `Buffer`s.

    `buffers` gives the function's own name for each of those. A function that lacks a weight ignores it.
    """

    def __init__(
        self, function: Callable[..., Any], names: Sequence[str], buffers: Mapping[str, str]
    ) -> None:
        super().__init__()
        self.function, self.names = function, list(names)
        own = dict(function.named_parameters()) if isinstance(function, nn.Module) else {}
        self.strides = {name: own[name].stride() for name in names if name in own}
        self.buffer_names = {name: buffers[name] for name in buffer_places(function, buffers)}

    def forward(self, *values: Any, **keywords: Any) -> Any:
        end = len(values) - count_buffers(values)
        arguments, given = values[: end - len(self.names)], {}
        for name, value in zip(self.names, values[len(arguments) : end], strict=True):
            # A module may count on the layout of its own weights.
            if (strides := self.strides.get(name)) is not None:
                same = value.stride() == strides
                given[name] = value if same else value.new_empty_strided(value.shape, strides).copy_(value)
        if not isinstance(self.function, nn.Module):
            return self.function(*arguments, **keywords)
        names = self.buffer_names
        buffers = {names[each.name]: each.value for each in values[end:] if each.name in names}
        result = torch.func.functional_call(self.function, after := given | buffers, arguments, keywords)
        for name, value in buffers.items():
            if after[name] is not value:  # the module has assigned a new tensor
                value.data.copy_(after[name].detach())
        return result


@dataclass(frozen=True)
class WithBuffers:
    """For a forward case: moves the module's buffers into the memory of the trailing `Buffer`s, and calls it.

    If that is `lasting`, they stay there until `values_restored` ends, so that a timed call costs the host
    what a user's does. torch's `functional_call` takes longer than a small module.
    """

    function: Callable[..., Any]
    lasting: bool
    places: Mapping[str, _Place] = field(compare=False)  # so that equal ones are compiled once

    def __call__(self, *values: Any, **keywords: Any) -> Any:
        end = len(values) - count_buffers(values)
        # Compiled code is only timed.
        if end == len(values) or torch.compiler.is_compiling() or self._lies_in(values[-1]):
            return self.function(*values[:end], **keywords)
        moved = []
        try:
            for buffer in values[end:]:
                if place := self.places.get(buffer.name):
                    moved.append((place, own := place.tensor(), own.data, buffer.value))
                    own.data = buffer.value
            return self.function(*values[:end], **keywords)
        finally:
            stay = self.lasting and all(map(self._lies_in, values[end:]))
            for place, own, memory, value in () if stay else moved:
                if place.tensor().data_ptr() != value.data_ptr():  # the module has assigned a new tensor
                    value.copy_(place.tensor().detach())
                    setattr(place.owner, place.attribute, own)
                own.data = memory

    def _lies_in(self, buffer: Buffer) -> bool:
        place = self.places.get(buffer.name)
        return place is not None and place.tensor().data_ptr() == buffer.value.data_ptr()


def buffer_places(function: Any, names: Mapping[str, str]) -> dict[str, _Place]:
    """By the reference's name, where the function has each buffer. `names` gives its own name for each."""
    own = dict(function.named_buffers()) if isinstance(function, nn.Module) else {}
    paths = {name: other.rpartition(".") for name, other in names.items() if other in own}
    return {name: _Place(function.get_submodule(path[0]), path[2]) for name, path in paths.items()}
