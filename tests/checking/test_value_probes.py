"""Structured values and layouts find their faults, and only where the reference defines a result."""

from dataclasses import make_dataclass

import pytest
import torch

from cells import kernel_file
from edge_runs import probe
from kernelgrid.checking.probes.integers import largest_valid
from kernelgrid.checking.probes.values import changeable
from kernelgrid.contract.operation import Operation

X = "torch.randn(case.shape, dtype=case.dtype, device=case.device)"
ORDER = "torch.randperm(case.shape[0], device=case.device)"
KEEP = "torch.rand(case.shape, device=case.device) < 0.9"

SOURCE = """
import torch
import torch.nn.functional as F

def inputs(case):
    return {inputs}

def packed(x, pitch=None):
    return x.as_strided(x.shape, (pitch or x.shape[1], 1))

def by_tiles(x):
    sums = [part.amax(-1) - part.log_softmax(-1).amax(-1) for part in x.chunk(2, -1)]
    return torch.stack(sums).logsumexp(0)

def assigned(x, i):
    out = torch.zeros_like(x)
    for row, place in enumerate(i.tolist()):
        out[place] = x[row]
    return out

def doubling(prepare):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * prepare(grad))
    return Double.apply

def reference(x, i=None):
    return {reference}

def kernel(x, i=None):
    return {kernel}
"""


def tried(folder, edge, second, reference, kernel, **more):
    source = SOURCE.format(inputs=f"{X}, {second}", reference=reference, kernel=kernel)
    return probe(kernel_file(folder, source, f"k{len(list(folder.iterdir()))}"), edge, **more)


@pytest.mark.parametrize(
    ("edge", "second", "reference", "careless"),
    [
        ("zero_rows", "", "F.normalize(x)", "x / x.norm(dim=1, keepdim=True)"),
        ("offset", "", "x.var(-1, correction=0)", "(x * x).mean(-1) - x.mean(-1) ** 2"),
        ("minus_inf_tile", "", "x.logsumexp(-1)", "by_tiles(x)"),
        ("minus_inf_tile", X, "(x.sin() + i).logsumexp(-1)", "by_tiles(x.sin() + i)"),
        ("masked_tile", KEEP, "x.where(i, -torch.inf).logsumexp(-1)", "by_tiles(x.where(i, -torch.inf))"),
        (
            "masked_tile",
            KEEP,
            "x.masked_fill(i, -torch.inf).logsumexp(-1)",
            "by_tiles(x.masked_fill(i, -torch.inf))",
        ),
        ("index_minus_100", ORDER, "F.nll_loss(x, i)", "F.nll_loss(x, i, reduction='none').mean()"),
        ("index_minus_1", ORDER, "x[i] * (i >= 0)[:, None]", "x[i]"),
        ("repeated_index", ORDER, "x.index_add(0, i, x)", "x + assigned(x, i)"),
        ("row_gaps", "", "2 * x", "2 * packed(x)"),
        ("broadcast", "", "2 * x", "2 * packed(x, x.stride(0) or None)"),
        (
            "positions_axis_1",
            "",
            "x + torch.arange(x.shape[1]).to(x)",
            "x + torch.arange(x.shape[1]).half().to(x)",
        ),
        (
            "positions_axis_0",
            "",
            "x + torch.arange(len(x)).to(x)[:, None]",
            "x + torch.arange(len(x)).to(x)[:, None] % 2048",
        ),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_each_finds_its_fault_and_passes_the_reference(tmp_path, edge, second, reference, careless):
    assert tried(tmp_path, edge, second, reference, reference) == ("ok", "")
    assert tried(tmp_path, edge, second, reference, careless)[0] == "wrong"


@pytest.mark.parametrize("edge", ["upstream_row_gaps", "upstream_broadcast"])
def test_the_upstream_gradient_is_bent_although_the_kernel_refuses_such_inputs(tmp_path, edge):
    for prepare, status in (("packed", "wrong"), ("torch.Tensor.contiguous", "ok")):
        kernel = f"torch._check(x.is_contiguous()) or doubling({prepare})(x)"
        assert tried(tmp_path, edge, "", "2 * x", kernel, backward=True)[0] == status


@pytest.mark.parametrize(
    ("edge", "second", "reference", "reason"),
    [
        ("index_minus_1", ORDER, "x[i]", "from the end"),
        ("index_minus_1", ORDER, "assigned(x, i)", "from the end"),
        ("index_minus_1", ORDER, "F.nll_loss(x, i)", "cannot take it"),
        ("index_minus_100", ORDER, "x[i]", "cannot take it"),
        ("index_minus_1", "torch.tensor([0, 3, 8], device=case.device)", "x * i.sum()", "no input"),
        ("repeated_index", ORDER, "x.index_copy(0, i, 2 * x)", "assigns twice"),
        ("repeated_index", ORDER, "x.index_put((i,), 2 * x)", "assigns twice"),
        ("repeated_index", ORDER, "x.scatter(0, i[:, None].expand_as(x), 2 * x)", "assigns twice"),
        ("repeated_index", ORDER, "assigned(x, i)", "assigns twice"),
        ("zero_rows", "", "x / x.norm(dim=1, keepdim=True)", "NaN"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_what_the_reference_leaves_undefined_never_reaches_the_kernel(
    tmp_path, edge, second, reference, reason
):
    status, sentence = tried(tmp_path, edge, second, reference, "1 / 0")
    assert status == "skipped"
    assert reason in sentence


def test_a_probe_that_compares_nothing_is_skipped(tmp_path):
    status, reason = tried(tmp_path, "negative", "", "x.relu().log() * 0", "x.relu().log() * 0")
    assert (status, reason) == ("skipped", "the reference gives only NaN")
    status, reason = tried(tmp_path, "negative", "", "x.relu().log()", "x.relu().log()")
    assert (status, reason.partition(":")[0]) == ("skipped", "nothing was checked")


def test_an_empty_in_place_kernel_is_skipped(tmp_path):
    source = (
        SOURCE.format(inputs=X, reference="x.mul_(2) is None or None", kernel="x.mul_(2)") + "IN_PLACE = 'x'"
    )
    assert probe(kernel_file(tmp_path, source), "empty") == (
        "skipped",
        "an in-place kernel leaves nothing to compare",
    )


LENGTHS = "torch.randint(2, 60, case.shape[:1], device=case.device)"
SUMS = "torch.stack([row[:n].sum() for row, n in zip(x, i.tolist())])"
BELOW = "(torch.arange(64, device=x.device) < {}[:, None])"


@pytest.mark.parametrize(
    ("edge", "careless"),
    [
        ("integer_0", f"x.where({BELOW.format('i.clamp(min=1)')}, 0).sum(1)"),
        ("integer_1", f"x.where({BELOW.format('(i + (i == 1))')}, 0).sum(1)"),
        ("integer_largest", f"x.where({BELOW.format('(i % 64)')}, 0).sum(1)"),
        ("unread_nan", f"(x * {BELOW.format('i')}).sum(1)"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_lengths_and_what_lies_beyond_them(tmp_path, edge, careless):
    assert tried(tmp_path, edge, LENGTHS, SUMS, f"torch._check(bool(i.max() <= 64)) or {SUMS}") == ("ok", "")
    assert tried(tmp_path, edge, LENGTHS, SUMS, careless)[0] == "wrong"


@pytest.mark.parametrize(
    ("reference", "largest"),
    [
        (lambda x, i, *_: x[i], 39),
        (lambda x, i, *_: x[: i[0]].sum(), 40),
        (lambda x, i, *_: sum(x[each] * (i == each) for each in range(40)), 39),
        (lambda x, i, *_: x[i % 40], 40),
        (lambda x, i, *_: x[0] * i, 40),
    ],
    ids=["index", "length", "compared", "ring", "unbounded"],
)
def test_the_largest_valid_integer_stays_within_the_memory(reference, largest):
    operation = Operation({"kernel": reference, "reference": reference}, torch.device("cpu"))
    x, i = torch.arange(1.0, 41), torch.tensor([7, 3, 9])
    assert largest_valid(operation, (x, i), i) == largest
    assert largest_valid(operation, (x, i, 12), i) == 12


def test_group_sizes_keep_their_sum(tmp_path):
    sums = "torch.stack([part.sum(0) for part in x.split(i.tolist())])"
    assert tried(tmp_path, "integer_0", "torch.tensor([5, 3], device=case.device)", sums, sums) == ("ok", "")


@pytest.mark.parametrize("edge", ["index_minus_1", "integer_0"])
def test_integers_that_only_the_kernel_reads_stay_as_they_are(tmp_path, edge):
    status, reason = tried(tmp_path, edge, LENGTHS, "2 * x", "1 / 0")
    assert (status, reason.partition(",")[0]) == ("skipped", "the reference ignores i")


def test_no_nan_is_put_where_the_reference_reads_and_discards(tmp_path):
    assert tried(tmp_path, "unread_nan", "", "x.where(x > 0, 0)", "x.relu()")[0] == "skipped"


def test_only_a_mere_bundle_has_its_tensors_changed():
    class Sorted:
        def __init__(self, values):
            self.values, self.order = values.sort()

    bundle = make_dataclass("Bundle", ["x"])(torch.ones(2))
    assert [each is bundle.x for each in changeable([Sorted(torch.ones(2)), {"bundle": bundle}])] == [True]
