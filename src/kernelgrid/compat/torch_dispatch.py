"""Watching the operators that torch dispatches, and walking nested arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

from kernelgrid.compat.private import require

tree_leaves: Callable[[Any], list[Any]] = require(_pytree, "tree_leaves")
tree_map_only: Callable[..., Any] = require(_pytree, "tree_map_only")
DispatchMode: Any = require(_python_dispatch, "TorchDispatchMode")
require(DispatchMode, "ignore_compile_internals")
require(torch.ops.aten.add_.Tensor, "_schema.is_mutable")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in a value, also inside tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class Traits:
    """What an operator's schema says about it."""

    name: str
    parameters: tuple[str, ...] = ()
    written: tuple[int, ...] = ()  # the positions of the arguments that it updates
    is_view: bool = False
    is_pointwise: bool = False


@cache
def traits_of(operator: Any) -> Traits:
    if not hasattr(operator, "_schema"):  # a higher-order operator, such as flex attention
        return Traits(operator.__name__)
    arguments = operator._schema.arguments
    return Traits(
        operator.overloadpacket.__name__,
        tuple(each.name for each in arguments),
        tuple(index for index, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write),
        operator.is_view or torch.Tag.inplace_view in operator.tags,
        torch.Tag.pointwise in operator.tags,
    )


class OperatorMode(DispatchMode):
    """While it is entered, each operator goes through `call`."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class OutsideCompiledCode(OperatorMode):
    """Under any other mode, code that uses torch.compile runs uncompiled."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def stall_stream(seconds: float) -> None:
    """Keeps the current CUDA stream busy for at least this long."""
    require(torch.cuda, "_sleep")(int(seconds * 3e9))  # in cycles, and no GPU's clock is faster
