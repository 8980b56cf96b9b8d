"""RMSNorm over the last dimension, with its backward pass. A program holds `block` whole rows at a time."""

from typing import Any

import torch
import triton
import triton.language as tl

OPTIONS = {"eps": 1e-6}
BLOCK_POWER_OF_TWO = True

# About four for each multiprocessor of a large GPU. More would only add partial sums to write and read.
_BACKWARD_PROGRAMS = 512


def inputs(case: Any) -> tuple[torch.Tensor, torch.Tensor, float]:
    x = torch.randn(case.shape, dtype=case.dtype, device=case.device)
    weight = 1 + 0.1 * torch.randn(case.shape[-1], dtype=case.dtype, device=case.device)
    return x, weight, case.options["eps"]


def reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@triton.jit
def _tile(
    first_row: tl.tensor, rows: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> Any:
    """The offsets of BLOCK rows, and which of them exist."""
    row = first_row + tl.arange(0, BLOCK).to(tl.int64)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    return row * width + column, (row < rows) & (column < width)


@triton.jit
def _inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=1) / width + eps)[:, None]


@triton.jit
def _forward(
    y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    weight = tl.load(weight_ptr + column, column < width, other=0).to(tl.float32)
    offsets, inside = _tile(tl.program_id(0) * BLOCK, rows, width, BLOCK, WIDTH)
    x = tl.load(x_ptr + offsets, inside, other=0).to(tl.float32)
    tl.store(y_ptr + offsets, x * _inverse_rms(x, width, eps) * weight[None, :], inside)


@triton.jit
def _backward(
    dx_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With n = x / rms and g = dy * weight: dx = (g - n * mean(g * n)) / rms, and dweight sums dy * n."""
    column = tl.arange(0, WIDTH)
    weight = tl.load(weight_ptr + column, column < width, other=0).to(tl.float32)
    dweight = tl.zeros((BLOCK, WIDTH), tl.float32)
    for first_row in range(tl.program_id(0) * BLOCK, rows, tl.num_programs(0) * BLOCK):
        offsets, inside = _tile(first_row, rows, width, BLOCK, WIDTH)
        x = tl.load(x_ptr + offsets, inside, other=0).to(tl.float32)
        dy = tl.load(dy_ptr + offsets, inside, other=0).to(tl.float32)
        # Computed again and not saved: the row is in registers anyway, and memory is the limit.
        scale = _inverse_rms(x, width, eps)
        normed, g = tl.where(inside, x * scale, 0), dy * weight[None, :]
        tl.store(
            dx_ptr + offsets, (g - normed * (tl.sum(g * normed, axis=1) / width)[:, None]) * scale, inside
        )
        dweight += dy * normed
    # One partial sum per program. Atomic adds would give other bits on every run.
    tl.store(partial_ptr + tl.program_id(0) * width + column, tl.sum(dweight, axis=0), column < width)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float, launch: dict[str, Any]
    ) -> torch.Tensor:
        y = torch.empty_like(x)
        rows, width = x.shape[:-1].numel(), x.shape[-1]
        ctx.tiles = triton.cdiv(rows, launch["BLOCK"])
        _forward[(ctx.tiles,)](y, x, weight, rows, width, eps, **launch)
        ctx.save_for_backward(x, weight)
        ctx.scalars, ctx.launch = (rows, width, eps), launch
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        x, weight = ctx.saved_tensors
        programs = min(ctx.tiles, _BACKWARD_PROGRAMS)
        dx, partial = torch.empty_like(x), x.new_empty((programs, len(weight)), dtype=torch.float32)
        _backward[(programs,)](dx, partial, dy.contiguous(), x, weight, *ctx.scalars, **ctx.launch)
        return dx, partial.sum(0).to(weight.dtype), None, None


def kernel(x: torch.Tensor, weight: torch.Tensor, eps: float, *, block: int, **launch: Any) -> torch.Tensor:
    """Returns its result, with no `out`, so that autograd can follow it."""
    tile = {"BLOCK": block, "WIDTH": triton.next_power_of_2(max(x.shape[-1], 1))}
    return RMSNorm.apply(x.contiguous(), weight.contiguous(), eps, tile | launch)


def peers(x: torch.Tensor, weight: torch.Tensor, eps: float) -> dict[str, Any]:
    return {"rms_norm": lambda x, weight, eps: torch.nn.functional.rms_norm(x, weight.shape, weight, eps)}
