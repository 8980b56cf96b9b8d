"""torch.compile as a baseline: compiled for one case alone, and tuned by the timer that will judge it."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch._dynamo
import torch._inductor.config
import triton

from kernelgrid.measure.timers import Call

# Inductor's kernels that run their first variant for now, each with all of its variants.
_undecided: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def load_compilers() -> None:
    """The seconds of importing and hashing that precede a first compilation. Does not touch the GPU."""
    torch._inductor.config.compile_threads = 1  # a pool would take cores that --cores has not granted
    # Inductor would move Triton's cache at its first compilation, and what came before would be built twice.
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    importlib.import_module("torch._inductor.compile_fx")
    importlib.import_module("torch._inductor.codecache").torch_key()
    importlib.import_module("triton.runtime.cache").triton_key()


@lru_cache(maxsize=1)
def compiled(reference: Callable[..., Any], case_key: str) -> Callable[..., Any]:
    """Without the reset, the ninth shape would silently run in eager."""
    torch._dynamo.reset()
    _forget_generated_modules()
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._inductor.config.compile_threads = 1
    # A choice of variant that is kept on disk may have been made by another timer, or on a busy GPU.
    return torch.compile(reference, dynamic=False, options={"autotune_local_cache": False})


def _forget_generated_modules() -> None:
    """Inductor keeps each one for good, so the process would grow with every case."""
    from torch._inductor.codecache import PyCodeCache

    for module in (*PyCodeCache.modules, *PyCodeCache.modules_no_attr.values()):
        sys.modules.pop(module.__name__, None)
    PyCodeCache.cache_clear()


@contextmanager
def tuning_postponed() -> Iterator[None]:
    """Compiles without timing anything, so that other processes may use the GPU meanwhile."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def postpone(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        _undecided[kernel], kernel.launchers = kernel.launchers, kernel.launchers[:1]

    with (
        _replaced(CachingAutotuner, "autotune_to_one_config", postpone),
        # It empties the CPU's caches for the sake of a log line: half the cost of a cached compilation.
        _replaced(torch._dynamo.guards, "profile_guard_manager", lambda *_: 0.0),
    ):
        yield


def tune(call: Call, time_us: Callable[[Call], float]) -> None:
    """Makes the postponed choices. By its own timer, Inductor often picks a variant that is 25% slower."""
    from torch._inductor.runtime.benchmarking import benchmarker

    if not _undecided:
        return
    while _undecided:
        kernel, variants = _undecided.popitem()
        kernel.launchers = variants
        kernel._cached_launcher = None  # torch 2.13's short cut to the variant that ran last
    with _replaced(benchmarker, "benchmark", lambda fn, *_, **__: time_us(fn) / 1e3):
        call()


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
