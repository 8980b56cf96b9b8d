"""Mistakes in a study, in words for the person who wrote it."""

import difflib
from collections.abc import Iterable

Location = tuple[str | int, ...]


class ConfigError(Exception):
    """The study cannot be planned. `location` leads to the entry at fault, where there is one."""

    def __init__(self, message: str, location: Location = ()) -> None:
        super().__init__(message)
        self.location = location


def entry_name(location: Location) -> str:
    """As `experiments[0].shapes`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """A sentence that refuses `name` and offers the nearest valid one."""
    names = sorted(set(valid))
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; " + (f"choose from {', '.join(names)}" if names else "there are none")
