"""The device's own records of its work, straight from the CUPTI library that torch has loaded.

torch.profiler reads the same records, but it also traces every call into the driver, which takes longer than
the work that is timed. NVIDIA's Python binding would have to match torch's build of CUDA.
"""

import ctypes
import os
import struct
import time
from collections.abc import Callable
from ctypes import POINTER, byref, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import NamedTuple

import torch

_CUDA = tuple(map(int, (torch.version.cuda or "0").split(".")))
# The releases of CUDA whose records have the layouts below. Minor releases only append fields.
_KNOWN_CUDA = (12, 13)
_DETACHES_SAFELY = (12, 6)  # before that, attaching again crashes a process that has used CUDA graphs
_COPY, _FILL, _KERNEL = 1, 2, 10  # CUpti_ActivityKind
# Start, end, stream and correlation id; for a kernel also the address of its name.
_KERNEL_FIELDS, _TRANSFER_FIELDS = struct.Struct("=16xQQ16xI40xI8xQ"), struct.Struct("=16xQQ8xII")
_FOOTPRINT = struct.Struct("=6xH44x8I92x3I")
# Some 20,000 records. A buffer that does not fill up comes back on our thread, when we ask for it.
_BUFFER_BYTES = 4 << 20
_FLUSH_FORCED = 1
_CLOCK_SLACK_NS = 10**9
_RATE_SLACK = 0.15  # the system may slew one clock against another by a tenth

_Request = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Return = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class Activity(NamedTuple):
    """One kernel, copy or fill that the device ran."""

    name: str
    launch: int  # rises in the order in which the host issued the work
    stream: int
    start_ns: int
    end_ns: int
    # From CUPTI only: registers, the grid, the block, static and dynamic shared bytes, and the cluster.
    footprint: tuple[int, ...] = ()


class _Reading(NamedTuple):
    """One reading of CUPTI's clock, between two of the host's."""

    before_ns: int
    cupti: int
    after_ns: int


class Recorder:
    """Lends CUPTI its buffers, and reads the records in them."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.usable, self.attached = True, False
        self.idle: list[ctypes.Array[ctypes.c_char]] = []
        self.lent: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self.filled: list[tuple[int, int]] = []
        self.callbacks = _Request(self._lend), _Return(self._take_back)

    def record(self, work: Callable[[], None], synchronize: Callable[[], None]) -> list[Activity] | None:
        """Runs `work` and returns its records. None, and no longer `usable`, if they cannot be trusted."""
        library, kinds = self.library, (_KERNEL, _COPY, _FILL)
        self.attached = True
        try:
            # Each time, because torch.profiler puts its own callbacks in their place.
            refused = library.cuptiActivityRegisterCallbacks(*self.callbacks)
            if not (refused := refused or any(map(library.cuptiActivityEnable, kinds))):
                start = self._read_clock()
                work()
                synchronize()
                end = self._read_clock()
        finally:
            for kind in kinds:
                library.cuptiActivityDisable(kind)
            library.cuptiActivityFlushAll(_FLUSH_FORCED)
            activities = self._drain()
        self.usable = bool(not refused and activities and _in_nanoseconds(activities, start, end))
        return activities if self.usable else None

    def detach(self, synchronize: Callable[[], None]) -> bool:
        """Returns whether CUPTI has let go of the process. The next recording attaches it again."""
        if self.attached and _CUDA >= _DETACHES_SAFELY:
            synchronize()
            self.attached = bool(self.library.cuptiFinalize())
        return not self.attached

    def _read_clock(self) -> _Reading:
        before_ns, now = time.perf_counter_ns(), c_uint64()
        self.library.cuptiGetTimestamp(byref(now))
        return _Reading(before_ns, now.value, time.perf_counter_ns())

    def _lend(self, address: "ctypes._Pointer[c_void_p]", *limits: "ctypes._Pointer[c_size_t]") -> None:
        buffer = self.idle.pop() if self.idle else ctypes.create_string_buffer(_BUFFER_BYTES)
        self.lent[ctypes.addressof(buffer)] = buffer
        address[0], limits[0][0], limits[1][0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0

    def _take_back(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        if address in self.lent:
            self.filled.append((address, used))

    def _drain(self) -> list[Activity]:
        activities: list[Activity] = []
        while self.filled:
            address, used = self.filled.pop()
            buffer = self.lent.pop(address)
            activities += self._read(buffer, used)
            self.idle.append(buffer)
        return activities

    def _read(self, buffer: "ctypes.Array[ctypes.c_char]", used: int) -> list[Activity]:
        activities, record, name_at = [], c_void_p(), cache(lambda at: ctypes.string_at(at).decode())
        content, first = memoryview(buffer).cast("B").cast("I"), ctypes.addressof(buffer)
        advance = partial(self.library.cuptiActivityGetNextRecord, buffer, c_size_t(used), byref(record))
        while not advance():
            offset = (record.value or 0) - first
            if (kind := content[offset // 4]) == _KERNEL:
                start, end, stream, launch, name = _KERNEL_FIELDS.unpack_from(content, offset)
                name, footprint = name_at(name) if name else "", _FOOTPRINT.unpack_from(content, offset)
                activities.append(Activity(name, launch, stream, start, end, footprint))
            elif kind in (_COPY, _FILL):
                start, end, stream, launch = _TRANSFER_FIELDS.unpack_from(content, offset)
                activities.append(Activity("transfer", launch, stream, start, end))
        return activities


def _in_nanoseconds(activities: list[Activity], start: _Reading, end: _Reading) -> bool:
    """Whether the records follow CUPTI's clock, and that counts nanoseconds, from whatever origin.

    Once torch.profiler has run, they count the processor's cycles instead.
    """
    shortest_ns, longest_ns = end.before_ns - start.after_ns, end.after_ns - start.before_ns
    keeps_pace = (1 - _RATE_SLACK) * shortest_ns <= end.cupti - start.cupti <= (1 + _RATE_SLACK) * longest_ns
    earliest, latest = start.cupti - _CLOCK_SLACK_NS, end.cupti + _CLOCK_SLACK_NS
    return keeps_pace and all(earliest < each.start_ns < latest for each in activities if each.start_ns)


@cache
def recorder() -> Recorder | None:
    """The process's one recorder, whose callbacks CUPTI holds for good. None without a known CUPTI."""
    if _CUDA[0] not in _KNOWN_CUDA:
        return None
    try:
        return Recorder(ctypes.CDLL(f"libcupti.so.{_CUDA[0]}", os.RTLD_NOLOAD))
    except OSError:
        return None
