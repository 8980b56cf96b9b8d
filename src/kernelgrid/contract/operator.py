"""The operation that a kernel file defines, for one case."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelgrid.contract.kernel_file import Case, KernelFile
from kernelgrid.contract.operation import Operation
from kernelgrid.failures import FileError
from kernelgrid.tensors import Inputs
from kernelgrid.wording import STUDY, Wording


@dataclass(frozen=True)
class Operator(Operation):
    file: KernelFile
    case: Case
    wording: Wording = STUDY

    def declared(self, name: str, default: Any = None) -> Any:
        found = self.file.kernel if name == "kernel" else self.file.optional(name, default)
        return partial(found, self.case) if found and name == "kernel_arguments" else found

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.case.device

    @property
    def backward(self) -> bool:  # type: ignore[override]
        return self.case.backward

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

    def draw_inputs(self, seed: int) -> Inputs:
        torch.manual_seed(seed)
        drawn = self.file.module.inputs(self.case)
        if drawn is None:
            raise FileError("inputs() returned nothing; return the kernel's arguments as a tuple")
        return tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)
