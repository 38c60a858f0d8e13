"""What the kernels are handed. Indices are unsigned, which spares Numba a test for each."""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, types
from numba.extending import overload

from fm_lightning.backends.numba.compiling import inner


class Slots(NamedTuple):
    """A batch's indices and layout."""

    indices: np.ndarray
    bounds: np.ndarray
    first: int
    """The first field that has vectors."""


class Weights(NamedTuple):
    """The table's parameters."""

    bias: np.ndarray
    linear: np.ndarray
    factors: np.ndarray


class Adagrad(NamedTuple):
    """All that a step needs besides the weights and their gradients."""

    bias_squares: np.ndarray
    linear_squares: np.ndarray
    factor_squares: np.ndarray
    inverse_frequency: np.ndarray
    paired: int
    """The first feature that has a vector."""
    rate: np.float32
    epsilon: np.float32
    l2_linear: np.float32
    l2_factors: np.float32


class ThreadScratch(NamedTuple):
    """Each thread's fields, and a buffer in which it sums their features' gradients.

    Between updates, `places`, `vectors` and `scalars` are all zero.
    """

    fields: np.ndarray
    """Thread t has the fields from fields[t] up to fields[t + 1]."""
    starts: np.ndarray
    """Thread t's buffer begins at starts[t], which is never 0."""
    places: np.ndarray
    """For each feature, where it is in the buffer; 0 for nowhere."""
    features: np.ndarray
    vectors: np.ndarray
    scalars: np.ndarray


@inner
def value_at(values: Any, row: int, slot: int) -> Any:
    """The test is made when compiling, so a batch without values pays nothing for them."""
    return float32(1) if values is None else values[row, slot]


def rows_of(values: Any, start: int, stop: int) -> Any:
    return None if values is None else values[start:stop]


@overload(rows_of, strict=False)
def _rows_of(values: Any, start: Any, stop: Any) -> Any:
    """Compiled as written, the result is an optional array, which a parallel loop misreads."""
    if values == types.none:
        return lambda values, start, stop: None
    return lambda values, start, stop: values[start:stop]
