"""A kernel file's functions for one case, brought to one calling convention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from kernelgrid.measure.kernel_file import Case, KernelFile, parameter_names
from kernelgrid.measure.tensors import Inputs, tensors_in

# In a backward case the outputs' gradients travel as one more input, under this name.
UPSTREAM = "grad"


class FileError(Exception):
    """The kernel file breaks the contract; the message says how to mend it."""


@dataclass(frozen=True)
class Operator:
    file: KernelFile
    case: Case

    def draw_inputs(self, seed: int) -> Inputs:
        torch.manual_seed(seed)
        drawn = self.file.module.inputs(self.case)
        if drawn is None:
            raise FileError("inputs() returned nothing; return the kernel's arguments as a tuple")
        return tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)

    def input_names(self, inputs: Inputs) -> list[str]:
        named = parameter_names(self.file.module.reference)
        count = len(inputs) - self.case.backward
        names = [named[index] if index < len(named) else str(index) for index in range(count)]
        return [*names, UPSTREAM] if self.case.backward else names

    def in_place(self, inputs: Inputs) -> list[int]:
        """The positions of the inputs that the file declares writable."""
        declared = self.file.optional("IN_PLACE", ())
        wanted = {str(each) for each in ([declared] if isinstance(declared, str | int) else declared)}
        names = self.input_names(inputs)
        if unknown := wanted - {*names, *map(str, range(len(names))), UPSTREAM}:
            raise FileError(f"IN_PLACE names {min(unknown)!r}; the inputs are {', '.join(names)}")
        return [index for index, name in enumerate(names) if {name, str(index)} & wanted]

    def as_called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` itself, or in a backward case its forward and backward pass as one call."""
        return _with_gradients(function) if self.case.backward else function

    @cached_property
    def reference(self) -> Callable[..., Any]:
        return self.as_called(self.file.module.reference)

    def kernel(self, tuning: dict[str, Any], out: list[torch.Tensor] | None) -> Callable[..., Any]:
        """A function of the inputs alone, which returns the kernel's results."""
        kernel = self.file.module.kernel
        if out is None:
            return self.as_called(lambda *inputs: kernel(*inputs, **tuning))
        target = out[0] if len(out) == 1 else tuple(out)

        def into_out(*inputs: Any) -> Any:
            kernel(target, *inputs, **tuning)
            return target

        return into_out

    def with_upstream(self, inputs: Inputs) -> Inputs:
        """In a backward case, the inputs and random gradients for the reference's outputs."""
        if not self.case.backward:
            return inputs
        if self.file.takes_out:
            raise FileError(
                "a backward case needs a kernel that returns its result, so that autograd sees it"
            )
        outputs = tensors_in(self.file.module.reference(*inputs))
        return (*inputs, [torch.randn_like(each) for each in outputs if each.is_floating_point()])

    def differentiated(self, inputs: Inputs) -> list[str]:
        """The names of the inputs whose gradients a backward case returns."""
        pairs = zip(self.input_names(inputs), inputs, strict=True)
        return [name for name, each in pairs if _differentiable(each)] if self.case.backward else []


def _differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def forward_and_backward(*arguments: Any) -> list[torch.Tensor]:
        *inputs, upstream = arguments
        inputs = [each.detach().requires_grad_() if _differentiable(each) else each for each in inputs]
        with torch.enable_grad():
            outputs = tensors_in(function(*inputs))
        floats = [each for each in outputs if each.is_floating_point()]
        tracked = [(each, grad) for each, grad in zip(floats, upstream, strict=False) if each.requires_grad]
        if not tracked:
            raise FileError("the result has no gradient; wrap the kernel in a torch.autograd.Function")
        leaves = list(filter(_differentiable, inputs))
        results, gradients = zip(*tracked, strict=True)
        found = torch.autograd.grad(results, leaves, gradients, materialize_grads=True)
        return [each.detach() for each in (*outputs, *found)]

    return forward_and_backward
