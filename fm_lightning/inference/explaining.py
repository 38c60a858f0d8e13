"""A row's output as a sum of terms: the bias, each field, each pair of fields, and the rest."""

from collections.abc import Iterator, Sequence
from itertools import pairwise as neighbours

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fm_lightning.batch import Batch
from fm_lightning.data.loader import in_order
from fm_lightning.data.reading import Source
from fm_lightning.features.records import ParseOptions, Records
from fm_lightning.inference.scoring import in_eval_mode, read_chunks
from fm_lightning.models.base import Model
from fm_lightning.nn.interactions import pairwise

TERMS_AT_A_TIME = 2**20


class Explainer:
    """A field's term is its weights and, for a list, the pairs within it."""

    NAMES = ("row", "term", "contribution")

    def __init__(self, model: Model) -> None:
        self.model, self.fields = in_eval_mode(model), list(model.encoder.fields)
        first = model.encoder.linear_only
        own = model.pair_strengths(len(self.fields) - first).detach()
        self.strengths = torch.nn.functional.pad(own, (first, 0, first, 0)) * (model.rank > 0)
        self.pairs = self.strengths.triu(1).nonzero()
        pairs = [f"{self.fields[a]} × {self.fields[b]}" for a, b in self.pairs.tolist()]
        self.terms = ["bias", *self.fields, *pairs, *["deep"] * (model.interaction == "other")]
        self._moments = torch.zeros(3, len(self.terms), dtype=torch.float64)

    @torch.no_grad()
    def contributions(self, batch: Batch) -> Tensor:
        """(rows, terms)"""
        model, task = self.model, self.model.task
        weights, vectors = map(Tensor.double, model.table.gather(batch.indices, batch.values))
        spans = [slice(*span) for span in neighbours(batch.bounds)]
        within = torch.stack([pairwise(vectors[:, span]) for span in spans], 1)
        fields = torch.stack([weights[:, span].sum(1) for span in spans], 1)
        summed = torch.stack([vectors[:, span].sum(1) for span in spans], 1)
        strengths, (first, second) = self.strengths.to(summed), self.pairs.T
        pairs = (summed @ summed.mT * strengths)[:, first, second]
        bias = model.table.bias.double().expand(len(pairs), 1)
        terms = task.scale * torch.cat([bias, fields + within * strengths.diag(), pairs], 1)
        terms[:, 0] += task.offset
        if model.interaction == "other":
            terms = torch.cat([terms, (model(batch) - terms.sum(1))[:, None]], 1)
        return terms.cpu()

    def explain(self, records: Records) -> Iterator[Tensor]:
        size = TERMS_AT_A_TIME // len(self.fields) ** 2 + 1
        for batch in in_order(self.model.encoder.encode(records), min(size, 4096)):
            terms = self.contributions(batch.to(self.model.device))
            self._moments += torch.stack([(terms**power).sum(0) for power in range(3)])
            yield terms

    def tables(self, sources: Sequence[Source], parse_options: ParseOptions) -> Iterator[pa.Table]:
        done, names = 0, pa.array(self.terms)
        for records, _ in read_chunks(sources, self.model.encoder.columns, (), parse_options):
            for terms in self.explain(records):
                row, term = np.divmod(np.arange(terms.numel()), len(names))
                yield pa.table([done + row, names.take(term), terms.flatten().numpy()], self.NAMES)
                done += len(terms)

    def importance(self) -> dict[str, float]:
        """Each term's standard deviation over the rows explained so far, the largest first."""
        rows, sums, squares = self._moments
        spreads = (squares / rows - (sums / rows) ** 2).nan_to_num().clamp(min=0).sqrt().tolist()
        return dict(sorted(zip(self.terms[1:], spreads[1:], strict=True), key=lambda x: -x[1]))
