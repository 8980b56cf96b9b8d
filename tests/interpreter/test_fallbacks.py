"""A wrapper whose Triton kernel never ran is not `ok`, and code that has no reason to launch one is."""

import cProfile
import sys
import textwrap

import pytest
import torch
import triton

import kernelgrid
from cells import kernel_file, run_cell
from kernelgrid.contract.kernel_file import load
from kernelgrid.interpreter.simulation import watching

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="needs the interpreter")

COMMON = """
import torch, triton, triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

@triton.jit
def _neg(out, x, n):
    at = tl.arange(0, 16)
    tl.store(out + at, -tl.load(x + at, at < n), at < n)

def neg(x):
    _neg[(1,)](out := torch.empty_like(x), x, x.numel())
    return out

def slow(x):
    return torch.neg(x)

reference = torch.neg
inputs = lambda case: torch.randn(case.shape)
"""

FALLING_BACK = {
    "an expression": "kernel = lambda x: neg(x) if x.is_cuda else x.neg()",
    "an early return": """
        def kernel(x):
            if x.device.type != "cuda":
                return slow(x)
            return neg(x)
    """,
    "a variable": """
        def kernel(x):
            here = x.is_cpu or x.numel() < 2
            if not here:
                y = neg(x)
            else:
                y = -x
            return y
    """,
    "a helper": """
        def suits(*tensors):
            return all(each.get_device() >= 0 for each in tensors)

        def kernel(x):
            return neg(x) if suits(x) else -x
    """,
    "a table": """
        KERNELS = {"cuda": neg, "cpu": slow}
        kernel = lambda x: KERNELS[x.device.type](x)
    """,
    "a late import": """
        def kernel(x):
            if x.is_cuda:
                from my_kernels import fast
                return fast(x)
            return -x
    """,
    "a choice at import": "kernel = neg if torch.cuda.is_available() else slow",
    "a flag from import": """
        FAST = torch.cuda.is_available()
        kernel = lambda x: neg(x) if FAST else -x
    """,
    "a function that chooses at import": """
        def choose():
            return neg if torch.cuda.is_available() else torch.neg

        chosen = choose()
        kernel = lambda x: chosen(x)
    """,
    "a kernel that is never defined": """
        if torch.cuda.is_available():
            @triton.jit
            def _other(x): ...
            def kernel(x): return _other[(1,)](x)
        else:
            def kernel(x): return -x
    """,
    "a module": """
        class Neg(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return neg(x)

        class Layer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.run = self.fused if torch.cuda.is_available() else slow
            def fused(self, x): return Neg.apply(x)
            def forward(self, x): return self.run(x)

        kernel = Layer()
    """,
    "a custom operator": """
        @torch.library.custom_op("fallbacks::neg", mutates_args=())
        def operator(x: torch.Tensor) -> torch.Tensor:
            return neg(x) if x.is_cuda else -x

        kernel = lambda x: operator(x)
    """,
    "a custom operator's CPU kernel": """
        @torch.library.custom_op("fallbacks::by_device", mutates_args=(), device_types="cuda")
        def operator(x: torch.Tensor) -> torch.Tensor:
            return neg(x)

        @operator.register_kernel("cpu")
        def _(x):
            return -x

        kernel = lambda x: operator(x)
    """,
    "a method for each device": """
        class Layer(torch.nn.Module):
            def forward_cuda(self, x): return neg(x)
            def forward_cpu(self, x): return -x
            def forward(self, x): return getattr(self, f"forward_{x.device.type}")(x)

        kernel = Layer()
    """,
    "and, or": "kernel = lambda x: (x.is_cuda and neg or slow)(x)",
    "a custom operator's CUDA kernel": """
        @torch.library.custom_op("fallbacks::for_cuda", mutates_args=())
        def operator(x: torch.Tensor) -> torch.Tensor:
            return -x

        operator.register_kernel("cuda")(neg)
        kernel = lambda x: operator(x)
    """,
    "a local custom operator's CUDA kernel": """
        def make():
            @torch.library.custom_op("fallbacks::local", mutates_args=())
            def local(x: torch.Tensor) -> torch.Tensor:
                return -x

            local.register_kernel("cuda")(neg)
            return local

        kernel = make()
    """,
    "a caught exception": """
        def kernel(x):
            try:
                torch.cuda.current_stream()
                return neg(x)
            except Exception:
                return -x
    """,
    "a caught assertion": """
        def kernel(x):
            try:
                assert x.is_cuda
                return neg(x)
            except AssertionError:
                return -x
    """,
}

INNOCENT = {
    "plain torch beside a kernel": "kernel = slow",
    "a device that is passed on": "kernel = lambda x: torch.zeros(x.shape, device=x.device).to(DEVICE) - x",
    "plain torch on both sides": "kernel = lambda x: x.neg() if x.is_cuda else slow(x)",
    "compiled torch": "kernel = torch.compile(lambda x: x.neg() if x.is_cuda else -x, backend='eager')",
    "a fallback for small sizes": "kernel = lambda x: neg(x) if x.numel() > 8 else -x",
    "a launch in the interpreter": """
        kernel = lambda x: neg(x) if x.is_cuda or triton.knobs.runtime.interpret else -x
    """,
    "a launch, and another for a third device": """
        def kernel(x):
            if x.is_cuda or triton.knobs.runtime.interpret:
                y = neg(x)
            elif x.device.type == "xpu":
                y = neg(x.contiguous())
            else:
                y = -x
            return y
    """,
    "a launch whose grid a GPU would take from the compiled kernel": """
        def kernel(x):
            programs = _neg.warmup(x, x, 1, grid=(1,)).n_regs if x.is_cuda else 1
            _neg[(programs,)](out := torch.empty_like(x), x, x.numel())
            return out
    """,
    "a second launch that the sizes make needless": """
        def kernel(x):
            processors = torch.cuda.get_device_properties(0).multi_processor_count if x.is_cuda else 4
            splits = min(processors, 1)
            out = neg(x)
            if splits == 1:
                return out.contiguous()
            return neg(-out)
    """,
    "a second launch for an argument that is absent": """
        def kernel(x, more=None):
            out = neg(x)
            if more is not None and (x.is_cuda or triton.knobs.runtime.interpret):
                return neg(out)
            return out.contiguous()
    """,
    "a handler that is never reached": """
        def kernel(x):
            if x.numel() < 16:
                return -x
            try:
                return neg(x)
            except triton.OutOfResources:
                return -x
    """,
    "a launch that is chosen first": """
        def kernel(x):
            chosen = neg if x.is_cuda or triton.knobs.runtime.interpret else slow
            return chosen(x)
    """,
    "an early return for empty inputs": """
        def kernel(x):
            if not x.is_cuda and not triton.knobs.runtime.interpret:
                raise ValueError("needs a GPU")
            programs = 132 if x.is_cuda else 4
            out = torch.empty(x.shape, device=x.device)
            if out.numel() == 0:
                return out
            if x.is_cuda:
                torch.cuda.set_device(x.device)
            _neg[(programs,)](out, x, x.numel())
            return out
    """,
}


def written(folder, source):
    return kernel_file(folder, COMMON + textwrap.dedent(source))


@pytest.mark.parametrize("how", FALLING_BACK)
def test_a_kernel_that_never_ran_needs_a_gpu(tmp_path, how):
    module = load(str(written(tmp_path, FALLING_BACK[how]))).module
    verdict = kernelgrid.check(module.kernel, torch.neg, torch.randn(8))
    assert verdict.status == "skipped", verdict.reason
    assert verdict.reason.startswith("needs a GPU: no Triton kernel was launched")


LEAVING_OUT = {
    "a second step": "kernel = lambda x: neg(y) if (y := neg(-x)).is_cuda else -y",
    "a first step": """
        def kernel(x):
            if x.is_cuda:
                y = neg(x)
            else:
                y = -x
            return neg(-y)
    """,
    "the backward pass": """
        class Neg(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return neg(x)

            @staticmethod
            def backward(ctx, grad):
                if not grad.is_cuda:
                    return -grad
                return neg(grad)

        kernel = Neg.apply
    """,
}


@pytest.mark.parametrize("how", LEAVING_OUT)
def test_one_launch_does_not_stand_for_another_that_was_left_out(tmp_path, how):
    module = load(str(written(tmp_path, LEAVING_OUT[how]))).module
    verdict = kernelgrid.check(module.kernel, torch.neg, torch.randn(8), backward="backward" in how)
    assert (verdict.status, "was left out, because of `" in verdict.reason) == ("skipped", True), (
        verdict.reason
    )


def test_a_study_names_the_condition_and_its_line(tmp_path):
    row = run_cell(written(tmp_path, FALLING_BACK["an expression"]), (8,))
    assert row["status"] == "skipped" and row["reason"].endswith("`x.is_cuda` at candidate.py:20")


@pytest.mark.parametrize("how", INNOCENT)
def test_other_code_stays_ok(tmp_path, how):
    module = load(str(written(tmp_path, INNOCENT[how]))).module
    verdict = kernelgrid.check(module.kernel, torch.neg, torch.randn(0 if "empty" in how else 8))
    assert verdict.status == "ok", verdict.reason


def test_the_callers_profiler_goes_on():
    def afterwards():
        pass

    with cProfile.Profile() as profiler:
        with watching():
            pass
        afterwards()
    assert afterwards.__code__ in [each.code for each in profiler.getstats()] and sys.getprofile() is None
