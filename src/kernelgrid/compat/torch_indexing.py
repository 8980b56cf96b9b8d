"""What a torch function does with indices, seen in the operators that it dispatches."""

from typing import Any

import torch

from kernelgrid.compat.torch_dispatch import DispatchMode, tensors_in, tree_map_only

_LISTS = ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
# The operators that wrap a negative index around, and the position of their indices.
_WRAPPING = dict.fromkeys((*_LISTS, "take", "put"), 1) | {"index_fill": 2}


class IndexWatch(DispatchMode):
    """Counts what torch leaves to chance or to Python's habits. It refuses tensors on a GPU."""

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
    return tensor.dtype in (torch.int32, torch.int64)


def _nudged(index: torch.Tensor) -> torch.Tensor:
    return index + (index < 0) if is_index(index) else index


def _assigned_twice(name: str, args: Any, kwargs: dict[str, Any]) -> int:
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
