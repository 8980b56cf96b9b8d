"""Calls that make a kernel wrong in its next check, if it skips work on inputs that seem to repeat.

Values that we make up might not be valid for the kernel, so it may raise on them or return anything.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from kernelgrid.backend.nested import instances_in
from kernelgrid.backend.tensors import (
    Inputs,
    copy_of,
    extent,
    fingerprint,
    floats_in,
    replaced,
    same_bits,
    tensors_in,
)
from kernelgrid.checking.guarded_runner import LATER_FILL, GuardedRunner, compared
from kernelgrid.checking.trial import Trial, prepare_trial
from kernelgrid.checking.verdicts import Row, assess
from kernelgrid.contract.failures import KernelFault
from kernelgrid.store.enums import CallKind

# Enough to show through rounding, and few enough that a sample of the values misses them.
_MOST_CHANGED = 256
_MOST_INPUTS = 4  # that take a turn
_FEW = 16  # a kernel may well look at all elements of a smaller tensor


def call_with_a_part_changed(runner: GuardedRunner, trial: Trial) -> list[str]:
    """Returns the fingerprint of each output. The call before it must have had wholly other values."""
    return _bits_after(runner, trial, _halve_a_part)


def _bits_after(runner: GuardedRunner, trial: Trial, change: Callable[[Inputs], None]) -> list[str]:
    """The fingerprint of each output for changed values; none if the kernel raises."""
    with suppress(Exception):
        return [fingerprint([each]) for each in runner.call(trial, LATER_FILL, change=change)]
    return []


def check_inputs_in_turn(runner: GuardedRunner, first: Trial, before: list[str], trial: Trial) -> list[Row]:
    """Finds a cache whose key lacks an input. The latest call had the `first` values, and gave `before`.

    Each call changes one more input. If that changes no bit, the kernel may also have no need of the input,
    so it is not judged on those values: it gets the chance to remember such a change, and then the trial's.
    """
    count, checks = min(len(floats_in(runner.operation.arguments(first.inputs))), _MOST_INPUTS), []
    if count < 2:
        return []
    changes = (partial(_halve_a_part, among=slice(index + 1)) for index in range(count))
    bits = [before, *(_bits_after(runner, first, each) for each in changes)]
    for index in (index for index in range(count) if bits[index] and bits[index] == bits[index + 1]):
        _bits_after(runner, trial, _roll)
        _bits_after(runner, trial, partial(_halve_a_part, among=slice(index, index + 1)))
        checks += compared(runner.call(trial, LATER_FILL), trial, CallKind.ONE_INPUT)
    return checks


def check_other_integers(runner: GuardedRunner, first: Trial, trial: Trial) -> list[Row]:
    """Finds a cache whose key lacks the indices or masks: the trial follows a call with the `first` one's.

    They stay together as they were drawn, because other values might send the kernel out of bounds.
    """

    def sizes(inputs: Inputs) -> list[object]:
        return [*(each.shape for each in tensors_in(inputs)), *instances_in(inputs, int)]

    def integers(inputs: Inputs) -> list[torch.Tensor]:
        return [each for each in tensors_in(inputs) if not (each.is_floating_point() or each.is_complex())]

    old, new = integers(first.inputs), integers(trial.inputs)
    if sizes(first.inputs) != sizes(trial.inputs) or same_bits(old, new):
        return []
    mixed = replaced(trial.inputs, dict(zip(map(id, new), old, strict=True)))
    with suppress(Exception):
        runner.call(first, LATER_FILL)
        runner.call(first, LATER_FILL, mixed)
    return compared(runner.call(trial, LATER_FILL), trial, CallKind.ONE_INPUT)


def _halve_a_part(inputs: Inputs, among: slice = slice(None)) -> None:
    """Odd places near the middle, because samples are taken at the ends or at even steps."""
    for tensor in floats_in(inputs)[among]:
        step = min(filter(None, tensor.stride()), default=1)
        if (count := -(-extent(tensor) // step)) >= _FEW:
            middle = tensor.as_strided((count,), (step,))[3 * count // 8 | 1 : 5 * count // 8 : 2]
            part = middle[:_MOST_CHANGED]
            part.copy_(part.double() / 2)


def require_new_results(runner: GuardedRunner, trial: Trial, before: list[str], row: Row) -> None:
    """Stands in for a fresh draw, at new addresses. Raises KernelFault if a change changes no result.

    A kernel that remembers many calls gets past a change of all values, but not past that of a part.
    """
    occupied, runner.buffers = runner.buffers, {}
    for change, what in ((_halve_a_part, "with a part of an input changed"), (_roll, "for other values")):
        is_stale = False
        with suppress(Exception):
            change(changed := copy_of(trial.inputs))
            outputs = runner.call(trial, LATER_FILL, changed)
            if [fingerprint([each]) for each in outputs] == before:
                truth = prepare_trial(runner.operation, changed, made_up=True)
                is_stale = (
                    assess(row | {"checks": compared(outputs, truth, CallKind.FRESH)}).status == "wrong"
                )
        if is_stale:
            raise KernelFault(f"gave the same result {what}, where the reference does not")
    occupied.clear()


def _roll(inputs: Inputs) -> None:
    for tensor in floats_in(inputs):
        if tensor.numel() > 1 and 0 not in tensor.stride():
            tensor.copy_((0.75 * tensor.float()).flatten().roll(1).view(tensor.shape))
