"""The errors that mean "your input, not a bug", and remarks on input that could be used.

A message names a parameter in backticks, as `name=` or `name=value`. Commands turn those into flags.
"""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral


class InputError(ValueError):
    """A file, array or option that skyscat cannot use. The message is one line.

    Examples
    --------
    >>> skyscat.SkyMap(np.ones(50), nest=True)
    Traceback (most recent call last):
    skyscat.errors.InputError: 50 values are not a HEALPix map, which has 12 nside^2

    """


class TooLargeError(InputError, MemoryError):
    """A job that would not fit in memory."""


class Remark(UserWarning):
    """Something that skyscat did with its input, which its user should know."""


def remark(text: str) -> None:
    """Make a `Remark` of one line. Python shows the same text once."""
    seen = globals().setdefault("__warningregistry__", {})
    warnings.warn_explicit(text, Remark, "skyscat", 0, __name__, seen)  # without a line of this file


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


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_count(name: str, value: object, least: int, most: int | None = None) -> int:
    """Return `value` if it is a whole number in the range."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
        if count >= least and (most is None or count <= most):
            return count
    span = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise InputError(f"{name} must be a whole number {span}, not {value!r}")
