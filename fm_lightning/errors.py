"""The one exception that stands for a user's mistake, and help in wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file or an option is wrong. The message names it, and the remedy."""


def suggest(word: str, known: Iterable[str], list_them: bool = True) -> str:
    """A sentence that offers the nearest known word or, failing that, lists some."""
    known = list(known)
    if nearest := get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not (list_them and known):
        return ""
    return f"There are: {', '.join(known[:12])}{', ...' if len(known) > 12 else '.'}"


def require(condition: bool, option: str, value: object, expected: str) -> None:
    """Refuse an option's value unless the condition holds."""
    if not condition:
        raise InputError(f"{option} must be {expected}, not {value!r}.")
