"""Whether the functions that a kernel is timed against are right themselves."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from kernelgrid.checking.guarded_call import compared, outputs_of
from kernelgrid.checking.trial import Trial
from kernelgrid.checking.verdicts import assess
from kernelgrid.failures import KernelFault
from kernelgrid.tensors import copy_of, with_own_generators


def disagreements(trial: Trial, wanted: Collection[str], lost: Collection[str]) -> list[str]:
    """A note on the `baseline` and on each peer that is wrong. Those `lost` in timing have theirs."""
    operation, functions, notes = trial.reference.operation, dict[Any, Any](), []
    if (baseline := operation.declared("baseline")) and "eager" in wanted and "eager" not in lost:
        functions["the baseline"] = baseline
    peers = operation.declared("peers") if "peers" in wanted else None
    if not functions and not peers:
        return []
    inputs = copy_of(trial.inputs)
    with suppress(Exception):
        functions |= peers(*inputs[: len(inputs) - operation.backward]) if peers else {}
    for name, function in functions.items():
        if name in lost:
            continue
        try:
            for own, original in zip(*map(operation.writable, (inputs, trial.inputs)), strict=True):
                own.copy_(original)
            outputs = outputs_of(operation.as_called(function)(*with_own_generators(inputs)), inputs, trial)
            if (verdict := assess({"checks": compared(outputs, trial, "first")})).status == "wrong":
                notes.append(f"{name} disagrees with the reference: {verdict.reason.partition(';')[0]}")
        except KernelFault:
            notes.append(f"{name} is unchecked, because its result has another form")
        except Exception:
            continue
    return notes
