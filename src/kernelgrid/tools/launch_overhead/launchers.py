"""The ways to launch a kernel.

Each compiles `kernel` for the arguments `example`, and returns a call that launches it with `args`.
"""

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime import driver

from kernelgrid.compat import triton_launch
from kernelgrid.launch.direct import direct_launcher

Arguments = tuple[Any, ...]
Call = Callable[[], object]
LaunchPath = Callable[[Any, Arguments, Arguments], Call]

GRID = (1, 1, 1)
GRAPH_LAUNCHES = 100


def jit(kernel: Any, example: Arguments, args: Arguments) -> Call:
    kernel.warmup(*example, grid=GRID)
    return lambda: kernel[GRID](*args)


def compiled_handle(kernel: Any, example: Arguments, args: Arguments) -> Call:
    compiled = kernel.warmup(*example, grid=GRID)
    return lambda: compiled[GRID](*args)


def raw_launcher(kernel: Any, example: Arguments, args: Arguments) -> Call:
    stream = driver.active.get_current_stream(driver.active.get_current_device())
    run, handles = triton_launch.raw_launcher(kernel.warmup(*example, grid=GRID))
    everything = (*GRID, stream, *handles, *args)
    return lambda: run(*everything)


def direct(kernel: Any, example: Arguments, args: Arguments) -> Call:
    launch = direct_launcher(kernel, GRID, *example)
    if not launch(*args):
        raise RuntimeError("the direct launch fell back to kernel[grid]")
    return lambda: launch(*args)


def cuda_graph(kernel: Any, example: Arguments, args: Arguments) -> Call:
    launch = jit(kernel, example, args)
    launch()  # code cannot be loaded during a capture
    graph = torch.cuda.CUDAGraph()
    # A failed capture leaves its own stream current; the outer context puts ours back.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        for _ in range(GRAPH_LAUNCHES):
            launch()

    def replay(_keep_alive: Arguments = args) -> None:  # a graph holds addresses, not tensors
        graph.replay()

    return replay


PATHS: dict[str, LaunchPath] = {
    "kernel[grid]": jit,
    "compiled handle": compiled_handle,
    "raw launcher": raw_launcher,
    "direct": direct,
    "CUDA graph": cuda_graph,
}
