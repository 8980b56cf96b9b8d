"""A solution's weights and patches, with the pair in this process."""

import contextlib
import os
import sys
import types
from pathlib import Path

import pytest
import torch

from cells import DEVICE
from command_line import write_pair
from docs.manual import examples
from kernelgrid import kernelbench
from kernelgrid.backend.settings import read_settings
from kernelgrid.cache.code_keys import measuring_files, reachable
from kernelgrid.checking.driver import Progress, check_kernel
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.trial import prepare_trial
from kernelgrid.checking.verdicts import assess
from kernelgrid.contract.kernel_file import Case, KernelFile
from kernelgrid.contract.operation import FileOperation
from kernelgrid.paths import LIBRARY
from kernelgrid.pipeline.study import plan_unsaved
from kernelgrid.planning.environment import installed_software
from studies import ROOT, make_study

FILE = """import torch, torch.nn as nn, torch.nn.functional as F
class {}(nn.Module):
    def __init__(s):
        super().__init__(); {}
    def forward(s, x):
        {}
def get_inputs(): return [{}]
"""
NORM = "s.ln = nn.LayerNorm(8)", "return s.ln(x)"
RENAMED = "s.gamma, s.beta = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))"
PACKED = f"{NORM[0]}; s.both = torch.stack([s.ln.weight.data, s.ln.bias.data]).to('{DEVICE}')"
SCALE = "s.a = nn.Parameter(torch.tensor(2.0)); s.register_buffer('eps', torch.tensor(0.5))"
SCALED = SCALE, "return x / s.a + s.eps"
BATCH = "s.bn = nn.BatchNorm1d(8)", "return s.bn(x)"
LINEAR = "s.fc = nn.Linear(8, 4)", "return s.fc(x)"
GELU = "", "return F.gelu(x)"


@pytest.fixture
def judge(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def judge(problem, solution, top="", backward=False, evaluate=True, inputs="torch.randn(6, 8)"):
        tmp_path = tmp_path_factory.mktemp("pair")
        (tmp_path / "p.py").write_text(FILE.format("Model", *problem, inputs))
        (tmp_path / "s.py").write_text(FILE.format("ModelNew", *solution, "").partition("def get_")[0] + top)
        module = types.ModuleType("pair")
        module.__getattr__ = kernelbench(tmp_path / "p.py", tmp_path / "s.py", evaluate=evaluate)
        case = Case((), torch.float32, torch.device(DEVICE), backward=backward)
        operation, progress = FileOperation(KernelFile(module, {}), case), Progress()

        def steps():
            with operation.file.running(case):
                first, fresh = (prepare_trial(operation, operation.draw(seed)) for seed in (0, 1))
                check_kernel(GuardedRunner(operation, {}), first, progress, fresh=fresh)

        progress.attempt(steps, DEVICE, "float32")
        return (verdict := assess(progress.row)), verdict.notes

    return judge


@pytest.mark.parametrize(
    ("problem", "solution", "status", "noted"),
    [
        (NORM, NORM, "ok", "constants of ln.weight, ln.bias were replaced"),
        (NORM, ("s.ln = nn.LayerNorm(8).cuda()", "return F.layer_norm(x, [8])"), "wrong", ""),
        (NORM, (RENAMED, "return F.layer_norm(x, [8], s.gamma, s.beta)"), "ok", ""),
        (NORM, (RENAMED, "return F.layer_norm(x, [8], s.gamma)"), "wrong", ""),
        (NORM, (RENAMED.replace("torch.zeros", "torch.randn"), "return F.layer_norm(x, [8])"), "error", ""),
        (NORM, ("", "return F.layer_norm(x, [8])"), "error", "lacks ln.weight, ln.bias"),
        ((NORM[0], "return x + x"), ("", "return 2 * x"), "ok", ""),
        (NORM, (PACKED, "return F.layer_norm(x, [8], *s.both)"), "ok", "is tried for ln.weight, ln.bias"),
        (SCALED, (SCALE, "return x / 2 + s.eps"), "wrong", ""),
        (SCALED, (f"{SCALE}; s.f = s.a.item()", "return x / s.f + 0.5"), "ok", "for a,"),
        (BATCH, (BATCH[0], "return x * s.bn.weight / (1 + 1e-5) ** 0.5 + s.bn.bias"), "wrong", ""),
    ],
)
def test_constant_weights_are_varied_where_their_partners_are_certain(
    judge, problem, solution, status, noted
):
    verdict, notes = judge(problem, solution)
    assert verdict.status == status, verdict.reason
    assert noted in notes + verdict.reason


@pytest.mark.parametrize(
    ("solution", "status"),
    [
        (("s.other = nn.BatchNorm1d(8)", "return s.other(x)"), "ok"),
        (("s.bn = nn.BatchNorm1d(8, momentum=0.5)", BATCH[1]), "wrong"),
        ((BATCH[0], "return F.batch_norm(x, None, None, s.bn.weight, s.bn.bias, True)"), "wrong"),
        (("s.bn = nn.BatchNorm1d(8, track_running_stats=False)", BATCH[1]), "error"),
    ],
)
def test_running_statistics_are_compared(judge, solution, status):
    verdict = judge(BATCH, solution, evaluate=False)[0]
    assert verdict.status == status and ("running_" in verdict.reason) == (status != "ok"), verdict


@pytest.mark.parametrize(
    ("problem", "right", "wrong", "spread"),
    [
        ("x.relu()", "x.clamp_min(0)", "x.clone()", "signed and scaled"),
        ("F.relu6(x)", "x.clamp(0, 6)", "x.relu()", "signed and scaled"),
        ("x.sqrt().clamp_max(2)", "x.clamp_max(4).sqrt()", "x.sqrt()", "scaled"),
        ("x.asin().abs()", "x.abs().asin()", "x.asin()", "signed"),
    ],
)
def test_signed_and_scaled_values_are_tried_where_the_problem_has_a_result(
    judge, problem, right, wrong, spread
):
    def on_unit_values(solution):
        return judge(("", f"return {problem}"), ("", f"return {solution}"), inputs="torch.rand(6, 8)")

    verdict, notes = on_unit_values(right)
    assert verdict and notes.endswith(f"the fresh inputs are {spread}")
    assert on_unit_values(wrong)[0].status == "wrong"


def test_a_triangular_matrix_stays_so(judge):
    def status(solution):
        return judge(("", "return x @ x"), ("", solution), inputs="torch.rand(8, 8).triu()")[0].status

    assert [status("return x.triu() @ x.triu()"), status("return x.abs() @ x")] == ["ok", "wrong"]


def test_probabilities_stay_in_their_range(judge):
    loss = "", "return F.binary_cross_entropy(x, x.flip(0))"
    verdict, notes = judge(loss, loss, inputs="torch.rand(6, 8)")
    assert verdict and not notes


def test_a_solution_sees_the_problems_names(judge):
    solution = "", "return F.gelu(x) + 0 * len(get_inputs()) * math.pi * Model().training"
    assert judge(GELU, solution, inputs="torch.randn(6, 8)]\nimport math\n_ = [")[0]


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has no such limit")
@pytest.mark.parametrize(
    ("problem", "inputs"),
    [
        (GELU, "torch.rand(1 << 20, 1 << 20)"),
        (("s.fc = nn.Linear(1 << 20, 1 << 20)", GELU[1]), "torch.rand(8)"),
    ],
)
def test_a_problem_too_large_for_a_cpu_is_refused_before_its_memory_is_taken(judge, problem, inputs):
    verdict = judge(problem, GELU, inputs=inputs)[0]
    assert verdict.status == "skipped" and "4,194,304 MiB" in verdict.reason


def test_each_solution_has_a_build_folder_in_which_no_old_lock_stays(judge, monkeypatch, tmp_path):
    def folder_of(comment):
        top = f"import os; os.environ['SEEN'] = os.environ['TORCH_EXTENSIONS_DIR']  # load_inline {comment}"
        assert judge(GELU, GELU, top)[0]
        return Path(os.environ["SEEN"])

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("SEEN", "")
    first = folder_of("a")
    (first / "fused").mkdir()
    (first / "fused/lock").touch()
    assert folder_of("b") != first == folder_of("a") and first.is_relative_to(tmp_path)
    assert not (first / "fused/lock").exists() and os.environ["TORCH_EXTENSIONS_DIR"] == str(tmp_path)


@pytest.mark.parametrize(
    ("problem", "solution", "top", "status"),
    [
        (GELU, GELU, "F.gelu = F.relu", "wrong"),
        (GELU, ("F.gelu = F.relu", GELU[1]), "", "wrong"),
        (GELU, ("", "F.gelu = F.relu; return F.gelu(x)"), "", "wrong"),
        (GELU, ("", "return x.cos()"), "torch.Tensor.cos = lambda x: F.gelu(x)", "ok"),
        (NORM, NORM, "nn.LayerNorm.forward = lambda s, x: 2 * x", "wrong"),
        (
            *[("", "return x + torch.backends.cudnn.benchmark")] * 2,
            "torch.backends.cudnn.benchmark = True",
            "wrong",
        ),
        (
            GELU,
            GELU,
            "torch.backends.cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('high')",
            "ok",
        ),
    ],
)
def test_a_solutions_patches_hold_for_it_alone(judge, problem, solution, top, status):
    def seen():
        return torch.nn.functional.gelu, torch.Tensor.cos, torch.nn.LayerNorm.forward, read_settings()

    before = seen()
    assert judge(problem, solution, top)[0].status == status
    assert seen() == before


def test_the_parameters_gradients_are_checked(judge):
    assert judge(LINEAR, LINEAR, backward=True)[0]
    transposed = f"{LINEAR[0]}; s.fc.weight = nn.Parameter(s.fc.weight.T.contiguous().T)"
    assert judge(
        LINEAR, (transposed, "return x @ s.fc.weight.T.view(32).view(8, 4) + s.fc.bias"), backward=True
    )[0]
    frozen = "s.other = nn.Linear(8, 4)", "return F.linear(x, s.other.weight, s.other.bias.detach())"
    assert "the gradient of fc_bias" in judge(LINEAR, frozen, backward=True)[0].reason
    verdict, notes = judge(NORM, (PACKED, "return F.layer_norm(x, [8], *s.both)"), backward=True)
    assert verdict and "no gradient is checked for ln.weight, ln.bias" in notes


def test_an_edit_of_any_code_that_makes_a_pair_reruns_its_cells():
    assert reachable([LIBRARY / "contract/kernelbench.py"], LIBRARY, lambda file: True) <= measuring_files()


def test_a_pair_is_a_studys_kernel_and_follows_edits_of_both_files(tmp_path):
    files = {each.file: each.text for each in examples("docs/python.md")}
    config = "device: cpu\n" + files["config.yaml"]
    study = make_study(tmp_path, config, {"generated": files["kernels/generated.py"]})
    write_pair(tmp_path)
    run = study.run("results/validation.parquet")
    assert run.ok, run.output
    assert [row["status"] for row in study.rows("validation")] == ["ok"] * 3

    def stale():
        with contextlib.chdir(tmp_path):
            plan = plan_unsaved([tmp_path / "config.yaml"], {}, installed_software(), ROOT)
        return sum(not (tmp_path / each.path).exists() for each in plan.cells)

    for file in (tmp_path / "problem.py", tmp_path / "solution.py"):
        assert stale() == 0
        text = file.read_text()
        file.write_text(text.replace("gain", "scale"))
        assert stale() == 3
        file.write_text(text)
