"""Each kind of verdict, on the smallest functions that show it."""

import json
import time

import pytest
import torch
import torch.nn.functional as F

from cells import DEVICE, bundled, kernel_file, run_cell
from kernelgrid.checking import relaunch
from kernelgrid.checking.patterns import name_pattern
from kernelgrid.checking.reference import slices
from kernelgrid.checking.trial import prepare_trial
from kernelgrid.contract.operation import Operation
from kernelgrid.store.spec import Tolerance
from workloads import FP8, SDPA, Workload, attention, each, in_float32, rotary

BF16, FP32 = torch.bfloat16, torch.float32


def check(kernel, reference, *shapes, dtype=FP32, backward=False, inputs=None, **names):
    workload = Workload(inputs or each(*shapes or [(64, 256)]), reference, kernel, backward, names=names)
    return workload.check(workload.draw(dtype))


def chain(a, b):
    """Adds in the result's type, 16 terms at a time."""
    return sum((x.float() @ y.float()).to(a.dtype) for x, y in zip(a.split(16, 1), b.split(16), strict=True))


def truncated_to_tf32(x):
    return (x.view(torch.int32) & ~0x1FFF).view(FP32)


PRODUCT = (64, 2048), (2048, 64)
MULTIPLY_ADD = lambda x, a, b: x * a + b  # noqa: E731


def test_precision_says_which_test_passed_and_full_can_be_demanded():
    def verdict(kernel, **names):
        return check(kernel, in_float32(MULTIPLY_ADD), *[(64, 256)] * 3, dtype=torch.float16, **names)

    assert verdict(in_float32(MULTIPLY_ADD), TOLERANCE={"precision": "full"}).precision == "full"
    assert verdict(MULTIPLY_ADD).precision == "working"
    assert "working precision only" in verdict(MULTIPLY_ADD, TOLERANCE={"precision": "full"}).reason
    assert verdict(MULTIPLY_ADD, TOLERANCE={"element": 3}).status == "wrong"


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (chain, BF16),
        (chain, torch.float16),
        (lambda a, b: truncated_to_tf32(a) @ truncated_to_tf32(b), FP32),
        (lambda a, b: a.bfloat16().float() @ b.bfloat16().float(), FP32),
    ],
)
def test_lost_precision_is_named_and_can_be_accepted(kernel, dtype):
    verdict = check(kernel, torch.mm, *PRODUCT, dtype=dtype)
    assert (verdict.status, verdict.fault) == ("wrong", "precision")
    accepted = check(kernel, torch.mm, *PRODUCT, dtype=dtype, TOLERANCE={"precision": "reduced"})
    assert (accepted.status, accepted.precision) == ("ok", "reduced")


def scan_in_blocks(x):
    """Carries its total from block to block in the input's type, as torch does on a GPU."""
    blocks = [x.new_zeros(len(x), 1)]
    for block in x.split(32, -1):
        blocks.append(block := block.clone())
        block[:, 0] += blocks[-2][:, -1]
        for half in (1, 2, 4, 8, 16):
            pairs = block.view(len(x), -1, 2, half)
            pairs[:, :, 1] += pairs[:, :, 0, -1:]
    return torch.cat(blocks[1:], -1)


@pytest.mark.parametrize("seed", range(3))
def test_errors_that_build_up_along_a_row_are_lost_precision_but_a_dropped_term_is_not(seed):
    workload = Workload(each((256, 4096)), in_float32(lambda x: x.cumsum(-1)), scan_in_blocks)
    (x,) = workload.draw(torch.float16, seed)
    assert workload.check((x,)).fault == "precision"
    x[1, 900], kept = 1, torch.ones_like(x)
    kept[1, 900] = 0
    assert workload.check((x,), lambda x: workload.reference(x * kept)).fault == "logic"


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("kernel", [lambda a, b: a[:, 1:] @ b[1:], lambda a, b: 1.01 * (a @ b)])
def test_accepting_lost_precision_accepts_no_other_fault(kernel, dtype):
    assert (
        check(kernel, torch.mm, *PRODUCT, dtype=dtype, TOLERANCE={"precision": "reduced"}).status == "wrong"
    )


def test_the_line_in_the_reason_accepts_the_cell(tmp_path):
    import yaml

    source = """
    import torch
    def inputs(case): return torch.randn(case.shape, device=case.device)
    def reference(x): return x.exp()
    def kernel(x): return x.exp().half().float()
    """
    path = kernel_file(tmp_path, source)
    line = run_cell(path, (32, 32))["reason"].partition("add to the config: ")[2]
    (entry,) = yaml.safe_load(line)["tolerances"]
    assert run_cell(path, (32, 32), tolerances=[Tolerance(**entry)])["status"] == "ok"


@pytest.mark.parametrize(
    ("kernel", "reference", "dtype", "factor"),
    [
        (lambda x: (1.01 * x.float().tanh()).to(x.dtype), torch.tanh, BF16, "1.01"),
        (lambda x: (x * 20.6).to(FP8), lambda x: (x * 20).to(FP8), FP32, "1.029"),
        (lambda x: -x.tanh(), torch.tanh, FP32, "-1"),
    ],
)
def test_a_bias_gives_its_factor(kernel, reference, dtype, factor):
    assert f"a bias: it is {factor} times the truth" in check(kernel, reference, dtype=dtype).reason


def test_an_ill_conditioned_reference_excuses_no_narrow_angle():
    def narrow(x, positions):
        return rotary(x, positions.bfloat16().float())

    inputs = lambda draw: (draw(2, 96, 64), torch.arange(4000, 4096, device=DEVICE))  # noqa: E731
    assert check(narrow, rotary, inputs=inputs, dtype=BF16).status == "wrong"


def masked(x):
    generator = torch.Generator(x.device).manual_seed(3)
    return x * (torch.rand(x.shape, generator=generator, device=x.device) < 0.9)


@pytest.mark.parametrize(
    ("reference", "idle"),
    [
        (masked, torch.zeros_like),
        (masked, torch.clone),
        (lambda x: (3 * x).to(FP8).to(x.dtype), lambda x: 3 * x),
        (lambda x: x.bfloat16().to(x.dtype), torch.clone),
        (lambda x: x * torch.finfo(x.dtype).eps, torch.zeros_like),
        (lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min), torch.relu),
        (lambda x: truncated_to_tf32(x.float()), torch.clone),
        (lambda x: (x.half().view(torch.int16) & ~3).view(torch.half), lambda x: x.half() * 0),
    ],
)
def test_where_float64_computes_something_else_only_the_real_thing_passes(reference, idle):
    assert check(reference, reference)
    assert check(idle, reference).status == "wrong"


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: (x - 100).log(), "no finite value"),
        (lambda x: x + 1e-7 * x.sign() * x.abs(), "the unchanged input x would pass"),
        (lambda x: x * 1e-6 * 1e-6, "zeros would pass"),
    ],
)
def test_an_empty_check_fails_with_its_cause(function, cause):
    verdict = check(function, function, dtype=torch.float16)
    assert (verdict.status, verdict.fault) == ("error", "empty")
    assert cause in verdict.reason


@pytest.mark.parametrize("function", [torch.zeros_like, torch.clone, lambda x: x.softmax(-1).sum(-1) - 1])
def test_a_truth_that_is_zero_or_the_input_is_no_empty_check(function):
    assert check(function, function)


def few_values(draw):
    return (draw(32, 64).round(),)


def from_the_end(x):
    return x.shape[-1] - 1 - x.flip(-1).sort(descending=True, stable=True).indices


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (lambda x: x.topk(4).indices, lambda x: from_the_end(x)[:, :4]),
        (lambda x: x.argmax(-1).int(), lambda x: from_the_end(x)[:, 0].int()),
        (lambda x: x.argmax(), lambda x: from_the_end(x.flatten())[0]),
        (lambda x: x.T.max(0).indices, lambda x: from_the_end(x)[:, 0]),
        (
            lambda x: x.long().argsort(descending=True)[:, :9].flatten(),
            lambda x: from_the_end(x)[:, :9].flatten(),
        ),
        (lambda x: x.exp().topk(2).indices + 64, lambda x: from_the_end(x)[:, :2] + 64),
    ],
)
def test_a_tie_may_go_either_way_and_another_value_may_not(reference, kernel):
    assert check(kernel, reference, inputs=few_values)
    assert check(lambda x: kernel(x.roll(1, -1)), reference, inputs=few_values).status == "wrong"


def test_a_repeated_index_fails_and_a_running_maximum_may_repeat():
    first_equal = lambda x: (x[:, None] == x.topk(6).values[..., None]).int().argmax(-1)  # noqa: E731
    assert "indices that repeat" in check(first_equal, lambda x: x.topk(6).indices, inputs=few_values).reason
    first_best = lambda x: (x[:, None] == x.cummax(-1).values[..., None]).int().argmax(-1)  # noqa: E731
    assert check(first_best, lambda x: x.cummax(-1).indices, inputs=few_values)


def test_a_comparison_of_equal_values_is_exact():
    assert check(lambda x: x > 1, lambda x: x >= 1, inputs=few_values, dtype=BF16).status == "wrong"


@pytest.mark.parametrize("dtype", [FP32, torch.int32])
def test_padding_that_the_reference_leaves_unwritten_is_not_compared(dtype):
    def padded(x, written=256):
        result = x.new_empty(len(x), 260, dtype=dtype)
        result[:, :written] = 9 * x[:, :written]
        return result

    assert check(padded, padded).repeatable
    assert check(lambda x: F.pad(9 * x, (0, 4), value=7).to(dtype), padded)
    assert "never written" in check(lambda x: padded(x, 255), padded).reason


def test_canonical_puts_both_results_into_one_form():
    positive, backwards = (
        (lambda x: (x[0] > 0).nonzero()[:, 0]),
        (lambda x: (x[0] > 0).nonzero()[:, 0].flip(0)),
    )
    assert check(backwards, positive).status == "wrong"
    assert check(backwards, positive, canonical=lambda result: result.sort().values)
    values = lambda result, x: x.gather(1, result).sort().values  # noqa: E731
    best = lambda x: x.topk(4).indices  # noqa: E731
    assert check(lambda x: from_the_end(x)[:, :4].flip(-1), best, inputs=few_values, canonical=values)
    assert not check(lambda x: from_the_end(x)[:, 1:5], best, inputs=few_values, canonical=values)


def test_a_result_buffer_may_not_be_shared_between_calls():
    ring = [torch.empty(64, 256, device=DEVICE) for _ in range(2)]

    def kernel(x):
        ring.reverse()
        return torch.neg(x, out=ring[0])

    assert "shares memory with an earlier call" in check(kernel, torch.neg).reason


def test_a_rare_fault_is_found_by_relaunching(monkeypatch):
    monkeypatch.setattr("kernelgrid.checking.relaunch._SECONDS", 60)
    monkeypatch.setattr("kernelgrid.checking.relaunch._INTERPRETED_S", 60)
    calls = iter(range(10**6))
    verdict = check(lambda x: x * (2 + (next(calls) % 400 == 399)), lambda x: x * 2, (4, 8))
    assert "2 of 1000 launches gave another result" in verdict.reason


def test_a_rare_fault_in_an_out_is_found_too(monkeypatch):
    monkeypatch.setattr("kernelgrid.checking.relaunch._SECONDS", 60)
    monkeypatch.setattr("kernelgrid.checking.relaunch._INTERPRETED_S", 60)
    calls = iter(range(10**6))

    def kernel(out, x):
        if next(calls) != 700:
            torch.neg(x, out=out)

    assert "1 of 1000 launches" in check(kernel, torch.neg, (4, 8)).reason


@pytest.mark.parametrize("takes_out", [False, True])
def test_a_result_that_is_completed_after_it_was_seen_to_differ_is_wrong(monkeypatch, takes_out):
    """As when another stream finishes its work while the host looks at the comparison."""
    monkeypatch.setattr(relaunch, "_SECONDS", 60)
    monkeypatch.setattr(relaunch, "_INTERPRETED_S", 60)
    calls, late, distance = iter(range(10**6)), [], relaunch._Relauncher.distance
    monkeypatch.setattr(relaunch._Relauncher, "distance", lambda *given: (late.pop()(), distance(*given))[1])

    def kernel(out, x):
        if next(calls) == 700:
            late.append(lambda: torch.neg(x, out=out))
        else:
            torch.neg(x, out=out)
        return out

    verdict = check(kernel if takes_out else lambda x: kernel(torch.zeros_like(x), x), torch.neg, (4, 8))
    assert "1 of 1000 launches" in verdict.reason


def test_a_truth_that_is_too_large_to_keep_gives_the_same_checks(tmp_path, monkeypatch):
    def checks():
        return run_cell(bundled("silu_and_mul"), (8, 64), "float16", {"block": 256})["checks"]

    kept = checks()
    monkeypatch.setattr("kernelgrid.runner.cell._MOST_KEPT_BYTES", 0)
    assert checks() == kept and len(kept) == 2


def test_right_results_with_other_bits_are_recorded():
    calls = iter(range(10**6))
    verdict = check(lambda x: x.roll(next(calls), -1).sum(-1), lambda x: x.sum(-1))
    assert (verdict.status, verdict.repeatable) == ("ok", False)


@pytest.mark.gpu
@pytest.mark.parametrize(("waits", "is_joined"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("host_s", [0, 0.01])
def test_work_on_another_stream_must_wait_and_be_waited_for(waits, is_joined, host_s):
    side = torch.cuda.Stream()

    def kernel(out, x):
        caller = torch.cuda.current_stream()
        if caller != torch.cuda.default_stream():  # a host that is busy just then
            time.sleep(host_s)
        if waits:
            side.wait_stream(caller)
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000)
            torch.neg(x, out=out)
        if is_joined:
            caller.wait_stream(side)

    verdict = check(kernel, torch.neg)
    assert bool(verdict) == (waits and is_joined), verdict.reason
    assert verdict or "caller's stream" in verdict.reason


@pytest.mark.gpu
@pytest.mark.parametrize("priority", [0, -1])
def test_no_stream_of_torchs_pool_hides_a_missing_wait(priority):
    def kernel(out, x):
        with torch.cuda.stream(side):
            torch.neg(x, out=out)
        torch.cuda.current_stream().wait_stream(side)

    statuses = []
    for _ in range(32):
        side = torch.cuda.Stream(priority=priority)
        statuses.append(check(kernel, torch.neg).status)
    assert statuses == ["wrong"] * 32


def scarce(reference, most):
    """As on a device with room for `most` elements of the first input."""

    def limited(*inputs):
        if inputs[0].numel() > most and inputs[0].shape[-2] > 256:
            raise torch.OutOfMemoryError("no room")
        return reference(*inputs)

    return limited


GROUPED = (2, 4, 264, 8), (2, 2, 264, 8), (2, 2, 264, 8)


@pytest.mark.parametrize("backward", [False, True])
def test_a_reference_that_does_not_fit_runs_in_slices(backward):
    reference, fused = scarce(in_float32(attention), 264 * 8), lambda *x: SDPA(*x, enable_gqa=True)
    workload = Workload(each(*GROUPED), reference, fused, backward)
    inputs, trials = workload.draw(FP32), []
    if backward:  # the gradients' shapes come from the meta device, which the stand-in does not spare
        whole = Operation({"reference": attention, "kernel": fused}, torch.device(DEVICE), True)
        sliced = Operation({"reference": reference, "kernel": fused}, torch.device(DEVICE), True)
        trials.append(prepare_trial(sliced, whole.gather(inputs)))
    assert workload.check(inputs, trials=trials)
    assert [(cut.axis, cut.parts) for cut in trials[0].reference.slicer.cuts] == [(0, 2), (1, 4)]
    assert not workload.check(inputs, lambda q, k, v: fused(q, k.flip(1), v), trials)


def test_what_cannot_be_sliced_is_skipped_and_says_how_to_declare_it(monkeypatch):
    centred = scarce(lambda x: x - x.mean(0), 1000)
    verdict = check(centred, centred, (300, 8))
    assert verdict.status == "skipped" and "independent" in verdict.reason.lower()
    monkeypatch.setattr(slices.Slicer, "_changes_nothing", lambda *_: False)
    assert check(torch.exp, scarce(torch.exp, 3000), (4, 300, 8), INDEPENDENT=0)
    assert "must name dimensions" in check(torch.exp, torch.exp, INDEPENDENT=5).reason


@pytest.mark.parametrize(
    ("region", "words"),
    [
        ((..., -1, slice(None)), "all of the last row"),
        ((..., slice(64, None)), "every column from 64"),
        ((..., [*range(5), *range(6, 100)]), "nearly everywhere"),
        (
            (1, slice(16, 32), slice(32, 64)),
            "one tile: dimension 0's slice 1, rows 16 to 31, columns 32 to 63",
        ),
        ((..., slice(3, None, 8)), "all of one column in 8, from 3"),
        ((0, 0, 0), ""),
    ],
)
def test_the_wrong_region_is_named(region, words):
    wrong = torch.zeros(3, 40, 100, dtype=torch.bool)
    wrong[region] = True
    assert name_pattern(wrong) == words


def test_a_failure_has_a_map():
    verdict = check(lambda x: F.pad(-x[:, :128], (0, 128)), torch.neg)
    assert verdict.reason.endswith("a logic error: every column from 128")
    assert json.loads(verdict.error_map)["rows"] == ["0" * 32 + "9" * 32] * 32


def test_a_peer_or_baseline_that_disagrees_gets_a_note_and_extra_arguments_reach_the_kernel(tmp_path):
    from cells import device, make_cell
    from kernelgrid.checking.verdicts import judge
    from kernelgrid.runner.cell import measure_cell
    from kernelgrid.runner.session import Session
    from kernelgrid.store.spec import Timing

    source = """
    import torch
    def inputs(case): return torch.randn(case.shape, device=case.device)
    def reference(x): return x - x.mean()
    def kernel_arguments(case, x): return {"mean": x.mean()}
    def kernel(x, *, mean): return x - mean
    def baseline(x): return x + 0
    def peers(x): return {"right": reference, "halved": lambda x: reference(x) / 2}
    """
    cell = make_cell(kernel_file(tmp_path, source), (8, 8), timing=Timing(baselines=("eager", "peers")))
    row = cell.columns()
    measure_cell(Session(device()), cell, row.update)
    assert judge(row) == ("ok", "")
    assert [note.partition(" disagrees")[0] for note in row["notes"].split("; ")] == [
        "the baseline",
        "halved",
    ]


def test_a_result_that_was_judged_does_not_vouch_for_one_with_other_signs():
    workload, trials = Workload(each((8, 16)), torch.exp, torch.exp), []
    inputs = workload.draw(torch.float64)
    assert workload.check(inputs, trials=trials)
    assert workload.check(inputs, lambda x: -x.exp(), trials).status == "wrong"
