"""Running a reference in a wide type, so that neither its arithmetic nor its own casts round."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kernelgrid.backend.tensors import Inputs, map_tensors, tensors_in, with_own_generators
from kernelgrid.checking.reference.indices import Tracker
from kernelgrid.compat.torch_dispatch import UNINITIALISED, OperatorMode, Traits, traits_of

# From inputs, which it may overwrite, to the tensors that are compared.
Outputs = Callable[[Inputs], list[torch.Tensor]]

# Python takes as long to dispatch an operator as a device takes for this many elements.
_LEAST_WORK = 1 << 19
# These only copy values, choose among them or change their signs. They are known by name, because arithmetic
# can be exact by chance, as a softmax of one element is, and another formula for it then need not be.
_MOVERS = frozenset(
    """
    clone copy _to_copy _unsafe_view cat stack flip roll repeat constant_pad_nd tril triu
    gather index index_select embedding take masked_select masked_fill where abs neg
    sort topk kthvalue median nanmedian mode max min amax amin aminmax cummax cummin
    maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    """.split()  # noqa: SIM905
)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def only_moves(traits: Traits) -> bool:
    """Whether the operator does no arithmetic."""
    return traits.is_view or traits.name.removesuffix("_") in _MOVERS


def uncompiled() -> AbstractContextManager[Any]:
    """Once torch.compile has met a function under a mode, it refuses that function for good."""
    # Importing the compiler takes seconds, and a reference that uses it has already run once.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@dataclass(frozen=True)
class Widening:
    """How a reference is made to run in a wide type."""

    dtype: torch.dtype = torch.float64
    quantised: frozenset[torch.dtype] = frozenset()  # a cast to one of these is the operation, and rounds
    intercepted: bool = True  # if not, only the inputs are widened


class Wide(OperatorMode):
    """Every floating-point value is of one type, and a cast such as `x.half()` does not round."""

    def __init__(self, widening: Widening) -> None:
        super().__init__()
        self.widening, self.dtype = widening, widening.dtype
        self.casts: set[torch.dtype] = set()
        self.tracker: Tracker | None = None

    def evaluate(self, outputs: Outputs, inputs: Inputs) -> list[torch.Tensor]:
        wide, default = map_tensors(self.load, with_own_generators(inputs)), torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with uncompiled(), self if self.widening.intercepted else nullcontext():
                results = outputs(wide)
        finally:
            torch.set_default_dtype(default)
        return [self._widened(each) for each in results]

    def load(self, tensor: torch.Tensor) -> torch.Tensor:
        """The reference's own copy of an input."""
        return tensor.clone() if (wide := self._widened(tensor)) is tensor else wide

    def run(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(operator)
        if traits.name == "_efficientzerotensor":  # it has no memory, which the perturbations would write to
            operator = torch.ops.aten.zeros.default
        if operator is torch.ops.aten.view.dtype:
            return self._reinterpreted(*args)

        def widen(value: Any, read_only: bool) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(widen(each, read_only) for each in value)
            if isinstance(value, torch.dtype) and value.is_floating_point:
                self.casts.add(value)
                return self.dtype
            return self._widened(value) if read_only and isinstance(value, torch.Tensor) else value

        wide = [widen(each, not traits.is_view and at not in traits.written) for at, each in enumerate(args)]
        named = {name: widen(each, not traits.written) for name, each in kwargs.items()}
        result = self.run(operator, traits, wide, named)
        if self.tracker:
            self.tracker.see(operator, traits, wide, named, result)
        if traits.name in UNINITIALISED:
            return result.zero_()
        if (narrow := kwargs.get("dtype")) in self.widening.quantised:
            largest = torch.finfo(narrow).max
            return result.clamp(-largest, largest).to(narrow).to(self.dtype)
        return result

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_inexact(tensor):
            return tensor
        return tensor.to(self.dtype.to_complex() if tensor.is_complex() else self.dtype)

    def _reinterpreted(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if tensor.is_floating_point():
            if dtype.itemsize != 4:
                raise NotImplementedError("it reads the bits of a floating-point value")
            tensor = tensor.float()
        return self._widened(tensor.view(dtype))


class TruthRun(Wide):
    """The run that gives the truth, and notes what the reference does on the way."""

    work = 0  # in elements
    largest = 0  # of its tensors, in elements
    longest_sum = 1  # at most: the terms behind one element of any operator's result
    leaves_gaps = False  # whether it allocates memory without filling it

    def __init__(self, widening: Widening) -> None:
        super().__init__(widening)
        self.operators: set[str] = set()
        self.selected: list[bool] = []  # for each result, whether it comes without arithmetic
        self._unrounded = WeakIdKeyDictionary()  # the storages that hold such values

    def evaluate(self, outputs: Outputs, inputs: Inputs) -> list[torch.Tensor]:
        results = super().evaluate(outputs, inputs)
        self.selected = [self.widening.intercepted and self._is_unrounded(each) for each in results]
        return results

    def load(self, tensor: torch.Tensor) -> torch.Tensor:
        own = super().load(tensor)
        self._unrounded[own.untyped_storage()] = True
        return own

    def _is_unrounded(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and self._unrounded.get(tensor.untyped_storage(), False)

    def run(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = super().run(operator, traits, args, kwargs)
        if traits.is_view:
            return result
        made = tensors_in(result)
        moves = only_moves(traits) and all(map(self._is_unrounded, tensors_in([args, kwargs])))
        for each in made + tensors_in([args[at] for at in traits.written if at < len(args)]):
            if each.layout == torch.strided:
                # Not an index, since a tie leaves it open; nor a part of a storage that holds other values.
                was = not traits.written or self._is_unrounded(each)
                self._unrounded[each.untyped_storage()] = moves and was and is_inexact(each)
        if not made:
            return result
        self.operators.add(traits.name)
        self.leaves_gaps |= traits.name in UNINITIALISED
        self.work += max(made[0].numel(), _LEAST_WORK)
        self.largest = max(self.largest, made[0].numel(), *(each.numel() for each in tensors_in(args)))
        if not traits.is_pointwise:
            along = dict(zip(traits.parameters, args, strict=False)).get("dim")
            lengths = (_terms(each, made[0], along) for each in tensors_in(args) if is_inexact(each))
            self.longest_sum = max([self.longest_sum, *lengths])
        return result


def _terms(operand: torch.Tensor, result: torch.Tensor, along: Any) -> int:
    """A sum runs along the dimension that the operator names, or over those that its result lacks."""
    if isinstance(along, int) and -operand.dim() <= along < operand.dim():
        return operand.shape[along]
    lacking = [
        size for at, size in enumerate(operand.shape[::-1]) if result.shape[::-1][at : at + 1] != (size,)
    ]
    return max([operand.numel() // max(result.numel(), 1), *lacking])
