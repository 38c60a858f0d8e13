"""A parser whose errors give only the option, the value and the remedy.

All that leans on jsonargparse's private names is here.
"""

import inspect
import json
import re
from argparse import SUPPRESS
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser

import fm_lightning.datasets  # noqa: F401  # They are found as subclasses.
from fm_lightning.data.module import DataModule
from fm_lightning.errors import InputError, suggest
from fm_lightning.models.base import Model
from fm_lightning.training.checkpoint import subclasses

BASES: dict[str, type] = {"model": Model, "data": DataModule}
LISTS_OF_COLUMNS = (
    "--keep",
    "--exclude_on",
    "--data.ignore",
    "--data.columns",
    "--columns",
    "--by",
)
TYPES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "collections.abc.Sequence": "a list, such as [64, 64]",
}


class Parser(LightningArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def set_help(self, option: str, text: str | None) -> None:
        """With no text, the option is left out of the help."""
        next(each for each in self._actions if each.dest == option).help = text or SUPPRESS

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause: BaseException | None = ex
        while cause := cause and (cause.__cause__ or cause.__context__):
            if isinstance(cause, InputError):  # From the parser of a model or a data set.
                raise cause from None
        keys = re.findall(r'Parser key "([^"]+)"', message)
        unknown = r"(?:[Oo]ption '|unrecognized arguments: -*|No action for key .)([^\s='\"]+)"
        if option := re.search(unknown, message):
            raise InputError(self._unknown_option(option[1]))
        if keys and keys[-1] in BASES and "is abstract" in message:
            raise InputError(f"Name the class before its options: {choices(keys[-1])}.")
        if keys and keys[-1] in BASES and (name := re.search(r"Given value: ([\w.]+)$", message)):
            hint = suggest(name[1], subclasses(BASES[keys[-1]]))
            raise InputError(f"--{keys[-1]} cannot be {name[1]!r}. {hint}")
        expected = re.findall(r"Expected a (?:<class '([\w.]+)'>|typing.Literal\[(.*)\])", message)
        values = re.findall(r"(?:Got|Given) value: (?!NestedArg|Namespace|\{)(.*)", message)
        if keys and expected and values:
            kinds = [TYPES.get(kind, kind) or f"one of {among}" for kind, among in expected]
            wanted = " or ".join(dict.fromkeys(kind for kind in kinds if kind != "NoneType"))
            raise InputError(f"{keys[-1]} must be {wanted}, not {values[0]!r}.")
        message = re.sub(r'Parser key "([^"]+)":', r"--\1:", message)
        raise InputError(" ".join(message.split())[:400])

    def _unknown_option(self, name: str) -> str:
        """Within a model or a data set, jsonargparse gives the name without its group."""
        options = {action.dest: action.dest for action in self._actions}
        owners = []
        for group, base in BASES.items():
            for owner, kind in subclasses(base).items():
                arguments = inspect.signature(kind).parameters
                options |= {argument: f"{group}.{argument}" for argument in arguments}
                owners += [owner] * (name in arguments)
        if owners:
            return f"{name!r} goes under --{options[name]}, and only with {' or '.join(owners)}."
        nearest = get_close_matches(name, options, n=1)
        hint = f"Did you mean --{options[nearest[0]]}?" if nearest else "See --help."
        return f"There is no option {name!r}. {hint}"


def with_names_as_text(options: Sequence[str]) -> list[str]:
    """Quote the names in a list of columns, or YAML would turn [no] and [007] into other things."""
    words = [word for it in options for word in (it.split("=", 1) if it[:2] == "--" else [it])]
    repeated = [at for at, word in enumerate(words[:-1]) if word == "--by"]
    for at in range(1, len(words)):
        option, value = words[at - 1].replace(".init_args", ""), words[at]
        if option in LISTS_OF_COLUMNS and value != "null":
            try:
                names = yaml.load(value, yaml.BaseLoader) if value.startswith("[") else [value]
            except yaml.YAMLError:
                expected = "a name or a list such as [a, b]"
                raise InputError(f"{option} must be {expected}, not {value!r}.") from None
            words[at] = json.dumps(names, ensure_ascii=False)
    for at in repeated[1:]:  # Each adds to those before it.
        words[at] = "--by+"
    return words


def choices(group: str) -> str:
    return f"--{group} {' or '.join(subclasses(BASES[group]))}"
