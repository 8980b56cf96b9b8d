"""Finding and replacing values inside containers, dataclasses and plain objects."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum, auto
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

Types = type | tuple[type, ...]

# Their objects, such as a logger or a Triton function, lead to much of the process and hold no input.
_CLOSED_PACKAGES = sys.stdlib_module_names | {"triton"}
_by_class: Callable[[Callable[[Any], Any]], Callable[[Any], Any]] = lru_cache(maxsize=1024)


class _Kind(Enum):
    LEAF = auto()
    SEQUENCE = auto()
    DICT = auto()
    OBJECT = auto()


@_by_class
def _kind_of(cls: Any) -> _Kind:
    if issubclass(cls, tuple | list | deque):
        return _Kind.SEQUENCE
    if issubclass(cls, dict):
        return _Kind.DICT
    if issubclass(cls, SimpleNamespace):
        return _Kind.OBJECT
    # Tensors, functions, classes, enums and all else with state outside its attributes have a `__new__`.
    if cls.__new__ is not object.__new__ or issubclass(cls, torch.nn.Module):
        return _Kind.LEAF
    is_closed = str(cls.__module__).partition(".")[0] in _CLOSED_PACKAGES and not is_dataclass(cls)
    return _Kind.LEAF if is_closed else _Kind.OBJECT


@_by_class
def _slots_of(cls: Any) -> list[str]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _attributes(holder: Any) -> dict[str, Any]:
    """Read past the class's `__getattr__`, which may do anything."""
    found = {}
    for name in _slots_of(type(holder)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(holder, name)
    return found | vars(holder) if type(holder).__dictoffset__ else found


def _set_attributes(holder: Any, values: dict[str, Any]) -> None:
    """Written past the class's `__setattr__`, which a frozen dataclass forbids."""
    slots = _slots_of(type(holder))
    for name, value in values.items():
        if name in slots:
            object.__setattr__(holder, name, value)
        else:
            vars(holder)[name] = value


def _items(holder: Any, kind: _Kind) -> dict[Any, Any]:
    return {} if kind is _Kind.OBJECT else dict(holder.items() if kind is _Kind.DICT else enumerate(holder))


def _contents(holder: Any, kind: _Kind) -> Iterable[Any]:
    """An attribute that only mirrors an item, as in Hugging Face's outputs, does not count again."""
    items = () if kind is _Kind.OBJECT else holder.values() if kind is _Kind.DICT else holder
    if not (attributes := _attributes(holder)):
        return items
    mirrored = set(map(id, items))
    return [*items, *(each for each in attributes.values() if id(each) not in mirrored)]


def _walk(value: Any, types: Types, found: list[Any], entered: set[int]) -> None:
    """An object is entered once, and a container wherever it occurs, except inside itself."""
    if isinstance(value, types):
        found.append(value)
    if (kind := _kind_of(type(value))) is not _Kind.LEAF and id(value) not in entered:
        entered.add(id(value))
        for each in _contents(value, kind):
            _walk(each, types, found, entered)
        if kind is not _Kind.OBJECT:
            entered.remove(id(value))


def instances_in(tree: Any, types: Types) -> list[Any]:
    """The values of these types, at any depth. Modules, functions and classes are not entered."""
    found: list[Any] = []
    _walk(tree, types, found, set())
    return found


def map_instances(function: Callable[[Any], Any], tree: Any, types: Types) -> Any:
    """A copy in which `function` has replaced each of `instances_in`, in that order.

    An object that holds none of them stays itself, since a caller may compare it by identity.
    """
    return _mapped(tree, function, types, {})


def _mapped(value: Any, function: Callable[[Any], Any], types: Types, copies: dict[int, Any]) -> Any:
    if isinstance(value, types):
        return function(value)
    if id(value) in copies:
        return copies[id(value)]
    cls: Any = type(value)
    kind = _kind_of(cls)
    if kind is _Kind.LEAF or (cls not in (tuple, list, dict) and not instances_in(value, types)):
        return value

    def mapped(each: Any) -> Any:
        return _mapped(each, function, types, copies)

    if isinstance(value, tuple):
        items = [mapped(each) for each in value]
        twin = copies[id(value)] = cls(*items) if hasattr(value, "_fields") else cls(items)
    else:
        twin = copies[id(value)] = cls.__new__(cls) if kind is _Kind.OBJECT else copy.copy(value)
        for key, each in _items(value, kind).items():
            twin[key] = mapped(each)
    if kind is _Kind.DICT and cls.__dictoffset__ and vars(value) is value:
        object.__setattr__(twin, "__dict__", twin)
    elif attributes := _attributes(value):
        new = {id(each): twin[key] for key, each in _items(value, kind).items()}
        _set_attributes(
            twin,
            {name: new[id(each)] if id(each) in new else mapped(each) for name, each in attributes.items()},
        )
    if kind is not _Kind.OBJECT:
        del copies[id(value)]
    return twin


def structure_restorers(tree: Any) -> list[Callable[[], None]]:
    """A call for each list, dict and object in `tree`, which makes it hold again what it holds now."""
    restorers = []
    for each in instances_in(tree, object):
        if (kind := _kind_of(type(each))) is _Kind.LEAF or isinstance(each, tuple):
            continue
        restorers.append(_restorer(each, kind))
        if kind is not _Kind.OBJECT and _attributes(each):
            restorers.append(_restorer(each, _Kind.OBJECT))
    return restorers


def _restorer(holder: Any, kind: _Kind) -> Callable[[], None]:
    def read() -> dict[Any, Any]:
        return _attributes(holder) if kind is _Kind.OBJECT else _items(holder, kind)

    def restore() -> None:
        now = read()
        if now.keys() == before.keys() and all(now[key] is each for key, each in before.items()):
            return
        if kind is _Kind.OBJECT:
            for name in now.keys() - before.keys():
                object.__delattr__(holder, name)
            _set_attributes(holder, before)
        elif kind is _Kind.DICT:
            holder.clear()
            for key, each in before.items():
                holder[key] = each
        else:
            holder.clear()
            holder.extend(before.values())

    before = read()
    return restore
