"""One set of input values, and what a kernel must make of them."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from kernelgrid.checking.allowance import Precision
from kernelgrid.checking.indices import settle_ties
from kernelgrid.checking.reference import Reference, Truth
from kernelgrid.checking.verdicts import Row
from kernelgrid.checking.yardstick import Target
from kernelgrid.failures import own_memory
from kernelgrid.tensors import Inputs, tensors_in


@dataclass
class Expected:
    name: str
    position: int  # among the reference's outputs
    layout: torch.Tensor  # a meta tensor like eager's result
    eager_bits: str
    targets: list[Target]  # a result is right if it meets one
    empty: str = ""  # why meeting them says nothing
    eager_is_telling: bool = False  # whether equalling eager bit for bit says something even so
    judged: dict[tuple[str, int], Row] = field(default_factory=dict)  # by a result's bits and poison


@dataclass
class Trial:
    reference: Reference
    precision: Precision
    truth: Truth | None = None  # none if the reference does not run in float64
    spreads: list[torch.Tensor] = field(default_factory=list)  # of the truth's values, at full precision
    expected: list[Expected] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    formed: int = 0  # how many tensors a result has in its canonical form
    peer_notes: list[str] | None = None  # once the peers are checked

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
        """Meta tensors like those, or like the inputs that it updates if it returns none."""
        return self.reference.layouts or [each.layout for each in self.expected]

    @property
    def _targets(self) -> list[Target]:
        return [target for each in self.expected for target in each.targets]

    @property
    def eager_overflows(self) -> bool:
        """Whether some output is all NaN in eager, although its truth is not."""
        eagers = (each.eager for each in self._targets if each.compared and each.eager is not None)
        return any(each.double().isnan().all() for each in eagers)

    @property
    def nbytes(self) -> int:
        held = [self.inputs, [(each.truth, each.allowance) for each in self._targets]]
        return sum(each.nbytes for each in tensors_in(held))

    def forget(self) -> None:
        """Frees the true values, which one run gives back. The allowances took many runs, and stay."""
        for expected in self.expected:
            if self.truth and not (target := expected.targets[0]).is_eager:
                self.truth.values[expected.position] = target.truth = target.truth.new_empty(0)

    def recall(self) -> None:
        """Undoes `forget`."""
        lacking = [
            each for each in self.expected if len(each.targets[0].truth) < len(each.targets[0].allowance)
        ]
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
            target.truth, target.allowance = target.truth.clone(), target.allowance.clone()
            if self.truth and not target.is_eager:
                self.truth.values[expected.position] = target.truth

    def working_spread(self, expected: Expected, target: Target) -> torch.Tensor:
        """Worked out when the first result fails at full precision, so other cells cost no more."""
        if target.is_eager:
            return assumed_spread(target.truth, self.precision.amplitude(working=True))
        return self._working_spreads[expected.position]

    @cached_property
    def fine_spreads(self) -> list[torch.Tensor]:
        """At full precision. Worked out anew, since only a result that is about to fail needs them again."""
        assert self.truth
        return self.reference.spreads(self.truth, self.precision.amplitude(working=False))

    @cached_property
    def _working_spreads(self) -> list[torch.Tensor]:
        assert self.truth
        # Mirror images make sure of steps. They cost too much where the reference is slow.
        signs = (1, -1) if self.truth.survey.work < 1 << 32 or self.reference.tracks else (1,)
        return self.reference.spreads(self.truth, self.precision.amplitude(working=True), signs)

    def settled(self, values: torch.Tensor, target: Target, working: bool) -> tuple[torch.Tensor, int]:
        """Indices with their ties taken as the truth takes them, and the number of repeats."""
        if not target.selection or not self.truth or not len(values):
            return values, 0
        at = len(self.truth.selections)
        slack = (self._working_spreads if working else self.spreads)[at]
        return settle_ties(values, target.truth.long(), target.selection, self.truth.values[at], slack)


def assumed_spread(values: torch.Tensor, amplitude: float) -> torch.Tensor:
    """Without a float64 run to jiggle, each element may have come from terms of the usual size."""
    if not values.is_floating_point() or not len(values):
        return torch.zeros_like(values, dtype=torch.float64)
    size = values.double().abs().nan_to_num_(0, 0)
    sample = size[:: len(size) // 65536 | 1]
    return size.add_(sample[sample > 0].median().nan_to_num_(0)).mul_(2 * amplitude)
