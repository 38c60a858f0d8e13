"""The commands that need no Trainer. A function's signature is its options."""

import inspect
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from fm_lightning.cli.parser import Parser, with_names_as_text
from fm_lightning.data.cache import VARIABLE, cache_root, cached_folders
from fm_lightning.errors import InputError
from fm_lightning.inference.predictor import Predictor


def predict(
    ckpt_path: str,
    input: str,
    output: str,
    keep: list[str] | None = None,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
) -> None:
    """Score raw rows, in order, with a checkpoint and nothing else.

    Args:
        ckpt_path: A checkpoint, such as runs/fm_table/version_0/checkpoints/best.ckpt.
        input: CSV or TSV, gzipped or not, Parquet, or a glob of them. It needs no label.
        output: A .csv or .parquet file for the kept columns and `score`.
        keep: Columns to copy to the output, such as [request_id].
        decimal: The decimal mark. Needed only where 1,234 could be either.
        date_format: Such as %d/%m/%Y. Needed only where the dates leave it open.
    """
    predictor = Predictor.load(ckpt_path)
    if Path(output).exists() and Path(output).samefile(Path(ckpt_path).expanduser()):
        raise InputError(f"--output {output} is the checkpoint, and would be overwritten.")
    rows = predictor.write_scores(
        input, output, keep or (), decimal=decimal, date_format=date_format
    )
    width = max(5, *map(len, predictor.unknown))
    print(f"{'field':{width}}  unknown")
    for name, share in predictor.unknown.items():
        print(f"{name:{width}}  {share:7.1%}")
    print(f"\nWrote {rows:,} scores to {output}.")


def cache(clear: bool = False) -> None:
    """Show the prepared data on disk. It is made again when it is needed.

    Args:
        clear: Delete it.
    """
    print(f"The cache is in {cache_root()}. {VARIABLE} moves it.")
    for folder in cached_folders():
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        about = "".join(path.read_text("utf-8").strip() for path in folder.glob("about"))
        if clear:
            shutil.rmtree(folder)
        print(f"{size / 1e6:10,.1f} MB  {about}{'  (deleted)' * clear}")


COMMANDS: dict[str, Callable[..., None]] = {"predict": predict, "cache": cache}


def run(command: str, options: Sequence[str]) -> None:
    function = COMMANDS[command]
    parser = Parser(prog=f"fm-lightning {command}", description="")
    flags = {
        name
        for name, each in inspect.signature(function).parameters.items()
        if each.default is False
    }
    parser.add_function_arguments(function, skip={*flags})
    for flag in flags:
        parser.add_argument(f"--{flag}", action="store_true")
    function(**parser.parse_args(with_names_as_text(options)).as_dict())
