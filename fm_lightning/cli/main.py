"""The entry point of `python train.py` and of `fm-lightning`."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning.fabric.utilities.exceptions import MisconfigurationException

from fm_lightning import __version__
from fm_lightning.cli import commands
from fm_lightning.cli.training import TrainingCLI
from fm_lightning.cli.tuning import TuningCLI
from fm_lightning.errors import InputError, printable, suggest

USAGE = """usage: fm-lightning COMMAND [options]

  fit       Train a model, then test its best weights.
  validate  Measure a checkpoint on the validation rows.
  test      Measure a checkpoint on the test rows.
  tune      Search a model's settings, and write the best as a config.
  predict   Score raw rows, with a checkpoint and nothing else.
  recommend Find the best items for each user.
  explain   Split each row's score into fields and pairs of fields.
  export    Write an ONNX file that takes raw columns.
  cache     Show or clear the prepared data on disk.

  fm-lightning fit --model FM --data MovieLens
  fm-lightning fit --model FM --data Table --data.path clicks.csv --data.label clicked
  fm-lightning fit --help"""


def main(args: Sequence[str] | None = None) -> None:
    command, *options = (sys.argv[1:] if args is None else args) or ["--help"]
    with _plain_messages():
        try:
            if command in ("-h", "--help"):
                print(USAGE)
            elif command == "--version":
                print(f"fm-lightning {__version__}")
            elif command in TrainingCLI.COMMANDS:
                TrainingCLI(command, options)
            elif command == "tune":
                TuningCLI(options)
            elif command in commands.COMMANDS:
                commands.run(command, options)
            else:
                hint = suggest(command, [*TrainingCLI.COMMANDS, "tune", *commands.COMMANDS])
                raise InputError(f"There is no command {command!r}. {hint}")
        except (InputError, MisconfigurationException, OSError) as error:
            print(printable(f"error: {error}"), file=sys.stderr)
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            raise SystemExit(130) from None


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Show our notices and real warnings as plain lines, and none of Lightning's chatter."""
    ours, handler = logging.getLogger("fm_lightning"), logging.StreamHandler()
    ours.setLevel(logging.INFO)
    ours.addHandler(handler)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("profilers", "callbacks.model_summary"):  # They speak only when asked to.
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
    # TensorBoard's thread on a full disk, and Arrow's on a row that is not UTF-8, would each print
    # a traceback. They pass their errors on as well.
    died, lost = threading.excepthook, sys.unraisablehook
    threading.excepthook = lambda it: isinstance(it.exc_value, OSError) or died(it)
    sys.unraisablehook = lambda it: isinstance(it.exc_value, UnicodeDecodeError) or lost(it)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: ours.warning(
                printable(f"warning: {message}")
            )
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            warnings.filterwarnings("ignore", "GPU available but not used")
            warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`, callbacks")
            yield
    finally:
        ours.removeHandler(handler)
        threading.excepthook, sys.unraisablehook = died, lost
