"""Working out a trial from the reference."""

import math
from dataclasses import replace
from typing import Any

import torch

from kernelgrid.checking.allowance import Precision
from kernelgrid.checking.emptiness import differ, idle_results, is_same, passes_idly
from kernelgrid.checking.reference import Reference
from kernelgrid.checking.trial import Expected, Trial, assumed_spread
from kernelgrid.checking.yardstick import Target, make_target
from kernelgrid.contract.operation import Operation
from kernelgrid.failures import FileError, Unsuitable, describe, own_memory
from kernelgrid.tensors import Inputs, fingerprint, flat, floats_in, layout_of, same_bits, tensors_in

# A spread of this many times the mean is a step in the reference.
_STEP = 32


def prepare_trial(operation: Operation, inputs: Inputs, planted_nonfinite: bool = False) -> Trial:
    with own_memory("the truth"):
        reference = Reference(operation, inputs)
        eagers = reference.eager()
        precision = Precision.of(tensors_in(inputs), eagers)
        trial = Trial(reference, precision)
        trial.formed = len(eagers) - len(tensors_in([inputs[index] for index in reference.writable]))
        trial.notes += operation.notes(inputs)
        _find_truth(trial, eagers)
        has_gaps = trial.truth and trial.truth.survey.leaves_gaps
        gaps: Any = reference.unwritten() if has_gaps else [None] * len(eagers)
        if planted_nonfinite:
            pairs = zip(gaps, reference.leaks(eagers), strict=True)
            gaps = [leak if gap is None else gap | leak for gap, leak in pairs]
        for position, name in _names(reference, eagers).items():
            ignored = gaps[position] if gaps[position] is not None and gaps[position].any() else None
            trial.expected.append(_expect(trial, name, position, eagers[position], ignored))
        if not trial.expected:
            raise FileError("the reference returns no tensor and changes no input")
        if trial.truth:  # the targets hold what is still needed of these
            trial.spreads[: len(eagers)] = [torch.empty(0)] * len(eagers)
        return trial


def _find_truth(trial: Trial, eagers: list[torch.Tensor]) -> None:
    reference, precision = trial.reference, trial.precision
    try:
        truth = reference.truth()
        if [len(each) for each in truth.values[: len(eagers)]] != [len(flat(each)) for each in eagers]:
            raise ValueError("its results have other shapes there")
        spreads = reference.spreads(truth, precision.amplitude(working=False))
        # Of a run and its mirror image, one crosses any step that is near, such as a rounding to an integer.
        if any(_has_steps(*pair) for pair in zip(truth.values, spreads, strict=True)):
            reference.jiggle(truth, spreads, precision.amplitude(working=False), -1)
    except (Unsuitable, FileError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        trial.notes.append(f"judged against eager, because the reference fails in float64: {describe(error)}")
        return
    trial.truth, trial.spreads = truth, spreads


def _has_steps(truth: torch.Tensor, spread: torch.Tensor) -> bool:
    if not len(truth) or not (most := spread.max().item()):
        return False
    return not truth.is_floating_point() or most > _STEP * spread.mean().item()


def _names(reference: Reference, eagers: list[torch.Tensor]) -> dict[int, str]:
    """By position, the outputs that are compared: a writable input only if the reference changes it."""
    inputs, operation = reference.inputs, reference.operation
    names = operation.input_names(inputs)
    gradients = [
        f"the gradient of {names[index]}" + f"'s tensor {at}" * (not isinstance(inputs[index], torch.Tensor))
        for index in operation.differentiated(inputs)
        for at in range(len(floats_in(inputs[index])))
    ]
    writable = [
        (f"input {names[index]}", each) for index in reference.writable for each in tensors_in(inputs[index])
    ]
    results = len(eagers) - len(writable) - len(gradients)
    labels = (["the output"] if results == 1 else [f"output {index}" for index in range(results)]) + gradients
    after = enumerate(writable, len(labels))
    return dict(enumerate(labels)) | {
        at: name for at, (name, before) in after if not same_bits(before, eagers[at])
    }


def _expect(
    trial: Trial, name: str, position: int, result: torch.Tensor, ignored: torch.Tensor | None
) -> Expected:
    eager, precision, idle = flat(result), trial.precision, idle_results(trial, result)
    targets, agrees = _true_targets(trial, position, eager, ignored, list(idle.values()))
    if not agrees:
        stand_in = eager.double() if eager.is_floating_point() else eager
        spread = assumed_spread(stand_in, precision.amplitude(working=False))
        target = make_target(stand_in, spread, eager, ignored, precision, terms=1, trust_eager=False)
        targets.insert(0, replace(target, is_eager=True))
        if trial.truth:
            trial.notes.append(f"{name} is judged against eager, because float64 computes something else")
    expected = Expected(name, position, layout_of(result), fingerprint([eager]), targets)
    if len(eager) and not targets[0].compared:
        expected.empty = f"the reference gives no finite value for {name}, so nothing is compared"
    for what, values in idle.items():
        if not expected.empty and not targets[0].selection and passes_idly(values, targets[0], precision):
            expected.empty = f"{what} would pass for {name}, whose truth is within rounding of it"
            expected.eager_is_telling = not is_same(eager, values, ignored)
    return expected


def _true_targets(
    trial: Trial, position: int, eager: torch.Tensor, ignored: torch.Tensor | None, idle: list[torch.Tensor]
) -> tuple[list[Target], bool]:
    """The float64 run's target, if it is of use; and whether eager computes the same function."""
    if not (truth := trial.truth):
        return [], False
    true, spread, precision = truth.values[position], trial.spreads[position], trial.precision

    def target(spread: torch.Tensor, trust_eager: bool) -> Target:
        return make_target(true, spread, eager, ignored, precision, truth.survey.longest_sum, trust_eager)

    def is_idle() -> bool:
        return any(is_same(true, each, ignored) and not is_same(eager, each, ignored) for each in idle)

    if selection := truth.selections[position]:  # a spread between indices means nothing
        return [replace(target(torch.zeros_like(spread), False), selection=selection)], True
    usual = target(spread, True)
    # A rounding that is left out of the truth may be the whole operation.
    coarse = any(torch.finfo(each).eps > precision.working for each in truth.survey.casts - {eager.dtype})
    if not differ(usual, eager, spread) and not (coarse and is_idle()):
        truth.values[position] = usual.truth  # which may be shorter
        return [usual], True
    # Eager may be the one that is far off, so a kernel that meets the truth is right too.
    return [] if is_idle() or math.isinf(usual.squared_norm) else [target(spread, False)], False
