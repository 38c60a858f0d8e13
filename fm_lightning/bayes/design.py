"""Encoded rows as the sampler wants them: in blocks, and with any history fields."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from fm_lightning.backends.numba.moments import Block
from fm_lightning.batch import Rows

Pairs = Sequence[tuple[int, int]]


class Relation(NamedTuple):
    """One field of all rows, or several merged: a relation in Rendle 2013."""

    entities: np.ndarray
    """For each row, which combination of values it has."""
    features: sparse.csr_array
    """(combinations, table rows)."""
    values: np.ndarray | None = None


class Design:
    """The sampler has a column for each feature that occurs, and for each item of a history.

    Args:
        sizes: Each field's number of features.
        history: Pairs of fields. Each feature of the first also gets the features of the second
            that it occurs with, each with the value 1/√n.
        counted: Whether the rows' weights are numbers of events.
        levels: The sizes of the runs of features that share a prior. By default, the fields'.
        linear_only: This many leading fields have weights but no vectors.
    """

    def __init__(
        self,
        some_rows: Sequence[Rows],
        sizes: Sequence[int],
        history: Pairs,
        counted: bool = False,
        levels: Sequence[int] = (),
        linear_only: int = 0,
    ) -> None:
        def joined(name: str) -> np.ndarray:
            arrays = [(getattr(rows, name), len(rows)) for rows in some_rows]
            return np.concatenate([np.ones(n, "f") if it is None else it for it, n in arrays])

        self.labels, self.weights, self.grades = map(joined, ("labels", "weights", "grades"))
        if not counted:  # Only their ratios matter. Tiny ones would leave only the prior.
            self.weights /= self.weights[self.weights > 0].mean()
        self.rows, self.sizes, self.total_weight = some_rows, sizes, self.weights.sum(dtype=float)
        offsets = np.cumsum([0, *sizes])
        fields = list(_fields(some_rows, offsets[-1]))
        self.counts: Any = sum(
            abs(f.features.T) @ np.bincount(f.entities, self.weights) for f in fields
        )
        """For each feature, about the weight of the rows that have it."""

        # A field has a mean if each row has exactly one of its features, with the value 1.
        singles = some_rows[0].indices.shape[1]
        plain = np.array([at < singles and each.values is None for at, each in enumerate(fields)])
        shares = (self.counts * plain.repeat(sizes) / self.total_weight).astype(np.float32)
        self.averaging = sparse.csr_array((shares, np.arange(len(shares)), offsets))
        """(fields, table rows)."""

        # All unseen features of a field share one column, which only the prior decides.
        seen = np.greater(sum(abs(each.features).sum(0) for each in fields), 0)
        groups = [
            _own_columns(seen, *ends) for ends in pairwise(np.cumsum([0, *(levels or sizes)]))
        ]
        groups += [_history(fields[owner], fields[other]) for owner, other in history]
        self.expansion = sparse.hstack(groups, "csr", np.float32)
        """(table rows, columns): what each feature stands for."""
        self.unpaired = self.expansion[: offsets[linear_only]].indices.max(initial=-1) + 1
        """So many leading columns have no vectors."""
        self.squared = self.expansion.power(2)
        self.group_sizes = np.array([group.shape[1] for group in groups])
        """Each level, and each history, has its own run of columns and its own prior."""

        merged = _merged(fields, np.diff(self.expansion.indptr))
        self.blocks = [self._block(each) for each in merged]
        members = sparse.vstack([each.features for each in merged], "csr", np.float32)
        self.members = members, members.power(2)
        """(all blocks' entities, table rows): what makes up each entity, and that squared."""
        self.block_starts = np.cumsum([each.features.shape[0] for each in merged])[:-1]
        """Where the entities of each block after the first begin."""

    def _block(self, each: Relation) -> Block:
        matrix = (each.features @ self.expansion).tocsc()
        columns = np.flatnonzero(np.diff(matrix.indptr))
        matrix = matrix[:, columns]
        weights = np.bincount(each.entities, self.weights).astype(np.float32)
        entities, columns = each.entities.astype(np.uint32), columns.astype(np.uint32)
        starts, holders = matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32)
        values = np.zeros(0, np.float32) if each.values is None else each.values
        rows = torch.from_numpy(each.entities).argsort(stable=True).numpy().astype(np.uint32)
        bounds, amounts = np.append(0, np.bincount(entities).cumsum()), matrix.data.astype("f")
        return Block(entities, values, rows, bounds, weights, columns, starts, holders, amounts)


def _fields(some_rows: Sequence[Rows], features: int) -> Iterator[Relation]:
    for slot in range(some_rows[0].indices.shape[1]):
        indices = np.concatenate([rows.indices[:, slot] for rows in some_rows])
        entities, distinct = pd.factorize(indices, sort=True)
        ones = np.ones(len(distinct)), distinct, np.arange(len(distinct) + 1)
        values = [rows.values[:, slot] for rows in some_rows if rows.values is not None]
        scaled = np.concatenate(values) if any((each != 1).any() for each in values) else None
        yield Relation(entities, sparse.csr_array(ones, (len(distinct), features)), scaled)
    lists = [rows.lists for rows in some_rows if rows.lists]
    parts = [
        sparse.csr_array((it.values.numpy(), it.indices.numpy(), it.bounds.numpy()), shape)
        for it, shape in ((each.items(), (each.starts.numel(), features)) for each in lists)
    ]
    for field in range(count := lists[0].starts.shape[1] if lists else 0):
        matrix = sparse.vstack([each[field::count] for each in parts], "csr")
        signatures = matrix @ np.random.default_rng(0).random(features)
        _, first, entities = np.unique(signatures, return_index=True, return_inverse=True)
        yield Relation(entities, matrix[first])


def _own_columns(seen: np.ndarray, start: int, stop: int) -> sparse.csr_array:
    mine = seen[start:stop]
    columns = np.where(mine, mine.cumsum() - 1, mine.sum())
    shape = len(seen), columns.max() + 1
    return sparse.csr_array((np.ones(len(mine)), (np.arange(start, stop), columns)), shape)


def _history(owner: Relation, other: Relation) -> sparse.csr_array:
    shape = owner.features.shape[0], other.features.shape[0]
    met = sparse.csr_array((np.ones(len(owner.entities)), (owner.entities, other.entities)), shape)
    met = (owner.features.T @ met @ other.features > 0).astype(float).tocsc()
    met = met[:, np.diff(met.indptr) > 0]
    return sparse.diags_array(met.sum(1).clip(min=1) ** -0.5) @ met


def _merged(fields: list[Relation], columns: np.ndarray) -> list[Relation]:
    """Put a field in a block where that saves work, as it does for a user's age.

    Args:
        columns: How many each of the table's rows stands for.
    """

    def work(each: Relation) -> np.ndarray:
        """For each entity, in the time that a sweep spends on a row of a block."""
        return 4 + 2 * (each.features.astype(bool) @ columns)

    blocks: list[Relation] = []
    for field in sorted(fields, key=lambda each: -each.features.shape[0]):
        plain = [at for at, block in enumerate(blocks) if block.values is None is field.values]
        for at in dict.fromkeys(plain[:3] + plain[-1:]):
            block, width = blocks[at], field.features.shape[0]
            keys = block.entities * width + field.entities
            entities, pairs = pd.factorize(keys, sort=True)
            left, right = np.divmod(pairs, width)
            together = work(block)[left].sum() + work(field)[right].sum()
            if together < work(block).sum() + work(field).sum() + len(entities):
                blocks[at] = Relation(entities, block.features[left] + field.features[right])
                break
        else:
            blocks.append(field)
    return blocks
