"""A call of the Python API: its arguments, and a check that leaves the caller's process as it was."""

import json
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from kernelgrid.backend.nested import instances_in, structure_restorers
from kernelgrid.backend.settings import switches_restored
from kernelgrid.backend.tensors import (
    Inputs,
    dtype_name,
    narrowest_dtype,
    tensors_in,
)
from kernelgrid.checking.driver import Progress, check_kernel
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.probes.given import check_edges
from kernelgrid.checking.trial import Trial, prepare_trial
from kernelgrid.checking.verdicts import Verdict, assess, limits_for
from kernelgrid.contract.modules import modules_restored, named_values
from kernelgrid.contract.operation import Operation
from kernelgrid.contract.weights import WeightMatch, constants_varied, match_weights
from kernelgrid.store.enums import Stage
from kernelgrid.store.spec import label
from kernelgrid.text import spelling
from kernelgrid.text.wording import CALL

Function = Callable[..., Any]

# Each keyword, and the name that a kernel file has for it.
_DECLARATIONS = {name: name.upper() for name in ("in_place", "differentiate", "tolerance", "independent")} | {
    name: name for name in ("canonical", "kernel_arguments")
}
# Not one that the caller has drawn the inputs with, or the outputs' gradients would equal them.
_SEED = 0x6B67_7264
# A check changes torch's defaults and Triton's mode, which all threads share.
_TURN = threading.RLock()


@dataclass(frozen=True)
class GivenCall:
    kernels: Mapping[str, Function]
    arguments: Inputs
    keywords: Mapping[str, Any]  # of both functions
    declared: Mapping[str, Any]  # the reference and all else, by a kernel file's names
    tuning: dict[str, Any]
    backward: bool
    device: torch.device
    modules: tuple[torch.nn.Module, ...]  # among the functions and the inputs
    edges: bool = False

    @property
    def interpreted(self) -> bool:
        return self.device.type == "cpu" or bool(triton.knobs.runtime.interpret)

    @property
    def dtype(self) -> str:
        """The narrowest among the inputs, which stands for a case's."""
        return narrowest_dtype([self.arguments, self.keywords]) or "float32"

    def operation(self, kernel: Function, match: WeightMatch | None = None) -> Operation:
        names = {**self.declared, "kernel": kernel, "weight_match": match}
        return Operation(names, self.device, self.backward, CALL, list(self.keywords))

    def attempt(self, steps: Callable[[Progress], None]) -> Verdict:
        progress = Progress()
        progress.record(dtype=self.dtype)
        progress.attempt(partial(steps, progress), self.device.type, self.dtype)
        return assess(progress.row, wording=CALL)

    def verdict(self, kernel: Function, trials: list[Trial]) -> Verdict:
        """`trials` keeps the truth for further kernels, unless it depends on the weights that they hold."""
        reference = self.declared.get("reference")

        def steps(progress: Progress) -> None:
            progress.enter(Stage.REFERENCE)
            given = instances_in((self.arguments, self.keywords), torch.nn.Module)
            match = match_weights(reference, kernel, given=given)
            operation = self.operation(kernel, match)
            with constants_varied(match):
                if not trials or match.ours is not None:
                    trials[:] = [prepare_trial(operation, operation.gather(self.arguments, self.keywords))]
                check_kernel(GuardedRunner(operation, self.tuning), trials[0], progress)
                if self.edges:
                    check_edges(operation, trials[0].inputs, self.tuning, progress)

        return self.attempt(steps)


def read_call(
    kernels: Mapping[str, Function],
    reference: Function | None,
    inputs: Inputs,
    keywords: Mapping[str, Any],
    baseline: Function | None = None,
) -> GivenCall:
    """Raises TypeError or ValueError for arguments that no kernel could be checked with."""
    for name in keywords.keys() - (known := ["backward", "edges", "tuning", "kwargs", *_DECLARATIONS]):
        hint = f"give the kernel's own as tuning={{{name!r}: ...}}, and what both functions take in kwargs="
        raise TypeError(f"{spelling.unknown('keyword', name, known)}; {hint}")
    if not isinstance(kernels, Mapping) or not kernels:
        raise TypeError('the variants must be a dict of functions by name, as {"v1": f, "v2": g}')
    optional = {"reference": reference, "baseline": baseline}
    functions = [*kernels.items(), *((name, each) for name, each in optional.items() if each is not None)]
    for name, function in functions:
        if not callable(function):
            raise TypeError(f"`{name}` must be a function or a module, not {type(function).__name__}")
    try:
        limits_for({"dtype": "", "tolerance_json": json.dumps(keywords.get("tolerance") or {})}, ())
    except (TypeError, ValueError) as error:
        raise ValueError(f"`tolerance` is unusable: {error}") from None
    shared = keywords.get("kwargs") or {}
    if not isinstance(shared, Mapping) or not all(isinstance(name, str) for name in shared):
        raise TypeError('`kwargs` must be a dict of keyword arguments, as {"eps": 1e-5}')
    tuning, backward = dict(keywords.get("tuning") or {}), bool(keywords.get("backward"))
    if twice := shared.keys() & tuning.keys():
        raise TypeError(f"{min(twice)!r} is in both `kwargs` and `tuning`")
    parts = [_parts_of(each) for _, each in functions]
    modules = tuple(instances_in((parts, inputs, shared), torch.nn.Module))
    declared = {name: keywords.get(keyword) for keyword, name in _DECLARATIONS.items()} | optional
    device, edges = _device_of((inputs, shared)), bool(keywords.get("edges"))
    return GivenCall(kernels, inputs, shared, declared, tuning, backward, device, modules, edges)


def _parts_of(function: Function) -> Any:
    """The function, a method's object, or all that a partial holds."""
    if isinstance(function, partial):
        return _parts_of(function.func), function.args, function.keywords
    return getattr(function, "__self__", function)


def _device_of(inputs: Inputs) -> torch.device:
    if not (tensors := tensors_in(inputs)):
        raise TypeError(
            "there is no tensor among the inputs; pass the kernel's arguments after the functions"
        )
    if any(each.is_meta or each.is_nested or each.layout != torch.strided for each in tensors):
        raise TypeError("an input is a meta, nested or sparse tensor; pass dense tensors with values")
    if len(devices := {each.device for each in tensors if not each.is_cpu}) > 1:
        raise ValueError(f"the inputs are on several GPUs: {', '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")


@contextmanager
def set_apart(call: GivenCall) -> Iterator[None]:
    """Inside, the caller's modes are off and the generators are seeded. Afterwards all is as before."""
    device, grad_enabled = call.device, torch.is_grad_enabled()
    with _TURN, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        # An object that holds no tensor yet is not copied.
        for restore in structure_restorers((call.arguments, *call.keywords.values())):
            stack.callback(restore)
        stack.enter_context(switches_restored())
        stack.enter_context(torch.inference_mode(False))
        # A module's forward pass would otherwise record a graph, in memory and in the times.
        stack.enter_context(torch.set_grad_enabled(grad_enabled and not call.modules))
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        # All GPUs', because a function that calls torch.manual_seed sets them all.
        gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        stack.enter_context(torch.random.fork_rng(range(gpus)))
        torch.default_generator.manual_seed(_SEED)
        if device.type != "cpu":
            stack.enter_context(torch.get_device_module(device).device(device))
        if device.type == "cuda":
            torch.cuda.manual_seed(_SEED)
        if call.interpreted:
            from kernelgrid.interpreter.repairs import interpreting

            stack.enter_context(interpreting())
        stack.enter_context(modules_restored(call.modules))
        functions = (*call.kernels.values(), *call.declared.values())
        named = [
            value for each in functions for value in named_values(each) if isinstance(value, torch.nn.Module)
        ]
        stack.enter_context(modules_restored(named, parameters=False))  # which may be a whole model's
        yield


def check_call(call: GivenCall) -> Verdict:
    if call.declared["reference"] is None:
        raise TypeError("`reference` must be a function or a module, not None")
    (kernel,) = call.kernels.values()
    with set_apart(call):
        return call.verdict(kernel, [])


def failure_message(verdict: Verdict, kernel: Function, inputs: Inputs) -> str:
    name = getattr(kernel := getattr(kernel, "func", kernel), "__name__", type(kernel).__name__)
    what = {"wrong": "is wrong", "skipped": "was skipped, so it is not known to be right"}
    tensors = (
        f"{label(tuple(each.shape)) or 'scalar'} {dtype_name(each.dtype)}"
        + f" with strides {each.stride()}" * (not each.is_contiguous())
        for each in tensors_in(inputs)
    )
    lines = [f"{name} {what.get(verdict.status, 'could not be checked')}: {verdict.reason}"]
    lines += [f"inputs: {', '.join(tensors)}", *([f"notes: {verdict.notes}"] if verdict.notes else [])]
    return "\n".join(lines)
