"""A forward and a backward pass as one call, whose last input holds the gradients of the results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernelgrid.backend.tensors import Inputs, map_tensors
from kernelgrid.contract.failures import FileError
from kernelgrid.contract.results import result_tensors


class _Writable(torch.autograd.Function):
    """The same memory as a leaf, which autograd allows to be updated in place. A clone would be timed."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def labelled_upstream(gradients: list[torch.Tensor], form: Any) -> Any:
    """Where the result is a dict, its keys travel with the gradients, so that a kernel's order is free."""
    return {"gradients": gradients, "keys": list(form)} if isinstance(form, dict) else gradients


def forward_and_backward(
    function: Callable[..., Any], arguments: Inputs, differentiated: list[int], writable: list[int]
) -> list[torch.Tensor]:
    """The results, and then the gradients of the inputs at the positions `differentiated`."""
    *inputs, upstream = arguments
    leaves, form = list[torch.Tensor](), None
    if isinstance(upstream, dict):
        upstream, form = upstream["gradients"], dict.fromkeys(upstream["keys"])

    def as_leaf(is_writable: bool, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        leaves.append(leaf := tensor.detach().requires_grad_())
        return _Writable.apply(leaf) if is_writable else leaf

    # On this thread: waking autograd's own thread for the GPU would add its jitter to every host time.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        for index in differentiated:
            given, track = inputs[index], partial(as_leaf, index in writable)
            inputs[index] = track(given) if isinstance(given, torch.Tensor) else map_tensors(track, given)
        outputs = result_tensors(function(*inputs), form)
        floats = [each for each in outputs if each.is_floating_point()]
        tracked = [(each, grad) for each, grad in zip(floats, upstream, strict=False) if each.requires_grad]
        if not tracked:
            raise FileError("the result has no gradient; wrap the kernel in a torch.autograd.Function")
        results, gradients = zip(*tracked, strict=True)
        found = torch.autograd.grad(results, leaves, gradients, materialize_grads=True)
    # For a gradient that is always zero, autograd may give a tensor without memory.
    filled = (each if each.is_sparse or each.data_ptr() else torch.zeros_like(each) for each in found)
    return [each.detach() for each in (*outputs, *filled)]
