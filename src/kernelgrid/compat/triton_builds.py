"""Seeing each kernel that Triton launches, and keeping a figure beside it in Triton's cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import triton

from kernelgrid.compat.private import require


def after_each_launch(notify: Callable[[Any, Any, float], None]) -> AbstractContextManager[Any]:
    """Calls `notify(function, compiled kernel, seconds)`."""
    owner = require(triton, "runtime.jit.JITFunction")
    launch = require(owner, "run")

    def watched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        kernel = launch(function, *args, **kwargs)
        if kernel is not None and not kwargs.get("warmup"):  # which compiles, and loads nothing
            notify(function, kernel, perf_counter() - start)
        return kernel

    return patch.object(owner, "run", watched)


def resources(kernel: Any) -> dict[str, int]:
    names = {"registers": "n_regs", "spills": "n_spills", "shared_bytes": "metadata.shared"}
    return {column: require(kernel, name) for column, name in names.items()}


def first_launch_s(kernel: Any, elapsed_s: float) -> float:
    """Kept beside the binary, because every later launch of it finds the cache and takes no time."""
    cache, name = require(triton, "runtime.cache.get_cache_manager")(kernel.hash), "kernelgrid.seconds"
    return float(Path(cache.get_file(name) or cache.put(str(elapsed_s), name, binary=False)).read_text())
