"""The exceptions that stand for a user's mistake, and help in wording them."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral

OPTION = re.compile(r"`(model|data|trainer|command)\.(\w+)`")
"""How a message names an option. Python shows its name, and the command line its flag."""


class Message(Exception):  # noqa: N818
    def __init__(self, text: str) -> None:
        super().__init__(printable(OPTION.sub(r"`\2`", text)))
        self.with_options = printable(text)


class InputError(Message, ValueError):
    """A file or an option is wrong. The message names it, and the remedy."""


class InputWarning(Message, UserWarning):
    """A result is doubtful, or an option has no effect."""


class DivergedError(InputError):
    """The loss has run away."""


def warn(message: str) -> None:
    warnings.warn(InputWarning(message), stacklevel=2)


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Say how to install an optional dependency, if its import fails."""
    try:
        yield
    except ImportError as error:
        remedy = f"In fm-lightning's folder, run: pip install '.[{extra}]'"
        raise InputError(f"`{extra}` needs {error.name}. {remedy}") from None


def suggest(word: str, known: Iterable[str], list_them: bool = True) -> str:
    """A sentence that offers the nearest known word or, failing that, lists some."""
    known = list(known)
    if nearest := get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not (list_them and known):
        return ""
    return f"There are: {', '.join(known[:12])}{', ...' if len(known) > 12 else '.'}"


def require_whole(value: object, option: str, least: int, most: float = math.inf) -> None:
    within = f"from {least} to {most}" if most < math.inf else f"at least {least}"
    require(isinstance(value, Integral), option, value, "a whole number")
    require(least <= value <= most, option, value, within)  # type: ignore[operator]


def require(condition: bool, option: str, value: object, expected: str) -> None:
    """Raise unless the condition holds. The option is named like `model.rank`."""
    if not condition:
        raise InputError(f"`{option}` must be {expected}, not {value!r}.")
