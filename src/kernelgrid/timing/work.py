"""How much work a case is."""

from typing import Any

import torch

from kernelgrid.contract.operator import Operator
from kernelgrid.tensors import Inputs, distinct_bytes, dtype_name, tensors_in


def work(operator: Operator, inputs: Inputs, results: list[torch.Tensor]) -> dict[str, Any]:
    """The case's `bytes`, `flops` and `flops_dtype`. A file's own counts describe the forward pass."""
    own_bytes, own_flops = (
        None if operator.case.backward else operator.file.optional(name) for name in ("bytes_moved", "flops")
    )
    moved = own_bytes(*inputs) if own_bytes else sum(map(distinct_bytes, tensors_in(inputs) + results))
    dtype = dtype_name(operator.case.dtype)
    if dtype == "float32" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = "tf32"
    dtype = operator.file.optional("FLOPS_CEILING", {}).get(dtype, dtype)
    return {
        "bytes": int(moved),
        "flops": int(own_flops(*inputs)) if own_flops else None,
        "flops_dtype": dtype,
    }


def overcount_note(operator: Operator, inputs: Inputs, partly_used: tuple[int, ...]) -> str:
    """A sentence, if `bytes` is the default and counts much that is never moved."""
    if not partly_used or operator.case.backward or operator.file.optional("bytes_moved"):
        return ""
    names = " and ".join(operator.input_names(inputs)[position] for position in partly_used)
    return (
        f"bytes counts all of {names}, though only a part is used: define bytes_moved() for a true bandwidth"
    )
