"""Modules are judged with their weights and buffers, and stay as they were."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cells import DEVICE, device, kernel_file, make_cell, run_cell, without_baselines
from kernelgrid import bench, check
from kernelgrid.checking.verdicts import judge
from kernelgrid.contract.operation import Operation
from kernelgrid.runner.cell import measure_cell
from kernelgrid.runner.session import Session


class Made(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def x():
    return torch.randn(12, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def norm():
    return nn.LayerNorm(8, device=DEVICE)


def full(*values):
    return nn.Parameter(torch.tensor(values, device=DEVICE).repeat_interleave(8))


KERNELS = {
    "same": (norm, "ok"),
    "renamed": (lambda: Made(lambda s, x: F.layer_norm(x, [8], s.a, s.b), a=full(1.0), b=full(0.0)), "ok"),
    "packed": (lambda: Made(lambda s, x: F.layer_norm(x, [8], *s.both.chunk(2)), both=full(1.0, 0.0)), "ok"),
    "copied": (lambda: Made(lambda s, x: F.layer_norm(x, [8], s.a), ln=norm(), a=full(1.0).data), "ok"),
    "ignoring": (lambda: Made(lambda s, x: F.layer_norm(x, [8]), weight=full(1.0), bias=full(0.0)), "wrong"),
    "ignoring one": (lambda: Made(lambda s, x: F.layer_norm(x, [8], s.ln.weight), ln=norm()), "wrong"),
    "lacking": (lambda: Made(lambda s, x: F.layer_norm(x, [8])), "error"),
    "lacking one": (lambda: Made(lambda s, x: F.layer_norm(x, [8], s.weight), weight=full(1.0)), "error"),
}


def test_constant_weights_are_varied_alike_by_check_and_bench(x):
    reference, kernels = norm(), {name: make() for name, (make, _) in KERNELS.items()}
    expected = {name: status for name, (_, status) in KERNELS.items()}
    assert {name: check(each, reference, x).status for name, each in kernels.items()} == expected
    assert list(bench(kernels, x, reference=reference).status) == list(expected.values())
    assert (reference.weight == 1).all() and not kernels["same"].bias.any()


def test_a_function_that_reads_the_references_weights_must_use_them(x):
    ln = norm()
    weight, copied, kept = ln.weight, ln.bias.clone(), {}

    def fused(x, weight, bias=None):
        return F.layer_norm(x, [8], weight, bias)

    kernels = {
        lambda x: fused(x, ln.weight, ln.bias): "ok",
        partial(fused, weight=ln.weight, bias=ln.bias): "ok",
        lambda x: fused(x, weight): "ok",  # only what it names is varied
        lambda x: fused(x, ln.weight, copied): "ok",
        lambda x: fused(x, kept.setdefault("weight", ln.weight.clone()), ln.bias): "ok",
        lambda x: fused(x, ln.weight): "wrong",
        lambda x: fused(x, None, ln.bias): "wrong",
        lambda x: fused(x, weight * weight): "wrong",
    }
    assert [check(each, ln, x).status for each in kernels] == list(kernels.values())
    assert (ln.weight == 1).all() and (kept["weight"] == 1).all()


def test_constants_are_varied_where_the_reference_is_a_function_of_a_module(x):
    ln = norm()

    def statuses(bias):
        def fused(x, ln):
            return F.layer_norm(x, [8], ln.weight, ln.bias if bias else None)

        kernel = partial(fused, ln=ln)
        calls = [
            (kernel, ln.forward, x),
            (kernel, lambda x: ln(x), x),
            (fused, lambda x, m: m(x), x, norm()),
        ]
        return [check(*each).status for each in calls]

    assert (statuses(bias=True), statuses(bias=False)) == (["ok"] * 3, ["wrong"] * 3)


@pytest.mark.parametrize("backward", [False, True])
def test_a_function_must_update_the_references_buffers_and_give_its_gradients(x, backward):
    bn = nn.BatchNorm1d(8, device=DEVICE)

    def fused(momentum=0.1, use=lambda weight: weight):
        return lambda x: F.batch_norm(
            x, bn.running_mean, bn.running_var, use(bn.weight), bn.bias, True, momentum
        )

    kernels = {"right": fused(), "hasty": fused(0.9), "detached": fused(use=lambda weight: weight.detach())}
    statuses = list(bench(kernels, x, reference=bn, backward=backward).status)
    assert statuses == ["ok", "wrong", "wrong" if backward else "ok"] and not bn.running_mean.any()


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_copy_that_is_kept_by_version_follows_the_varied_weight_and_back(x, is_warm):
    kept = {}

    def forward(self, x):
        weight = kept.setdefault(self.ln.weight._version, self.ln.weight.detach().clone())
        return F.layer_norm(x, [8], weight, self.ln.bias)

    kernel, reference = Made(forward, ln=norm()), norm()
    if is_warm:
        kernel(x)
    pending = reference(x).square().sum()
    assert check(kernel, reference, x) and kernel(x).equal(reference(x))
    pending.backward()


def test_a_weight_that_starts_as_the_identity_is_varied(x):
    def layer(function, **more):
        return Made(lambda s, x: function(s, x).tanh(), w=nn.Parameter(torch.eye(8, device=DEVICE)), **more)

    reference = layer(lambda s, x: x @ s.w)
    assert check(layer(lambda s, x: F.linear(x, s.w.T)), reference, x, backward=True)
    assert check(layer(lambda s, x: F.linear(x, s.t), t=torch.eye(8, device=DEVICE)), reference, x)
    assert check(layer(lambda s, x: F.linear(x, s.w)), reference, x).status == "wrong"
    assert reference.w.equal(torch.eye(8, device=DEVICE))


def test_a_norm_may_be_folded_into_the_layer_before_it(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(DEVICE).eval()
    folded = nn.utils.fuse_linear_bn_eval(*model)
    assert check(Made(lambda s, x: s.folded(x), folded=folded, kept=copy.deepcopy(model)), model, x)
    assert check(folded, model, x).status != "wrong"


def assigning(momentum):
    def forward(self, x):
        self.mean = self.mean.lerp(x.detach().mean(0), momentum)
        return x * self.mean

    module = Made(forward)
    module.register_buffer("mean", torch.zeros(8, device=DEVICE))
    return module


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "make", [assigning, lambda momentum: nn.BatchNorm1d(8, momentum=momentum, device=DEVICE)]
)
def test_the_updates_of_buffers_are_compared(x, make, backward):
    modules = right, wrong, reference = make(0.1), make(0.5), make(0.1)
    before = copy.deepcopy(reference.state_dict())
    addresses = [each.data_ptr() for one in modules for each in one.buffers()]
    statuses = [check(each, reference, x, backward=backward).status for each in (right, reference, wrong)]
    assert statuses == ["ok", "ok", "wrong"]
    assert [each.data_ptr() for one in modules for each in one.buffers()] == addresses
    assert all(each.equal(before[name]) for one in modules for name, each in one.state_dict().items())


def test_a_cumulative_average_starts_from_the_same_count_in_every_call(x):
    reference = nn.BatchNorm1d(8, momentum=None, device=DEVICE)
    assert check(copy.deepcopy(reference), reference, x, backward=True)


def test_a_baseline_with_buffers_compiles_whole_and_once(x):
    reference, graphs = nn.BatchNorm1d(8, device=DEVICE), []
    operation = Operation({"reference": reference, "kernel": copy.deepcopy(reference)}, x.device)
    inputs = operation.gather((x,))
    assert operation.input_names(inputs) == ["input", "running_mean", "running_var"]
    assert len({operation.baseline, operation.baseline}) == 1
    compiled = torch.compile(
        operation.baseline, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert compiled(*inputs).equal(reference(x)) and len(graphs) == 1


def test_the_callers_modules_stay_as_they_were(x):
    table, inner = nn.Embedding(10, 8, max_norm=0.5, device=DEVICE), nn.BatchNorm1d(8, device=DEVICE)
    before = table.weight.clone()
    assert check(table, copy.deepcopy(table), torch.arange(10, device=DEVICE))
    assert check(lambda x: inner(x), lambda x: F.batch_norm(x, None, None, training=True), x)
    assert table.weight.equal(before) and not inner.running_mean.any()


@pytest.mark.parametrize(
    ("kernel", "status"),
    [("nn.BatchNorm1d(8)", "ok"), ("nn.BatchNorm1d(8, momentum=0.5)", "wrong"), ("Ignoring(8)", "wrong")],
)
def test_a_kernel_files_modules_are_judged_likewise(tmp_path, kernel, status):
    source = f"""
    import torch
    from torch import nn
    class Ignoring(nn.BatchNorm1d):
        def forward(self, x):
            return nn.functional.batch_norm(x, self.running_mean, self.running_var, training=True)
    def inputs(case): return torch.randn(case.shape, device=case.device)
    kernel, reference = {kernel}.to({DEVICE!r}), nn.BatchNorm1d(8).to({DEVICE!r})
    """
    file = kernel_file(tmp_path, source)
    assert [run_cell(file, (rows, 8))["status"] for rows in (12, 20)] == [status] * 2


def test_variants_that_hold_the_weights_differently_share_no_truth(tmp_path):
    source = f"""
    import torch
    from torch import nn
    def inputs(case): return torch.randn(case.shape, device=case.device)
    kernel, reference = nn.LayerNorm(8).to({DEVICE!r}), nn.LayerNorm(8).to({DEVICE!r})
    copies = [each.detach().clone() for each in reference.parameters()]
    def packed(x): return nn.functional.layer_norm(x, [8], *copies)
    """
    file, session = kernel_file(tmp_path, source), Session(device())
    for variant in ("kernel", "packed", "kernel"):
        cell = replace(without_baselines(make_cell(file, (12, 8))), variant=variant)
        measure_cell(session, cell, (row := cell.columns()).update)
        assert judge(row, ()) == ("ok", "")
