"""The test at working precision: a result against how far rounding moves the reference."""

import math
from dataclasses import dataclass

import torch

from kernelgrid.checking.allowance import at_working_precision, row_levels
from kernelgrid.checking.trial import Expected, Trial
from kernelgrid.checking.verdicts import Limits
from kernelgrid.checking.yardstick import Target
from kernelgrid.tensors import chunks

# Where the reference is ill-conditioned, as in a rotary angle, its spread would excuse anything. So no
# element may be off by more than this many epsilons of the largest value, and the norm's limit lies between
# these multiples of eager's error.
_MOST_OF_LARGEST, LEAST_NORM, _MOST_NORM = 8, 3, 5
# The norm of the spread over that of the error of a kernel which rounds at every step, with a margin.
_SPREAD_PER_ERROR = 6.5
# Over fewer elements, the largest value and the norm are matters of chance.
_FEW = 32
# Rounding errors are bell-shaped. Their fourth moment is 3 to 6 times the square of their second.
_MOST_KURTOSIS = 7.5
# A spread is a step's if it grows this many times faster than the amplitude. This share may have crossed one.
_STEP, _MOST_CROSSED = 4, 1 / 16


@dataclass(frozen=True)
class Findings:
    worst: float  # of the elements, in their limits
    worst_at: int
    norm: float  # in its limit
    wrong: torch.Tensor
    admits_zeros: bool
    is_bell_shaped: bool

    @property
    def holds(self) -> bool:
        return max(self.worst, self.norm) <= 1


def against_envelope(
    values: torch.Tensor, shape: tuple[int, ...], target: Target, spread: torch.Tensor, epsilon: float
) -> Findings:
    most, most_norm = _caps(target, epsilon)
    width, rounding = shape[-1] if shape else 1, target.rounding_norm(epsilon)
    levels = row_levels(spread, width, shape[-2] if len(shape) > 1 else 1)
    usual = rounding / math.sqrt(target.compared) if target.compared else 0.0

    wrong = torch.empty_like(values, dtype=torch.bool)
    sums, peaks, worst_at = values.new_zeros(6, dtype=torch.float64), [0.0] * 4, 0
    for part in chunks(len(values), width):
        error, mismatched = target.distance(values, part)
        truth, moved = target.truth_at(part), spread[part].double() * (not target.selection)
        allowed = moved
        if values.is_floating_point():
            rows = levels[part.start // width : part.stop // width]
            allowed = at_working_precision(truth, moved, rows, epsilon).clamp_(max=most)
        allowed = torch.maximum(allowed, Limits.element * target.allowance[part].double())
        scaled = error.abs_() / allowed
        if mismatched is not None:
            scaled.masked_fill_(mismatched, math.inf)
        wrong[part] = scaled > 1
        moments = [*_moments(error / (allowed + usual)), *_moments(allowed / (allowed + usual))]
        sums += torch.stack([error.dot(error), moved.clamp_(max=most).dot(moved), *moments])
        worst, at, *others = torch.stack(
            [*scaled.max(0), error.max(), allowed.max(), (truth.abs().nan_to_num_(0, 0) / allowed).max()]
        ).tolist()
        worst_at = part.start + int(at) if worst > peaks[0] else worst_at
        peaks = list(map(max, peaks, [worst, *others]))
    squared, squared_spread, second, fourth, live_second, live_fourth = sums.tolist()
    worst, max_abs, most_allowed, idle = peaks

    limit = max(math.sqrt(squared_spread) / _SPREAD_PER_ERROR, LEAST_NORM * rounding)
    limit = math.hypot(min(limit, most_norm), most_allowed / 2)
    # Without its worst element, which has a test of its own.
    norm = math.sqrt(max(squared - max_abs * max_abs, 0)) / limit if values.is_floating_point() else 0.0
    # Elements that nothing can move, as those that a ReLU has zeroed, are no part of the bell.
    live = min(target.compared, max(live_second * live_second / live_fourth if live_fourth else 0, _FEW))
    bell = target.compared >= _FEW and fourth * live <= _MOST_KURTOSIS * second * second
    return Findings(worst, worst_at, norm, wrong, math.isinf(most) and 2**-20 < idle <= 1, bell)


def _moments(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sums of the second and fourth powers. It overwrites `values`."""
    return values.square_().sum(), values.dot(values)


def _caps(target: Target, epsilon: float) -> tuple[float, float]:
    """The most that the spread may excuse, in one element and in the norm."""
    # Where the truth is zero on paper, only the spread can say how large the terms were.
    if target.compared < _FEW or target.largest <= target.allowance.max().item():
        return math.inf, math.inf
    most = max(_MOST_OF_LARGEST * epsilon * target.largest, 4 * target.eager_errors.max_abs)
    return most, _MOST_NORM * target.rounding_norm(epsilon)


def without_steps(
    values: torch.Tensor, trial: Trial, expected: Expected, target: Target
) -> torch.Tensor | None:
    """`values`, with the truth where rounding has tipped them over a step, such as the choice of an expert.

    None unless there are some, and few: a kernel that is often on the other side has another rule.
    """
    if target.is_eager or not values.is_floating_point() or not trial.truth:
        return None
    spread, precision = trial.working_spread(expected, target), trial.precision
    near = trial.fine_spreads[expected.position]
    gain = _STEP * precision.amplitude(working=True) / precision.amplitude(working=False)
    calm, count = values.clone(), 0
    for part in chunks(len(values)):
        error, moved = target.distance(values, part)[0].abs_(), spread[part].double()
        crossed = (moved > gain * near[part]) & (error <= 1.5 * moved)
        crossed &= error > (Limits.element * target.allowance[part]).double().maximum(
            gain / _STEP * near[part]
        )
        calm[part] = torch.where(crossed, target.truth_at(part), values[part].double())
        count += int(crossed.sum())
    return calm if 0 < count <= _MOST_CROSSED * target.compared else None
