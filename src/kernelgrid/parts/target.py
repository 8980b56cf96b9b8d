"""The GPU that Triton compiles for, where a kernel depends on its instructions or its size."""

from functools import cache

import torch
import triton


@cache
def nvidia_arch(device: torch.device) -> int | None:
    """90 for Hopper. None for another vendor, and in the interpreter."""
    target = None if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target()
    return target.arch if target and target.backend == "cuda" else None


@cache
def processors(device: torch.device) -> int:
    """How many SMs there are. The interpreter pretends to a few, so that small cases are divided too."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def most_warps(device: torch.device) -> int:
    """A program has up to 1,024 threads, and AMD's warps have 64."""
    return 32 if nvidia_arch(device) else 16
