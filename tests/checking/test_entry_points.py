"""The same inputs get the same verdict from a study and from `check`."""

import runpy
import time
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import kernelgrid
from cells import DEVICE, kernel_file, run_cell
from kernelgrid.checking.driver import Progress, check_kernel
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.trial import prepare_trial
from kernelgrid.checking.verdicts import assess
from kernelgrid.contract.operation import Operation

HEAD = """
import torch
def draw(case): return torch.randn(case.shape, device=case.device).to(case.dtype)
"""
FILES = {
    "an overflowing sum": (
        """
def inputs(case): return (draw(case).abs() + 3000,)
def reference(x): return x.sum(-1)
def kernel(x): return x.float().sum(-1).half()
""",
        False,
        "error",
    ),
    "a list without gradients": (
        """
def inputs(case): return draw(case), [draw(case)]
def reference(x, tables): return x * tables[0]
def kernel(x, tables): return x * tables[0].detach()
""",
        True,
        "wrong",
    ),
    "work skipped while a sample repeats": (
        """
def inputs(case): return draw(case), draw(case)
def reference(x, w): return x @ w.T
def kernel(x, w, last={}):
    if last.get("key") != (key := (w.data_ptr(), w.flatten()[::16].tolist())):
        last.update(key=key, w=w.clone())
    return x @ last["w"].T
""",
        False,
        "wrong",
    ),
    "a weight kept by its address": (
        """
def inputs(case): return draw(case), draw(case)
def reference(x, w): return x @ w.T
def kernel(x, w, last={}):
    if last.get("key") != (key := w.data_ptr()):
        last.update(key=key, w=w.clone())
    return x @ last["w"].T
""",
        False,
        "wrong",
    ),
    "a weight kept by all its values": (
        """
def inputs(case): return draw(case), draw(case)
def reference(x, w): return x @ w.T
def kernel(x, w, last={}):
    if last.get("key") != (key := w.tolist()):
        last.update(key=key, w=w.clone())
    return x @ last["w"].T
""",
        False,
        "ok",
    ),
    "many results kept by a sample of the values": (
        """
def inputs(case): return (draw(case),)
def reference(x): return x * 2
def kernel(x, kept={}): return kept.setdefault(tuple(x.flatten()[::32].tolist()), x * 2).clone()
""",
        False,
        "wrong",
    ),
    **{
        f"a result kept by {key} alone": (
            f"""
def inputs(case): return draw(case), draw(case)
def reference(x, y): return x * y
def kernel(x, y, last={{}}):
    if last.get("key") != (key := {key}.tolist()):
        last.update(key=key, result=x * y)
    return last["result"].clone()
""",
            False,
            "wrong",
        )
        for key in "xy"
    },
    "an input that only the reference needs": (
        """
def inputs(case): return draw(case), (w := draw(case)), -w
def reference(x, w, packed): return x * w
def kernel(x, w, packed): return -x * packed
""",
        False,
        "ok",
    ),
    "a remembered result": (
        """
def inputs(case): return (draw(case),)
def reference(x): return x * 2
def kernel(x, kept={}): return kept.setdefault(x.data_ptr(), x * 2).clone()
""",
        False,
        "wrong",
    ),
}


@pytest.mark.parametrize(("source", "backward", "status"), FILES.values(), ids=FILES)
def test_a_study_and_a_call_agree(tmp_path, source, backward, status):
    path = kernel_file(tmp_path, HEAD + source)
    names = runpy.run_path(str(path))
    inputs = names["inputs"](SimpleNamespace(shape=(4, 64), dtype=torch.float16, device=DEVICE))
    verdict = kernelgrid.check(names["kernel"], names["reference"], *inputs, backward=backward)
    assert (run_cell(path, (4, 64), "float16", backward=backward)["status"], verdict.status) == (status,) * 2


def test_a_study_finds_many_results_that_are_kept_by_one_input(tmp_path):
    source = """
def inputs(case): return draw(case), draw(case)
def reference(x, y): return x * y
def kernel(x, y, kept={}): return kept.setdefault(str(x.tolist()), x * y).clone()
"""
    assert "one input only" in run_cell(kernel_file(tmp_path, HEAD + source), (4, 64), "float16")["reason"]


@pytest.mark.parametrize(
    ("key", "status"), [("table.tolist()", "wrong"), ("table.tolist(), at.tolist()", "ok")]
)
def test_a_study_finds_a_kept_result_whose_key_lacks_the_indices(tmp_path, key, status):
    source = f"""
def inputs(case): return draw(case), torch.randint(4, (32,), device=case.device)
def reference(table, at): return table[at]
def kernel(table, at, kept={{}}):
    if kept.get("key") != (key := ({key})):
        kept.update(key=key, result=table[at])
    return kept["result"].clone()
"""
    assert run_cell(kernel_file(tmp_path, HEAD + source), (4, 64), "float16")["status"] == status


def test_keyword_inputs_reach_both_functions_and_have_their_gradients_checked():
    def reference(x, *, weight, eps):
        return x * weight + eps

    def frozen(x, *, weight, eps):
        return reference(x, weight=weight.detach(), eps=eps)

    x, weight = torch.randn(2, 64, device=DEVICE)
    keywords = {"kwargs": {"weight": weight, "eps": 0.5}, "backward": True}
    assert kernelgrid.check(reference, reference, x, **keywords)
    assert "the gradient of weight" in kernelgrid.check(frozen, reference, x, **keywords).reason
    assert kernelgrid.check(frozen, reference, x, differentiate="x", **keywords)
    with pytest.raises(TypeError, match="both"):
        kernelgrid.check(reference, reference, x, tuning={"eps": 1}, **keywords)


@triton.jit
def _double_through(table, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * BLOCK + at, 2 * tl.load(row + at))
    tl.store(row + at, tl.zeros([BLOCK], tl.float32))


def test_a_table_of_addresses_points_at_the_guarded_copies():
    def reference(rows, table):
        doubled = 2 * torch.stack(rows)
        for row in rows:
            row.zero_()
        return doubled

    def kernel(rows, table):
        _double_through[(2,)](table, out := torch.empty(2, 64, device=DEVICE), 64)
        return out

    rows = [torch.randn(64, device=DEVICE) for _ in range(2)]
    table = torch.tensor([each.data_ptr() for each in rows], device=DEVICE)
    verdict = kernelgrid.check(kernel, reference, rows, table, in_place="rows")
    assert verdict, verdict.reason
    assert all(each.all() for each in rows)


class Pointer:
    def __init__(self, tensor):
        self.address, self.dtype = tensor.data_ptr(), tensor.dtype

    def data_ptr(self):
        return self.address


@triton.jit
def _scale(out, x, factor, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), factor * tl.load(x + tl.arange(0, BLOCK)))


@pytest.mark.parametrize(("factor", "status"), [(2, "ok"), (3, "wrong")])
def test_any_object_with_a_data_ptr_is_a_pointer(factor, status):
    def kernel(x, pointer):
        _scale[(1,)](Pointer(out := torch.empty_like(x)), x=pointer, factor=factor, BLOCK=64)
        return out

    x = torch.randn(64, device=DEVICE)
    assert kernelgrid.check(kernel, lambda x, pointer: 2 * x, x, Pointer(x)).status == status


def test_a_slow_kernel_in_the_interpreter_drops_passes_and_says_so():
    calls = []

    def kernel(x):
        calls.append(time.sleep(0.2))
        return 2 * x

    operation = Operation({"kernel": kernel, "reference": lambda x: 2 * x}, torch.device("cpu"))
    trial = prepare_trial(operation, (torch.randn(64),))
    progress = Progress(deadline=time.monotonic() + 0.8)
    check_kernel(GuardedRunner(operation, {}), trial, progress, meanwhile=kernel)
    assert (assess(progress.row).status, len(calls)) == ("ok", 1)
    assert "timing, a change of each input, the later calls" in progress.row["notes"]
