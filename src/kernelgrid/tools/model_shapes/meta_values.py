"""Values for a meta model's positions and masks, on which models branch though a meta tensor has none."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kernelgrid.tensors import map_tensors, tensors_in

_MOST_ELEMENTS = 1 << 27  # the mask of 8,192 tokens, twice over


class KnownValues:
    """Keeps a twin on the CPU for each tensor of integers or booleans that follows from known ones."""

    def __init__(self) -> None:
        self._twins = WeakIdKeyDictionary()

    def to_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        moved = tensor.to("meta")
        self._twins[moved] = tensor.detach().to("cpu", copy=True)
        return moved

    def run(self, operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        known = all(not each.is_meta or each in self._twins for each in tensors_in((args, kwargs)))
        try:
            result = operator(*args, **kwargs)
        except RuntimeError:  # such as `item` and `nonzero`, which need values
            if not known:
                raise
            result = self._on_cpu(operator, args, kwargs)
            leaves_meta = any(isinstance(each, torch.device) for each in (*args, *kwargs.values()))
            return result if leaves_meta else map_tensors(self.to_meta, result)
        results = [each for each in tensors_in(result) if each.is_meta]
        if known and results and all(map(_is_worth_knowing, results)):
            with suppress(RuntimeError):
                self._twins.update(
                    zip(results, tensors_in(self._on_cpu(operator, args, kwargs)), strict=False)
                )
        elif not known and args and result is args[0] and result in self._twins:
            self._forget(result)
        return result

    def _on_cpu(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def real(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return map_tensors(lambda each: self._twins[each] if each.is_meta else each, value)

        return operator(*map(real, args), **{name: real(value) for name, value in kwargs.items()})

    def _forget(self, overwritten: torch.Tensor) -> None:
        """With its views."""
        address = self._twins[overwritten].untyped_storage().data_ptr()
        for tensor, twin in list(self._twins.items()):
            if twin.untyped_storage().data_ptr() == address:
                del self._twins[tensor]


def _is_worth_knowing(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= _MOST_ELEMENTS
