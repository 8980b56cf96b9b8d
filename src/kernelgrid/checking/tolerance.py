"""The tolerance: how far each element of an output may be from the truth, and how far a result is.

A result may differ from the truth by as much as rounding could move it. It is tested at full precision,
with the operands perturbed by 32 epsilons of float32. If that fails, it is tested at working precision, with
2 epsilons of the narrowest input. There an element may be off by 1.5 times its sensitivity plus 2 epsilons.
"""

import math
from dataclasses import dataclass, field

import torch

from kernelgrid.backend.tensors import CHUNK, chunks, minus
from kernelgrid.checking.reference.indices import Selection
from kernelgrid.checking.verdicts import Limits
from kernelgrid.store.schema import ERROR_STEPS

BFLOAT16_EPSILON, FLOAT16_EPSILON = torch.finfo(torch.bfloat16).eps, torch.finfo(torch.float16).eps
_RMS_OF_ROUNDING = 12**-0.5  # in units of the last place

# At full precision each step may be off by this many float32 roundings: fast `exp`, reciprocals, any order.
_ROUNDINGS = 16
# Term by term, a sum's error grows as the root of its length. Longer sums than this are split in any kernel.
_LONGEST_CHAIN = 1 << 14
# Eager's unexplained errors excuse others within this many powers of two of the same magnitude.
_NEIGHBOURHOOD = 6
# An error above this many roundings of the largest value excuses others only if this share has one too.
_GROSS, _COMMON = 2, 1 / 8
_FLOAT64_GAIN = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
_SAMPLE, _ROW_SAMPLE = 1 << 16, 32

# At working precision, a sensitivity is raised towards that of this many rows on each side, by this factor.
_NEAR_ROWS, _MOST_RAISE = 4, 16
# Where the reference is ill-conditioned, as in a rotary angle, its sensitivity would excuse anything. So no
# element may be off by more than this many epsilons of the largest value, and the norm's limit lies between
# these multiples of eager's error.
_MOST_OF_LARGEST, LEAST_NORM, _MOST_NORM = 8, 3, 5
# The norm of the sensitivity over that of the error of a kernel which rounds at every step, with a margin.
_SENSITIVITY_PER_ERROR = 6.5
# Over fewer elements, the largest value and the norm are matters of chance.
_FEW = 32
# Rounding errors are bell-shaped. Their fourth moment is 3 to 6 times the square of their second.
_MOST_KURTOSIS = 7.5


@dataclass(frozen=True)
class Precision:
    """The relative size of one rounding at the two levels at which a result is tested."""

    full: float  # kernels compute in float32, unless they produce float64
    working: float  # the case's own
    underflow: float  # not relative: the most that an intermediate value loses by being too small

    @classmethod
    def of(cls, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> "Precision":
        """The narrowest input decides, with bfloat16 standing for fp8."""
        # A single number is a setting, such as a scale.
        given = [each for each in inputs if each.is_floating_point() and each.numel() > 1]
        given = given or [each for each in inputs + results if each.is_floating_point()]
        exact = any(each.dtype in (torch.float64, torch.complex128) for each in results)
        full, half = torch.finfo(torch.float64 if exact else torch.float32), torch.finfo(torch.float16)
        coarsest = max((torch.finfo(each.dtype).eps for each in given), default=0.0)
        # GPUs keep float16's subnormal values, and may flush those of the wider types to zero.
        has_half = any(each.dtype == torch.float16 for each in given)
        underflow = half.smallest_normal * half.eps if has_half else full.smallest_normal
        return cls(full.eps, min(max(coarsest, _ROUNDINGS * full.eps), BFLOAT16_EPSILON), underflow)

    def amplitude(self, working: bool) -> float:
        """How far the operands are perturbed."""
        return 2 * (self.working if working else _ROUNDINGS * self.full)


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` at each of the float64 values."""
    info = torch.finfo(dtype)
    magnitude = values.abs().nan_to_num_(0, 0).clamp_(min=info.smallest_normal)
    return magnitude.view(torch.int64).bitwise_and_(0x7FF << 52).view(torch.float64).mul_(info.eps)


def saturated(truth: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In a type without infinities, the right answer beyond the range is the largest value."""
    if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        return truth.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return truth


@dataclass
class Errors:
    """Sums and extremes over the elements of one result."""

    worst: float = -1.0  # in bounds
    worst_at: int = 0
    squared_bounds: float = 0.0
    squared: float = 0.0
    along_truth: float = 0.0  # error times truth
    along_truth_squared: float = 0.0
    max_abs: float = 0.0
    max_ulps: float = 0.0
    nonfinite: int = 0
    over: tuple[int, ...] = (0,) * len(ERROR_STEPS)


@dataclass
class Target:
    """What one output must be close to, and how close at full precision. All tensors are flat."""

    truth: torch.Tensor
    bound: torch.Tensor
    dtype: torch.dtype  # of the output
    ignored: torch.Tensor | None = None  # what the reference leaves unwritten
    eager: torch.Tensor | None = None  # kept only where its NaN and infinities matter
    selection: Selection | None = None
    is_eager: bool = False  # whether eager's result stands in for the truth
    is_exact: bool = False  # whether the values are only selected from the inputs, and so get no tolerance
    has_infinite_inputs: bool = False  # then the order of the steps decides whether one becomes NaN
    empty: str = ""  # why meeting it says nothing
    eager_is_telling: bool = False  # whether equalling eager bit for bit says something even so
    telling_error: float = -1.0  # or else, the norm of an error that is small enough to say something
    compared: int = 0  # elements with a finite truth
    largest: float = 0.0
    squared_norm: float = 0.0
    squared_rounding: float = 0.0  # in bounds, of the errors that rounding alone would make
    eager_errors: Errors = field(default_factory=Errors)

    def truth_at(self, part: slice) -> torch.Tensor:
        return saturated(self.truth[part].double(), self.dtype)

    def distance(
        self, values: torch.Tensor, part: slice, truth: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The finite errors with their signs, and where NaN or an infinity stands that should not."""
        truth = self.truth_at(part) if truth is None else truth
        error = minus(values[part], truth)
        if not self.truth.is_floating_point():  # float64 cannot tell large integers apart
            error.masked_fill_((error == 0) & (values[part].long() != self.truth[part].long()), 1)
        if self.ignored is not None:
            error.masked_fill_(self.ignored[part], 0)
        if math.isfinite(error.sum().item()):
            return error, None
        got = values[part].double()

        def same(other: torch.Tensor) -> torch.Tensor:
            return (got == other) | (got.isnan() & other.isnan())

        largest = torch.finfo(self.dtype).max if self.dtype.is_floating_point else math.inf
        fine = (
            error.isfinite()
            | same(truth)
            | (got.isinf() & truth.isnan() & self.has_infinite_inputs)
            | (got.isinf() & (truth * got.sign() + self.bound[part] >= largest))
        )
        if self.eager is not None:
            eager = self.eager[part].double()
            # Once a term has overflowed, the order of a sum decides between NaN and either infinity.
            only_the_result = (truth.abs() > largest) & (truth.abs() <= torch.finfo(torch.float32).max)
            fine |= same(eager) | (truth.isfinite() & ~eager.isfinite() & ~only_the_result)
        return error.nan_to_num_(0, 0, 0), ~fine

    def errors(self, values: torch.Tensor, count: bool = True) -> Errors:
        total = Errors()
        for part in chunks(len(values)):
            error, mismatched = self.distance(values, part, truth := self.truth_at(part))
            truth = truth if self.compared == len(values) else truth.nan_to_num(0, 0, 0)
            along = error * truth
            scaled = error.abs_() / self.bound[part]
            in_ulps = error / ulp(truth, self.dtype) if self.dtype.is_floating_point else error
            figures = [
                scaled.dot(scaled),
                error.dot(error),
                along.sum(),
                along.dot(along),
                error.max(),
                in_ulps.max(),
            ]
            if mismatched is not None:
                total.nonfinite += int(mismatched.sum())
                scaled.masked_fill_(mismatched, math.inf)
            *sums, max_abs, max_ulps, worst, at = torch.stack([*figures, *scaled.max(0)]).tolist()
            total.squared_bounds += sums[0]
            total.squared += sums[1]
            total.along_truth += sums[2]
            total.along_truth_squared += sums[3]
            total.max_abs, total.max_ulps = max(total.max_abs, max_abs), max(total.max_ulps, max_ulps)
            if worst > total.worst:
                total.worst, total.worst_at = worst, part.start + int(at)
            counts = (int((scaled > step).sum()) if count and worst > step else 0 for step in ERROR_STEPS)
            total.over = tuple(map(sum, zip(total.over, counts, strict=True)))
        return total

    def norm_error(self, errors: Errors) -> float:
        """The norm of the errors, as a multiple of eager's or of rounding's, whichever is larger."""
        # The 1 is one element's worth of slack: over a few elements, eager is often exact by luck.
        usual = math.sqrt(max(self.eager_errors.squared_bounds, self.squared_rounding)) + 1
        return math.sqrt(errors.squared_bounds) / usual

    def rounding_norm(self, epsilon: float) -> float:
        """The norm of eager's errors or of one rounding at `epsilon`, whichever is larger."""
        # The last place is 0.7 epsilon of a value, on average.
        return max(
            math.sqrt(self.eager_errors.squared),
            0.72 * _RMS_OF_ROUNDING * epsilon * math.sqrt(self.squared_norm),
        )


def make_target(
    truth: torch.Tensor,
    sensitivity: torch.Tensor,
    eager: torch.Tensor,
    ignored: torch.Tensor | None,
    precision: Precision,
    terms: int,
    trust_eager: bool,
    is_exact: bool = False,
) -> Target:
    """`terms` is the length of the longest sum. Without `trust_eager`, eager's error excuses nothing."""
    # Large tensors are kept in narrower types, where that costs none of the digits that matter.
    short = len(truth) > CHUNK and eager.dtype != torch.float64
    bound = torch.empty_like(truth, dtype=torch.bfloat16 if short else torch.float64)
    target = Target(truth, bound, eager.dtype, ignored, is_exact=is_exact)
    target.compared, target.largest, target.squared_norm = _size_of(target)
    largest = min(target.largest, torch.finfo(eager.dtype).max) if eager.is_floating_point() else 0.0
    for part in chunks(len(truth)):
        true = target.truth_at(part)
        eager_error = (eager[part].double() - true).abs_()
        if ignored is not None:
            eager_error.masked_fill_(ignored[part], 0)
        if not math.isfinite(eager_error.sum().item()):
            target.eager = eager
        eager_error = eager_error.nan_to_num_(0, 0) if trust_eager else eager_error.zero_()
        if is_exact:  # even the neighbour below a power of two is four such bounds away
            allowed, rounding = ulp(true, eager.dtype).div_(8).clamp_(min=math.ulp(0)), 0.0
        else:
            allowed, rounding = _full_bound(
                true, sensitivity[part].double(), eager_error, eager.dtype, precision.full, terms, largest
            )
        bound[part] = allowed.clamp_(1e-40, 1e38) if short else allowed
        target.squared_rounding += rounding
    if trust_eager:
        target.eager_errors = target.errors(eager, count=False)
    if short and eager.is_floating_point() and eager.itemsize <= 2 and target.largest < 1e38:
        target.truth = truth.float()
    return target


def _size_of(target: Target) -> tuple[int, float, float]:
    """How many true values are finite and written, the largest of them, and their squared norm."""
    count, largest, squared = 0, 0.0, 0.0
    for part in chunks(len(target.truth)):
        size = target.truth_at(part).abs()
        if target.ignored is not None:
            size.masked_fill_(target.ignored[part], math.nan)
        finite = size.isfinite().sum()
        found = torch.stack([finite, size.nan_to_num_(0, 0).max(), size.dot(size)]).tolist()
        count, largest, squared = count + int(found[0]), max(largest, found[1]), squared + found[2]
    return count, largest, squared


def _full_bound(
    truth: torch.Tensor,
    sensitivity: torch.Tensor,
    eager_error: torch.Tensor,
    dtype: torch.dtype,
    epsilon: float,
    terms: int,
    largest: float,
) -> tuple[torch.Tensor, float]:
    """The error bounds of a float64 chunk, and in those units the squared norm of what rounding alone does.

    A bound is the largest of the element's last place, its sensitivity and eager's error.
    """
    if not dtype.is_floating_point:
        # A quarter, so that an integer that is off by one is over the default limit of two bounds.
        return torch.maximum(eager_error, sensitivity).clamp_(min=0.25), sensitivity.count_nonzero().item()
    spacing = ulp(truth, dtype)
    own_rounding = truth.abs().nan_to_num_(0, 0).mul_(epsilon)
    noise = torch.maximum(own_rounding, sensitivity / _ROUNDINGS - own_rounding)
    roundings = max(_ROUNDINGS, math.sqrt(min(terms, _LONGEST_CHAIN)) / 2)
    bound = torch.maximum(spacing, noise * max(roundings, _eagers_noise(eager_error, spacing, noise)))
    _excuse_what_eager_misses(bound, eager_error, truth, _GROSS * torch.finfo(dtype).eps * largest)
    rounding = torch.maximum(spacing, noise.mul_(roundings), out=spacing).div_(bound)
    return bound, _RMS_OF_ROUNDING**2 * torch.dot(rounding, rounding).item()


def _eagers_noise(eager_error: torch.Tensor, spacing: torch.Tensor, noise: torch.Tensor) -> float:
    """How many roundings eager's errors amount to: many for long sums, half-precision steps and TF32."""
    ratio = torch.sub(eager_error, spacing, alpha=0.5).clamp_(min=0).div_(noise).nan_to_num_(0, 0)
    sample = ratio[:: len(ratio) // _SAMPLE | 1]  # an odd step does not fall into one column
    usual = torch.quantile(sample, 0.9).item()
    return min(_ROUNDINGS * usual, 1.5 * ratio.max().item())


def _excuse_what_eager_misses(
    bound: torch.Tensor, eager_error: torch.Tensor, truth: torch.Tensor, gross: float
) -> None:
    """Raises `bound` to eager's errors among values of a similar size.

    A formula that cancels inside, such as 1 + erf(x), is poor on a whole range of values. But a
    rare and gross miss is a value on the wrong side of a threshold, and excuses only its own element.
    """
    missed = (eager_error > bound).nonzero()[:, 0]
    if not len(missed):
        return
    binade = truth.abs().view(torch.int64).bitwise_right_shift_(52).bitwise_and_(2047)
    errors, places = eager_error[missed], binade[missed]
    bound[missed] = errors
    if errors.max() > gross:
        peers = torch.bincount(binade, minlength=2048)
        common = torch.bincount(places[errors > gross], minlength=2048) > _COMMON * peers + 1
        errors = errors * ((errors <= gross) | common[places])
    worst = truth.new_zeros(2048).scatter_reduce_(0, places, errors, "amax")
    nearby = torch.nn.functional.max_pool1d(worst[None], 2 * _NEIGHBOURHOOD + 1, 1, _NEIGHBOURHOOD)[0]
    # Where the formula cancels to zero even in float64, the truth is no better than float64 allows.
    nearby[0].clamp_(min=worst.max() * _FLOAT64_GAIN)
    torch.maximum(bound, nearby[binade], out=bound)


def assumed_sensitivity(values: torch.Tensor, amplitude: float) -> torch.Tensor:
    """Without a float64 run to perturb, each element may have come from terms of the usual size."""
    if not values.is_floating_point() or not len(values):
        return torch.zeros_like(values, dtype=torch.float64)
    size = values.double().abs().nan_to_num_(0, 0)
    sample = size[:: len(size) // 65536 | 1]
    return size.add_(sample[sample > 0].median().nan_to_num_(0)).mul_(2 * amplitude)


@dataclass(frozen=True)
class WorkingErrors:
    """The errors of one result, measured by the limits at working precision."""

    worst: float  # of the elements, in their limits
    worst_at: int
    norm: float  # in its limit
    wrong: torch.Tensor  # which elements are over their limits
    admits_zeros: bool  # whether a result of zeros would be within them too
    is_bell_shaped: bool

    @property
    def holds(self) -> bool:
        return max(self.worst, self.norm) <= 1


def against_working_bound(
    values: torch.Tensor, shape: tuple[int, ...], target: Target, sensitivity: torch.Tensor, epsilon: float
) -> WorkingErrors:
    """Tests the flat `values` of an output of `shape` at the working precision `epsilon`."""
    most, most_norm = _caps(target, epsilon)
    width, rounding = shape[-1] if shape else 1, target.rounding_norm(epsilon)
    levels = _row_levels(sensitivity, width, shape[-2] if len(shape) > 1 else 1)
    usual = rounding / math.sqrt(target.compared) if target.compared else 0.0

    is_computed = not (target.selection or target.is_exact)
    wrong = torch.empty_like(values, dtype=torch.bool)
    sums, peaks, worst_at = values.new_zeros(6, dtype=torch.float64), [0.0] * 4, 0
    for part in chunks(len(values), width):
        error, mismatched = target.distance(values, part)
        truth, moved = target.truth_at(part), sensitivity[part].double() * is_computed
        allowed = moved
        if values.is_floating_point() and is_computed:
            rows = levels[part.start // width : part.stop // width]
            allowed = _working_bound(truth, moved, rows, epsilon).clamp_(max=most)
        allowed = torch.maximum(allowed, Limits.element * target.bound[part].double())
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
    squared, squared_sensitivity, second, fourth, live_second, live_fourth = sums.tolist()
    worst, max_abs, most_allowed, zeros_error = peaks

    limit = max(math.sqrt(squared_sensitivity) / _SENSITIVITY_PER_ERROR, LEAST_NORM * rounding)
    limit = math.hypot(min(limit, most_norm), most_allowed / 2)
    # Without its worst element, which has a test of its own.
    norm = math.sqrt(max(squared - max_abs * max_abs, 0)) / limit if values.is_floating_point() else 0.0
    # Elements that nothing can move, as those that a ReLU has zeroed, do not count towards the bell shape.
    live = min(target.compared, max(live_second * live_second / live_fourth if live_fourth else 0, _FEW))
    bell = target.compared >= _FEW and fourth * live <= _MOST_KURTOSIS * second * second
    # A truth that is far smaller still is zero on paper, and zeros are then right.
    admits_zeros = 2**-20 < zeros_error <= 1 and (
        math.isinf(most) or target.squared_norm - target.largest * target.largest <= limit * limit
    )
    return WorkingErrors(worst, worst_at, norm, wrong, admits_zeros, bell)


def _caps(target: Target, epsilon: float) -> tuple[float, float]:
    """The most that the sensitivity may excuse, in one element and in the norm."""
    # Where the truth is zero on paper, only the sensitivity can say how large the terms were.
    if target.compared < _FEW or target.largest <= target.bound.max().item():
        return math.inf, math.inf
    most = max(_MOST_OF_LARGEST * epsilon * target.largest, 4 * target.eager_errors.max_abs)
    return most, _MOST_NORM * target.rounding_norm(epsilon)


def _row_levels(sensitivity: torch.Tensor, width: int, height: int) -> torch.Tensor:
    """The usual sensitivity in each row, or in the rows around it. `sensitivity` is a whole output's."""
    levels = _usual(sensitivity.view(-1, width)[:, _columns(width)].float()).view(-1, 1, height)
    around = torch.nn.functional.avg_pool1d(
        levels, 2 * _NEAR_ROWS + 1, 1, _NEAR_ROWS, count_include_pad=False
    )
    return torch.maximum(levels, around).view(-1, 1)


def _working_bound(
    truth: torch.Tensor, sensitivity: torch.Tensor, levels: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """The most that each element of some whole rows may be off.

    Among millions of elements some hardly move, by chance or because one term of the reference happens to be
    small where another algorithm's is not. So each is raised towards its row's level, absolute and relative.
    """
    size, rows = truth.abs().nan_to_num_(0, 0).view(len(levels), -1), sensitivity.view(len(levels), -1)
    columns = _columns(rows.shape[1])
    floor = torch.maximum(levels, _usual(rows[:, columns] / size[:, columns]) * size)
    pooled = torch.maximum(rows, torch.minimum(floor, _MOST_RAISE * rows))
    return pooled.mul_(1.5).add_(size, alpha=2 * epsilon).view(-1)


def _columns(width: int) -> slice:
    return slice(None, None, width // _ROW_SAMPLE | 1)


def _usual(rows: torch.Tensor) -> torch.Tensor:
    known = rows.masked_fill((rows == 0) | rows.isinf(), math.nan)
    return known.nanmedian(1, keepdim=True).values.nan_to_num_(0)


def _moments(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sums of the second and fourth powers. It overwrites `values`."""
    return values.square_().sum(), values.dot(values)
