"""For the shape M x N the input is 2M x N: the upper rows repeat their first element, the rest are 0."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernelgrid.parts.inputs import random_tensor
from kernelgrid.parts.strided import block_indices, copy_for_block, is_wide

RANKS = (2,)
BLOCK_POWER_OF_TWO = True


def inputs(case: Any) -> tuple[torch.Tensor]:
    rows, columns = case.shape
    return (random_tensor(case, (2 * rows, columns)),)


def reference(x: torch.Tensor) -> torch.Tensor:
    out = x.new_zeros(x.shape)
    out[: len(x) // 2] = x[: len(x) // 2, :1]
    return out


def bytes_moved(x: torch.Tensor) -> int:
    return (len(x) // 2 + x.numel()) * x.itemsize


@triton.jit(do_not_specialize=["rows"])
def _where(
    out: tl.tensor,
    x: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # No `tl.multiple_of(start, COLUMNS)`: it is false for a block narrower than a row.
    index = block_indices(BLOCK, WIDE)
    row = index // COLUMNS
    for masked in tl.static_range(2):
        runs, inside = copy_for_block(masked, index, length)
        if runs:
            first = tl.load(x + row * row_stride, row < rows // 2)
            tl.store(out + index, tl.where(row < rows // 2, first, 0), inside)


def kernel(out: torch.Tensor, x: torch.Tensor, *, block: int = 1024, **launch: Any) -> None:
    if not out.is_contiguous():
        raise ValueError("the output must be contiguous")
    rows, columns = x.shape
    if out.numel():
        grid = (triton.cdiv(out.numel(), block),)
        _where[grid](
            out,
            x,
            out.numel() if out.numel() % block else None,
            rows,
            x.stride(0),
            columns,
            is_wide(out, x),
            block,
            **launch,
        )
