"""The exceptions that stand for a user's mistake, and help in wording them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral


class InputError(ValueError):
    """A file or an option is wrong. The message names it, and the remedy."""


class DivergedError(InputError):
    """The loss has run away."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of an optional dependency."""
    try:
        yield
    except ImportError as error:
        command = f"pip install '.[{extra}]'"
        raise InputError(
            f"`{extra}` needs {error.name}. In fm-lightning's folder, run: {command}"
        ) from None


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
    """Refuse an option's value unless the condition holds."""
    if not condition:
        raise InputError(f"{option} must be {expected}, not {value!r}.")
