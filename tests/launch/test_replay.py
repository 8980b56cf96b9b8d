"""`@replayed`: on a GPU, and without one against a driver that only notes what it is given."""

import ctypes
import gc
import importlib.util
import struct
import subprocess
import sysconfig
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import JITFunction

import kernelgrid
from cells import DEVICE
from kernelgrid.compat import triton_launch
from kernelgrid.launch import replay
from kernelgrid.launch.replay import REPLAYED, SEEN_ONCE, replayed


def _axpy(out, x, y, n, x_stride, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * x_stride, i < n) * factor + tl.load(y + i, i < n), i < n)


def axpy_with(kernel, **keys):
    @replayed(**keys)
    def axpy(x, y, factor=2.0):
        """Skips the first element of x."""
        out = torch.empty_like(y)
        kernel[lambda meta: (triton.cdiv(len(y), meta["BLOCK"]),)](
            out, x[1:], y, len(y), x.stride(0), factor, BLOCK=64
        )
        return out

    return axpy


NOTING_DRIVER = """
uint64_t received[8];
unsigned programs;
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **params, void **extra) {
  for (int i = 0; i < 8; i++) received[i] = *(uint64_t *)params[i];
  return programs = config->gridDimX, CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return CUDA_SUCCESS; }
CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char **text) { return CUDA_SUCCESS; }
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    packages = (
        Path(triton.__file__).parent / "backends/nvidia/include",
        Path(torch.__file__).with_name("include"),
    )
    path, source = tmp_path_factory.mktemp("replay") / "replay.so", Path(replay.__file__).with_suffix(".c")
    options = [
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        *(f"-I{x}" for x in (*packages, sysconfig.get_path("include"))),
    ]
    subprocess.run(
        ["cc", *options, "-xc", "-", "-o", path],
        input=source.read_text() + NOTING_DRIVER,
        text=True,
        check=True,
    )
    return path


@pytest.fixture
def driver(built, monkeypatch):
    """`kernel` launches nothing. `python_launches` counts its calls, and `sent()` is the latest replay."""
    types = ("*fp32", "*fp32", "*fp32", "i32", "i32", "fp32", "constexpr")
    binary, launches = triton_launch.Binary(None, 7, 128, 0, types, set(), [], False, False, False), []
    monkeypatch.setattr(JITFunction, "run", lambda *args, **kwargs: launches.append(args))
    monkeypatch.setattr(triton_launch, "load", lambda _: binary)
    monkeypatch.setattr(triton_launch, "current_queue", lambda: (-1, 0))
    monkeypatch.setattr(triton_launch, "current_device_getter", lambda: int)
    spec = importlib.util.spec_from_file_location("kernelgrid_replay", built)
    extension, library = replay.configured(importlib.util.module_from_spec(spec)), ctypes.PyDLL(str(built))
    monkeypatch.setattr(replay, "_extension", lambda: extension)

    def sent():
        return ctypes.c_uint.in_dll(library, "programs").value, *(ctypes.c_uint64 * 8).in_dll(
            library, "received"
        )

    return SimpleNamespace(kernel=JITFunction(_axpy), python_launches=launches, sent=sent)


def test_an_object_among_the_arguments_is_freed_with_its_tensors(driver):
    class Table:
        def __init__(self):
            self.values = torch.zeros(200)

    @replayed
    def shifted(x, table):
        driver.kernel[(4,)](out := torch.empty_like(x), x, table.values, 200, 1, 2.0, BLOCK=64)
        return out

    x, kept, dropped = torch.zeros(200), Table(), Table()
    for _ in range(3):
        shifted(x, dropped), shifted(x, kept)
    assert shifted.signatures() == {REPLAYED: 2} and driver.sent()[3] == kept.values.data_ptr()
    values = weakref.ref(dropped.values)
    del dropped, driver.python_launches[:]
    gc.collect()
    assert values() is None and shifted.signatures() == {REPLAYED: 1}


def test_the_third_call_sends_the_new_addresses_without_python(driver):
    axpy, same = axpy_with(driver.kernel), torch.zeros(200)
    axpy(same, same), axpy(same, same)  # one tensor for both must not tie the two together
    x, y = _like(same), _like(same)
    out = axpy(x, y)
    two = int.from_bytes(struct.pack("<f", 2.0), "little")
    assert driver.sent() == (4, out.data_ptr(), x.data_ptr() + 4, y.data_ptr(), 200, 1, two, 0, 0)
    assert len(driver.python_launches) == 2 and axpy.signatures() == {REPLAYED: 1}


def test_temporaries_share_one_buffer_and_results_have_their_own(driver):
    @replayed
    def function(x):
        first, out, second = torch.empty(200), torch.empty(2, 4), torch.empty(3)
        driver.kernel[(1,)](out, first[2:], second, 8, 1, 1.0, 64)
        return x, None, out.view(8)

    x = torch.zeros(8)
    for _ in range(3):
        same, nothing, out = function(x)
    _, out_address, first, second, *_ = driver.sent()
    assert (same is x, nothing, out.shape, out.data_ptr()) == (True, None, (8,), out_address)
    assert second - first == 1024 - 8 and function.signatures() == {REPLAYED: 1}


def _like(tensor, shift=0):
    """Another tensor whose address ends in the same bits, or in those of `shift` elements later."""
    memory = torch.zeros(len(tensor) + 64)
    return memory[(tensor.data_ptr() - memory.data_ptr()) % 128 // 4 + shift :][: len(tensor)]


@pytest.mark.parametrize(
    "changed",
    [
        lambda x: (x[:100], x[:100], 2.0),
        lambda x: (x.as_strided((200,), (0,)), x, 2.0),
        lambda x: (x.view(torch.int32), x, 2.0),
        lambda x: (_like(x, 1), x, 2.0),
        lambda x: (x, x, 2),
        lambda x: (x, x, 2.5),
        lambda x: (x, x, [2.0]),
        lambda x: (x.detach().requires_grad_(), x, 2.0),
    ],
    ids=["size", "stride", "dtype", "alignment", "type", "value", "unhashable", "gradient"],
)
def test_any_other_signature_runs_the_python(driver, changed):
    axpy, x = axpy_with(driver.kernel), torch.zeros(200)
    for _ in range(3):
        axpy(x, x, 2.0)
    axpy(*changed(x))
    assert len(driver.python_launches) == 3


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda launch, x: launch(x.clone(), x, 1), "it calls torch's clone"),
        (lambda launch, x: launch(x, x, int(x[0])), "it calls torch's _local_scalar_dense"),
        (lambda launch, x: launch(x, x, x.data_ptr()), "address as a number"),
        (lambda launch, x: launch(x, x, 1) or x[1:], "it returns something other"),
        (lambda launch, x: launch(x, x, 1) or torch.empty(9)[1:], "it returns something other"),
        (lambda launch, x: torch.empty_like(x), "launches no Triton kernel"),
    ],
)
def test_what_a_replay_would_miss_is_never_replayed(driver, body, reason):
    function = replayed(lambda x: body(lambda out, x, n: driver.kernel[(1,)](out, x, x, n, 1, 1.0, 64), x))
    x = torch.zeros(8)
    for _ in range(3):
        function(x)
    (found,) = function.signatures()
    assert reason in found


def test_whoever_watches_launches_still_sees_them(driver):
    axpy, x, seen = axpy_with(driver.kernel), torch.zeros(200), []
    for _ in range(3):
        axpy(x, x)
    with triton_launch.after_compiled_launches(seen.append):
        axpy(x, x)
    assert len(seen) == 1 and axpy.signatures() == {REPLAYED: 1, SEEN_ONCE: 1}


def test_an_older_torch_builds_nothing_and_runs_the_function(monkeypatch):
    monkeypatch.setattr(triton_launch, "launches_on_nvidia", lambda: True)
    monkeypatch.setattr(triton_launch, "build_extension", lambda *_: pytest.fail("its header is too old"))
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    monkeypatch.setattr(replay, "_extension", replay._extension.__wrapped__)
    with pytest.warns(UserWarning, match="not replayed"):
        assert replayed(lambda x: x + 1)(1) == 2


def test_torch_compile_takes_it_as_one_operator():
    axpy = axpy_with(triton.jit(_axpy), like=lambda x, y, factor: torch.empty_like(y))

    @replayed
    def into(out, x, *, factor):
        triton.jit(_axpy)[(1,)](out, x, x, len(x), 1, factor, 64)

    def step(x, y, factor):
        into(out := torch.empty_like(y), axpy(x, y, factor=factor), factor=1.0)
        return out + 1

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for size, factor in ((10, 3.0), (20, 3.0), (30, -0.5)):
        x, y = torch.randn(size + 1, device=DEVICE), torch.randn(size, device=DEVICE)
        torch.testing.assert_close(compiled(x, y, factor), 2 * (x[1:] * factor + y) + 1)


def assert_right(axpy, size=1000, dtype=torch.float32, stride=1, offset=0, factor=2.0):
    x = torch.randint(9, (offset + (size + 1) * stride,), device="cuda").to(dtype)[offset::stride]
    y = torch.randint(9, (size,), device="cuda").to(dtype)
    assert torch.equal(axpy(x, y, factor), x[1:] * factor + y)


@pytest.mark.gpu
def test_signatures_take_turns_on_streams_and_threads():
    axpy = axpy_with(triton.jit(_axpy))
    ways = [{}, {"size": 77}, {"dtype": torch.float16}, {"stride": 3}, {"offset": 3}, {"factor": 3}]
    for way in ways * 3:
        assert_right(axpy, **way)
    assert axpy.signatures() == {REPLAYED: len(ways)}
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on another stream would run before its inputs exist
        assert_right(axpy)
    x, y, results = torch.ones(1001, device="cuda"), torch.ones(1000, device="cuda"), []
    (thread := threading.Thread(target=lambda: results.append(axpy(x, y, 2.0)))).start()
    thread.join()
    assert results[0].eq(3).all()


@pytest.mark.gpu
@pytest.mark.parametrize("calls_before", [1, 3])
def test_a_graph_captures_a_recording_and_a_replay(calls_before):
    axpy, graph = axpy_with(triton.jit(_axpy)), torch.cuda.CUDAGraph()
    x, y = torch.ones(101, device="cuda"), torch.ones(100, device="cuda")
    for _ in range(calls_before):
        axpy(x, y)
    with torch.cuda.graph(graph):
        out = axpy(x, axpy(x, y))
    x.fill_(5)
    graph.replay()
    assert out.eq(21).all() and axpy.signatures() == {REPLAYED: 1}


@pytest.mark.gpu
def test_an_autotuned_kernel_is_replayed_and_passes_the_probes():
    configs = [triton.Config({"BLOCK": block}) for block in (64, 256)]
    tuned = triton.autotune(configs, ["n"])(triton.jit(_axpy))

    @replayed
    def kernel(x, y):
        out, flat = y.new_empty(y.shape), y.contiguous()
        tuned[lambda meta: (triton.cdiv(len(y), meta["BLOCK"]),)](out, x, flat, len(y), x.stride(0), 2.0)
        return out

    verdict = kernelgrid.check(
        kernel, lambda x, y: 2 * x + y, *torch.randn(2, 1000, device="cuda"), edges=True
    )
    assert verdict, verdict.reason
    assert kernel.signatures()[REPLAYED]
