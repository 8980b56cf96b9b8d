"""Every way in which a check runs the reference: as it is, in float64, perturbed, and on other values."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from kernelgrid.backend.tensors import (
    Inputs,
    bits,
    copy_of,
    flat,
    floats_in,
    generator_states,
    layout_of,
    same_bits,
    tensors_in,
)
from kernelgrid.checking.memory import GuardAllocations
from kernelgrid.checking.reference import tf32
from kernelgrid.checking.reference.float64 import TruthRun, Wide, Widening, uncompiled
from kernelgrid.checking.reference.indices import Selection, Tracker
from kernelgrid.checking.reference.sensitivity import (
    Exactness,
    Perturbation,
    Underflow,
    no_sensitivity,
    widen,
)
from kernelgrid.checking.reference.slices import Slicer
from kernelgrid.contract.failures import FileError, Unsuitable
from kernelgrid.contract.operation import Operation
from kernelgrid.contract.results import form_of, result_tensors

_FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz})
# Beyond a tensor of this many elements, perturbed runs are in float32, which halves their time and memory.
_LARGE = 1 << 27
# With 8 runs, the odds that a sensitivity reads ten times too low are near 1e-9.
_RUNS, _RUNS_IF_SLOW, _SLOW_WORK = 8, 4, 1 << 35
_USUAL, _FAR = 0.5, 400.0  # among drawn values, and beyond them within the range of fp8
_MOST_PLANTED = 32  # more values that are not finite belong to the input, as in a mask
_SEED = 1 << 40  # none that inputs are drawn with


@dataclass(frozen=True)
class Truth:
    """The results of the reference in float64."""

    values: list[torch.Tensor]  # the outputs, then what the reference selects indices from
    selections: list[Selection | None]  # for each output
    run: TruthRun  # what the reference did on the way


class Reference:
    """A reference on one set of inputs.

    Its outputs are the results in their canonical form, then the gradients, then the writable inputs.
    """

    def __init__(self, operation: Operation, inputs: Inputs) -> None:
        self.operation, self.inputs = operation, inputs
        self.writable = operation.in_place(inputs)
        self.layouts: list[torch.Tensor] = []  # of the results as the reference returns them
        self.form: Any = None  # of the result after `canonical`
        tensors = tensors_in(inputs)
        starts = [len(tensors_in(inputs[:index])) for index in range(len(inputs) + 1)]

        def within(indices: list[int]) -> list[int]:
            return [position for index in indices for position in range(starts[index], starts[index + 1])]

        positions = [at for at in within(operation.differentiated(inputs)) if tensors[at].is_floating_point()]
        self.gradients = range(-len(positions) - len(within(self.writable)), 0)[: len(positions)]
        positions += within(self.writable)
        self.outputs = partial(_outputs, operation, self.writable, operation.reference)
        self.slicer = Slicer(self.outputs, inputs, positions, operation)
        if operation.device.type == "cpu":
            self.slicer.fit_the_host()
        self.quantised = frozenset[torch.dtype]()
        self.tracks = False
        self.exactness: Exactness | None = None

    def eager(self) -> list[torch.Tensor]:
        """The outputs of the reference as it is written. Call this first."""
        generators = generator_states(self.operation.device)
        outputs = self.slicer(self._as_written)
        # Its two runs would differ, and that would count as eager's error and excuse any kernel.
        has_drawn = generators != generator_states(self.operation.device)
        if has_drawn and not same_bits(outputs, self.slicer(self._as_written)):
            advice = f"{self.operation.wording.draw_inputs} and pass them in"
            raise FileError(f"the reference draws random numbers; {advice}")
        if self.slicer.cuts:  # the layouts are those of a slice
            self.layouts = [layout_of(each) for each in outputs[: len(self.layouts)]]
        # A result in fp8 is compared with the value before it is rounded.
        self.quantised = _FP8 - {each.dtype for each in outputs}
        self.tracks = any(not each.is_floating_point() and each.dtype != torch.bool for each in outputs)
        return outputs

    def _as_written(self, inputs: Inputs) -> list[torch.Tensor]:
        operation, names = self.operation, self.operation.input_names(inputs)
        result = operation.reference(*(after := copy_of(inputs)))
        self.layouts = [layout_of(each) for each in result_tensors(result)]
        formed = None if result is None else operation.in_one_form(result, after)
        self.form, outputs = form_of(formed), _tensors_of(formed, after, self.writable)
        others = (index for index in range(len(inputs)) if index not in self.writable)
        if changed := [names[index] for index in others if not same_bits(inputs[index], after[index])]:
            said = operation.wording.declaration("IN_PLACE", tuple(changed))
            raise FileError(
                f"the reference changes its input {changed[0]}; {operation.wording.declare} {said}"
            )
        return outputs

    def on_other_values(self, shift: int) -> list[torch.Tensor]:
        """Eager's outputs, flat, with each floating-point input made anew from half of its own values."""

        def outputs(inputs: Inputs) -> list[torch.Tensor]:
            for tensor in floats_in(own := copy_of(inputs)):
                values = tensor.flatten().roll(shift)
                values[: len(values) // 2] = values[len(values) - len(values) // 2 :]
                # Smaller values stay within a domain such as [0, 1]. torch cannot multiply fp8.
                tensor.copy_((values.mul_(0.75) if values.itemsize > 1 else values).view(tensor.shape))
            return self.outputs(own)

        return list(map(flat, self.slicer(outputs)))

    def tf32_operators(self, truth: Truth | None) -> dict[str, str]:
        """Those of its operators that torch's settings let use TF32, each with the name of its family."""
        if not tf32.has_tf32(self.operation.device):
            return {}
        if truth and truth.run.widening.intercepted:
            used = {name.removesuffix("_") for name in truth.run.operators}
            if used.isdisjoint(tf32.allowed_operators()):
                return {}
        watch = tf32.Tf32Watch()

        def watched(inputs: Inputs) -> list[torch.Tensor]:
            own = copy_of(inputs)
            with uncompiled(), watch:
                return self.outputs(own)

        with suppress(RuntimeError):  # some references cannot run under a mode
            self.slicer(watched)
        return watch.found

    def in_tf32(self, truth: Truth, operators: Iterable[str]) -> list[torch.Tensor]:
        """The true values, had these operators used TF32."""
        return self._evaluate(tf32.Tf32Run(truth.run.widening, frozenset(operators)))[0]

    def unwritten(self) -> list[torch.Tensor]:
        """For each output, flat, the elements that depend on what fresh memory happens to hold."""

        def with_memory_of(byte: int, inputs: Inputs) -> list[torch.Tensor]:
            own = copy_of(inputs)
            with GuardAllocations(self.operation.device, byte):
                return self.outputs(own)

        zeros, ones = (map(flat, self.slicer(partial(with_memory_of, byte))) for byte in (0x00, 0xFF))
        return [
            b.isnan() & ~a.isnan() if a.is_floating_point() else bits(a) != bits(b)
            for a, b in zip(zeros, ones, strict=True)
        ]

    def leaks(self, eagers: list[torch.Tensor]) -> list[torch.Tensor]:
        """For each output, flat, the elements that get a NaN from an input's element that they do not depend
        on. That is zero times it, which a kernel that skips masked work never computes.

        Also a gradient that is infinite, or finite although it depends on a NaN. Another formula gives NaN.
        """
        found, places = [torch.zeros_like(flat(each), dtype=torch.bool) for each in eagers], []
        for tensor in floats_in(inputs := copy_of(self.inputs)):
            marked = (~tensor.double().isfinite()).nonzero()
            for at in map(tuple, marked.tolist() if len(marked) <= _MOST_PLANTED else ()):
                places.append((tensor, at, tensor[at].item()))
                tensor[at] = _USUAL

        def run(tensor: torch.Tensor, at: tuple[int, ...], value: float) -> list[torch.Tensor]:
            tensor[at] = value
            return [flat(each).double() for each in self.outputs(copy_of(inputs))]

        with suppress(RuntimeError):  # as when the results' sizes follow the values
            for tensor, at, planted in places:
                runs = [run(tensor, at, value) for value in (planted, _FAR, -_FAR, _USUAL)]
                for index, (with_it, high, low, usual) in enumerate(zip(*runs, strict=True), -len(found)):
                    is_independent = (high == usual) & (low == usual)
                    found[index] |= with_it.isnan() & is_independent
                    if index in self.gradients:
                        found[index] |= with_it.isinf() | (
                            with_it.isfinite() & ~is_independent & math.isnan(planted)
                        )
        return found

    def truth(self) -> Truth:
        """Raises what the reference does, if it cannot run in float64."""
        try:
            found = self._evaluate(run := TruthRun(Widening(quantised=self.quantised)))
        except (Unsuitable, FileError):
            raise
        except Exception:
            found = self._evaluate(run := TruthRun(Widening(intercepted=False)))
        return Truth(*found, run)

    def sensitivities(
        self, truth: Truth, amplitude: float, signs: tuple[int, ...] = (1,)
    ) -> list[torch.Tensor]:
        """How far each true value moves under perturbations. A second sign adds their mirror images."""
        sensitivities = [no_sensitivity(each) for each in truth.values]
        for sign in signs:
            self.perturb(truth, sensitivities, amplitude, sign)
        return sensitivities

    def perturb(self, truth: Truth, sensitivities: list[torch.Tensor], amplitude: float, sign: int) -> None:
        """Raises `sensitivities`, one for each true value, to the most that it moves in some runs."""
        widening = truth.run.widening
        if not self.exactness:
            if truth.run.largest > _LARGE and amplitude > torch.finfo(torch.float32).eps:
                widening = replace(widening, dtype=torch.float32)
            self._evaluate(exactness := Exactness(widening))
            self.exactness = exactness
        if self.exactness.inexact or not widening.intercepted:
            for seed in range(_RUNS if truth.run.work < _SLOW_WORK else _RUNS_IF_SLOW):
                generator = torch.Generator(self.operation.device).manual_seed(_SEED + seed)
                perturbed = Perturbation(self.exactness, sign * amplitude, generator)
                widen(sensitivities, truth.values, self._evaluate(perturbed)[0])

    def underflow(self, truth: Truth, loss: float) -> list[torch.Tensor]:
        """How far each true value moves if each intermediate value may lose `loss` of its magnitude."""
        moved = [no_sensitivity(each) for each in truth.values]
        widen(moved, truth.values, self._evaluate(Underflow(truth.run.widening, loss))[0])
        # Equal losses can cancel in a sum.
        for seed in range(_RUNS_IF_SLOW if any(each.any() for each in moved) else 0):
            generator = torch.Generator(self.operation.device).manual_seed(_SEED + seed)
            widen(moved, truth.values, self._evaluate(Underflow(truth.run.widening, loss, generator))[0])
        return moved

    def _evaluate(self, mode: Wide) -> tuple[list[torch.Tensor], list[Selection | None]]:
        function, selections = self.operation.reference_in(mode.dtype), list[Selection | None]()

        def outputs(inputs: Inputs) -> list[torch.Tensor]:
            mode.tracker = tracker = Tracker() if self.tracks and not self.slicer.cuts else None
            results, mode.tracker = _outputs(self.operation, self.writable, function, inputs), None
            selections[:] = [tracker.selections.get(each) if tracker else None for each in results]
            return results + ([tracker.values()] if tracker and any(selections) else [])

        return [flat(each) for each in self.slicer(partial(mode.evaluate, outputs))], selections


def _outputs(
    operation: Operation, writable: list[int], function: Callable[..., Any], inputs: Inputs
) -> list[torch.Tensor]:
    result = function(*inputs)
    return _tensors_of(None if result is None else operation.in_one_form(result, inputs), inputs, writable)


def _tensors_of(formed: Any, inputs: Inputs, writable: list[int]) -> list[torch.Tensor]:
    updated = tensors_in([inputs[index] for index in writable])
    return [each.detach() for each in result_tensors(formed) + updated]
