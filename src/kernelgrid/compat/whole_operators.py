"""Seeing operators as a model calls them: `linear` and attention whole, and not as their parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from kernelgrid.compat.private import Incompatible, require
from kernelgrid.compat.torch_dispatch import DispatchMode

require(torch.ops.aten.linear.default, "_schema.arguments")

# These have no sizes of their own to speak of; their parts are matrix products.
_SEEN_IN_PARTS = ("einsum", "tensordot")

Runner = Callable[..., Any]  # as `operator.call`


@dataclass(frozen=True)
class OperatorCall:
    name: str
    arguments: dict[str, Any]  # by the schema's names, in its order, with its defaults
    result: Any
    is_view: bool  # it may return its argument's memory, as `reshape` and `to` may


@contextmanager
def whole_operators(see: Callable[[OperatorCall], None], run: Runner) -> Iterator[None]:
    """Each operator goes through `run`, and then to `see`. In inference mode, or autograd would part them."""
    with torch.inference_mode():
        probe, seen = torch.ones(1, 1, device="cpu"), list[OperatorCall]()
        with _Whole(seen.append, run):
            torch.nn.functional.linear(probe, probe)
        if [each.name for each in seen] != ["linear"]:
            raise Incompatible(f"torch {torch.__version__} takes operators apart; kernelgrid cannot see them")
        with _Whole(see, run):
            yield


class _Whole(DispatchMode):
    def __init__(self, see: Callable[[OperatorCall], None], run: Runner) -> None:
        super().__init__()
        self.see, self.run = see, run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if name in _SEEN_IN_PARTS:
            with self:
                return func.decompose(*args, **kwargs)
        result = self.run(func, *args, **kwargs)
        defaults = {each.name: each.default_value for each in func._schema.arguments}
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        self.see(OperatorCall(name, arguments, result, func.is_view))
        return result
