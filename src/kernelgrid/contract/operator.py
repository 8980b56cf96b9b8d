"""The operation that a kernel file defines, for one case."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernelgrid.contract.kernel_file import Case, KernelFile
from kernelgrid.contract.operation import Operation
from kernelgrid.failures import FileError
from kernelgrid.tensors import Inputs, map_tensors
from kernelgrid.wording import STUDY, Wording


class Operator(Operation):
    # Released kernel files count on a list or dict being constant, unless DIFFERENTIATE names it.
    differentiates_containers = False

    def __init__(self, file: KernelFile, case: Case, wording: Wording = STUDY) -> None:
        super().__init__({}, case.device, case.backward, wording)
        self.file, self.case = file, case

    def declared(self, name: str, default: Any = None) -> Any:
        found = self.file.kernel if name == "kernel" else self.file.optional(name, default)
        return partial(found, self.case) if found and name == "kernel_arguments" else found

    @property
    def baseline(self) -> Callable[..., Any]:
        """What one would run in the kernel's place."""
        return self.file.optional("baseline", self.file.module.reference)

    def notes(self, inputs: Inputs) -> list[str]:
        notes, kernel = self.file.optional("kernelbench_notes"), self.file.kernel
        if notes is None and self.backward and isinstance(kernel, torch.nn.Module):
            trained = any(each.requires_grad for each in kernel.parameters())
            notes = ["no parameter's gradient is checked; return the weights from inputs()"] * trained
        return [*super().notes(inputs), *(notes or [])]


def draw(operator: Operator, seed: int) -> Inputs:
    torch.manual_seed(seed)
    if (drawn := operator.file.module.inputs(operator.case)) is None:
        raise FileError("inputs() returned nothing; return the kernel's arguments as a tuple")
    inputs = tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)
    return operator.with_upstream(map_tensors(torch.Tensor.detach, inputs))
