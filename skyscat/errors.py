"""The errors that mean "your input, not a bug"."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any


class InputError(ValueError):
    """A file, array or option that skyscat cannot use. The message is one line."""


class TooLargeError(InputError, MemoryError):
    """A job that would not fit in memory."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Name `subject`, usually a file, in any `InputError` or `OSError` raised inside."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(f"{subject}: "):
            raise
        raise type(error)(f"{subject}: {error}") from error
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}") from error


def listed(items: Sequence[object], most: int = 20) -> str:
    """Join the first few of `items` for a message, and count the rest."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_count(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value` if it is a whole number in the range."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}")
    return int(value)
