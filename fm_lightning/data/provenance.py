"""What a model remembers of its data: what the data meant, and which rows have trained."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fm_lightning.data.fingerprints import Fingerprint, FirstRows, fingerprint_from
from fm_lightning.data.hashing import FormerFields
from fm_lightning.errors import InputError
from fm_lightning.features.encoder import Encoder


@dataclass(frozen=True)
class Provenance:
    options: dict[str, Any] = field(default_factory=dict)
    """The data's options, such as its label. Later data has them unless it is told otherwise."""
    fingerprints: list[Fingerprint | FirstRows] = field(default_factory=list)
    """The rows of each fit in the chain of warm starts."""
    rows: int = 0
    """A checksum of the last fit's training rows as they were encoded."""
    batch_size: int = 0
    classes: int = 0
    """A checksum of what the labels were called."""
    variant: str = ""
    click_rate: float | None = None
    """That of the training rows, as the log had them."""
    headerless: Sequence[str] = ()
    """The label and the other columns of a file with no header, if the data set has such files."""
    folded: Sequence[int] = ()
    """Checksums of the sets of rows in which each row is still fresh to one of the members."""
    former_fields: Sequence[FormerFields] = ()
    """Those before each warm start that added or dropped a field."""

    @property
    def former_columns(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.former_fields for name in each.columns))

    def by_fields(
        self, now: Encoder
    ) -> Iterator[tuple[Encoder | FormerFields, list[Fingerprint | FirstRows]]]:
        """The fingerprints in their order, in runs whose rows were hashed by the same fields."""
        start = 0
        for former in self.former_fields:
            yield former, self.fingerprints[start : former.fingerprints]
            start = former.fingerprints
        if rest := self.fingerprints[start:]:
            yield now, rest

    @property
    def label(self) -> str:
        """Its column's name, as far as it is known. A model of ratings has a variant."""
        return self.options.get("label") or ("rating" if self.variant else "label")

    def state(self) -> dict[str, Any]:
        return vars(self) | {
            "fingerprints": [each.state() for each in self.fingerprints],
            "former_fields": list(map(list, self.former_fields)),
        }

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        stored = cls(**state)
        return replace(
            stored,
            options=dict(state["options"]),
            fingerprints=list(map(fingerprint_from, state["fingerprints"])),
            former_fields=list(map(FormerFields._make, stored.former_fields)),
        )

    def refuse_resuming(self, now: "Provenance") -> None:
        if (self.rows, self.batch_size) != (now.rows, now.batch_size):
            raise InputError(
                "The checkpoint cannot be resumed: it was trained on other rows, or with another "
                "batch size. Give the data the same options as in its run's config.yaml, or train "
                "on from it with a warm start."
            )

    def is_swapped(self, negative: str, positive: str) -> bool:
        """Whether what was a click in training now is none."""
        return self.classes == checksum(positive, negative)

    def refuse_swapped(self, negative: str, positive: str) -> None:
        if self.is_swapped(negative, positive):
            trained = f"The model was trained with {negative!r} as the click"
            raise InputError(f"{trained}, and here that is {positive!r}. Set `data.positive`.")


def checksum(*parts: object) -> int:
    return zlib.crc32(repr(list(parts)).encode())
