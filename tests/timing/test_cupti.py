"""Reading CUPTI's records, from a library that the test builds against NVIDIA's own header."""

import ctypes
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton

from kernelgrid.timing import cupti, tracing
from kernelgrid.timing.tracing import Activity

LIBRARY = """
#include <cupti_activity.h>
#include <time.h>
#define STRIDE 512
int refuses, enabled, detached, clock_id = CLOCK_REALTIME, ticks_per_ns = 1;
uint64_t read_clock(void) {
  struct timespec now;
  clock_gettime(clock_id, &now);
  return (now.tv_sec * 1000000000ull + now.tv_nsec) * ticks_per_ns;
}
CUptiResult cuptiGetTimestamp(uint64_t *now) { return *now = read_clock(), 0; }
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static uint8_t *buffer;
static size_t size, used, most;
CUptiResult cuptiActivityRegisterCallbacks(
    CUpti_BuffersCallbackRequestFunc a, CUpti_BuffersCallbackCompleteFunc b) {
  request = a, complete = b;
  return 0;
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return enabled |= 1 << kind, refuses; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enabled &= ~(1 << kind), 0; }
CUptiResult cuptiFinalize(void) { return request = 0, detached++, 0; }
CUptiResult cuptiActivityFlushAll(uint32_t flag) {
  if (buffer) complete(0, 0, buffer, size, used);
  return buffer = 0, used = 0;
}
CUptiResult cuptiActivityGetNextRecord(uint8_t *from, size_t valid, CUpti_Activity **record) {
  *record = (void *)(*record ? (uint8_t *)*record + STRIDE : from);
  return (uint8_t *)*record < from + valid ? 0 : CUPTI_ERROR_MAX_LIMIT_REACHED;
}
static void *next(void) {
  if (used == size) cuptiActivityFlushAll(0);
  if (!buffer) request(&buffer, &size, &most);
  return buffer + (used += STRIDE) - STRIDE;
}
#define ADD(TYPE, KIND, ...) if (enabled >> CUPTI_ACTIVITY_KIND_##KIND & 1) *(TYPE *)next() = (TYPE){ \
  .kind = CUPTI_ACTIVITY_KIND_##KIND, .start = now, .end = now + 7, .streamId = 3, __VA_ARGS__}
void run(uint64_t now, int id) {
  ADD(CUpti_ActivityKernel9, CONCURRENT_KERNEL, .correlationId = id, .name = "mine",
      .registersPerThread = 40, .gridX = 2, .gridY = 3, .gridZ = 5, .blockX = 32, .blockY = 4, .blockZ = 2,
      .staticSharedMemory = 16, .dynamicSharedMemory = 2048, .localMemoryPerThread = 9,
      .clusterX = 2, .clusterY = 1, .clusterZ = 4);
  ADD(CUpti_ActivityMemcpy6, MEMCPY, .correlationId = id + 1);
  ADD(CUpti_ActivityMemset4, MEMSET, .correlationId = id + 2);
}
"""
GPU = SimpleNamespace(type="cuda", synchronize=lambda: None)


@pytest.fixture
def library(tmp_path, monkeypatch):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-xc", "-", "-o", tmp_path / "cupti.so"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    loaded = ctypes.CDLL(str(tmp_path / "cupti.so"))
    loaded.run.argtypes, recorder = [ctypes.c_uint64, ctypes.c_int], cupti.Recorder(loaded)
    loaded.read_clock.restype = ctypes.c_uint64
    monkeypatch.setattr(tracing, "profiled", False)
    monkeypatch.setattr(cupti, "recorder", lambda: recorder)
    monkeypatch.setattr(tracing, "through_torch", lambda device, work: "torch's")
    return loaded


@pytest.mark.parametrize("clock", [time.CLOCK_REALTIME, time.CLOCK_MONOTONIC_RAW], ids=["Linux", "WSL"])
def test_kernels_copies_and_fills_are_read_by_the_headers_layout(library, clock):
    ctypes.c_int.in_dll(library, "clock_id").value = clock
    now = time.clock_gettime_ns(clock)
    assert tracing.trace(GPU, lambda: library.run(now, 40)) == [
        Activity("mine", 40, 3, now, now + 7, (40, 2, 3, 5, 32, 4, 2, 16, 2048, 2, 1, 4)),
        *(Activity("transfer", launch, 3, now, now + 7) for launch in (41, 42)),
    ]
    assert ctypes.c_int.in_dll(library, "enabled").value == 0


@pytest.mark.parametrize(
    ("cuda", "torch_has_profiled", "detaches"), [((12, 6), False, 1), ((12, 4), False, 0), ((13, 0), True, 0)]
)
def test_it_detaches_once_after_a_trace_where_that_is_safe(
    library, monkeypatch, cuda, torch_has_profiled, detaches
):
    monkeypatch.setattr(cupti, "_CUDA", cuda)
    assert tracing.detach(GPU)
    monkeypatch.setattr(tracing, "profiled", torch_has_profiled)
    for traces in (1, 2):
        assert len(tracing.trace(GPU, lambda: library.run(time.time_ns(), 1))) == 3
        assert tracing.detach(GPU) == tracing.detach(GPU) == detaches
        assert ctypes.c_int.in_dll(library, "detached").value == traces * detaches


def test_full_buffers_lose_no_record_and_are_used_again(library):
    for _ in range(3):
        activities = tracing.trace(GPU, lambda: [library.run(time.time_ns(), 3 * n) for n in range(3000)])
        assert sorted(each.launch for each in activities) == list(range(9000))
        assert len(cupti.recorder().idle) == 2


def test_work_that_raises_leaves_nothing_for_the_next_trace(library):
    with pytest.raises(ZeroDivisionError):
        tracing.trace(GPU, lambda: library.run(time.time_ns(), 1) / 0)
    assert len(tracing.trace(GPU, lambda: library.run(time.time_ns(), 1))) == 3


@pytest.mark.parametrize("fault", ["refuses", "another clock", "no records"])
def test_torchs_profiler_takes_over_for_good(library, fault):
    ctypes.c_int.in_dll(library, "refuses").value = fault == "refuses"
    now = 10**15 if fault == "another clock" else time.time_ns()
    assert tracing.trace(GPU, lambda: fault == "no records" or library.run(now, 1)) == "torch's"
    ctypes.c_int.in_dll(library, "refuses").value = 0
    assert tracing.trace(GPU, lambda: library.run(time.time_ns(), 1)) == "torch's"


def test_a_clock_that_counts_cycles_is_not_trusted(library):
    ctypes.c_int.in_dll(library, "ticks_per_ns").value = 2
    assert tracing.trace(GPU, lambda: (library.run(library.read_clock(), 1), time.sleep(0.1))) == "torch's"
