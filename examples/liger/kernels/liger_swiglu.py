"""Liger-Kernel's SwiGLU, as installed."""

from typing import Any

import torch
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

# Liger saves memory by writing the gradients over its inputs. Undeclared, that makes a cell `wrong`.
IN_PLACE = ("gate", "up")


def inputs(case: Any) -> list[torch.Tensor]:
    return [torch.randn(case.shape, dtype=case.dtype, device=case.device) for _ in range(2)]


def reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


kernel = LigerSiLUMulFunction.apply
