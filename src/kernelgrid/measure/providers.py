"""What a kernel is timed against, and how much work the case is."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config

from kernelgrid.measure import copies
from kernelgrid.measure.failures import describe
from kernelgrid.measure.operator import FileError, Operator
from kernelgrid.measure.tensors import Inputs, distinct_bytes, tensors_in
from kernelgrid.measure.timers import Call

_RESERVED = ("kernel", "eager", "compile", *copies.NAMES)


def work(operator: Operator, inputs: Inputs, results: list[torch.Tensor]) -> dict[str, Any]:
    """The case's `bytes`, `flops` and `flops_dtype`. A file's own counts describe the forward pass."""
    own_bytes, own_flops = (
        None if operator.case.backward else operator.file.optional(name) for name in ("bytes_moved", "flops")
    )
    moved = own_bytes(*inputs) if own_bytes else sum(map(distinct_bytes, tensors_in(inputs) + results))
    dtype = str(operator.case.dtype).removeprefix("torch.")
    if dtype == "float32" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = "tf32"
    dtype = operator.file.optional("FLOPS_CEILING", {}).get(dtype, dtype)
    return {
        "bytes": int(moved),
        "flops": int(own_flops(*inputs)) if own_flops else None,
        "flops_dtype": dtype,
    }


@lru_cache(maxsize=1)
def compiled(reference: Callable[..., Any], case_key: str, backend: Any) -> Callable[..., Any]:
    """Compiled for this case alone. Without the reset, the ninth shape would silently run in eager."""
    torch._dynamo.reset()
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._inductor.config.compile_threads = 1  # a pool would take cores that --cores has not granted
    return torch.compile(reference, dynamic=False, backend=backend)


def baselines(
    operator: Operator, case_key: str, inputs: Inputs, backend: Any = "inductor"
) -> tuple[dict[str, Call], list[str]]:
    """Each baseline that runs, warmed up, and a note on each that does not."""
    functions = {
        "eager": operator.reference,
        "compile": operator.as_called(compiled(operator.file.module.reference, case_key, backend)),
    }
    notes = []
    try:
        peers = operator.file.optional("peers", lambda *_: {})(
            *inputs[: len(inputs) - operator.case.backward]
        )
    except Exception as error:
        peers = {}
        notes.append(f"peers() raised {describe(error)}")
    if taken := [name for name in peers if name in _RESERVED]:
        raise FileError(f"a peer is named {taken[0]!r}; {', '.join(_RESERVED)} are taken")
    functions |= {str(name): operator.as_called(peer) for name, peer in peers.items()}

    calls: dict[str, Call] = {}
    for name, function in functions.items():
        try:
            function(*inputs)
            calls[name] = partial(function, *inputs)
        except Exception as error:
            notes.append(f"{name} was not timed: {describe(error)}")
    return calls, notes
