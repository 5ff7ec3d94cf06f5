"""Errors that the user can put right, and that the scripts show without a traceback."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any


class UvitError(ValueError):
    def _render_traceback_(self) -> list[str]:
        """Jupyter shows this in place of a traceback."""
        return [f"error: {self}"]


class MissingData(UvitError):
    pass


class BadImage(UvitError):
    pass


class OutOfTime(UvitError):
    """The time limit was reached, and the work so far is saved."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UvitError(message)


def require_choice(name: str, value: object, valid: Collection[str]) -> None:
    require(value in list(valid), f"{name} is {value!r}; the valid values are {', '.join(valid)}")


def require_within(name: str, value: float | None, least: float, most: float) -> None:
    """None passes, and NaN does not."""
    require(value is None or least <= value <= most, f"{name} must be from {least:,} to {most:,}, not {value}")


def raising(loader: Iterable[Any]) -> Iterator[Any]:
    """A DataLoader would bury a worker's error in a traceback, so workers return theirs, and it is raised here."""
    for loaded in loader:
        if isinstance(loaded, UvitError):
            raise loaded
        yield loaded
