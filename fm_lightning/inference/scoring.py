"""What every use of a trained model starts from: raw rows, read in chunks, and their outputs."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import pyarrow as pa
import torch
from torch import Tensor, nn

from fm_lightning.batch import Rows
from fm_lightning.data.criteo import headerless_layout
from fm_lightning.data.loader import in_order
from fm_lightning.data.reading import Sheet, Source, find_sheets, join, regrouped
from fm_lightning.errors import InputError, suggest
from fm_lightning.features.records import Records, Spelling, plain
from fm_lightning.models.base import Model
from fm_lightning.threads import one_ahead

M = TypeVar("M", bound=nn.Module)


def in_eval_mode(module: M) -> M:
    """A twin that shares the module's weights. The module itself may go on training."""
    twin = copy(module)
    children: dict[str, Any] = {name: in_eval_mode(each) for name, each in module.named_children()}
    twin.training, twin._modules = False, module._modules | children
    return twin


def open_rows(source: Source, needed: Sequence[str], kept: Sequence[str] = ()) -> list[Sheet]:
    sheets = find_sheets(source, [*needed, *kept])
    for sheet in sheets:
        if sheet.layout and (layout := headerless_layout(sheet.layout, needed)):
            sheet.layout, sheet.names = layout, list(layout.names)
        refuse_missing(sheet.title, sheet.names, needed)
    return sheets


def refuse_missing(title: str, names: Sequence[str], needed: Sequence[str]) -> None:
    if missing := [n for n in needed if n not in names and plain(n) not in map(plain, names)]:
        hint = suggest(missing[0], [name for name in names if name not in needed], list_them=False)
        problem = f"{title} has no column {missing[0]!r}. {hint}".strip()
        raise InputError(f"{problem}\nThe model needs: {', '.join(needed)}.")


def read_chunks(
    sheets: Sequence[Sheet], needed: Sequence[str], kept: Sequence[str], spelling: Spelling
) -> Iterator[tuple[Records, pa.Table]]:
    """The needed columns, ready to encode, and the kept ones just as they were."""
    wanted = list(dict.fromkeys([*needed, *kept]))
    chunks = regrouped(chain.from_iterable(sheet.read(wanted) for sheet in sheets))
    for chunk in one_ahead(chunks) if sheets[0].files else chunks:
        records = join([part.select(needed, "") for part in chunk] if kept else chunk)
        tables = [part.table.select(kept) for part in chunk]
        try:
            as_given = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException:  # Text in one file, and numbers in another.
            text = pa.schema(dict.fromkeys(kept, pa.string()))
            as_given = pa.concat_tables(table.cast(text) for table in tables)
        yield replace(records, spelling=spelling), as_given


@torch.no_grad()
def outputs_of(model: Model, rows: Rows) -> Tensor:
    return torch.cat([model(batch.to(model.device)).cpu() for batch in in_order(rows)])
