"""Watching the operators that torch dispatches, and walking nested arguments."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from kernelgrid.compat.private import Incompatible, dispensable, require

# Every check depends on these four, so they are required at import.
tree_leaves: Callable[[Any], list[Any]] = require("torch.utils._pytree", "tree_leaves")
tree_map_only: Callable[..., Any] = require("torch.utils._pytree", "tree_map_only")
DispatchMode: Any = require("torch.utils._python_dispatch", "TorchDispatchMode")
require(torch.ops.aten.add_.Tensor, "_schema.arguments")

# The operators that allocate memory without filling it.
UNINITIALISED = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
# The operators that wrap a negative index around, and the position of their indices.
_WRAPPING = dict.fromkeys(
    ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put", "take", "put"), 1
) | {"index_fill": 2}
# These have no sizes of their own to speak of; their parts are matmuls.
_SEEN_IN_PARTS = ("einsum", "tensordot")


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
    """A mode that lets torch.compile work. Under any other, compiled functions run uncompiled."""

    def __init__(self) -> None:
        super().__init__()
        with dispensable("a kernel that uses torch.compile is first checked uncompiled"):
            require(DispatchMode, "ignore_compile_internals")

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@dataclass(frozen=True)
class OperatorCall:
    """One finished call of an operator."""

    name: str
    arguments: dict[str, Any]  # by the schema's names, in its order, with its defaults
    result: Any
    is_view: bool  # it may return its argument's memory, as `reshape` and `to` may


@contextmanager
def whole_operators(
    see: Callable[[OperatorCall], None],
    run: Callable[..., Any],
    preserve: Callable[[str, dict[str, Any]], dict[str, Any]],
) -> Iterator[None]:
    """Inside, `run(operator, ...)` makes each call and `see` hears of it, with `linear` and attention whole.

    Before an operator updates an argument, `preserve(name, arguments)` returns those that `see` will get.
    It turns inference mode on, because autograd would split such operators into their parts.
    """
    with torch.inference_mode():
        probe, seen = torch.ones(1, 1, device="cpu"), list[OperatorCall]()
        with _WholeOperators(seen.append, run, preserve):
            torch.nn.functional.linear(probe, probe)
        if [each.name for each in seen] != ["linear"]:
            raise Incompatible(f"torch {torch.__version__} takes operators apart; kernelgrid cannot see them")
        with _WholeOperators(see, run, preserve):
            yield


def unwatched() -> AbstractContextManager[Any]:
    """A context in which no mode sees the operators."""
    return require("torch.utils._python_dispatch", "_disable_current_modes")()


class _WholeOperators(DispatchMode):
    def __init__(
        self, see: Callable[..., None], run: Callable[..., Any], preserve: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.see, self.run, self.preserve = see, run, preserve

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if name in _SEEN_IN_PARTS:
            with self:
                return func.decompose(*args, **kwargs)
        defaults = {each.name: each.default_value for each in func._schema.arguments}
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        if func._schema.is_mutable:
            arguments = self.preserve(name, arguments)
        result = self.run(func, *args, **kwargs)
        self.see(OperatorCall(name, arguments, result, func.is_view))
        return result


class IndexWatch(DispatchMode):
    """Counts negative indices, and elements that are assigned twice. It refuses tensors on a GPU."""

    def __init__(self, nudge: bool = False) -> None:
        super().__init__()
        self.nudge = nudge  # a negative index selects the next element, to show whether that matters
        self.from_the_end = 0  # negative Python integers in subscripts
        self.overwritten = 0  # places that are assigned twice
        self._assigned: dict[tuple[int, torch.Size], torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each.device.type != "cpu" for each in tensors_in((args, kwargs))):
            raise RuntimeError("it works only on the GPU, where an invalid index would end the process")
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in ("select", "slice"):
            self.from_the_end += any(isinstance(each, int) and each < 0 for each in args[2:4])
        elif name == "copy" and args[0].data_ptr() != args[1].data_ptr():  # `x[i] += y` copies x[i] to itself
            self.overwritten += (place := (args[0].data_ptr(), args[0].shape)) in self._assigned
            self._assigned[place] = args[0]  # kept alive, so that its address stays its own
        else:
            self.overwritten += _assigned_twice(name, args, kwargs)
        if self.nudge and (at := _WRAPPING.get(name)):
            args = (*args[:at], tree_map_only(torch.Tensor, _nudged, args[at]), *args[at + 1 :])
        return func(*args, **kwargs)


def is_index(tensor: torch.Tensor) -> bool:
    """Whether the tensor has a dtype that torch indexes with."""
    return tensor.dtype in (torch.int32, torch.int64)


def _nudged(index: torch.Tensor) -> torch.Tensor:
    return index + (index < 0) if is_index(index) else index


def _assigned_twice(name: str, args: Any, kwargs: dict[str, Any]) -> int:
    """How many places this call assigns more than once, in an order that torch leaves open."""
    if (
        "put" in name
        and name in _WRAPPING
        and not (len(args) > 3 and args[3])
        and not kwargs.get("accumulate")
    ):
        indices = [each for each in tensors_in(args[1]) if is_index(each)]
        if not indices or args[2].numel() <= 1:  # one value for all leaves nothing to chance
            return 0
        places = torch.stack([each.flatten() for each in torch.broadcast_tensors(*indices)], dim=1)
        return len(places) - len(places.unique(dim=0))
    if name in ("index_copy", "scatter") and isinstance(args[3], torch.Tensor) and "reduce" not in kwargs:
        ordered = torch.atleast_1d(args[2]).sort(dim := args[1] if name == "scatter" else 0).values
        return int((ordered.diff(dim=dim) == 0).sum())
    return 0


def stall_stream(seconds: float) -> None:
    """Keeps the current CUDA stream busy for at least this long."""
    with dispensable("a kernel that runs on another stream may go unnoticed"):
        require(torch.cuda, "_sleep")(int(seconds * 3e9))  # in cycles, and no GPU's clock is faster


@contextmanager
def other_versions(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Inside, their `_version` is far from its own, so that a cache which is keyed by it sees a change.

    Afterwards it is as before, or autograd would refuse the caller's graphs.
    """

    def shift(step: int) -> None:
        with dispensable("a kernel may keep a copy of a weight that the check has varied"):
            versions = [max(each._version + step, 0) for each in counted]
            require(torch._C._autograd, "_unsafe_set_version_counter")(counted, versions)

    counted = [each for each in tensors if not each.is_inference()]
    shift(1 << 24)
    try:
        yield
    finally:
        shift(-1 << 24)
