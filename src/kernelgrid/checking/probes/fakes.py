"""The registered fakes of a kernel's custom operators, whose shapes and strides torch.compile trusts."""

from contextlib import suppress
from typing import Any

import torch

from kernelgrid.backend.tensors import Inputs, copy_of
from kernelgrid.checking.driver import Progress, Refusal
from kernelgrid.checking.probes.layouts import edge_inputs
from kernelgrid.checking.probes.steps import raising_is_refusing, require_no_addresses
from kernelgrid.compat.private import require
from kernelgrid.compat.torch_dispatch import OperatorMode
from kernelgrid.contract.failures import KernelFault, Unsuitable, describe
from kernelgrid.contract.operation import Operation
from kernelgrid.store.enums import Stage

_TORCHS_OWN = ("aten", "prim", "prims", "profiler", "higher_order", "inductor")


def check_fakes(operation: Operation, inputs: Inputs, tuning: dict[str, Any], progress: Progress) -> None:
    """On transposed inputs too, whose strides `empty_like` would keep where the operator may not."""
    progress.enter(Stage.FIRST_CHECK)
    progress.note(*_opcheck(operation, inputs, tuning))
    with suppress(Refusal, Unsuitable), raising_is_refusing(operation):
        require_no_addresses(inputs)
        for _, transposed in edge_inputs("transposed", operation, inputs):
            _opcheck(operation, transposed, tuning, " for transposed inputs")
    progress.add_checks([])


def _opcheck(operation: Operation, inputs: Inputs, tuning: dict[str, Any], label: str = "") -> list[str]:
    """Checks each custom operator on the arguments of its first call. Returns why any is unchecked."""
    kernel = operation.bind(copy_of(inputs), tuning)
    with _CustomCalls() as custom:
        kernel()
    if not custom.first_calls:
        raise Unsuitable("the kernel calls no custom operator")
    mismatch, unchecked = require("torch._subclasses.fake_tensor", "MetadataMismatchError"), []
    for operator, (args, kwargs) in custom.first_calls.items():
        outcomes: dict[str, Any] = torch.library.opcheck(
            operator, args, kwargs, test_utils="test_faketensor", raise_exception=False
        )
        for error in (each for each in outcomes.values() if isinstance(each, Exception)):
            if isinstance(error, mismatch | AssertionError):
                raise KernelFault(f"the registered fake of {operator} is wrong{label}: {error}")
            # torch.compile raises too, as where there is no fake, so nothing goes wrong in silence.
            unchecked.append(f"the fake of {operator} does not run: {describe(error)}")
    if len(unchecked) == len(custom.first_calls):
        raise Unsuitable(unchecked[0])
    return unchecked


class _CustomCalls(OperatorMode):
    """Keeps a copy of the arguments with which each custom operator is first called."""

    def __init__(self) -> None:
        super().__init__()
        self.first_calls: dict[Any, tuple[Any, dict[str, Any]]] = {}

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace not in _TORCHS_OWN and operator not in self.first_calls:
            self.first_calls[operator] = copy_of((args, kwargs))
        return operator(*args, **kwargs)
