"""From files to Records with the wanted columns."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from fm_lightning.data.delimited import plain
from fm_lightning.errors import InputError, suggest
from fm_lightning.features.records import LINE, SOURCE, Records


def positions(names: Sequence[str], wanted: Iterable[str], source: object) -> list[int]:
    """Where each wanted column is, whatever its letter case and spaces."""
    found = []
    for name in wanted:
        same = [i for i, each in enumerate(names) if each == name]
        same = same or [i for i, each in enumerate(names) if plain(each) == plain(name)]
        if not same:
            raise InputError(f"{source} has no column {name!r}. {suggest(name, names)}")
        if len(same) > 1:
            raise InputError(
                f"{source} has {len(same)} columns named {name!r}. Rename or drop one."
            )
        found.append(same[0])
    return found


def select(records: Records, wanted: Sequence[str], source: object) -> Records:
    """Only the wanted columns, under those names."""
    names = [*wanted, SOURCE, LINE]
    table = records.table.select(positions(records.table.column_names, names, source))
    return replace(records, table=table.rename_columns(names))


def gather(parts: Iterable[Records], source: object) -> Records:
    """All parts as one, with each column's distinct values held once."""
    parts = list(parts)
    if not sum(map(len, parts)):
        raise InputError(f"{source} has no rows.")
    table = pa.concat_tables(part.table for part in parts)

    def compact(name: str) -> pa.Array:
        cells = table[name]
        if name != LINE:
            cells = pc.dictionary_encode(cells, null_encoding="encode")
        return cells.combine_chunks()

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        columns = list(pool.map(compact, table.column_names))
    return replace(parts[0], table=pa.table(columns, table.column_names))
