"""The command `cache`. It imports no torch, so it answers at once."""

import shutil
import time
from argparse import ArgumentParser
from collections.abc import Sequence

from fm_lightning.data.cache import VARIABLE, cache_root, cached_folders
from fm_lightning.errors import printable


def run(command: str, options: Sequence[str]) -> None:
    purpose = "Show the prepared data on disk. It is made again when it is needed."
    parser = ArgumentParser(f"fm-lightning {command}", description=purpose)
    parser.add_argument("--clear", action="store_true", help="Delete it.")
    clear = parser.parse_args(options).clear
    print(f"The cache is in {cache_root()}. {VARIABLE} moves it.")
    for folder in cached_folders():
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        about = "".join(path.read_text("utf-8").strip() for path in folder.glob("about"))
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(folder.stat().st_mtime))
        if clear:
            shutil.rmtree(folder)
        print(printable(f"{size / 1e6:10,.1f} MB  used {used}  {about}{'  (deleted)' * clear}"))
