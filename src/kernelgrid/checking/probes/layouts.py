"""The probes that only change the usual inputs, giving them an awkward layout or awkward values."""

import math
from collections.abc import Callable, Iterator

import torch

from kernelgrid.backend.tensors import Inputs, replaced
from kernelgrid.checking.probes.integers import integer_changes
from kernelgrid.checking.probes.names import INTEGERS, UNREAD_NAN
from kernelgrid.checking.probes.values import CHANGES, changeable, structured, with_unread_nan
from kernelgrid.contract.failures import Unsuitable
from kernelgrid.contract.operation import Operation

_PLACES_PER_VALUE = 8
_GAP = 16  # elements between rows, which leaves them as aligned as they were


def edge_inputs(edge: str, operation: Operation, inputs: Inputs) -> list[tuple[str, Inputs]]:
    """Each way to try the edge: the name of the input that is changed, if it is only one, and the inputs.

    An edge that lies in the shape leaves the inputs as they are.
    """
    if edge in CHANGES:
        ways = list(structured(edge, operation, inputs))
    elif edge in INTEGERS:
        ways = list(integer_changes(edge, operation, inputs))
    elif edge == UNREAD_NAN:
        ways = list(with_unread_nan(operation, inputs))
    elif edge.endswith("broadcast"):
        ways = list(_broadcasts(edge, operation, inputs))
    elif (layout := edge.removeprefix("upstream_")) in _LAYOUTS:
        least = 2 if layout in ("transposed", "row_gaps") else 1
        chosen = [
            each for each in changeable(inputs if layout == edge else inputs[-1]) if each.dim() >= least
        ]
        changed = {id(each): _LAYOUTS[layout](each).copy_(each) for each in chosen}
        ways = [("", replaced(inputs, changed))] if changed else []
    elif edge in _VALUES:
        # A single number is a setting, such as a scale: only its sign is worth trying.
        least = 1 if edge == "negative" else 2
        chosen = [each for each in changeable(inputs) if each.is_floating_point() and each.numel() >= least]
        changed = {id(each): _with_values(edge, each, position) for position, each in enumerate(chosen)}
        ways = [("", replaced(inputs, changed))] if changed else []
    elif edge == "empty" and set(operation.in_place(inputs)) & set(range(len(inputs) - operation.backward)):
        raise Unsuitable("an in-place kernel leaves nothing to compare")
    else:
        ways = [("", inputs)]
    if not ways:
        raise Unsuitable("no input is a tensor that this probe applies to")
    return ways


def _broadcasts(edge: str, operation: Operation, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Stride 0 as `expand` gives it, and for an upstream gradient also as `sum().backward()` does."""
    for index, name in enumerate(operation.input_names(inputs)):
        upstream = operation.backward and index == len(inputs) - 1
        if upstream != edge.startswith("upstream") or index in operation.in_place(inputs):
            continue
        for x in changeable(inputs[index]):
            # Equal indices are a probe of their own, and need the reference's consent.
            if axes := [axis for axis in range(x.dim()) if x.shape[axis] > 1 and x.is_floating_point()]:
                for count in dict.fromkeys([1, len(axes) if upstream else 1]):
                    yield name, replaced(inputs, {id(x): _expanded(x, axes[:count])})


def _expanded(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """On as much memory as a contiguous one takes, so that a kernel that assumes one reads NaN."""
    first = tuple(slice(0, 1 if axis in axes else None) for axis in range(x.dim()))
    part = _gaps(x, (x.numel(),))[: x[first].numel()].view(x[first].shape)
    return part.copy_(x[first]).expand(x.shape)


def _gaps(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """NaN shows a kernel that reads the gaps. Integers may be indices, which must stay harmless."""
    return like.new_full(shape, math.nan if like.is_floating_point() else 0)


_LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "transposed": lambda x: x.new_empty(x.mT.shape).mT,
    "sliced": lambda x: _gaps(x, (*x.shape[:-1], 2 * x.shape[-1]))[..., ::2],
    "row_gaps": lambda x: _gaps(x, (*x.shape[:-1], x.shape[-1] + _GAP))[..., :-_GAP],
    "misaligned": lambda x: _gaps(x, (x.numel() + 1,))[1:].view(x.shape),
}


def _with_values(edge: str, tensor: torch.Tensor, position: int) -> torch.Tensor:
    info = torch.finfo(tensor.dtype)
    values = _VALUES[edge](tensor.double().contiguous().clone(), info, position)
    return torch.where(values.isinf(), values, values.clamp(info.min, info.max)).to(tensor.dtype)


def _scatter(x: torch.Tensor, values: list[float], position: int) -> torch.Tensor:
    """Each value gets a part of its own, and one part stays clean: a NaN hides all else in its row."""
    generator = torch.Generator().manual_seed(0)
    for index, part in enumerate(x.view(-1).chunk(len(values) + 1)[: len(values)]):
        places = torch.randint(len(part), (_PLACES_PER_VALUE,), generator=generator, device="cpu")
        part[places.to(x.device)] = values[(index + position) % len(values)]
    return x


def _special(x: torch.Tensor, info: torch.finfo, position: int) -> torch.Tensor:
    subnormals = [info.smallest_normal / 2, -info.smallest_normal * info.eps]
    return _scatter(x, [1e4, -1e4, -0.0, 0.0, *subnormals], position)


def _decades(info: torch.finfo) -> float:
    """30 for float32, and as much of the range for a narrower type."""
    return min(30.0, 0.78 * math.log10(info.max))


def _ramp(x: torch.Tensor, decades: float, length: int) -> torch.Tensor:
    return torch.logspace(-decades, decades, length, dtype=x.dtype, device=x.device)


def _mixed_rows(x: torch.Tensor, info: torch.finfo, position: int) -> torch.Tensor:
    rows = x.view(-1, x.shape[-1])
    return x if position else (rows * _ramp(x, _decades(info), len(rows))[:, None]).view(x.shape)


def _mixed_columns(x: torch.Tensor, info: torch.finfo, position: int) -> torch.Tensor:
    """In a narrow type, the least scale over the greatest is a normal number, so a normalised row fits."""
    decades = _decades(info) if info.max > 1e30 else -math.log10(info.smallest_normal) / 2
    ramp = _ramp(x, decades, x.shape[-1])
    return x / ramp if position else x * ramp


# Only the first input is scaled, or the others the opposite way, so that products stay within range.
_VALUES: dict[str, Callable[[torch.Tensor, torch.finfo, int], torch.Tensor]] = {
    "nonfinite": lambda x, _, position: _scatter(x, [math.inf, -math.inf, math.nan], position),
    "special": _special,
    "negative": lambda x, _, __: -x.abs(),
    "huge": lambda x, info, position: x if position else x * 10 ** _decades(info),
    "tiny": lambda x, info, position: x if position else x / 10 ** _decades(info),
    "mixed_rows": _mixed_rows,
    "mixed_columns": _mixed_columns,
}
