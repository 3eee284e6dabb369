"""The one error that means "your input, not a bug"."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, array or option that skyscat cannot use. The message is one line."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Name `subject`, usually a file, in any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
