"""The probes find the usual faults in kernels that pass their configured case."""

import math

import pytest
import torch

import kernelgrid
from cells import DEVICE, bundled, kernel_file, make_cell
from edge_runs import outcome, probe, probes_of
from exhibits import family, formula
from kernelgrid.checking.driver import Progress
from kernelgrid.checking.probes import wide
from kernelgrid.checking.probes.given import check_edges
from kernelgrid.checking.probes.names import VALUES
from kernelgrid.checking.verdicts import assess
from kernelgrid.contract.operation import Operation
from studies import DOUBLE


@pytest.fixture(autouse=True)
def generated_code_stays_out_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def before_launch(line):
    return DOUBLE.replace("    _double[", f"    {line}\n    _double[")


ALIGNED_ONLY = before_launch("x = x.as_strided(x.shape, x.stride(), 0)")
WHOLE_BLOCKS = DOUBLE.replace("triton.cdiv(x.numel(), block)", "x.numel() // block")
NAIVE_SIGMOID = formula("x.sigmoid()", "tl.exp(x) / (1 + tl.exp(x))")
FLUSHING = formula("x * 2", "tl.where(tl.abs(x) < 1.1754944e-38, 0, x * 2)")
THROUGH_HALF = formula("x * 2", "x.to(tl.float16) * 2")
BLOCK = {"block": 32}


@pytest.mark.parametrize(
    ("source", "edge", "dtype", "tuning", "status", "reason"),
    [
        (before_launch("x = x.contiguous()"), "transposed", "float32", BLOCK, "wrong", "are off"),
        (DOUBLE, "sliced", "float32", BLOCK, "wrong", "NaN"),
        (ALIGNED_ONLY, "misaligned", "float32", BLOCK, "wrong", "NaN"),
        (WHOLE_BLOCKS, "width_above_block", "float32", BLOCK, "wrong", "3 of 99 elements"),
        (WHOLE_BLOCKS, "one", "float32", BLOCK, "wrong", "never written"),
        (
            family("elementwise"),
            "width_below_block",
            "float32",
            {"fault": "no_store_mask"},
            "wrong",
            "outside",
        ),
        (before_launch("x.numel() // len(x)"), "empty", "float32", BLOCK, "error", "ZeroDivisionError"),
        (NAIVE_SIGMOID, "special", "float16", None, "wrong", "got nan, expected 1"),
        (FLUSHING, "special", "float32", None, "wrong", "got 0,"),
        (formula("x.relu()", "tl.maximum(x, 0)"), "nonfinite", "float32", None, "wrong", "expected nan"),
        (THROUGH_HALF, "huge", "bfloat16", None, "wrong", "infinite"),
        (THROUGH_HALF, "tiny", "bfloat16", None, "wrong", "512 of 512"),
        (THROUGH_HALF, "mixed_rows", "bfloat16", None, "wrong", "infinite"),
        (THROUGH_HALF, "mixed_columns", "bfloat16", None, "wrong", "infinite"),
        (before_launch("assert x.is_contiguous(), 'no'"), "sliced", "float32", BLOCK, "refused", "Error: no"),
        (before_launch("torch._check(len(x) > 1)"), "one", "float32", BLOCK, "refused", "RuntimeError"),
        (before_launch("x.view(-1)"), "transposed", "float32", BLOCK, "error", "view size"),
        (
            formula("x.view(-1)", "x"),
            "transposed",
            "float32",
            None,
            "skipped",
            "the reference cannot take it",
        ),
        (formula("x", "x", "x / x.max()"), "empty", "float32", None, "skipped", "inputs() cannot take it"),
        (DOUBLE.replace("randn", "ones"), "huge", "int32", BLOCK, "skipped", "no input"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_outcomes(tmp_path, source, edge, dtype, tuning, status, reason):
    found, sentence = probe(kernel_file(tmp_path, source), edge, dtype, tuning)
    assert found == status, sentence
    assert reason in sentence


@pytest.mark.parametrize("operation", ["softmax", "sum"])
@pytest.mark.parametrize("edge", ["nonfinite", "special", "huge", "tiny", "mixed_rows", "mixed_columns"])
def test_awkward_values_accuse_no_right_reduction(tmp_path, operation, edge):
    path, tuning = kernel_file(tmp_path, family("rows")), {"operation": operation, "variant": ""}
    assert outcome(
        make_cell(path, (4, 600), "float32", tuning, options={"operation": operation}, edge=edge)
    ) == (
        "ok",
        "",
    )


@pytest.mark.parametrize(
    ("right", "faulty", "edge", "reason"),
    [
        (
            "result = tl.clamp(",
            "result = tl.where(tl.abs(result) > LIMIT, float('nan'), result)  # ",
            "special",
            "448",
        ),
        ("tl.load(scale)", "tl.abs(tl.load(scale))", "negative", "are off"),
    ],
    ids=["overflow", "sign"],
)
def test_faults_of_an_fp8_store(tmp_path, right, faulty, edge, reason):
    source = bundled("scaled_silu_and_mul").read_text()
    assert right in source
    status, sentence = probe(
        kernel_file(tmp_path, source.replace(right, faulty)), edge, "float16", {"block": 256}
    )
    assert status == "wrong"
    assert reason in sentence


def test_a_gated_kernel_is_tried_on_the_doubled_width():
    status, note = probe(bundled("silu_and_mul"), "width_above_block", "float16", BLOCK)
    assert status == "ok"
    assert note.startswith("tried on 3x66, because the reference cannot take it")


def test_the_shapes_follow_the_largest_case_and_its_tile():
    path, tile = bundled("batch_matmul"), {"block": (64, 32)}
    cases = [((16, 4, 4), "float16"), ((64, 16, 512, 64), "float16"), ((2, 8, 8), "float32")]
    probes = probes_of(*(make_cell(path, *case, tile) for case in cases))
    shapes = {
        each.cell.case.edge: each.cell.case.shape for each in probes if each.cell.case.dtype == "float16"
    }
    assert shapes["transposed"] == (4, 2, 32, 64)
    assert (shapes["rows_below_block"], shapes["width_above_block"]) == ((1, 1, 63, 64), (1, 1, 3, 33))
    assert shapes["long_batch"] == (65536, 1, 16, 64)
    assert 2**31 + 2048 <= math.prod(shapes["wide"]) < 2**31 + 2**15
    later = {each.cell.case.edge for each in probes if each.cell.case.dtype == "float32"}
    assert later == {*VALUES, "positions_axis_0", "positions_axis_1", "positions_axis_2"}
    needs_a_gpu = {each.cell.case.edge for each in probes if not each.path}
    assert needs_a_gpu == (
        {"long_batch", "wide", "graph_replay", "positions_axis_1_65536", "positions_axis_2_65536"}
        if DEVICE == "cpu"
        else set()
    )


def lean(path, tuning=None):
    return outcome(make_cell(path, (10, 4096), "float16", tuning, edge="wide"))


def test_the_lean_check_finds_offsets_that_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(wide, "_CHUNK", 5000)
    wrapping = DOUBLE.replace("x + offsets,", "x + offsets % 32768,")
    status, reason = lean(kernel_file(tmp_path, wrapping), {"block": 4096})
    assert status == "wrong"
    assert "of 40960 elements of the output are off; the first is at [8, 0]" in reason
    assert lean(kernel_file(tmp_path, formula("x.sigmoid()", "tl.sigmoid(x)"), "right")) == ("ok", "")


def test_the_wide_probe_is_skipped_where_memory_is_short(tmp_path):
    cell = make_cell(kernel_file(tmp_path, DOUBLE), (2**32, 4096), "float16", {"block": 4096}, edge="wide")
    status, reason = outcome(cell)
    assert status == "skipped"
    assert "GB of memory" in reason


@pytest.mark.gpu
def test_a_32_bit_length_fails_past_two_billion_elements(tmp_path):
    # It stops short, where overflowing offsets would end this process's CUDA context.
    source = DOUBLE.replace("x.numel()", "min(x.numel(), 2**31 - 4096)")
    status, reason = probe(kernel_file(tmp_path, source), "wide", "float16", {"block": 4096})
    if status == "skipped":
        pytest.skip(reason)
    assert status == "wrong"
    assert "were never written" in reason


@pytest.mark.gpu
def test_a_batch_on_the_grids_second_dimension_fails(tmp_path):
    source = DOUBLE.replace("program_id(0)", "program_id(1)").replace(
        "(triton.cdiv(x.numel(), block),)", "(1, len(x))"
    )
    status, reason = probe(kernel_file(tmp_path, source), "long_batch", tuning={"block": 64})
    assert status == "error"
    assert "invalid argument" in reason


MASKED = """
import torch

def inputs(case):
    return torch.randn(case.shape, dtype=case.dtype, device=case.device),

def reference(x):
    return (x * (torch.arange(x.size(1), device=x.device) < x.size(1) // 2)).{0}(1)

def kernel(x):
    return {1}
"""


@pytest.mark.parametrize(
    ("reduction", "result", "status"),
    [
        ("sum", "x[:, : x.size(1) // 2].sum(1)", "ok"),
        ("sum", "x[:, : x.size(1) // 2].nansum(1)", "wrong"),
        ("amax", "x[:, : x.size(1) // 2].amax(1).clamp(min=0)", "ok"),
        ("amax", "x[:, : x.size(1) // 2].nan_to_num(0, torch.inf).amax(1).clamp(min=0)", "wrong"),
    ],
)
def test_a_nan_is_demanded_only_where_the_result_depends_on_it(tmp_path, reduction, result, status):
    path = kernel_file(tmp_path, MASKED.format(reduction, result))
    assert outcome(make_cell(path, (64, 16), "float32", {}, edge="nonfinite"))[0] == status


def test_values_that_leave_the_reference_only_nan_accuse_nobody(tmp_path):
    path = kernel_file(tmp_path, formula("x * x / (x * x)", "x * 0"))
    assert probe(path, "huge", "float32", None) == ("skipped", "the reference overflows, and gives only NaN")
    assert probe(path, "negative", "float32", None)[0] == "wrong"


GATHER = """
import torch

def inputs(case):
    table = torch.randn(case.shape, device=case.device)
    return table, torch.randint(len(table) - 1, (8,), device=case.device)

def reference(table, index):
    return table[index]

def kernel(table, index):
    return table[index % {}]
"""


@pytest.mark.parametrize(("period", "status"), [(1000, "ok"), (999, "wrong")])
def test_the_wide_probe_reaches_a_tables_last_row(tmp_path, period, status):
    assert (
        outcome(make_cell(kernel_file(tmp_path, GATHER.format(period)), (1000, 1024), edge="wide"))[0]
        == status
    )


def test_the_wide_probe_asks_for_no_memory_for_what_does_not_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(wide, "_free_bytes", lambda device: 2 * 1000 * 4096 * 4)
    assert (
        outcome(make_cell(kernel_file(tmp_path, GATHER.format(999)), (1000, 4096), edge="wide"))[0] == "wrong"
    )


def test_each_named_size_but_a_heads_becomes_65536():
    sizes = {"B": 4, "H": 32, "H_kv": 8, "S": 4096, "D": 128}
    cell = make_cell(bundled("decode_attention"), sizes.values(), dim_names=tuple(sizes))
    cases = {each.cell.case.edge: each.cell.case.dims for each in probes_of(cell)}
    for name in ("H", "H_kv", "S"):
        dims = cases[f"positions_{name}_65536"]
        assert dims[name] >= 65536 and dims["H"] % dims["H_kv"] == 0
    assert "positions_D_65536" not in cases


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_norm_may_round_before_its_weight_but_not_square_in_half_precision(dtype):
    def norm(x, weight, squared_in=torch.float32):
        scale = (x.to(squared_in).square().float().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (x * scale).to(x.dtype) * weight

    def reference(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    torch.manual_seed(0)
    inputs = torch.randn(16, 512, dtype=dtype, device=DEVICE), torch.randn(512, dtype=dtype, device=DEVICE)
    assert kernelgrid.check(norm, reference, *inputs, edges=True)
    assert not kernelgrid.check(norm, reference, *inputs, edges=True, tuning={"squared_in": torch.float16})


def test_check_runs_the_probes_on_a_callers_own_inputs():
    def status_and_reason(kernel):
        operation = Operation({"kernel": kernel, "reference": torch.sigmoid}, torch.device(DEVICE))
        check_edges(operation, (torch.randn(8, 64, device=DEVICE),), {}, progress := Progress())
        return (verdict := assess(progress.row)).status, verdict.reason or verdict.notes

    status, reason = status_and_reason(lambda x: x.exp() / (1 + x.exp()))
    assert (status, "under the probe `nonfinite`" in reason) == ("wrong", True)

    def refusing(x):
        assert x.is_contiguous()
        return x.sigmoid()

    status, note = status_and_reason(refusing)
    assert (status, "refused these probes: transposed, sliced" in note) == ("ok", True)


def test_a_long_axis_is_skipped_at_once_where_the_work_grows_with_its_square(tmp_path):
    path = kernel_file(tmp_path, formula("x.T @ x", "x"))
    status, reason = outcome(make_cell(path, (1, 65536), edge="positions_axis_1_65536"))
    assert (status, reason) == ("skipped", "the reference would make a tensor of 4.3e+09 elements")
