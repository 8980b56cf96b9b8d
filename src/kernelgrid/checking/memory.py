"""Memory between two bands of known bytes, which show a stray write, and addresses that follow a copy."""

from collections.abc import Iterable
from typing import Any

import torch

from kernelgrid.backend.tensors import storage_bytes, view_on
from kernelgrid.compat.torch_dispatch import UNINITIALISED, OutsideCompiledCode, traits_of

# A multiple of the allocator's 512 bytes, so that the tensor inside is aligned as usual.
BAND_BYTES = 1 << 18


class Guarded:
    """`size` bytes of memory, the body, with a band on both sides. Messages call it `name`."""

    def __init__(self, name: str, size: int, device: torch.device) -> None:
        self.name = name
        self.whole = torch.empty(size + 2 * BAND_BYTES, dtype=torch.uint8, device=device)
        self.body = self.whole[BAND_BYTES : BAND_BYTES + size]
        # A storage of its own, so that the kernel sees the usual storage offset.
        self.storage = self.whole.untyped_storage()[BAND_BYTES : BAND_BYTES + size]
        self.byte = 0
        self._views: dict[Any, torch.Tensor] = {}

    def view(self, like: torch.Tensor) -> torch.Tensor:
        """The body, laid out as `like`: the same object each time, unless its user has reshaped it."""
        layout = _layout(like)
        if layout not in self._views or _layout(self._views[layout]) != layout:
            self._views[layout] = view_on(self.storage, like)
        return self._views[layout]

    def fill(self, byte: int, content: torch.Tensor | None = None) -> None:
        """Sets the bands to `byte`, and the body to `content` or to `byte` as well."""
        self.byte = byte
        self.whole.fill_(byte)
        if content is not None:
            self.body[: len(content)].copy_(content)

    def stray_write(self) -> str:
        """A sentence on what changed in the bands, or nothing."""
        bands = self.whole.as_strided((2, BAND_BYTES), (BAND_BYTES + len(self.body), 1))
        if torch.stack(bands.aminmax()).tolist() == [self.byte, self.byte]:
            return ""
        before, after = ((band != self.byte).nonzero() for band in bands)
        if len(after):
            reach = int(after[-1]) + 1
            return f"wrote outside {self.name}: {len(after)} bytes changed, up to {reach} past its end"
        reach = BAND_BYTES - int(before[0])
        return f"wrote outside {self.name}: {len(before)} bytes changed, up to {reach} before its start"


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


class GuardAllocations(OutsideCompiledCode):
    """Moves each tensor that a kernel function allocates between bands, and poisons the empty ones."""

    _INITIALISED = frozenset(
        {"clone", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"}
        | {"full", "full_like", "new_full"}
    )

    def __init__(self, device: torch.device, poison: int, room: int = 1) -> None:
        """Each tensor gets `room` times its memory."""
        super().__init__()
        self.device, self.poison, self.room = device, poison, room
        self.buffers: list[Guarded] = []

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name = operator(*args, **kwargs), traits_of(operator).name
        if name not in UNINITIALISED | self._INITIALISED or traits_of(operator).written:
            return result
        if result.device.type != self.device.type or result.layout != torch.strided or not result.numel():
            return result
        label = f"a tensor of shape {tuple(result.shape)} that it allocated"
        buffer = Guarded(label, self.room * result.untyped_storage().nbytes(), result.device)
        buffer.fill(self.poison, storage_bytes(result) if name in self._INITIALISED else None)
        self.buffers.append(buffer)
        return view_on(buffer.storage, result)


Moves = dict[range, int]  # for the addresses of each storage that was copied, how far its copy lies from it


def addresses_of(tensor: torch.Tensor) -> range:
    """Those of the tensor's whole storage."""
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def holds_addresses(value: torch.Tensor | int, storages: Iterable[range]) -> bool:
    """Whether a number, or the largest in a table of 64-bit integers, points into one of the storages."""
    if isinstance(value, torch.Tensor):
        if value.dtype not in (torch.int64, torch.uint64) or not value.numel():
            return False
        value = int(value.view(torch.int64).max())
    return any(each.start <= value < each.stop for each in storages)


def moved(addresses: Any, moves: Moves) -> Any:
    """A number or an int64 tensor, in which each address points into the copy of its storage."""
    shifts = (((addresses >= old.start) & (addresses < old.stop)) * shift for old, shift in moves.items())
    return addresses + sum(shifts)
