"""What a model was trained on, so that it resumes on the same rows and is never tested on them."""

import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from fm_lightning.data.module import DataModule
from fm_lightning.data.splits import TRAIN, VAL
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import Encoder
from fm_lightning.features.parsing import as_ids

HEAD_ROWS = 100


class Provenance(NamedTuple):
    head: int = 0
    """A checksum of the first raw rows, by which a log is known again even when it has grown."""
    end: int = 0
    """No row from this one on has trained."""
    split: int = 0
    """A checksum of which rows before that did."""
    rows: int = 0
    """A checksum of the training rows as they were encoded."""
    batch_size: int = 0
    classes: int = 0
    """A checksum of what the labels were called."""
    variant: str = ""

    @classmethod
    def of(cls, data: DataModule, encoder: Encoder, with_validation: bool) -> Self:
        trains = data.parts <= (VAL if with_validation else TRAIN)
        end = len(trains) - int(trains[::-1].argmax())
        split = zlib.crc32(trains[:end].data)
        rows, classes = data.encoded(encoder).checksum, _checksum(*data.class_names())
        return cls(_head(data, encoder), end, split, rows, data.batch_size, classes, data.variant)

    @classmethod
    def from_state(cls, stored: list[Any]) -> Self:
        *numbers, variant = stored
        return cls._make([*map(int, numbers), str(variant)])

    def refuse_resuming(self, now: "Provenance") -> None:
        if (self.rows, self.batch_size) != (now.rows, now.batch_size):
            raise InputError(
                "The checkpoint cannot be resumed: it was trained on other rows, or with another "
                "batch size. Give the same --data options as in its run's config.yaml, or train "
                "on from it with --warm_start."
            )

    def refuse_measuring(self, data: DataModule, encoder: Encoder, part: int) -> None:
        """If these are the rows that trained, under a split that holds some of them out.

        Or if what was a click in training now is none.
        """
        negative, positive = data.class_names()
        if self.classes == _checksum(positive, negative):
            raise InputError(
                f"The model was trained with {negative!r} as the click, and here that is "
                f"{positive!r}. Set --data.positive."
            )
        earlier = data.parts[: self.end]
        if self.head != _head(data, encoder) or part not in earlier:
            return
        if zlib.crc32((earlier == TRAIN).data) == self.split:
            return
        if zlib.crc32((earlier <= VAL).data) != self.split:
            raise InputError(
                "The model has trained on this log under another split, or before it grew, so the "
                "rows held out now include training rows. Give the split of its run's config.yaml, "
                "or only the new rows."
            )
        if part == VAL:
            raise InputError("The model has trained on the validation rows too. Use `test`.")


def _head(data: DataModule, encoder: Encoder) -> int:
    first = data.chunks[0].select(encoder.columns, data.title)
    first = first.take(np.arange(min(HEAD_ROWS, len(first))))
    columns = (first[name] for name in encoder.columns)
    return _checksum(*(as_ids(each.values).take(each.codes).to_pylist() for each in columns))


def _checksum(*parts: object) -> int:
    return zlib.crc32(repr(list(parts)).encode())
