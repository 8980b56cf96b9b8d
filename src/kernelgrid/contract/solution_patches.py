"""Confining what a KernelBench solution changes in torch, which would otherwise change its reference too."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from kernelgrid.backend.settings import apply_settings, read_settings

# Where a solution may replace a name.
_MODULES = (math, torch, torch.fft, torch.linalg, torch.special, nn, nn.functional, nn.init)
_CLASSES = (torch.Tensor, *(each for each in vars(nn).values() if isinstance(each, type)))
_UNSET = object()

_Names = dict[tuple[Any, str], Any]  # by the module or class, and the name in it


class Patches:
    """What a solution replaces in torch and its settings, which holds only while the solution runs."""

    def __init__(self) -> None:
        self.names: _Names = {}
        self.settings: dict[str, Any] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Inside, the known patches hold. New ones are added to them."""
        spaces, settings = {each: dict(vars(each)) for each in (*_MODULES, *_CLASSES)}, read_settings()
        _set_names(self.names)
        apply_settings(self.settings)
        try:
            yield
        finally:
            # A module's new name is a submodule, but a class's may hide an inherited method.
            self.names = {
                (owner, name): now
                for owner, space in spaces.items()
                for name in {*space, *(vars(owner) if isinstance(owner, type) else ())}
                if (now := vars(owner).get(name, _UNSET)) is not space.get(name, _UNSET)
            }
            self.settings = {name: now for name, now in read_settings().items() if now != settings[name]}
            _set_names({(owner, name): spaces[owner].get(name, _UNSET) for owner, name in self.names})
            apply_settings(settings)

    def confine(self, model: nn.Module) -> None:
        """Only its first call is watched, because the later ones are timed."""
        forward = model.forward

        @wraps(forward)
        def first(*args: Any, **kwargs: Any) -> Any:
            with self.watched():
                result = forward(*args, **kwargs)
            model.forward = later if self.names or self.settings else forward
            return result

        @wraps(forward)
        def later(*args: Any, **kwargs: Any) -> Any:
            names, settings = _set_names(self.names), read_settings(self.settings)
            apply_settings(self.settings)
            try:
                return forward(*args, **kwargs)
            finally:
                _set_names(names)
                apply_settings(settings)

        model.forward = first


def _set_names(names: _Names) -> _Names:
    """Returns what they were."""
    before = {(owner, name): vars(owner).get(name, _UNSET) for owner, name in names}
    for (owner, name), value in names.items():
        if value is not _UNSET:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
    return before
