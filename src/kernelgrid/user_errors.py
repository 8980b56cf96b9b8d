"""Failures whose message is all that a user needs, so that no door shows them with a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    pass


@contextmanager
def exit_on_error(prefix: str = "Error", *also: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (UserError, *also)
    try:
        yield
    except expected as error:
        sys.exit(f"{prefix}: {error}")
