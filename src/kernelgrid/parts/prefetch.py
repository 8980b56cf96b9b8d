"""Asking the L2 for inputs that later programs will read, with Hopper's bulk prefetch.

A program that mostly writes waits long for its few reads, which queue behind everyone's writes. Programs
start in the order of their ids and move through the inputs in that order, so each can request the share of
a later one. The lead must be short: the stream of writes evicts what has been in the L2 for a few megabytes.
"""

import torch
import triton
import triton.language as tl

from kernelgrid.parts.target import nvidia_arch

_UNIT = 16  # the instruction's addresses and sizes are multiples of this many bytes
_BY_ONE_THREAD = tl.constexpr("""{
    .reg .pred first;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first, $0, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


def lead(ahead_kb: int, programs: int, *inputs: torch.Tensor) -> tuple[int, ...] | None:
    """For `prefetch`: how many programs ahead, then each input's bytes per program. None turns it off."""
    if not ahead_kb or not programs or (nvidia_arch(inputs[0].device) or 0) < 90:
        return None
    if not all(each.is_contiguous() and each.data_ptr() % _UNIT == 0 for each in inputs):
        return None
    shares = [each.nbytes // programs // _UNIT * _UNIT for each in inputs]
    distance = (ahead_kb << 10) // sum(shares) if all(shares) else 0
    return (distance, *shares) if 0 < distance < programs else None


@triton.jit
def prefetch(inputs: tl.tuple, lead: tl.tuple) -> None:
    if lead is not None:
        program = tl.program_id(0).to(tl.int64) + lead[0]
        if program < tl.num_programs(0):
            for index in tl.static_range(len(inputs)):
                share = lead[index + 1]
                start = inputs[index].to(tl.int64) + program * share
                tl.inline_asm_elementwise(_BY_ONE_THREAD, "=&r,l,r", [start, share], tl.int32, False, 1)
