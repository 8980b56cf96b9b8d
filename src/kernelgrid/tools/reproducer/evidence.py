"""The tensors of a cell's failing call, taken from the check itself: for a file, or for the debugger."""

import builtins
import pdb
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from kernelgrid.atomic import replacing
from kernelgrid.checking.verdicts import Row, judge
from kernelgrid.contract.operator import Operator
from kernelgrid.runner.messages import Report
from kernelgrid.runner.processes import step_for
from kernelgrid.runner.session import Session
from kernelgrid.schema import FAILING
from kernelgrid.spec import Cell, Plan
from kernelgrid.tensors import Inputs, copy_of, extent, map_tensors, tensors_in


@dataclass(frozen=True)
class Inquiry:
    plan: Plan
    earlier: list[Cell]
    cell: Cell
    save: Path | None = None
    debug: bool = False
    ends_process: bool = False  # by a crash or a hang, so the debugger must stop before the call


@dataclass
class _Witness:
    """Keeps the first call of each check, until a check has failed."""

    inquiry: Inquiry
    report: Report
    row: Row
    tensors: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None
    is_due: bool = False

    def hear(self, stage: str = "", **fields: Any) -> None:
        self.row |= fields
        if stage:
            self.is_due = "check" in stage and self.status() not in FAILING

    def status(self) -> str:
        return judge(self.row, self.inquiry.plan.tolerances)[0]

    def call(self, operator: Operator, kernel: Callable[..., Any], *inputs: Any) -> Any:
        try:
            return self._recorded(operator, kernel, inputs) if self.is_due else kernel(*inputs)
        except Exception as error:
            self.error = error
            raise

    def _recorded(self, operator: Operator, kernel: Callable[..., Any], inputs: Inputs) -> Any:
        def results(returned: Any, arguments: Inputs) -> list[torch.Tensor]:
            return _on_host(tensors_in(returned) + operator.writable(arguments))

        self.is_due, copies = False, copy_of(inputs)
        named = dict(zip(operator.input_names(inputs), _on_host(inputs), strict=True))
        self._keep(inputs=named, expected=results(operator.reference(*copies), copies))
        if self.inquiry.ends_process:
            _announce(self.tensors, "The process ended in this call, so the debugger stops before it.")
            return pdb.runcall(kernel, *inputs)
        returned = kernel(*inputs)
        self._keep(**self.tensors, got=results(returned, inputs))
        return returned

    def _keep(self, **tensors: Any) -> None:
        """Before the call too, which may end the process."""
        self.tensors = tensors
        if self.inquiry.save:
            try:
                with replacing(self.inquiry.save) as scratch:
                    torch.save(tensors, scratch)
                self.report(saved=list(tensors), unsaved="")
            except Exception as error:  # not the kernel's, so it must not reach the check
                self.report(unsaved=str(error))


def gather(session: Session, inquiry: Inquiry, report: Report) -> None:
    for cell in inquiry.earlier:
        step_for(cell)(session, cell, lambda **_: None)
    row = inquiry.cell.columns() | {"outcome": "measured", "reason": "", "checks": []}
    witness, bind = _Witness(inquiry, report, row), Operator.kernel

    def watched(operator: Operator, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
        return partial(witness.call, operator, bind(operator, *arguments, **keywords))

    with patch.object(Operator, "kernel", watched):
        step_for(inquiry.cell)(session, inquiry.cell, witness.hear)
    if inquiry.debug and not inquiry.ends_process:
        _announce(
            witness.tensors, "The cell has failed." if witness.status() in FAILING else "It passed now."
        )
        _stop_at(witness.error, **witness.tensors)


def _stop_at(error: BaseException | None, inputs: Any = None, got: Any = None, expected: Any = None) -> None:
    while error and error.__cause__ and error.__cause__.__traceback__:  # Triton wraps the kernel's own
        error = error.__cause__
    try:
        raise error or AssertionError("compare `got` with `expected`")
    except BaseException as failure:
        pdb.post_mortem(failure.__traceback__)


def _announce(tensors: dict[str, Any], sentence: str) -> None:
    """As built-ins they are seen from every frame, also the kernel's, whose file has its own `inputs`."""
    vars(builtins).update(tensors, tensors=tensors)
    print(
        sentence, f"`tensors` holds {', '.join(tensors) or 'nothing, because the kernel was never called'}."
    )


def _on_host(tree: Any) -> Any:
    """Without the guard bands that share their memory, and safe from a broken GPU context."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        memory = tensor.detach().as_strided((extent(tensor),), (1,))
        return memory.to("cpu", copy=True).as_strided(tensor.shape, tensor.stride())

    return map_tensors(copied, tree)
