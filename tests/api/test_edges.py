"""`check(..., edges=True)` on what callers pass: each wrong kernel fails, and its right twin passes."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from cells import DEVICE
from kernelgrid import check
from kernelgrid.backend.tensors import copy_of


def draw(*shapes):
    torch.manual_seed(0)
    return [torch.randn(each, device=DEVICE) for each in shapes]


@triton.jit
def _double(out, x):
    at = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    tl.store(out + at, 2 * tl.load(x + at))


def test_a_kernel_for_one_batch_size_overruns_nothing():
    room = []

    def kernel(x):
        out = torch.empty_like(x := x.contiguous())
        room.append(min(each.untyped_storage().nbytes() for each in (x, out)))
        _double[(2,)](out, x)
        return out

    assert check(kernel, lambda x: 2 * x, *draw((4, 4096)), edges=True)
    assert min(room) >= 4 * 4096 * 4


@pytest.mark.parametrize(("asked", "status"), [(2, "ok"), (1, "wrong")])
def test_each_tensor_of_a_container_is_frozen_in_turn(asked, status):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w)
            return F.linear(x, w, b)

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad @ w, grad.T @ x, grad.sum(0) if ctx.needs_input_grad[asked] else None

    x, *weights = draw((8, 16), (4, 16), 4)
    functions = (lambda x, p: Linear.apply(x, *p)), (lambda x, p: F.linear(x, *p))
    assert check(*functions, x, weights, backward=True, edges=True).status == status


@pytest.mark.parametrize(("period", "status"), [(33, "ok"), (32, "wrong")])
def test_a_length_that_the_reference_masks_with_becomes_full(period, status):
    def mean(x, lengths, period=1 << 30):
        inside = torch.arange(32, device=x.device) < lengths[:, None] % period
        return torch.where(inside, x, 0).sum(1) / lengths.clamp(min=1)

    def kernel(x, lengths):
        return mean(x, torch.where(lengths < 0, 0, lengths), period)

    inputs = *draw((4, 32)), torch.tensor([5, 9, 20, 7], device=DEVICE)
    assert check(kernel, lambda x, n: mean(x, n.clamp(min=0)), *inputs, edges=True).status == status


def test_another_formula_may_have_another_gradient_at_a_nan():
    """The second derivative of `abs` also meets torch's tensor of zeros that has no memory."""
    verdict = check(
        lambda x: x.where(x > 0, -x) * (x != 0), torch.abs, *draw((6, 40)), backward=True, edges=True
    )
    assert verdict, verdict.reason


def test_a_gradient_that_has_no_memory_is_compared():
    (x,) = draw((6, 40))
    assert check(torch.sgn, torch.sign, x, backward=True) and check(torch.sign, torch.sgn, x, backward=True)


def test_values_outside_a_losss_domain_accuse_nobody():
    x, p = (each.softmax(-1) for each in draw((6, 40), (6, 40)))

    def kernel(x, p):
        return (p * (p.clamp(min=1e-37).log() - x)).sum()

    assert check(kernel, lambda x, p: F.kl_div(x, p, reduction="sum"), x.log(), p, edges=True)


class State(dict):
    def __init__(self, total):
        super().__init__()
        self.total = total


@pytest.mark.parametrize(("end", "status"), [(None, "ok"), (-1, "wrong")])
def test_a_tensor_in_a_dicts_attribute_is_copied_and_compared(end, status):
    def add(x, state, end=None):
        state.total[:end] += x[:end]
        return 2 * x

    x, total = draw(64, 64)
    verdict = check(add, add, x, state := State(total.clone()), in_place="state", tuning={"end": end})
    assert verdict.status == status and torch.equal(state.total, total)


@pytest.mark.parametrize(("rate", "status"), [(0.1, "ok"), (0.05, "wrong")])
def test_a_buffer_that_no_checkpoint_holds_is_compared(rate, status):
    class Observer(torch.nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate
            self.register_buffer("most", torch.ones(8, device=DEVICE), persistent=False)

        def forward(self, x):
            self.most.lerp_(x.abs().amax(0), self.rate)
            return 2 * x

    assert check(kernel := Observer(rate), Observer(0.1), *draw((4, 8))).status == status
    assert (kernel.most == 1).all()


def test_a_fused_module_need_not_fill_its_references_scratch():
    class Staged(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scratch", torch.zeros(4, 8, device=DEVICE), persistent=False)

        def forward(self, x):
            return self.scratch.copy_(x.exp()) * 2

    class Fused(Staged):
        def forward(self, x):
            return x.exp() * 2

    assert check(Fused(), reference := Staged(), *draw((4, 8))) and not reference.scratch.any()


def test_an_infinity_stands_for_nan_only_where_the_inputs_hold_one():
    (x,) = draw(64)
    assert not check(lambda x: x.log().where(x > 0, -torch.inf), torch.log, x)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Pair(tuple):
    pass


def test_a_copy_keeps_a_containers_attributes():
    def kernel(d, pair):
        d["a"] = 2 * d["a"]
        return d.a + pair[0] * pair.extra

    a, b, c = draw(64, 64, 64)
    (pair := Pair([b])).extra = c
    twin = copy_of((Attributes(a=a), pair))
    assert torch.equal(kernel(*twin), 2 * a + b * c) and twin[1].extra.data_ptr() != c.data_ptr()
