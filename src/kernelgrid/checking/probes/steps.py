"""What most probes do: finding the truth for inputs of our choice, and checking a call against it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from kernelgrid.backend.nested import instances_in
from kernelgrid.backend.tensors import Inputs, layout_of, map_tensors, tensors_in
from kernelgrid.checking.driver import Progress, Refusal
from kernelgrid.checking.guarded_runner import FIRST_FILL, GuardedRunner, compared
from kernelgrid.checking.memory import addresses_of, holds_addresses
from kernelgrid.checking.reference.float64 import TruthRun, Widening
from kernelgrid.checking.trial import Trial, prepare_trial
from kernelgrid.checking.verdicts import assess
from kernelgrid.contract.failures import FileError, KernelFault, Unsuitable, describe, unsuitable_for
from kernelgrid.contract.operation import Operation
from kernelgrid.store.enums import CallKind

_MOST_ELEMENTS = 1 << 29


def suitable_trial(operation: Operation, inputs: Inputs, planted_nonfinite: bool = False) -> Trial:
    """Raises Unsuitable if the reference makes no sense of the inputs."""
    with unsuitable_for("the reference"):
        trial = prepare_trial(operation, inputs, planted_nonfinite, made_up=True)
    only_nan = trial.only_nan
    if any(each.compared for each in only_nan):
        raise Unsuitable("the reference overflows, and gives only NaN")
    if only_nan and not planted_nonfinite:
        raise Unsuitable("the reference gives only NaN")
    return trial


def require_modest_truth(operation: Operation, inputs: Inputs) -> None:
    """Raises Unsuitable at once where the truth would take minutes, as it does for a long attention."""
    run = TruthRun(Widening())
    with suppress(Exception):  # a reference that looks at values cannot run without them
        run.evaluate(lambda wide: tensors_in(operation.reference(*wide)), map_tensors(layout_of, inputs))
    if run.largest > _MOST_ELEMENTS:
        raise Unsuitable(f"the reference would make a tensor of {run.largest:.2g} elements")


def require_no_addresses(inputs: Inputs) -> None:
    """For a probe that replaces tensors, which would leave such addresses pointing at the old ones."""
    storages = list(map(addresses_of, tensors_in(inputs)))
    if any(holds_addresses(each, storages) for each in instances_in(inputs, (torch.Tensor, int))):
        raise Unsuitable("one input holds the address of another")


def check_plain_call(
    runner: GuardedRunner, trial: Trial, progress: Progress, label: str = "", config: list[str] | None = None
) -> bool:
    """Whether no check has failed so far. Unlike a first check, it leaves the autotuners as they are.

    `label` follows each output's name in a reason. `config` describes the autotuners' choices after the call.
    """
    try:
        outputs = runner.call(trial, FIRST_FILL)
    except KernelFault as fault:
        chosen = f" (with the autotune config {'; '.join(config)})" if config else ""
        fault.args = (f"{fault}{label}{chosen}",)
        raise
    checks = compared(outputs, trial, CallKind.CONFIG if config else CallKind.FIRST, "; ".join(config or ()))
    progress.add_checks([each | {"output": each["output"] + label} for each in checks])
    return assess(progress.row).status != "wrong"


@contextmanager
def raising_is_refusing(operation: Operation) -> Iterator[None]:
    """Around a use of the kernel that it need not support. Any exception becomes a Refusal."""
    try:
        yield
    except (KernelFault, FileError, Unsuitable):
        raise
    except Exception as error:
        torch.get_device_module(operation.device).synchronize()  # raises after an invalid memory access
        raise Refusal(f"the kernel raised {describe(error)}") from error
