"""What every use of a trained model starts from: raw rows, read in chunks, and their outputs."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from fm_lightning.batch import Rows
from fm_lightning.data.chunks import join, regrouped
from fm_lightning.data.loader import in_order
from fm_lightning.data.reading import SourceLike, find_sheets, with_defaults
from fm_lightning.data.sources import Source
from fm_lightning.errors import InputError, suggest
from fm_lightning.features.records import ParseOptions, Records, plain
from fm_lightning.models.base import Model
from fm_lightning.threads import one_ahead


def in_eval_mode[M: nn.Module](module: M) -> M:
    """A twin that shares the module's weights. The module itself may go on training."""
    twin = copy(module)
    children: dict[str, Any] = {name: in_eval_mode(each) for name, each in module.named_children()}
    twin.training, twin._modules = False, module._modules | children
    return twin


def open_rows(
    rows: SourceLike, model: Model, options: ParseOptions, kept: Sequence[str] = ()
) -> list[Source]:
    """Open rows that have all the model's columns, but for those with a default."""
    if model.catalogue:
        raise InputError(
            "A model of events has no score for a row. Use `recommend`, `similar` or `embed`."
        )
    encoder = model.encoder
    sources = find_sheets(rows, [*encoder.columns, *kept], options=options)
    for source in with_defaults(sources, encoder.defaults):
        refuse_missing(source.title, source.names, encoder.columns)
    return sources


def refuse_missing(
    title: str, names: Sequence[str], needed: Sequence[str], who: str = "The model"
) -> None:
    if missing := [n for n in needed if n not in names and plain(n) not in map(plain, names)]:
        hint = suggest(missing[0], [name for name in names if name not in needed], list_them=False)
        problem = f"{title} has no column {missing[0]!r}. {hint}".strip()
        raise InputError(f"{problem}\n{who} needs: {', '.join(needed)}.")


def present(source: Source, columns: Sequence[str]) -> list[str]:
    """Those of the columns that the source has, however it spells them."""
    return [name for name in columns if plain(name) in map(plain, source.names)]


def read_whole(sources: Sequence[Source], needed: Sequence[str], options: ParseOptions) -> Records:
    if not (chunks := [records for records, _ in read_chunks(sources, needed, (), options)]):
        raise InputError(f"{sources[0].title} has no rows.")
    return join(chunks)


def as_shown(ids: pa.Array) -> pa.Array:
    """Ids as numbers if that is how a reader of their file would have them, and else as text."""
    whole = pc.all(pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,17})$")).as_py()
    return ids.cast(pa.int64()) if whole else ids


def read_chunks(
    sources: Sequence[Source], needed: Sequence[str], kept: Sequence[str], options: ParseOptions
) -> Iterator[tuple[Records, pa.Table]]:
    """The needed columns, ready to encode, and the kept ones just as they were."""

    def joined(chunk: list[Records]) -> tuple[Records, pa.Table]:
        records = join([each.select(needed, "") for each in chunk] if kept else chunk)
        tables = [each.table.select(kept) for each in chunk]
        try:
            as_given = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException:  # Text in one file, and numbers in another.
            text = pa.schema(dict.fromkeys(kept, pa.string()))
            as_given = pa.concat_tables(table.cast(text) for table in tables)
        return replace(records, parse_options=options), as_given

    wanted = list(dict.fromkeys([*needed, *kept]))
    chunks = regrouped(chain.from_iterable(source.read(wanted) for source in sources))
    return map(joined, one_ahead(chunks) if sources[0].files else chunks)


class Watch:
    """What is noted of rows as they are scored: their unknown values, and their distribution."""

    def __init__(self, model: Model) -> None:
        self.model, self.bins = model, np.zeros(1)
        self.unknown = np.zeros((len(model.encoder.fields), 2))

    def add(self, rows: Rows) -> None:
        self.unknown += self.model.encoder.count_unknown(rows)
        if self.model.reference:
            self.bins = self.bins + self.model.reference.count(rows)


def load_kernels(model: Model) -> None:
    if model.device.type == "cpu":
        no_rows = torch.zeros(0, len(model.encoder.fields), dtype=torch.int32)
        model.table(Rows(no_rows, None).as_batch())


@torch.no_grad()
def outputs_of(model: Model, rows: Rows) -> Tensor:
    return torch.cat([model(batch.to(model.device)).cpu() for batch in in_order(rows)])
