from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kernelgrid.backend.device import Health, Interpreter
from kernelgrid.store.spec import Timing
from kernelgrid.timing import providers as timing
from kernelgrid.timing import sampling, sustained, timers
from kernelgrid.timing.providers import TimingSetup
from kernelgrid.timing.sampling import host_times_us, is_tight, median_interval, sample_until_tight
from kernelgrid.timing.timers import Cupti, OneStream, Timer, attribute
from kernelgrid.timing.tracing import Activity, TimerFailed


def trace(*work):
    """Activities in launch order, from (name, start, end); `|` is a flush."""
    spans = [("kernelgrid_flush", 0, 90_000) if each == "|" else each for each in work]
    return [Activity(name, launch, 7, start, end) for launch, (name, start, end) in enumerate(spans)]


def busy(owners, activities):
    found = attribute(owners, activities)
    return {name: [each.busy_us for each in calls] for name, calls in found.items()}


def test_work_belongs_to_the_call_that_launched_it_and_flushes_to_nobody():
    unpin = ("kernelgrid_unpin", 0, 5000)
    work = trace(
        unpin, "|", ("a", 0, 1200), unpin, "|", ("restore", 0, 9000), "|", ("b", 0, 1000), ("c", 7000, 9000)
    )
    assert busy(["kernel", None, "eager"], work[::-1]) == {"kernel": [1.2], "eager": [3.0]}


def test_overlapping_streams_count_once():
    assert busy(["kernel"], trace("|", ("a", 0, 3000), ("b", 1000, 2000), ("c", 2500, 4000))) == {
        "kernel": [4.0]
    }


def test_lost_records_never_become_short_times():
    whole = ["|", ("a", 0, 1000), ("b", 1000, 2000)]
    assert busy(["kernel"] * 3, trace(*whole, *whole, *whole[:2])) == {"kernel": [2.0, 2.0]}
    assert attribute(["kernel"] * 2, trace(*whole, *whole[1:])) is None
    assert attribute(["kernel"] * 3, trace("|", "|", *whole)) is None
    assert attribute(["kernel"], trace("|", ("a", 0, 0))) is None
    assert attribute(["kernel"], []) is None


def test_a_lost_trace_is_taken_again_and_then_given_up(monkeypatch):
    timer = Cupti(None, {}, None)
    traces = iter([[], trace("|", ("a", 0, 1500))])
    monkeypatch.setattr(timer, "_trace", lambda schedule: (["kernel"], next(traces, [])))
    assert timer.sample([("kernel", 1)]) == {"kernel": [1.5]}
    with pytest.raises(TimerFailed, match="no device work"):
        timer.sample([("kernel", 1)])


def test_the_interval_holds_the_true_median_95_times_in_100():
    draws = np.random.default_rng(0).lognormal(size=(2000, 20)).tolist()
    held = np.mean([low <= 1 <= high for low, high in map(median_interval, draws)])
    assert 0.945 < held < 0.975


class Scripted(Timer):
    """Each provider is a function that returns its next sample."""

    def _time(self, name, count):
        self.device.order.append(name)
        return [self.calls[name]() for _ in range(count)]


def stand_in(health=None, timers=("cupti", "cuda_graph")):
    device = Interpreter("cpu")
    device.health, device.order, device.timers = lambda: health or Health(), [], timers
    return device


def test_providers_alternate_and_only_the_noisy_one_is_sampled_further():
    noise, device = np.random.default_rng(0), stand_in()
    calls = {"steady": lambda: 100.0, "noisy": lambda: noise.normal(100, 6)}
    samples, _ = sample_until_tight(Scripted(device, calls, None), Timing(budget_s=600))
    assert device.order[:4] == ["steady", "noisy", "steady", "noisy"]
    assert len(samples["steady"]) == 20 < len(samples["noisy"])
    assert is_tight(samples["noisy"], Timing().precision)


def test_the_row_names_the_fallback_timer_and_carries_every_flag(monkeypatch):
    class Blind(Timer):
        def sample(self, schedule):
            raise TimerFailed("the profiler saw no device work")

    monkeypatch.setattr(timers, "TIMERS", {"cupti": Blind, "cuda_graph": Scripted})
    monkeypatch.setattr(timing, "Flush", lambda *args, **kwargs: lambda: None)
    noise, device = np.random.default_rng(0), stand_in(Health(1200, throttled=True, processes=3))
    calls = {"kernel": lambda: None}
    monkeypatch.setattr(Scripted, "_time", lambda self, name, count: list(noise.normal(100, 20, count)))
    [row], notes = timing.time_providers(TimingSetup(device, Timing(budget_s=0), own_processes=2), calls)
    assert (row["timer"], row["sm_clock_mhz"]) == ("cuda_graph", 1200)
    assert row["flags"] == "noisy throttled shared_gpu timer_fallback"
    assert notes == ["cupti failed: the profiler saw no device work"]


class Recorded:
    """A device on which `run` takes a stated time, with the trace and the flush that go with it."""

    def __init__(self, monkeypatch):
        self.now_ns, self.activities, self.cold = 0, [], True
        monkeypatch.setattr(timers, "trace", self.trace)
        monkeypatch.setattr(timers, "graph_gap_us", lambda device: 3)
        monkeypatch.setattr(timing, "Flush", lambda *args, **kwargs: self)

    def run(self, us, name="work", idle_us=0, footprint=()):
        start = self.now_ns + 1000 * idle_us
        self.now_ns = start + 1000 * us
        self.activities.append(Activity(name, len(self.activities), 7, start, self.now_ns, footprint))

    def mark(self):
        self.run(80, "kernelgrid_flush")

    __call__ = mark

    def trace(self, device, work):
        self.activities = []
        work()
        return self.activities


@pytest.fixture
def gpu(monkeypatch):
    return Recorded(monkeypatch)


def test_a_gap_counts_up_to_a_graphs_and_a_longer_one_is_flagged(gpu):
    def twice(idle_us):
        return lambda: (gpu.run(50), gpu.run(50, idle_us=idle_us))

    calls = {"overlapping": twice(-10), "close": twice(2), "apart": twice(900)}
    calls["queued"] = lambda: [gpu.run(1, idle_us=3) for _ in range(20)]
    rows, _ = timing.time_providers(TimingSetup(stand_in()), calls)
    assert [(row["busy_us"], row["time_us"], row["span_us"], row["flags"]) for row in rows] == [
        (90, 90, 90, ""),
        (100, 102, 102, ""),
        (100, 103, 1000, "gaps"),
        (20, 77, 77, ""),
    ]


def test_a_call_of_one_kernel_needs_no_graph(gpu, monkeypatch):
    monkeypatch.delattr(timers, "graph_gap_us")
    [row], _ = timing.time_providers(TimingSetup(stand_in()), {"kernel": lambda: gpu.run(7, idle_us=40)})
    assert row["time_us"] == row["busy_us"] == row["span_us"] == 7


@pytest.mark.parametrize(("chained_us", "gap_us"), [(80.5, 0.5), (79, 0), (None, 1)])
def test_a_graphs_gap_is_its_time_per_kernel_less_the_traced_one(monkeypatch, chained_us, gap_us):
    def replay_us(self, name, calls):
        if chained_us is None:
            raise TimerFailed("it cannot be captured")
        return calls * chained_us

    measure, gpu = timers.graph_gap_us, Recorded(monkeypatch)
    monkeypatch.setattr(timers, "Flush", lambda *args, **kwargs: gpu)
    monkeypatch.setattr(timers.CudaGraph, "replay_us", replay_us)
    assert measure(stand_in()) == gap_us


def test_a_row_describes_the_kernel_in_which_the_call_spends_most_time(gpu):
    def call():
        gpu.run(40, "longest")
        gpu.run(25, "main", footprint=(40, 1, 1, 1, 32, 1, 1, 0, 0, 0, 0, 0))
        gpu.run(35, "main", footprint=(40, 2, 3, 5, 32, 4, 2, 16, 2048, 2, 1, 1))

    [row], _ = timing.time_providers(TimingSetup(stand_in()), {"kernel": call})
    assert row["kernels_per_call"] == 3
    assert {name[5:]: value for name, value in row.items() if name.startswith("main_")} == {
        "kernel": "main",
        "launches": 2,
        "share": 0.6,
        "programs": 30,
        "threads": 256,
        "registers": 40,
        "shared_bytes": 2064,
        "cluster": 2,
    }


def test_every_timed_call_meets_restored_inputs_and_restoring_is_not_counted(gpu):
    fresh = []

    def restore():
        gpu.run(30)
        fresh[:] = [True]

    def call():
        gpu.run(100 if fresh else 1)
        met.append(bool(fresh))
        fresh.clear()

    met = []
    [row], _ = timing.time_providers(TimingSetup(stand_in(), restore=restore), {"kernel": call})
    assert set(row["samples_us"]) == {100}
    host_times_us(stand_in(), {"kernel": call}, restore)
    assert all(met)


@pytest.mark.parametrize(("seen_us", "timer"), [(0.06, "cupti"), (50, "cupti"), (102, "cuda_graph")])
def test_a_timer_that_misses_work_gives_way_to_one_that_sees_it(gpu, monkeypatch, seen_us, timer):
    monkeypatch.setattr(OneStream, "_time", lambda self, name, count: [seen_us] * count)
    monkeypatch.setitem(timers.TIMERS, "cuda_graph", OneStream)
    [row], notes = timing.time_providers(
        TimingSetup(stand_in(), Timing(timer="cuda_graph")), {"kernel": lambda: gpu.run(100)}
    )
    assert (row["timer"], row["span_us"]) == (timer, 100) and row["time_us"] >= 100
    assert notes == ["cuda_graph failed: it does not see all the work of kernel"] * (timer == "cupti")


def test_a_baseline_that_runs_out_of_memory_while_sampled_is_only_a_note(gpu):
    def hungry():
        if len(gpu.activities) > 8:
            raise torch.OutOfMemoryError("no room")
        gpu.run(5)

    calls = {"kernel": lambda: gpu.run(3), "eager": hungry}
    rows, notes = timing.time_providers(TimingSetup(stand_in()), calls, optional=["eager"])
    assert [row["provider"] for row in rows] == ["kernel"]
    assert notes == ["eager was not timed: it ran out of memory"]
    with pytest.raises(torch.OutOfMemoryError):
        timing.time_providers(TimingSetup(stand_in()), calls)


def test_a_busy_host_does_not_raise_the_host_time_if_one_batch_was_spared(monkeypatch):
    spent_us = []
    monkeypatch.setattr(sampling, "time", SimpleNamespace(perf_counter=lambda: sum(spent_us) / 1e6))

    def call():  # one call alone, and then batches of ten
        spent_us.append(10 if 21 <= len(spent_us) < 31 else 30)

    assert host_times_us(stand_in(), {"kernel": call}, None)[0] == {"kernel": pytest.approx(10)}


def test_a_slow_provider_is_sampled_as_often_as_fits():
    calls = dict.fromkeys(("quick", "slow", "slowest"), lambda: 1.0)
    timer = Scripted(stand_in(), calls, None, cost_s={"quick": 1e-4, "slow": 0.25, "slowest": 1.9})
    assert list(map(len, sample_until_tight(timer, Timing())[0].values())) == [20, 8, 3]


def test_power_is_taken_between_the_moments_at_which_the_counter_moved():
    readings = [(1 + 40_000 * (ms // 100), ms / 1000) for ms in range(70, 460, 5)]
    assert sustained.power_w(readings) == pytest.approx(400)
    assert sustained.power_w(readings[:12]) is None and sustained.power_w([(None, 0), (None, 1)]) is None


@pytest.mark.parametrize(("times_us", "expected"), [([80, 90, 100, 100, 7], 100), (range(80, 180, 10), 145)])
def test_a_sustained_time_waits_until_it_has_settled(monkeypatch, times_us, expected):
    loads = (sustained.Window(each, 1500, 600) for each in times_us)
    monkeypatch.setattr(sustained, "_window", lambda *_: next(loads))
    found = sustained.sustain(stand_in(timers=()), lambda: None, None, 80)
    assert found == (expected, 1500, 600 * expected, expected == 100)
