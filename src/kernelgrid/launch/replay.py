"""`@replayed`: a function that launches Triton kernels runs its Python only twice for each signature.

Its later calls only allocate the same buffers and send the same launches, with the new tensors' addresses.
"""

import ast
import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from kernelgrid.compat import triton_launch
from kernelgrid.compat.private import dispensable
from kernelgrid.launch.transcript import NotReplayable, Transcriber, Transcript

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_SIGNATURES = 1024  # for each function
REPLAYED, SEEN_ONCE = "replayed", "it was called once"
_recording = threading.Lock()


class _Signatures(dict[Any, Transcript | str]):
    """For each signature its transcript, or why it has none. It lasts as long as its arguments' objects."""

    def __init__(self) -> None:
        self._watchers: dict[Any, list[weakref.ref[Any]]] = {}

    def add(self, key: tuple[Any, ...]) -> None:
        if len(self) >= _MOST_SIGNATURES:
            self.clear()
            self._watchers.clear()
        self[key] = SEEN_ONCE
        objects = (each() for each in key if type(each) is weakref.ref)
        self._watchers[key] = [
            weakref.ref(each, partial(self._forget, key)) for each in objects if each is not None
        ]

    def _forget(self, key: Any, _: Any) -> None:
        self.pop(key, None)
        self._watchers.pop(key, None)


def replayed(function: Function | None = None, *, like: Callable[..., Any] | None = None) -> Any:
    """Cuts the host's time of a function that only allocates, takes views and launches Triton kernels.

    All that it reads besides its arguments must stay the same. Any other function, and any call that needs
    gradients or has no NVIDIA GPU, runs as it is. `function.signatures()` counts which is which.

    `like` takes the same arguments and returns empty tensors like the results. With it, or if the first
    parameter is `out`, torch.compile takes the function as one operator.
    """
    if function is None:
        return partial(replayed, like=like)
    known = _Signatures()
    writes_out = next(iter(inspect.signature(function).parameters), "") == "out"
    name = f"{function.__module__}.{function.__qualname__}"
    name += "'" * sum(each.rstrip("'") == name for each in _operators)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if (len(args) > 0 if writes_out else like is not None) and _is_plain((args, *kwargs.values())):
                return _as_operator(name, writes_out, args, kwargs)
            return function(*args, **kwargs)
        if (extension := _extension()) is None:
            return function(*args, **kwargs)
        key, tensors = extension.signature(args, kwargs)
        try:
            transcript = known.get(key)
        except TypeError:  # an argument is not hashable
            key = transcript = None
        if not isinstance(transcript, Transcript):
            return _run_and_record(function, args, kwargs, known, key, tensors)
        allocations, launches, device, result, _ = transcript
        for size, stride, dtype, place in allocations:
            tensors.append(torch.empty_strided(size, stride, dtype=dtype, device=place))
        extension.launch(launches, tensors, device)
        if isinstance(result, tuple):
            return tuple([None if each is None else tensors[each] for each in result])
        return None if result is None else tensors[result]

    def signatures() -> Counter[str]:
        return Counter(each if isinstance(each, str) else REPLAYED for each in list(known.values()))

    call.signatures = signatures  # type: ignore[attr-defined]
    if writes_out or like:
        _operators[name] = call, like
    return call


def _run_and_record(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    known: _Signatures,
    key: Any,
    tensors: list[torch.Tensor],
) -> Any:
    """The first call may compile, autotune and fill caches, so the second is recorded."""
    if key is None or _recording.locked():
        return function(*args, **kwargs)
    if key not in known:
        known.add(key)
    elif known[key] == SEEN_ONCE and _recording.acquire(blocking=False):
        try:
            apart = _with_own_storages(tensors)
            own = iter(apart)
            args, values = _replaced((args, tuple(kwargs.values())), lambda _: next(own))
            transcriber = Transcriber(apart, _extension().MAX_TENSORS, _extension().MAX_PARAMS)
            result = transcriber.run(partial(function, *args, **dict(zip(kwargs, values, strict=True))))
        finally:
            _recording.release()
        try:
            known[key] = transcriber.transcript(result)
        except NotReplayable as reason:
            known[key] = str(reason)
        originals = {id(each): tensor for each, tensor in zip(apart, tensors, strict=True)}
        return _replaced(result, lambda each: originals.get(id(each), each))
    return function(*args, **kwargs)


def _with_own_storages(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The same memory. Arguments that share a storage in this call may not in the next."""
    seen, apart = set(), []
    for each in tensors:
        storage = each.untyped_storage()
        if id(storage) in seen:
            each = each.new_empty(0).set_(storage[:], each.storage_offset(), each.shape, each.stride())
        seen.add(id(storage))
        apart.append(each)
    return apart


def _replaced(value: Any, replace: Callable[[Any], Any], kinds: Any = torch.Tensor) -> Any:
    if type(value) is tuple:
        return tuple([_replaced(each, replace, kinds) for each in value])
    return replace(value) if isinstance(value, kinds) else value


@cache
def _extension() -> Any:
    """None where launches cannot be replayed."""
    if triton_launch.launches_on_nvidia():
        with dispensable("calls are not replayed, and so take the host longer"):
            triton_launch.dlpack_functions()  # first, since an older torch's header would fail the build
            source = Path(__file__).with_suffix(".c").read_text(encoding="utf-8")
            return configured(triton_launch.build_extension(source, "kernelgrid_replay"))
    return None


def configured(extension: Any) -> Any:
    settings = torch.is_grad_enabled, torch.is_autocast_enabled, *triton_launch.launch_settings()
    extension.configure(triton_launch.dlpack_functions(), (torch.Tensor, torch.nn.Parameter), settings)
    return extension


# Under torch.compile. Tensors and floats travel as the operator's arguments, and the rest as text.
_operators: dict[str, tuple[Callable[..., Any], Any]] = {}
_TENSOR, _REAL = b"tensor", b"real"


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(_is_plain(each) for each in value)
    return value is None or isinstance(value, torch.Tensor | float | int | str)


def _as_operator(name: str, writes_out: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[Any] = []
    reals: list[Any] = []

    def take(value: Any) -> bytes:
        is_tensor = isinstance(value, torch.Tensor)
        (tensors if is_tensor else reals).append(value)
        return _TENSOR if is_tensor else _REAL

    rest = repr(_replaced((name, args, tuple(kwargs.items())), take, (torch.Tensor, float)))
    if writes_out:
        torch.ops.kernelgrid.write(tensors[0], tensors[1:], reals, rest)
        return tensors[0]
    results = torch.ops.kernelgrid.call(tensors, reals, rest)
    return results[0] if len(results) == 1 else tuple(results)


def _unpacked(is_fake: bool, tensors: Sequence[torch.Tensor], reals: Sequence[float], rest: str) -> Any:
    values = {_TENSOR: iter(tensors), _REAL: iter(reals)}
    name, args, kwargs = _replaced(_literal(rest), lambda mark: next(values[mark]), bytes)
    result = _operators[name][is_fake](*args, **dict(kwargs))
    return list(result) if isinstance(result, tuple) else [result]


def _write(out: torch.Tensor, tensors: Sequence[torch.Tensor], reals: Sequence[float], rest: str) -> None:
    _unpacked(False, [out, *tensors], reals, rest)


_literal = cache(ast.literal_eval)
_library = torch.library.Library("kernelgrid", "FRAGMENT")
_library.define("call(Tensor[] tensors, float[] reals, str rest) -> Tensor[]")
_library.define("write(Tensor(a!) out, Tensor[] tensors, float[] reals, str rest) -> ()")
_library.impl("call", partial(_unpacked, False), "CompositeExplicitAutograd")
_library.impl("write", _write, "CompositeExplicitAutograd")
torch.library.register_fake("kernelgrid::call", partial(_unpacked, True), lib=_library)
torch.library.register_fake("kernelgrid::write", lambda *_: None, lib=_library)
