"""Mistakes in a study, in words for the person who wrote it."""

from kernelgrid.user_errors import UserError

Location = tuple[str | int, ...]


class ConfigError(UserError):
    """The study cannot be planned. `location` leads to the entry at fault, where there is one."""

    def __init__(self, message: str, location: Location = ()) -> None:
        super().__init__(message)
        self.location = location


def entry_name(location: Location) -> str:
    """As `experiments[0].shapes`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
