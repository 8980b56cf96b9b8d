import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cells import ROOT, bundled, make_cell
from kernelgrid.spec import to_json

NAMES = sorted(path.stem for path in (ROOT / "kernels").glob("*.py"))


def build(target, cells):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("cross_compile.py"), target],
        input=to_json(cells),
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def aligned_cell(name, dtype):
    if "matmul" in name:
        return make_cell(
            bundled(name), (8, 128, 64), dtype, {"block": 64, "ahead_kb": 256 if dtype == "float32" else 128}
        )
    return make_cell(bundled(name), (16, 2048), dtype, {"block": 2048})


@pytest.mark.parametrize(
    ("target", "marker", "tensor_cores", "wide_store"),
    [
        ("sm_80", ".target sm_80", "mma.sync", ".v4."),
        ("sm_90", ".target sm_90", "wgmma.mma_async", ".v4."),
        ("gfx942", "gfx942", "v_mfma", "_store_dwordx"),
    ],
)
def test_every_kernel_builds_with_wide_accesses(target, marker, tensor_cores, wide_store):
    cells = [aligned_cell(name, "float16") for name in NAMES]
    cells += [aligned_cell(name, "float32") for name in NAMES if "matmul" in name]
    for cell, code in zip(cells, build(target, cells), strict=True):
        assert marker in code
        assert wide_store in code, cell.name
        assert (tensor_cores in code) == ("matmul" in cell.case.kernel), cell.name
        assert ("bulk.prefetch" in code) == ("matmul" in cell.case.kernel and target == "sm_90"), cell.name


def test_the_timers_own_kernels_build():
    copy, flush, unpin = build("sm_80", [])
    assert "ld.global.v4" in copy and "st.global.v4" in flush and "applypriority" in unpin
