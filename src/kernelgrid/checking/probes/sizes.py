"""What a change of the batch size does to a right kernel: new builds, or other bits. Both are only noted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from kernelgrid.backend.tensors import Inputs, copy_of, replaced, same_bits, tensors_in
from kernelgrid.checking.driver import Progress
from kernelgrid.checking.guarded_runner import FIRST_FILL, GuardedRunner
from kernelgrid.checking.memory import GuardAllocations
from kernelgrid.checking.probes.steps import (
    check_plain_call,
    raising_is_refusing,
    require_no_addresses,
    suitable_trial,
)
from kernelgrid.checking.probes.values import (
    changeable,
    reference_results,
    require_integers_read,
    results_on_the_cpu,
)
from kernelgrid.checking.trial import Trial
from kernelgrid.compat.torch_dispatch import is_index
from kernelgrid.compat.triton_choices import choosing_config, constants_of_launches
from kernelgrid.compat.triton_compile import after_each_launch, first_launch_s
from kernelgrid.contract.failures import Unsuitable, unsuitable_for
from kernelgrid.contract.operation import Operation
from kernelgrid.contract.results import result_tensors
from kernelgrid.store.enums import Stage

# Of the largest value. Rows that depend on each other differ by far more.
_SAME_ROWS = 2**-6


def note_new_builds(trials: Sequence[Trial], tuning: dict[str, Any], progress: Progress) -> None:
    """Checks cases that differ in their first size, and notes a constant that has a new value in each."""
    progress.enter(Stage.FIRST_CHECK)
    known, new = set[tuple[str, str, int]](), list[set[tuple[str, str]]]()
    build_s: dict[str, float] = {}

    def launched(_: Any, build: Any, elapsed_s: float) -> None:
        if build.hash not in build_s:
            build_s[build.hash] = first_launch_s(build, elapsed_s)

    for trial in trials:
        earlier_s, operation = sum(build_s.values()), trial.reference.operation
        with (
            choosing_config(0),
            constants_of_launches() as constants,
            after_each_launch(launched),
            raising_is_refusing(operation),
        ):
            check_plain_call(GuardedRunner(operation, tuning), trial, progress)
        new.append({(function, name) for function, name, _ in constants - known})
        known |= constants
    if varying := set.intersection(*new):
        function, name = min(varying)
        cost = f", which takes {sum(build_s.values()) - earlier_s:.2g} s" if build_s else ""
        progress.note(
            f"{function} compiles again for each new size{cost}, because `{name}` is a tl.constexpr"
        )


def note_batch_dependence(
    operation: Operation, inputs: Inputs, tuning: dict[str, Any], progress: Progress
) -> None:
    """Notes whether the first rows of the results have other bits when the kernel gets only those rows."""
    require_no_addresses(inputs)
    with unsuitable_for("the reference"):
        require_integers_read(operation, inputs)
        smaller = dict(_smaller_batches(operation, inputs))
    if not smaller:
        raise Unsuitable("the reference has no independent rows")
    trial, runner = suitable_trial(operation, inputs), GuardedRunner(operation, tuning)
    progress.enter(Stage.FIRST_CHECK)
    if not check_plain_call(runner, trial, progress):
        return

    batch = len(changeable(inputs)[0])

    def results(values: Inputs, rows: int = batch) -> list[torch.Tensor]:
        own = copy_of(values)
        # A kernel that was written for one batch size overruns a smaller one, in its caller's process.
        with GuardAllocations(operation.device, FIRST_FILL.poison, room=-(-batch // rows)):
            result = operation.bind(own, tuning)()
        return copy_of([*result_tensors(result), *operation.writable(own)])

    with raising_is_refusing(operation):
        if not same_bits(whole := results(inputs), results(inputs)):
            raise Unsuitable("the kernel's bits differ from call to call anyway")
        for rows, fewer in smaller.items():
            if not _rows_agree(whole, results(fewer, rows), same_bits):
                progress.note(
                    f"a row's bits depend on the batch: they differ between {rows} and {batch} rows"
                )
                return


def _smaller_batches(operation: Operation, inputs: Inputs) -> Iterator[tuple[int, Inputs]]:
    """One row and half of the rows, if the reference then gives the same rows.

    The batch is the first input's first dimension. Another input of that length may be a weight, or not.
    """
    tensors = changeable(inputs)
    if not tensors or not tensors[0].dim() or len(tensors[0]) < 2:
        return
    alike = [each for each in tensors if each.shape[:1] == tensors[0].shape[:1]]
    results = results_on_the_cpu if any(map(is_index, tensors_in(inputs))) else reference_results
    whole = results(operation, inputs)
    for rows in sorted({1, len(tensors[0]) // 2}):
        for count in range(len(alike), 0, -1):
            fewer = replaced(inputs, {id(each): each[:rows] for each in alike[:count]})
            with suppress(Exception):
                if _rows_agree(whole, results(operation, fewer), _are_close):
                    yield rows, fewer
                    break


def _rows_agree(
    whole: list[torch.Tensor], part: list[torch.Tensor], agree: Callable[[torch.Tensor, torch.Tensor], bool]
) -> bool:
    """Whether some results have become shorter, and these agree with the first rows of the whole."""
    shorter = [(a[: len(b)], b) for a, b in zip(whole, part, strict=True) if a.shape != b.shape]
    return bool(shorter) and all(a.shape == b.shape and agree(a, b) for a, b in shorter)


def _are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    margin = _SAME_ROWS * a.double().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(a.double(), b.double(), rtol=0, atol=margin, equal_nan=True)
