"""A row's output as a sum of terms: the bias, each field, each pair of fields, and the rest."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fm_lightning.batch import Batch, Rows
from fm_lightning.data.loader import in_order
from fm_lightning.data.sources import Source
from fm_lightning.features.records import ParseOptions
from fm_lightning.inference.scoring import in_eval_mode, read_chunks
from fm_lightning.models.base import Model

TERMS_AT_A_TIME = 2**20
NEGLIGIBLE = 0.05
"""A term whose spread is this share of the output's has a quarter of a percent of its variance."""
NO_INTERACTIONS = "The model has no interactions to speak of."


class Explainer:
    """A field's term is its weights and, for a list, the pairs within it."""

    NAMES = ("row", "term", "contribution")

    def __init__(self, model: Model, paired: Collection[str] | None = None) -> None:
        """If some fields are named as `paired`, only their pairs get terms."""
        self.model, self.fields = in_eval_mode(model), list(model.encoder.fields)
        first = model.encoder.linear_only
        names = self.fields[first:]
        strengths = model.pair_strengths(len(names)).detach() * (model.rank > 0)
        strengths = strengths.expand(model.members, -1, -1)
        self.within = torch.nn.functional.pad(strengths.diagonal(0, 1, 2), (first, 0))
        self.paired = [at for at, name in enumerate(names) if paired is None or name in paired]
        self.strengths = strengths[:, self.paired][..., self.paired]
        self.pairs = self.strengths.any(0).triu(1).nonzero()
        names = [names[at] for at in self.paired]
        pairs = [f"{names[a]} × {names[b]}" for a, b in self.pairs.tolist()]
        self.terms = ["bias", *self.fields, *pairs, *["deep"] * (model.interaction == "other")]
        self.terms += ["clipping"] * model.task.clips
        self._moments = torch.zeros(3, len(self.terms) + 2, dtype=torch.float64)
        """Those of each term, of all interactions together, and of the whole output."""

    @torch.no_grad()
    def contributions(self, batch: Batch) -> Tensor:
        """(rows, terms)"""
        model, task = self.model, self.model.task
        sums = model.table.sum_fields(batch.for_members(model.members))
        weights, vectors, within, _ = (it.double().unflatten(0, (-1, model.members)) for it in sums)
        vectors, (first, second) = vectors[:, :, self.paired], self.pairs.T
        pairs = (vectors @ vectors.mT * self.strengths.to(vectors)).mean(1)[:, first, second]
        fields = (weights + within * self.within.to(within)).mean(1)
        bias = model.table.bias.double().expand(len(pairs), 1)
        terms = task.scale * torch.cat([bias, fields, pairs], 1)
        terms[:, 0] += task.offset
        if model.interaction == "other":
            terms = torch.cat([terms, (model(batch) - terms.sum(1))[:, None]], 1)
        if task.clips:
            terms = torch.cat([terms, (task.clipped(terms.sum(1)) - terms.sum(1))[:, None]], 1)
        return terms.cpu()

    def explain(self, rows: Rows) -> Iterator[Tensor]:
        size = (
            TERMS_AT_A_TIME // (len(self.paired) ** 2 + len(self.fields)) // self.model.members + 1
        )
        for batch in in_order(rows, min(size, 4096)):
            terms = self.contributions(batch.to(self.model.device))
            between = terms[:, 1 + len(self.fields) : len(self.terms) - self.model.task.clips]
            whole = self.model(batch.to(self.model.device)).detach().cpu()
            watched = torch.column_stack([terms, between.sum(1), whole])
            self._moments += torch.stack([(watched**power).sum(0) for power in range(3)])
            yield terms

    def tables(self, sources: Sequence[Source], parse_options: ParseOptions) -> Iterator[pa.Table]:
        done, names = 0, pa.array(self.terms)
        for records, _ in read_chunks(sources, self.model.encoder.columns, (), parse_options):
            for terms in self.explain(self.model.encoder.encode(records)):
                row, term = np.divmod(np.arange(terms.numel()), len(names))
                yield pa.table([done + row, names.take(term), terms.flatten().numpy()], self.NAMES)
                done += len(terms)

    def importance(self) -> dict[str, float]:
        """Each term's standard deviation over the rows explained so far, the largest first."""
        spreads = zip(self.terms[1:], self._spreads[1:-2], strict=True)
        return dict(sorted(spreads, key=lambda each: -each[1]))

    def share(self, spread: float) -> float:
        """That standard deviation over the whole output's."""
        return spread / (self._spreads[-1] or 1)

    @property
    def has_interactions(self) -> bool:
        """Rows that are all alike cannot show that it has none."""
        return self._spreads[-2] >= NEGLIGIBLE * self._spreads[-1] or self._spreads[-1] < 1e-6

    @property
    def _spreads(self) -> list[float]:
        rows, sums, squares = self._moments
        return (squares / rows - (sums / rows) ** 2).nan_to_num().clamp(min=0).sqrt().tolist()
