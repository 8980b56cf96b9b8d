"""The probes of autograd, of histories of calls and of custom operators find their faults, and no others."""

import pytest
import torch

from cells import DEVICE, kernel_file, make_cell
from edge_runs import outcome, probe, probes_of
from kernelgrid.checking.driver import Progress
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.probes import histories
from kernelgrid.checking.trial import prepare_trial
from kernelgrid.checking.verdicts import assess
from kernelgrid.contract.failures import KernelFault
from kernelgrid.contract.operation import Operation
from kernelgrid.runner.session import open_operation

HEAD = """
import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

def draw(case): return torch.randn(case.shape, dtype=case.dtype, device=case.device)
def inputs(case): return (draw(case),)
"""


@pytest.fixture(autouse=True)
def generated_code_stays_out_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


PRODUCT = """
def inputs(case): return draw(case), draw(case)
def reference(x, w): return x * x * w

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        ctx.square = x * x
        return ctx.square * w

    @staticmethod
    @{decorator}
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return 2 * x * w * grad, {for_w}

kernel = Product.apply
"""
AS_IT_IS = "(lambda function: function)"


@pytest.mark.parametrize(
    ("edge", "decorator", "for_w", "status", "reason"),
    [
        *(
            (edge, AS_IT_IS, "x * x * grad", "ok", "")
            for edge in ("frozen_input", "second_backward", "second_derivative")
        ),
        ("frozen_input", AS_IT_IS, "x * x * grad * ctx.needs_input_grad[0]", "wrong", "(with x frozen)"),
        (
            "frozen_input",
            AS_IT_IS,
            "x * x * grad * (1 // ctx.needs_input_grad[0])",
            "refused",
            "ZeroDivision",
        ),
        ("second_backward", AS_IT_IS, "ctx.square.mul_(grad)", "wrong", "in a second backward pass"),
        ("second_backward", AS_IT_IS, "vars(ctx).pop('square') * grad", "refused", "KeyError"),
        ("second_derivative", AS_IT_IS, "ctx.square * grad", "wrong", "the gradient of x"),
        ("second_derivative", "once_differentiable", "ctx.square * grad", "refused", "twice"),
        ("second_derivative", AS_IT_IS, "(ctx.square * grad).detach()", "refused", "grad_fn"),
    ],
)
def test_autograd(tmp_path, edge, decorator, for_w, status, reason):
    path = kernel_file(tmp_path, HEAD + PRODUCT.format(decorator=decorator, for_w=for_w))
    found, sentence = probe(path, edge, backward=True)
    assert found == status, sentence
    assert reason in sentence


# A program adds the number of its first element's group, so its block must lie within one group.
GROUPS = """
OPTIONS = dict(group=64)
def inputs(case): return draw(case), case.options["group"]
def reference(x, group): return x + torch.arange(len(x), device=x.device) // group

def prune(configs, named, **_):
    return [each for each in configs if each.kwargs["BLOCK"] <= {most}]

CONFIGS = [triton.Config(dict(BLOCK=each)) for each in (16, 32, 64)]

@triton.autotune(CONFIGS, {key}, dict(early_config_prune=prune))
@triton.jit
def _add(out, x, n{constant}, group, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    at = first + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + first // group, at < n)

def kernel(out, x, group):
    _add[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](out, x, len(x), group)
"""


def grouped(folder, key=("n", "group"), most="named['group']", constant=""):
    return kernel_file(folder, HEAD + GROUPS.format(key=list(key), most=most, constant=constant))


@pytest.mark.parametrize(("key", "status"), [(("n", "group"), "ok"), (("n",), "wrong")])
def test_an_autotuners_key_must_hold_what_its_pruning_reads(tmp_path, key, status):
    cells = [make_cell(grouped(tmp_path, key), (128,), options=options) for options in ({}, {"group": 16})]
    (cell,) = (each.cell for each in probes_of(*cells) if each.cell.case.edge == "case_after_case")
    found, reason = outcome(cell)
    assert found == status, reason
    assert status == "ok" or "(for 128 float32 group=16, after 128 float32" in reason


@pytest.mark.parametrize(("most", "status"), [("named['group']", "ok"), ("64", "wrong")])
def test_every_config_that_pruning_leaves_is_checked(tmp_path, most, status):
    operation = open_operation(make_cell(grouped(tmp_path, most=most), (128,), options={"group": 32}))
    histories.check_every_config(operation, operation.draw(0), {}, progress := Progress())
    verdict = assess(progress.row)
    assert (verdict.status, len(progress.row["checks"])) == (status, 2 if status == "ok" else 3)
    assert verdict or verdict.reason.startswith("with the autotune config BLOCK=64")


@pytest.mark.gpu
def test_a_config_that_does_not_win_on_this_gpu_is_checked(tmp_path):
    status, reason = probe(
        grouped(tmp_path, most="64"), "autotune_configs", shape=(128,), options={"group": 32}
    )
    assert (status, "BLOCK=64" in reason) == ("wrong", True)


def test_a_size_that_is_a_constant_is_noted(tmp_path):
    assert probe(grouped(tmp_path), "new_sizes", shape=(128,)) == ("ok", "")
    (other := tmp_path / "other").mkdir()
    status, note = probe(grouped(other, constant=": tl.constexpr"), "new_sizes", shape=(128,))
    assert status == "ok"
    assert note.startswith("_add compiles again for each new size" + ", which takes" * (DEVICE != "cpu"))
    assert note.endswith("because `n` is a tl.constexpr")


@pytest.mark.parametrize(
    ("reference", "kernel", "status", "note"),
    [
        ("x / 3", "x / 3", "ok", ""),
        ("x / 3", "x / 3 if len(x) > 1 else x * 0.1 / 0.3", "ok", "a row's bits depend on the batch"),
        ("x - x.mean(0)", "x - x.mean(0)", "skipped", "the reference has no independent rows"),
    ],
)
def test_rows_whose_bits_depend_on_the_batch_are_noted(tmp_path, reference, kernel, status, note):
    path = kernel_file(
        tmp_path, f"{HEAD}\ndef reference(x): return {reference}\ndef kernel(x): return {kernel}"
    )
    found, sentence = probe(path, "batch_invariance")
    assert (found, sentence.partition(":")[0]) == (status, note)


@pytest.mark.parametrize(
    ("name", "fake", "status"),
    [
        ("right", "x.new_empty(x.shape)", "ok"),
        ("shape", "x.new_empty(len(x))", "wrong"),
        ("dtype", "x.half()", "wrong"),
        ("strides", "x.new_empty(x.T.shape).T", "wrong"),
        ("like_the_input", "torch.empty_like(x)", "wrong"),
        ("raising", "1 / 0", "skipped"),
    ],
)
def test_a_registered_fake_must_describe_the_result(tmp_path, name, fake, status):
    source = f"""
def reference(x): return 2 * x
@torch.library.custom_op("probed::{name}", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor: return 2 * x.contiguous()
double.register_fake(lambda x: {fake})
def kernel(x): return double(x)
"""
    found, reason = probe(kernel_file(tmp_path, HEAD + source), "registered_fakes")
    assert found == status, reason


@pytest.mark.gpu
@pytest.mark.parametrize(("outgrown", "status"), [("pass", "ok"), ("SCRATCH.clear()", "wrong")])
def test_a_graph_must_outlive_a_larger_call(tmp_path, outgrown, status):
    source = f"""
SCRATCH = []
def reference(x): return 2 * x + 1
def kernel(x):
    if not SCRATCH or len(SCRATCH[-1]) < x.numel():
        {outgrown}
        SCRATCH.append(x.new_empty(x.numel()))
    return torch.mul(x, 2, out=SCRATCH[-1][: x.numel()].view(x.shape)) + 1
"""
    found, reason = probe(kernel_file(tmp_path, HEAD + source), "graph_replay")
    assert found == status, reason


@pytest.mark.parametrize("is_freed", [False, True])
def test_a_replay_that_writes_to_free_memory_is_wrong(monkeypatch, is_freed):
    """With stand-ins for the graph and the allocator."""
    scratch = torch.empty(64, device=DEVICE)
    free = (scratch if is_freed else scratch.clone()).view(torch.uint8)
    monkeypatch.setattr(histories, "occupy_free_memory", lambda byte: [free.fill_(byte)])
    functions = {"kernel": lambda x: scratch.copy_(x) * 2, "reference": lambda x: x * 2}
    operation, progress = Operation(functions, torch.device(DEVICE)), Progress()
    trial = prepare_trial(operation, (torch.randn(64, device=DEVICE),))
    arguments = GuardedRunner(operation, {}), trial, [lambda: None], lambda call: call, progress
    if is_freed:
        with pytest.raises(KernelFault, match="wrote to memory that it had freed"):
            histories.check_replay(*arguments)
    else:
        histories.check_replay(*arguments)
        assert (assess(progress.row).status, len(progress.row["checks"])) == ("ok", 2)
