"""check, assert_right, bench and load."""

import copy
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn

import kernelgrid
from cells import DEVICE, ROOT
from kernelgrid.api.benchmark import bench_table
from kernelgrid.store.tables import StoreError


def randn(*shape, **more):
    return torch.randn(*shape, device=DEVICE, **more)


def product(x, w):
    return x @ w


def without_the_last_term(x, w):
    return x[:, :-1] @ w[:-1]


def doubling(x):
    return x.mul_(2)


def test_importing_loads_nothing_heavy():
    code = (
        "import sys, kernelgrid; assert not [each for each in sys.modules if 'kernelgrid.' in each]\n"
        "import kernelgrid.api.pytest_plugin, kernelgrid.cli.command, pydoc\n"
        "assert 'check(kernel' in pydoc.plain(pydoc.render_doc(kernelgrid))\n"
        "assert not {'torch', 'triton', 'pandas'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT / "src")}, check=True
    )


def state():
    generators = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if DEVICE == "cuda" else [])]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(DEVICE)
    settings = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    return [each.tolist() for each in generators], modes, settings


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "mode", [nullcontext, torch.no_grad, torch.inference_mode, partial(torch.autocast, DEVICE)]
)
def test_the_caller_is_left_as_it_was(mode, backward):
    x = randn(8, 16, requires_grad=True)
    with mode():
        w = randn(16, 4)
        values, before = (x.clone(), w.clone()), state()
        right = kernelgrid.check(torch.mm, product, x, w, backward=backward)
        wrong = kernelgrid.check(without_the_last_term, product, x, w, backward=backward)
        table = kernelgrid.bench({"mm": torch.mm}, x, w, reference=product, backward=backward)
        assert state() == before
    assert (right.status, right.precision, bool(right)) == ("ok", "full", True)
    assert (wrong.status, bool(wrong), list(table.status)) == ("wrong", False, ["ok"])
    assert x.equal(values[0]) and w.equal(values[1])
    assert (x.requires_grad, x.grad, w.requires_grad) == (True, None, False)


def test_what_a_kernel_does_to_the_process_is_undone():
    def careless(x):
        torch.manual_seed(1)
        torch.set_float32_matmul_precision("high")
        torch.set_default_dtype(torch.float16)
        raise SystemExit(3)

    x = randn(8)
    before = state()
    assert "called exit(3)" in kernelgrid.check(careless, torch.relu, x).reason
    assert state() == before


def test_keywords_and_out():
    x, check = randn(6, 9), kernelgrid.check
    kept = x.clone()
    assert check(lambda out, x, by: torch.mul(x, by, out=out), lambda x: 3 * x, x, tuning={"by": 3})
    assert check(doubling, doubling, x, in_place="x")
    assert check(lambda x, half: 4 * half, lambda x: 2 * x, x, kernel_arguments=lambda x: {"half": x / 2})
    for kernel, keywords in [
        (lambda x: x.exp().flip(1), {"canonical": lambda y: y.sort().values}),
        (lambda x: x.exp().half().float(), {"tolerance": {"precision": "reduced"}}),
    ]:
        assert [check(kernel, torch.exp, x, **given).status for given in ({}, keywords)] == ["wrong", "ok"]
    constant_w = partial(check, lambda x, w: x * w.detach(), lambda x, w: x * w, x, x + 1, backward=True)
    assert "the gradient of w" in constant_w().reason
    assert constant_w(differentiate=["x"])
    assert x.equal(kept)


@pytest.mark.parametrize(
    ("kernel", "reference", "keywords", "words"),
    [
        (doubling, lambda x: 2 * x, {}, "in_place= does not declare"),
        (doubling, doubling, {}, "pass in_place=('x',)"),
        (doubling, doubling, {"in_place": "y"}, "in_place= names 'y'"),
        (torch.exp, torch.exp, {"backward": True, "differentiate": "y"}, "differentiate= names 'y'"),
        (torch.exp, torch.exp, {"independent": 3}, "independent= must name"),
        (lambda x: x.exp(), torch.exp, {"tuning": {"warps": 4}}, "remove it from tuning="),
        (
            lambda x, block: x.exp(),
            torch.exp,
            {},
            "(1 inputs): missing a required argument: 'block'; pass tuning=",
        ),
        (torch.exp, nn.Dropout(), {}, "call eval() on a module"),
    ],
)
def test_a_reason_names_the_keyword(kernel, reference, keywords, words):
    assert words in kernelgrid.check(kernel, reference, randn(64), **keywords).reason


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((torch.exp, torch.exp, 3.0), {}, "no tensor"),
        ((torch.exp, torch.ones(2), torch.ones(2)), {}, "`reference` must be a function"),
        ((torch.exp, None, torch.ones(2)), {}, "`reference` must be a function"),
        ((torch.exp, torch.exp, torch.ones(2, device="meta")), {}, "meta"),
        ((torch.exp, torch.exp, torch.ones(2)), {"block": 4}, "tuning={'block'"),
        ((torch.exp, torch.exp, torch.ones(2)), {"tolerance": {"atol": 1}}, "`tolerance` is unusable"),
    ],
)
def test_unusable_arguments_are_refused(arguments, keywords, words):
    with pytest.raises((TypeError, ValueError)) as raised:
        kernelgrid.check(*arguments, **keywords)
    assert words in str(raised.value)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_modules(dtype, backward):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 16, bias=False), nn.BatchNorm1d(16), nn.GELU()).to(DEVICE, dtype)
    x, kept = randn(24, 32, dtype=dtype), copy.deepcopy(model.state_dict())
    right, wrong = copy.deepcopy(model), copy.deepcopy(model)
    wrong[2] = nn.ReLU()
    verdict = kernelgrid.check(right, model, x, backward=backward)
    assert verdict and "against eager" not in verdict.notes
    assert kernelgrid.check(wrong, model, x, backward=backward).status == "wrong"
    for module in (model, right):
        assert all(each.equal(kept[name]) for name, each in module.state_dict().items())
        assert all(each.grad is None and each.dtype == dtype for each in module.parameters())


def test_a_parameters_gradient_is_checked_or_said_not_to_be():
    class Frozen(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias.detach()

    model, frozen, x = nn.Linear(8, 4, device=DEVICE), Frozen(8, 4, device=DEVICE), randn(5, 8)
    frozen.load_state_dict(model.state_dict())
    assert "the gradient of bias" in kernelgrid.check(frozen, model, x, backward=True).reason
    assert "the gradient of bias" in kernelgrid.check(lambda x: frozen(x), model, x, backward=True).reason
    weight, bias = (each.detach() for each in model.parameters())
    verdict = kernelgrid.check(lambda x: x @ weight.T + bias, model, x, backward=True)
    assert verdict and "no gradient is checked for weight, bias" in verdict.notes


def test_edges():
    def naive(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    x, softmax = randn(4, 16), partial(torch.softmax, dim=-1)
    assert kernelgrid.check(naive, softmax, x)
    table = kernelgrid.bench({"naive": naive, "right": softmax}, x, reference=softmax, edges=True)
    assert list(table.status) == ["wrong", "ok"] and "under the probe" in table.reason[0]


def test_assert_right():
    x, w = randn(8, 16), randn(16, 4)
    kernelgrid.assert_right(torch.mm, product, x, w)
    with pytest.raises(AssertionError, match=r"(?s)without_the_last_term is wrong: .*8x16 float32, 16x4"):
        kernelgrid.assert_right(without_the_last_term, product, x, w)

    def too_large(x, w):
        raise RuntimeError("too many resources requested for launch")

    with pytest.raises(AssertionError, match="was skipped"):
        kernelgrid.assert_right(too_large, product, x, w)


def test_bench_has_a_row_for_each_variant():
    def into(out, x, w):
        torch.mm(x, w, out=out)

    x, w = randn(8, 16), randn(16, 4)
    variants = {"<b>": without_the_last_term, "mm": torch.mm, "raises": lambda x, w: 1 / 0, "into": into}
    table = kernelgrid.bench(variants, x, w, reference=product)
    assert isinstance(table, pd.DataFrame) and list(table.variant) == list(variants)
    assert list(table.status) == ["wrong", "ok", "error", "ok"]
    timed = [False, DEVICE != "cpu"] * 2
    assert list(table.time_us.notna()) == list(table.speedup.notna()) == timed
    assert table.reason[0] in repr(table)
    assert "&lt;b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_()

    unchecked = kernelgrid.bench(variants, x, w)
    assert list(unchecked.status) == ["skipped", "skipped", "error", "error"]
    assert unchecked.speedup.isna().all()


def test_a_table_with_times_shows_them():
    rows = [
        {"variant": "a", "status": "ok", "time_us": 2.345, "speedup": 2.0, "baseline_us": 4.69},
        {"variant": "b", "status": "wrong", "reason": "off"},
    ]
    table = bench_table(rows, [])
    assert [each.split() for each in repr(table).splitlines()] == [
        ["variant", "status", "time_us", "speedup", "baseline_us"],
        ["a", "ok", "2.35", "2.00", "4.69"],
        ["b", "wrong"],
        ["b:", "off"],
    ]
    table["mine"] = 1
    assert "mine" in table._repr_html_()


def test_load_takes_results_or_a_study(tmp_path):
    shutil.copytree(ROOT / "results/reference/h100", tmp_path / "results")
    assert (
        len(kernelgrid.load(tmp_path).validation) == len(kernelgrid.load(tmp_path / "results").validation) > 0
    )
    for folder, words in [
        (tmp_path / "none", "does not exist"),
        (tmp_path / "results/validation.parquet", "is a file"),
        (ROOT / "results/reference", "name one of .*h200"),
        (ROOT / "docs", "snakemake"),
    ]:
        with pytest.raises(StoreError, match=words):
            kernelgrid.load(folder)
