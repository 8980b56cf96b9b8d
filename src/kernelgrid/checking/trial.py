"""A trial: one set of input values, and what a kernel must make of them."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from kernelgrid.backend.tensors import (
    Inputs,
    chunks,
    fingerprint,
    flat,
    floats_in,
    layout_of,
    same_bits,
    tensors_in,
)
from kernelgrid.checking.reference.indices import settle_ties
from kernelgrid.checking.reference.runs import Reference, Truth
from kernelgrid.checking.reference.tf32 import TF32_EPSILON
from kernelgrid.checking.tolerance import Precision, Target, assumed_sensitivity, make_target, saturated
from kernelgrid.checking.verdicts import Limits, Row
from kernelgrid.contract.failures import FileError, Unsuitable, describe, own_memory
from kernelgrid.contract.operation import Operation

# A sensitivity of this many times the mean is a step in the reference.
_STEP = 32
# No rounding explains an error of this share of the truth's norm.
_ANOTHER_FUNCTION = 1 / 8
# Times eager's error; and the share of an idle result's error, under which that is far nearer to the truth.
_AS_ACCURATE, _FAR_NEARER = 4, 1 / 64
_FLOAT64_EPSILON = torch.finfo(torch.float64).eps


@dataclass
class Expected:
    """One output that is compared."""

    name: str
    position: int  # among the reference's outputs
    layout: torch.Tensor  # a meta tensor like eager's result
    eager_bits: str
    targets: list[Target]  # a result is right if it meets one
    judged: dict[tuple[str, int], Row] = field(default_factory=dict)  # by a result's bits and poison
    # By a result's bits, a slope that would be a bias if that one result were evidence enough.
    suspected: dict[str, float] = field(default_factory=dict)


@dataclass
class Trial:
    """Inputs, with the truth and the tolerance of each output. Many kernels may share one."""

    reference: Reference
    precision: Precision
    truth: Truth | None = None  # none if the reference does not run in float64
    sensitivities: list[torch.Tensor] = field(default_factory=list)  # of the truth, at full precision
    expected: list[Expected] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    formed: int = 0  # how many tensors a result has in its canonical form
    tf32: dict[str, str] = field(default_factory=dict)  # the operators that may use it, with their families
    _by_amplitude: dict[float, list[torch.Tensor]] = field(default_factory=dict)

    @property
    def inputs(self) -> Inputs:
        """Never handed to a kernel: it gets guarded copies."""
        return self.reference.inputs

    @property
    def returned(self) -> int:
        """How many tensors the reference returns."""
        return len(self.reference.layouts)

    @property
    def results(self) -> list[torch.Tensor]:
        """Meta tensors like the reference's results, or like the inputs that it updates if it has none."""
        return self.reference.layouts or [each.layout for each in self.expected]

    @property
    def _targets(self) -> list[Target]:
        return [target for each in self.expected for target in each.targets]

    @property
    def only_nan(self) -> list[Target]:
        """The targets of the outputs that are all NaN in eager."""
        return [
            each for each in self._targets if each.eager is not None and each.eager.double().isnan().all()
        ]

    @property
    def nbytes(self) -> int:
        held = [self.inputs, [(each.truth, each.bound) for each in self._targets]]
        return sum(each.nbytes for each in tensors_in(held))

    def forget(self) -> None:
        """Frees the true values, which one run gives back. The bounds took many runs, and stay."""
        for expected in self.expected:
            if self.truth and not (target := expected.targets[0]).is_eager:
                self.truth.values[expected.position] = target.truth = target.truth.new_empty(0)

    def recall(self) -> None:
        """Undoes `forget`."""
        lacking = [each for each in self.expected if len(each.targets[0].truth) < len(each.targets[0].bound)]
        if lacking and self.truth:
            with own_memory("the truth"):
                values = self.reference.truth().values
                for expected in lacking:
                    target = expected.targets[0]
                    target.truth = values[expected.position].to(target.truth.dtype)
                    self.truth.values[expected.position] = target.truth

    def move(self) -> None:
        """Copies the large tensors to new memory."""
        for expected in self.expected:
            target = expected.targets[0]
            target.truth, target.bound = target.truth.clone(), target.bound.clone()
            if self.truth and not target.is_eager:
                self.truth.values[expected.position] = target.truth

    def working_level(self, expected: Expected, target: Target) -> tuple[Precision, Target]:
        """The working precision of one output, and its target at that level.

        Where TF32 may reach the output, eager's error counts as what it would be with TF32.
        """
        if not self.tf32:
            return self.precision, target
        precision = replace(self.precision, working=TF32_EPSILON)
        if target.is_eager or not target.dtype.is_floating_point or not self._in_tf32:
            return precision, target
        values = self._in_tf32[expected.position]
        if len(values) != len(target.truth) or _is_same(values, target.truth, target.ignored):
            return self.precision, target
        errors = max(target.errors(values, count=False), target.eager_errors, key=lambda each: each.squared)
        return precision, replace(target, eager_errors=errors)

    @cached_property
    def _in_tf32(self) -> list[torch.Tensor]:
        if not self.truth or not self.truth.run.widening.intercepted:
            return []
        return self.reference.in_tf32(self.truth, self.tf32)

    def sensitivities_at(self, amplitude: float) -> list[torch.Tensor]:
        """Of the truth's values. Worked out only once a result needs them, so that others cost no more."""
        assert self.truth
        if amplitude not in self._by_amplitude:
            # Mirror images make sure of steps. They cost too much where the reference is slow.
            is_quick = self.truth.run.work < 1 << 32 or self.reference.tracks
            signs = (1, -1) if is_quick and amplitude >= self.precision.amplitude(working=True) else (1,)
            self._by_amplitude[amplitude] = self.reference.sensitivities(self.truth, amplitude, signs)
        return self._by_amplitude[amplitude]

    @cached_property
    def underflow(self) -> list[torch.Tensor]:
        """How far each of the truth's values moves if intermediate values underflow."""
        assert self.truth
        return self.reference.underflow(self.truth, self.precision.underflow)

    def settled(
        self, values: torch.Tensor, target: Target, amplitude: float | None = None
    ) -> tuple[torch.Tensor, int]:
        """Indices with their ties taken as the truth takes them, and the number of repeats.

        Values tie if perturbations of `amplitude` could swap them; by default, those of full precision.
        """
        if not target.selection or not self.truth or not len(values):
            return values, 0
        at = len(self.truth.selections)
        slack = (self.sensitivities_at(amplitude) if amplitude else self.sensitivities)[at]
        return settle_ties(values, target.truth.long(), target.selection, self.truth.values[at], slack)


def prepare_trial(
    operation: Operation, inputs: Inputs, planted_nonfinite: bool = False, made_up: bool = False
) -> Trial:
    """Runs the reference in all the ways that the tolerance needs. A probe may have `planted_nonfinite`.

    Values that are `made_up`, such as tiny ones for a softmax, may give a constant truth without a note.
    """
    with own_memory("the truth"):
        reference = Reference(operation, inputs)
        eagers = reference.eager()
        precision = Precision.of(tensors_in(inputs), eagers)
        trial = Trial(reference, precision)
        trial.formed = len(eagers) - len(tensors_in([inputs[index] for index in reference.writable]))
        trial.notes += operation.notes()
        _find_truth(trial, eagers)
        has_gaps = trial.truth and trial.truth.run.leaves_gaps
        gaps: Any = reference.unwritten() if has_gaps else [None] * len(eagers)
        if planted_nonfinite:
            pairs = zip(gaps, reference.leaks(eagers), strict=True)
            gaps = [leak if gap is None else gap | leak for gap, leak in pairs]
        for position, name in _names(reference, eagers).items():
            ignored = gaps[position] if gaps[position] is not None and gaps[position].any() else None
            trial.expected.append(_expect(trial, name, position, eagers[position], ignored))
        for target in trial._targets:
            target.has_infinite_inputs = planted_nonfinite
        if not trial.expected:
            raise FileError("the reference returns no tensor and changes no input")
        if precision.working < TF32_EPSILON:
            trial.tf32 = reference.tf32_operators(trial.truth)
        if families := " and ".join(sorted(set(trial.tf32.values()))):
            trial.notes.append(
                f"torch's settings let the reference use TF32 in {families}, so the kernel may too"
            )
        if not made_up and _is_constant(trial):
            trial.notes.append("the truth is a constant: other values of the inputs give the same result")
        if trial.truth:  # the targets hold what is still needed of these
            trial.sensitivities[: len(eagers)] = [torch.empty(0)] * len(eagers)
        return trial


def _find_truth(trial: Trial, eagers: list[torch.Tensor]) -> None:
    reference, precision = trial.reference, trial.precision
    try:
        truth = reference.truth()
        if [len(each) for each in truth.values[: len(eagers)]] != [len(flat(each)) for each in eagers]:
            raise ValueError("its results have other shapes there")
        sensitivities = reference.sensitivities(truth, precision.amplitude(working=False))
        # Of a run and its mirror image, one crosses any step that is near, such as a rounding to an integer.
        if any(_has_steps(*pair) for pair in zip(truth.values, sensitivities, strict=True)):
            reference.perturb(truth, sensitivities, precision.amplitude(working=False), -1)
    except (Unsuitable, FileError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        trial.notes.append(f"judged against eager, because the reference fails in float64: {describe(error)}")
        return
    trial.truth, trial.sensitivities = truth, sensitivities


def _has_steps(truth: torch.Tensor, sensitivity: torch.Tensor) -> bool:
    if not len(truth) or not (most := sensitivity.max().item()):
        return False
    return not truth.is_floating_point() or most > _STEP * sensitivity.mean().item()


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
    eager, precision, idle = flat(result), trial.precision, _idle_results(trial, result)
    targets, agrees = _true_targets(trial, position, eager, ignored, list(idle.values()))
    if not agrees:
        stand_in = eager.double() if eager.is_floating_point() else eager
        sensitivity = assumed_sensitivity(stand_in, precision.amplitude(working=False))
        target = make_target(stand_in, sensitivity, eager, ignored, precision, terms=1, trust_eager=False)
        targets.insert(0, replace(target, is_eager=True))
        if trial.truth:
            trial.notes.append(f"{name} is judged against eager, because float64 computes something else")
    for target in targets:
        if len(eager) and not target.compared:
            target.empty = f"the reference gives no finite value for {name}, so nothing is compared"
        for what, values in idle.items():
            # Eager stands in here for a truth that differs, so its rounding has lost everything.
            if target.is_eager and trial.truth and _is_same(eager, values, ignored):
                target.empty = f"{what} would pass for {name}, since that is what eager gives"
            if not target.empty and not target.selection and _passes_idly(values, target, trial, position):
                target.empty = f"{what} would pass for {name}, whose truth is within rounding of it"
                target.eager_is_telling = not _is_same(eager, values, ignored)
                # An ill-conditioned reference may be accurate even so, and a kernel can show that it is too.
                error = _AS_ACCURATE * math.sqrt(target.eager_errors.squared)
                if error < _FAR_NEARER * math.sqrt(target.errors(values, count=False).squared):
                    target.telling_error = error
    return Expected(name, position, layout_of(result), fingerprint([eager]), targets)


def _true_targets(
    trial: Trial, position: int, eager: torch.Tensor, ignored: torch.Tensor | None, idle: list[torch.Tensor]
) -> tuple[list[Target], bool]:
    """The float64 run's target, if it is of use; and whether eager computes the same function."""
    if not (truth := trial.truth):
        return [], False
    true, sensitivity, precision = truth.values[position], trial.sensitivities[position], trial.precision

    def target(sensitivity: torch.Tensor, trust_eager: bool, is_exact: bool = False) -> Target:
        terms = truth.run.longest_sum
        return make_target(true, sensitivity, eager, ignored, precision, terms, trust_eager, is_exact)

    def is_idle() -> bool:
        return any(_is_same(true, each, ignored) and not _is_same(eager, each, ignored) for each in idle)

    if selection := truth.selections[position]:  # a sensitivity between indices means nothing
        return [replace(target(torch.zeros_like(sensitivity), False), selection=selection)], True
    # A cast rounds even a selected value, and then eager differs from the truth.
    is_exact = truth.run.selected[position] and eager.is_floating_point() and _is_same(eager, true, None, 0)
    usual = target(sensitivity, True, is_exact)
    # A rounding that is left out of the truth may be the whole operation.
    coarse = any(torch.finfo(each).eps > precision.working for each in truth.run.casts - {eager.dtype})
    if not _differ(usual, eager, sensitivity) and not (coarse and is_idle()):
        truth.values[position] = usual.truth  # which may be of a narrower type
        return [usual], True
    # Eager may be the one that is far off, so a kernel that meets the truth is right too.
    return [] if is_idle() or math.isinf(usual.squared_norm) else [target(sensitivity, False)], False


def _differ(target: Target, eager: torch.Tensor, sensitivity: torch.Tensor) -> bool:
    """Whether eager and the float64 run compute different things, as with a seeded generator or `finfo`."""
    truth, ignored = target.truth, target.ignored
    if target.eager_errors.squared < _ANOTHER_FUNCTION**2 * target.squared_norm < math.inf:
        return False
    sums = truth.new_zeros(3, dtype=torch.float64)
    for part in chunks(len(truth)):
        true, got = saturated(truth[part].double(), eager.dtype), eager[part].double()
        beyond = torch.zeros_like(true, dtype=torch.bool)
        if eager.is_floating_point():
            beyond = got.isfinite() & true.isfinite() & (true.abs() > 1e3 * torch.finfo(eager.dtype).max)
            true = true.to(eager.dtype).double()
        gap = (got - true).abs_().sub_(sensitivity[part]).clamp_(min=0).nan_to_num_(0, 0)
        if ignored is not None:
            gap.masked_fill_(ignored[part], 0)
        true = true.nan_to_num(0, 0, 0)
        sums += torch.stack([gap.dot(gap), true.dot(true), beyond.sum()])
    squared_gap, squared_norm, beyond_range = sums.tolist()
    return bool(beyond_range) or math.sqrt(squared_gap) > _ANOTHER_FUNCTION * math.sqrt(squared_norm)


def _idle_results(trial: Trial, like: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a kernel that does nothing gives, flat."""
    names = trial.reference.operation.input_names(trial.inputs)
    zeros = {"a result of zeros": flat(like).new_zeros(()).expand(len(flat(like)))}
    return zeros | {
        f"the unchanged input {name}": flat(each)
        for name, given in zip(names, trial.inputs, strict=True)
        for each in tensors_in(given)
        if (each.shape, each.dtype, each.device) == (like.shape, like.dtype, like.device)
    }


def _passes_idly(values: torch.Tensor, target: Target, trial: Trial, position: int) -> bool:
    """Whether `values` would pass, although they are not the truth."""
    worst = _worst_error(values, target)
    if not 0 < worst <= Limits.element or target.norm_error(target.errors(values)) > Limits.norm:
        return False
    # A gradient that is zero on paper comes out as 1e-17, which is tiny beside its bound. But so is any truth
    # beside the bound of an ill-conditioned reference.
    tiny = min(2**12 * _FLOAT64_EPSILON / trial.precision.amplitude(working=False), 1)
    return worst > tiny or not _is_float64_noise(values, target, trial, position)


def _is_float64_noise(values: torch.Tensor, target: Target, trial: Trial, position: int) -> bool:
    """Whether `values` differ from the truth only by float64's own rounding."""
    gap = target.errors(values, count=False).max_abs
    if gap <= 2**12 * _FLOAT64_EPSILON * target.largest or not trial.truth or target.is_eager:
        return True
    return gap <= 2**8 * trial.sensitivities_at(2 * _FLOAT64_EPSILON)[position].max().item()


def _is_constant(trial: Trial) -> bool:
    """Whether eager's results for other values of the inputs would pass as the results for these."""
    inputs, targets = tensors_in(trial.inputs), [each.targets[0] for each in trial.expected]
    # Integers cannot be changed safely, and the results may depend on them.
    if not all(each.is_floating_point() for each in inputs) or not any(each.numel() > 1 for each in inputs):
        return False
    # Results that are not finite hide what they depend on.
    if any(each.empty or not each.compared or each.eager is not None for each in targets):
        return False
    with suppress(Exception):  # the reference may refuse values that we make up
        for shift in (1, 2, 3):
            outputs = trial.reference.on_other_values(shift)
            for expected, target in zip(trial.expected, targets, strict=True):
                values = outputs[expected.position]
                if len(values) != len(target.truth) or _worst_error(values, target) > Limits.element:
                    return False
        return True
    return False


def _worst_error(values: torch.Tensor, target: Target) -> float:
    """The largest error in bounds, or the first that is found to be over the limit."""
    worst = 0.0
    for part in _parts(len(values)):
        error, mismatched = target.distance(values, part)
        if mismatched is not None and mismatched.any():
            return math.inf
        if (worst := max(worst, error.abs_().div_(target.bound[part]).max().item())) > Limits.element:
            break
    return worst


def _is_same(
    values: torch.Tensor, other: torch.Tensor, ignored: torch.Tensor | None, share: float = 1e-12
) -> bool:
    for part in _parts(len(values)):
        equal = torch.isclose(values[part].double(), other[part].double(), share, 1e-200, equal_nan=True)
        if not (equal if ignored is None else equal | ignored[part]).all():
            return False
    return True


def _parts(count: int) -> list[slice]:
    """The chunks of a flat tensor, after a short part that mostly settles the matter."""
    return [slice(0, 4096), *chunks(count)] if count else []
