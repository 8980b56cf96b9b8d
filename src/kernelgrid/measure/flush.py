"""Emptying the L2 between timed calls."""

from functools import cache

import torch
import triton
import triton.language as tl

from kernelgrid.measure.device import Device

_BLOCK = 4096
_LINE_BYTES = 128


@triton.jit
def kernelgrid_flush(scratch: tl.tensor, BLOCK: tl.constexpr) -> None:
    tl.store(scratch + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)


@triton.jit
def kernelgrid_unpin(spans: tl.tensor, LINE: tl.constexpr) -> None:
    start, end = tl.load(spans + 2 * tl.program_id(1)), tl.load(spans + 2 * tl.program_id(1) + 1)
    for base in range(start + tl.program_id(0) * 128 * LINE, end, tl.num_programs(0) * 128 * LINE):
        line = tl.minimum(base + tl.arange(0, 128) * LINE, (end - 1) // LINE * LINE)
        demote: tl.constexpr = "applypriority.global.L2::evict_normal [$1], 128; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(demote, "=r,l", [line], tl.int32, is_pure=False, pack=1)


@cache
def _scratch(device: Device) -> torch.Tensor:
    # Five times the L2 leaves no line standing, and lasts long enough for the host to queue the next call.
    words = max(5 * device.l2_bytes(), 64 << 20) // 4
    return torch.empty(words // _BLOCK * _BLOCK, dtype=torch.int32, device=device.type)


class Flush:
    """Writes, because after a read the L2 is clean and absorbs the timed kernel's own writes for free."""

    def __init__(self, device: Device, buffers: list[torch.Tensor], cold: bool) -> None:
        self.scratch = _scratch(device)
        # When warm, one program still runs: it marks where a timed call begins.
        self.programs = len(self.scratch) // _BLOCK if cold else 1
        self.cold = cold
        self.spans = None
        device.unpin_l2()
        on_device = [each for each in buffers if each.numel() and each.device.type == device.type]
        if cold and device.pins_l2_lines and on_device:
            starts = [each.data_ptr() // _LINE_BYTES * _LINE_BYTES for each in on_device]
            ends = [each.data_ptr() + each.nbytes for each in on_device]
            self.spans = torch.tensor(list(zip(starts, ends, strict=True)), device=device.type)

    def __call__(self) -> None:
        # Lines loaded with `evict_last` survive any amount of ordinary writing, and would stay warm.
        if self.spans is not None:
            kernelgrid_unpin[(512, len(self.spans))](self.spans, _LINE_BYTES)
        kernelgrid_flush[(self.programs,)](self.scratch, _BLOCK)
