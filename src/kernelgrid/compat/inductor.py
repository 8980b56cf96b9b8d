"""torch.compile as a baseline: compiled for one case alone, and tuned by the timer that will judge it."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import torch._dynamo
import torch._inductor.config
import triton
from triton.runtime.jit import DependenciesFinder

from kernelgrid.compat.inductor_caches import forget_compilations
from kernelgrid.compat.libdevice import link_excerpts
from kernelgrid.compat.private import Incompatible, require

# Inductor's kernels that run their first variant for now, each with all of its variants.
_undecided: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def load_compilers() -> None:
    """The seconds of importing and hashing that precede a first compilation. Does not touch the GPU."""
    torch._inductor.config.compile_threads = 1  # a pool would take cores that --cores has not granted
    # Inductor would move Triton's cache at its first compilation, and what came before would be built twice.
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    importlib.import_module("torch._inductor.compile_fx")
    require(importlib.import_module("torch._inductor.codecache"), "torch_key")()
    require(triton, "runtime.cache.triton_key")()
    _hash_callees_first()
    link_excerpts()


def _hash_callees_first() -> None:
    """Triton's cache key depends on which callees a process has hashed before, so processes would differ."""
    update = require(DependenciesFinder, "_update_hash")

    def in_order(finder: Any, callee: Any) -> None:
        _ = callee.cache_key
        update(finder, callee)

    DependenciesFinder._update_hash = in_order


class Declined(Exception):
    """torch.compile ran the function as it is."""


def compiled(function: Callable[..., Any], case_key: str, mode: str = "default") -> Callable[..., Any]:
    _modes_compiled(function, case_key)
    return _wrapped(function, mode)


@lru_cache(maxsize=1)
def _modes_compiled(function: Callable[..., Any], case_key: str) -> set[str]:
    """None yet, for a new case. Without the reset, the ninth shape would silently run in eager."""
    torch.compiler.reset()
    forget_compilations()
    return set()


@lru_cache(maxsize=2)
def _wrapped(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    # Both configs refuse a name that they do not know.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._inductor.config.compile_threads = 1
    # A choice of variant that is kept on disk may have been made by another timer, or on a busy GPU.
    options = torch._inductor.list_mode_options(mode) | {"autotune_local_cache": False}
    return torch.compile(function, dynamic=False, options=options)


@contextmanager
def compiling(function: Callable[..., Any], case_key: str, mode: str) -> Iterator[None]:
    """Around a call of what `compiled` returned. Any mode but the default times its choices at once."""
    counters, done = require(torch._dynamo, "utils.counters"), _modes_compiled(function, case_key)
    before = counters["stats"]["unique_graphs"]
    try:
        with tuning_postponed() if mode == "default" else _with_its_own_assembler():
            yield
    finally:
        if counters["stats"]["unique_graphs"] > before:
            done.add(mode)
    if mode not in done:
        raise Declined("torch.compile compiled nothing, so it would be eager again")


@contextmanager
def tuning_postponed() -> Iterator[None]:
    """Around a call that may compile the baseline. It times nothing, so others may use the GPU meanwhile."""
    with postponing_choices(), _with_its_own_assembler(), _without_log_entries(), _binaries_only():
        yield


@contextmanager
def _binaries_only() -> Iterator[None]:
    """Nobody reads a baseline's intermediate code, and writing it takes time."""
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.store_binary_only = True
        yield


def postponing_choices() -> AbstractContextManager[Any]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    require(CachingAutotuner, "autotune_to_one_config")

    def postpone(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        _undecided[kernel], kernel.launchers = kernel.launchers, kernel.launchers[:1]

    return patch.object(CachingAutotuner, "autotune_to_one_config", postpone)


@contextmanager
def _with_its_own_assembler() -> Iterator[None]:
    """Inductor gives Triton torch's ptxas for good, so a kernel's code would depend on what ran before it."""
    from torch._inductor.runtime import compile_tasks

    chosen_by_user = "TRITON_PTXAS_PATH" in os.environ
    with suppress(Incompatible):  # a release without it leaves the assembler alone
        require(compile_tasks, "_set_triton_ptxas_path.cache_clear")()
    try:
        yield
    finally:
        if not chosen_by_user:
            os.environ.pop("TRITON_PTXAS_PATH", None)


@contextmanager
def _without_log_entries() -> Iterator[None]:
    """These only feed torch's logs, and are most of the cost of a cached compilation."""
    from torch._inductor.codecache import FxGraphCachePickler

    with ExitStack() as stack:
        for owner, name, result in (
            (torch._dynamo.guards, "profile_guard_manager", 0.0),
            (torch._dynamo.utils, "_get_dynamo_config_for_logging", None),
            (torch._dynamo.utils, "_scrubbed_inductor_config_for_logging", None),
            (FxGraphCachePickler, "debug_lines", []),
        ):
            stack.enter_context(patch.object(owner, name, lambda *_, result=result: result, create=True))
        yield


def tune(call: Callable[[], Any], time_us: Callable[[Callable[[], Any]], float]) -> None:
    """Makes the postponed choices. By its own timer, Inductor often picks a variant that is 25% slower."""
    from torch._inductor.runtime.benchmarking import benchmarker

    if not _undecided:
        return
    require(benchmarker, "benchmark", "fn")
    while _undecided:
        kernel, variants = _undecided.popitem()
        kernel.launchers = variants
        kernel._cached_launcher = None  # torch 2.13's short cut to the variant that ran last
    with patch.object(benchmarker, "benchmark", lambda fn, *_, **__: time_us(fn) / 1e3):
        call()
