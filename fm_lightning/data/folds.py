"""Rows in folds, for a model whose members each leave one fold out."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fm_lightning.batch import Rows


class Folds:
    """Member m trains on all folds but the m-th. Each fold gets as many clicks, by no seed."""

    def __init__(self, rows: Rows, members: int) -> None:
        self.rows, self.members = rows, members
        self.order = np.random.default_rng(0).permutation(len(rows))
        self.order = self.order[np.asarray(rows.labels)[self.order].argsort(kind="stable")]
        """The row at place p is in fold p % members."""

    @cached_property
    def training(self) -> Tensor:
        """(rows for each member, members). A member that has one row fewer takes one twice."""
        generator, count = np.random.default_rng(1), len(self.rows) - len(self.rows) // self.members
        others = (np.delete(self.order, np.s_[m :: self.members]) for m in range(self.members))
        own = [np.resize(generator.permutation(each.astype(np.int32)), count) for each in others]
        return torch.from_numpy(np.stack(own, 1))

    @property
    def left_out(self) -> Tensor:
        """(rows of the smallest fold, members)."""
        whole = len(self.rows) // self.members * self.members
        return torch.from_numpy(self.order[:whole]).view(-1, self.members)

    def out_of_fold(self) -> Rows:
        """Every row, for the member that left it out. Any that fill the last places weigh 0."""
        spare = -len(self.rows) % self.members
        places = np.pad(self.order, (0, spare), constant_values=self.order[0])
        rows = self.rows.deal(torch.from_numpy(places).view(-1, self.members))
        weights = torch.ones(len(rows)) if rows.weights is None else rows.weights
        return replace(rows, weights=weights * (torch.arange(len(rows)) < len(self.rows)))

    def frequencies(self, features: int) -> Tensor:
        """(features, members): how often each occurs in one of the member's rows, on average."""
        counts, totals = [], []
        for member in range(self.members):
            fold = self.rows.take(torch.from_numpy(np.sort(self.order[member :: self.members])))
            totals.append(len(fold) if fold.weights is None else fold.weights.sum().item())
            counts.append(fold.frequencies(features) * totals[-1])
        others = 1 - torch.eye(self.members)
        return (
            torch.stack(counts, 1) @ others / (torch.tensor(totals).float() @ others)
        ).nan_to_num()


def with_non_clicks_scaled(rows: Rows, factor: float) -> Rows:
    """To bring rows from a down-sampled log's scale to the true one, or back."""
    if factor == 1 or rows.weights is None or rows.labels is None:
        return rows
    return replace(rows, weights=rows.weights * torch.where(rows.labels > 0, 1, factor))
