"""Uses of autograd beyond one backward pass: frozen inputs, a retained graph and second derivatives.

Each is an operation that derives from the kernel's, so the reference goes through the same steps.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from kernelgrid.backend.tensors import Inputs, floats_in, replaced
from kernelgrid.checking.driver import Progress, check_first_call
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.probes import names
from kernelgrid.checking.probes.steps import raising_is_refusing, suitable_trial
from kernelgrid.contract.failures import Unsuitable
from kernelgrid.contract.operation import Function, Operation
from kernelgrid.contract.results import result_tensors

_MOST_FROZEN = 8  # inputs that take a turn; a module may have hundreds of parameters


def check_autograd(
    edge: str, operation: Operation, inputs: Inputs, tuning: dict[str, Any], progress: Progress
) -> None:
    """Runs one of `names.AUTOGRAD` on a backward case."""
    if edge == names.FROZEN_INPUT:
        ways = _with_frozen_inputs(operation, inputs)
    elif edge == names.SECOND_BACKWARD:
        ways = {" (in a second backward pass)": _Derived(operation, {}, _after_a_backward_pass)}
    else:
        inputs = _for_second_derivative(operation, inputs)
        derived = _Derived(operation, {"INDEPENDENT": None}, _first_gradients)
        ways = {" (with the first gradients as the outputs)": derived}
    trials = {label: suitable_trial(each, inputs) for label, each in ways.items()}
    with raising_is_refusing(operation):
        for label, trial in trials.items():
            check_first_call(GuardedRunner(ways[label], tuning), trial, progress, label)


class _Derived(Operation):
    """Another operation with some declarations replaced, and `around(function, ...)` as each forward pass."""

    def __init__(self, base: Operation, changed: Mapping[str, Any], around: Callable[..., Any]) -> None:
        super().__init__(changed, base.device, base.backward, base.wording, base.keywords)
        self.base, self.around = base, around

    def declared(self, name: str, default: Any = None) -> Any:
        return super().declared(name, default) if name in self.names else self.base.declared(name, default)

    def as_called(self, function: Function) -> Function:
        return super().as_called(partial(self.around, function))


def _with_frozen_inputs(operation: Operation, inputs: Inputs) -> dict[str, Operation]:
    trained, called = operation.differentiated(inputs), operation.input_names(inputs)
    tensors = [(index, at) for index in trained for at in range(len(floats_in(inputs[index])))]
    if len(tensors) < 2:
        raise Unsuitable("only one input has a gradient")
    ways: dict[str, Operation] = {}
    for index, at in tensors[:_MOST_FROZEN]:
        name = called[index] + f"'s tensor {at}" * (len(floats_in(inputs[index])) > 1)
        ways[f" (with {name} frozen)"] = _Derived(operation, {}, partial(_with_one_frozen, index, at))
    return ways


def _with_one_frozen(index: int, at: int, function: Function, *inputs: Any, **keywords: Any) -> Any:
    tensor = floats_in(inputs[index])[at]
    return function(*replaced(inputs, {id(tensor): tensor.detach()}), **keywords)


def _after_a_backward_pass(function: Function, *inputs: Any, **keywords: Any) -> Any:
    result = function(*inputs, **keywords)
    if tracked := [each for each in result_tensors(result) if each.requires_grad]:
        _backward_and_retain(tracked)
    return result


def _for_second_derivative(operation: Operation, inputs: Inputs) -> Inputs:
    """The results are now the first gradients, so the upstream gradients take their shapes."""
    if operation.declared("canonical") or set(operation.in_place(inputs)) - {len(inputs) - 1}:
        raise Unsuitable("a second derivative is not tried with in-place updates or a canonical form")
    trained = floats_in([inputs[index] for index in operation.differentiated(inputs)])
    return (*inputs[:-1], [torch.randn(each.shape, device=each.device).to(each.dtype) for each in trained])


def _first_gradients(function: Function, *inputs: Any, **keywords: Any) -> list[torch.Tensor]:
    """Of a loss that is not linear in the results, so that the upstream gradients have gradients too."""
    results = [each for each in result_tensors(function(*inputs, **keywords)) if each.requires_grad]
    upstream = [_pattern(each) + each.nan_to_num(0, 0, 0) / 4 for each in results]
    trained = [each for each in floats_in(inputs) if each.requires_grad]
    gradients = list(torch.autograd.grad(results, trained, upstream, create_graph=True))
    _backward_and_retain(gradients)  # raises for a gradient that has no graph, or is `once_differentiable`
    return gradients


def _pattern(like: torch.Tensor) -> torch.Tensor:
    """Values that every floating-point type holds exactly."""
    return (torch.arange(like.numel(), device=like.device) % 7 - 3).view(like.shape).to(like.dtype) / 4


def _backward_and_retain(tensors: list[torch.Tensor]) -> None:
    """Runs every node of their graph, as `backward` does, but leaves every `.grad` as it is."""
    nodes, leaves = [each.grad_fn for each in tensors if each.grad_fn], []
    seen = set(nodes)
    for node in nodes:
        leaves += [node.variable] if hasattr(node, "variable") else []
        new = {each for each, _ in node.next_functions if each} - seen
        nodes += new
        seen |= new
    upstream = list(map(_pattern, tensors))
    torch.autograd.grad(tensors, leaves or tensors, upstream, retain_graph=True, allow_unused=True)
