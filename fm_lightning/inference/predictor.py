"""Raw rows in, scores out."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import torch

from fm_lightning.data.criteo import headerless_layout
from fm_lightning.data.loader import Loader
from fm_lightning.data.module import EVALUATION_BATCH
from fm_lightning.data.reading import Sheet, Source, find_sheets, join, regrouped
from fm_lightning.errors import InputError, require, suggest
from fm_lightning.features.records import Records, Spelling, plain
from fm_lightning.inference.writing import write_table
from fm_lightning.models.base import Model
from fm_lightning.models.checkpoint import KEY, read_checkpoint, subclasses
from fm_lightning.progress import counted
from fm_lightning.threads import one_ahead


class Predictor:
    """A trained model with its Encoder. It needs no label, config or training data."""

    def __init__(self, model: Model) -> None:
        self.model = model.eval()
        self.unknown: dict[str, float] = {}
        """For each field, the share of its values that were unknown in the rows last scored."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """From a checkpoint of the command line's or of any Trainer's, on the CPU."""
        checkpoint = read_checkpoint(Path(path).expanduser())
        name, known = checkpoint[KEY]["model"], subclasses(Model)
        if name not in known:
            raise InputError(f"{path} holds a {name}. Import that class before loading it.")
        with torch.random.fork_rng([]):  # The start values are thrown away.
            model = known[name](
                **{k: v for k, v in checkpoint["hyper_parameters"].items() if k != "backend"}
            )
            model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        return cls(model)

    @property
    def columns(self) -> list[str]:
        """The columns that rows must have. Their order, letter case and spaces do not matter."""
        return self.model.encoder.columns

    def predict(
        self, rows: Source, *, decimal: str | None = None, date_format: str | None = None
    ) -> np.ndarray:
        """Each row's chance of a click, or its number, from a DataFrame, a file or a glob."""
        scored = self._score(self._open(rows, []), [], Spelling(decimal, date_format))
        return np.concatenate([np.zeros(0), *(table["score"] for table in scored)])

    def write_scores(
        self,
        rows: Source,
        output: str | os.PathLike[str],
        keep: str | Sequence[str] = (),
        *,
        decimal: str | None = None,
        date_format: str | None = None,
    ) -> int:
        """Stream `keep` and `score` to a .csv or .parquet file. Return the rows' count."""
        keep = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
        if "score" in keep:
            raise InputError("--keep cannot have 'score', which is the output's own column.")
        sheets = self._open(rows, keep)
        inputs = [sheet.source for sheet in sheets if isinstance(sheet.source, Path)]
        scored = self._score(sheets, keep, Spelling(decimal, date_format))
        return write_table(counted(scored, "scoring"), [*keep, "score"], Path(output), inputs)

    def _open(self, rows: Source, keep: list[str]) -> list[Sheet]:
        sheets = find_sheets(rows, self.columns + keep)
        for sheet in sheets:
            if sheet.layout and (layout := headerless_layout(sheet.layout, self.columns)):
                sheet.layout, sheet.names = layout, list(layout.names)
            has = set(map(plain, sheet.names))
            if missing := [name for name in self.columns if plain(name) not in has]:
                spare = [name for name in sheet.names if name and name not in self.columns]
                hint = suggest(missing[0], spare, list_them=False)
                raise InputError(
                    f"{sheet.title} has no column {missing[0]!r}. {hint}".strip() + "\n"
                    f"The model needs: {', '.join(self.columns)}."
                )
        return sheets

    def _score(
        self, sheets: list[Sheet], keep: list[str], spelling: Spelling
    ) -> Iterator[pa.Table]:
        require(spelling.decimal in (None, ".", ","), "decimal", spelling.decimal, ". or ,")
        wanted = list(dict.fromkeys(self.columns + keep))
        parts = chain.from_iterable(sheet.read(wanted) for sheet in sheets)
        counts = np.zeros((len(self.model.encoder.fields), 2))
        for chunk in one_ahead(regrouped(parts)):
            records = join([part.select(self.columns, "") for part in chunk])
            scores, unknown = self._score_chunk(replace(records, spelling=spelling))
            counts += unknown
            kept = pa.concat_tables(
                [part.table.select(keep) for part in chunk], promote_options="permissive"
            )
            yield pa.table([*kept.columns, scores], [*keep, "score"])
        shares = counts[:, 0] / counts[:, 1].clip(min=1)
        self.unknown = dict(zip(self.model.encoder.fields, shares.tolist(), strict=True))

    @torch.no_grad()
    def _score_chunk(self, records: Records) -> tuple[np.ndarray, list[tuple[int, int]]]:
        model = self.model.eval()
        rows = model.encoder.encode(records)
        outputs = [model(batch.to(model.device)).cpu() for batch in Loader(rows, EVALUATION_BATCH)]
        unknown = model.encoder.count_unknown(rows)
        return model.link.score(torch.cat(outputs)).numpy(), list(unknown.values())
