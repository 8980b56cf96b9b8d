"""Which GPU Triton compiles for, where a kernel needs an instruction that not all have."""

from functools import cache

import torch
import triton


@cache
def nvidia_arch(device: torch.device) -> int | None:
    """90 for Hopper. None for another vendor, and in the interpreter."""
    target = None if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target()
    return target.arch if target and target.backend == "cuda" else None
