"""The entry point of `python train.py` and of `fm-lightning`. A command imports what it needs."""

import atexit
import gc
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from fm_lightning import __version__
from fm_lightning.errors import OPTION, InputError, printable, suggest

COMMANDS = {
    "fit": ("training", "Train a model, test its best weights, and train the final ones."),
    "validate": ("training", "Evaluate a checkpoint on the validation rows."),
    "test": ("training", "Evaluate a checkpoint on the test rows."),
    "tune": ("training", "Search a model's settings, and write the best as a config."),
    "predict": ("commands", "Score raw rows, with a checkpoint and nothing else."),
    "evaluate": ("commands", "Judge a checkpoint on labelled rows, alone or against another."),
    "recommend": ("commands", "Find the best items for each user."),
    "similar": ("commands", "Find the items that are most like some given ones."),
    "embed": ("commands", "Give queries or items vectors, for any index."),
    "explain": ("commands", "Split each row's score into fields and pairs of fields."),
    "export": ("commands", "Write an ONNX file that takes raw columns."),
    "cache": ("cache", "Show or clear the prepared data on disk."),
}
"""For each command, the module whose `run` carries it out, and what it does."""
EXAMPLES = """
  fm-lightning fit --model FM --data MovieLens
  fm-lightning fit --model FM --data Table --data.path clicks.csv --data.label clicked
  fm-lightning fit --help"""


def main(args: Sequence[str] | None = None) -> None:
    command, *options = (sys.argv[1:] if args is None else args) or ["--help"]
    with _plain_messages():
        try:
            if command in ("-h", "--help"):
                lines = (f"  {name:10}{purpose}" for name, (_, purpose) in COMMANDS.items())
                print("usage: fm-lightning COMMAND [options]\n", *lines, EXAMPLES, sep="\n")
            elif command == "--version":
                print(f"fm-lightning {__version__}")
            elif command in COMMANDS:
                _load(f"fm_lightning.cli.{COMMANDS[command][0]}").run(command, options)
            else:
                raise InputError(f"There is no command {command!r}. {suggest(command, COMMANDS)}")
        except (InputError, OSError) as error:
            print(f"error: {_with_flags(error)}", file=sys.stderr)
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            raise SystemExit(130) from None


def _load(name: str) -> ModuleType:
    """Import a command. Looking for garbage among all that PyTorch brings would take a second."""
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(name)
    # Frozen objects outlive Python, and Triton's bindings would then list them as leaks. This runs
    # after the libraries' own exit handlers. Freeing the objects would take another second.
    atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _with_flags(message: object) -> str:
    """The message with its options spelt as they are typed."""
    text = getattr(message, "with_options", printable(str(message)))
    return OPTION.sub(lambda it: f"--{it[1]}.{it[2]}".replace("command.", ""), text)


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Show our notices and real warnings as plain lines."""
    ours, handler = logging.getLogger("fm_lightning"), logging.StreamHandler()
    ours.setLevel(logging.INFO)
    ours.addHandler(handler)
    # TensorBoard's thread on a full disk, and Arrow's on a row that is not UTF-8, would each print
    # a traceback. They pass their errors on as well.
    died, lost = threading.excepthook, sys.unraisablehook
    threading.excepthook = lambda it: isinstance(it.exc_value, OSError) or died(it)
    sys.unraisablehook = lambda it: isinstance(it.exc_value, UnicodeDecodeError) or lost(it)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda it, *_: ours.warning("warning: %s", _with_flags(it))
            warnings.filterwarnings("ignore", "LightningCLI's args parameter|GPU available but not")
            yield
    finally:
        ours.removeHandler(handler)
        threading.excepthook, sys.unraisablehook = died, lost
