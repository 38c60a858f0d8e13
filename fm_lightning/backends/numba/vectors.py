"""A Numba type for a short run of numbers, held in SIMD registers.

Numba leaves a short loop over a row scalar, or pays for its set-up on every row. An LLVM
vector of a set length avoids both, and LLVM lowers it to whatever the CPU has. The length
is part of the type, so kernels go through a row in chunks, and are compiled once for all ranks.

Vectors take np.sqrt, and + - * / with each other and with scalars. Nothing here checks bounds.
"""

import operator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, overload, register_model, unbox

INT, FLOAT = ir.IntType(32), ir.FloatType()
CACHE_LINE = 64
LANES = 16
"""Vectors of any rank are cut into chunks of this many numbers, which fill a cache line."""


class Vector(types.Type):
    def __init__(self, length: int) -> None:
        """The length is a power of two. LLVM carries any other around a loop as scalars."""
        self.length = length
        super().__init__(f"Vector{length}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.length))


class Zero:
    """Pass this to a kernel, and it arrives there as the zero vector of this length."""

    def __init__(self, length: int) -> None:
        self._numba_type_ = Vector(length)


ZERO = Zero(LANES)


def aligned(*shape: int) -> np.ndarray:
    """An empty array from PyTorch, which starts it on a cache line."""
    return torch.empty(shape, dtype=torch.float32).numpy()


@unbox(Vector)
def _unbox_zero(vector: Vector, _zero: Any, unboxer: Any) -> NativeValue:
    return NativeValue(unboxer.context.get_constant_null(vector))


def _length(kind: Any) -> int:
    return getattr(kind, "length", 1)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """A pointer to args[0][args[1]], a row of float32 or the start of a run, typed as args[2]."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    row = context.cast(builder, args[1], signature.args[1], types.intp)
    length = _length(signature.args[2])
    stride = length if signature.args[0].ndim == 2 else 1
    start = builder.gep(matrix.data, [builder.mul(row, row.type(stride))])
    return builder.bitcast(start, ir.VectorType(FLOAT, length).as_pointer())


def _call(builder: Any, name: str, result: ir.Type, args: list[Any], **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


@intrinsic
def load(_typer: Any, matrix: Any, row: Any, like: Vector) -> Any:
    """matrix[row], as a vector as long as `like`. In a flat array, the vector starts there."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return like(matrix, row, like), build


@intrinsic
def store(_typer: Any, matrix: Any, row: Any, vector: Vector) -> Any:
    """matrix[row] = vector"""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.void(matrix, row, vector), build


def _prefetch(to_write: bool) -> Any:
    @intrinsic
    def prefetch(_typer: Any, array: Any, row: Any, like: Any) -> Any:
        """Start to bring array[row] into the cache. `like` is a vector or scalar of its size."""

        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            start = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
            for offset in range(0, 4 * _length(like), CACHE_LINE):
                request = [builder.gep(start, [INT(offset)]), INT(int(to_write)), INT(3), INT(1)]
                _call(builder, "llvm.prefetch.p0", ir.VoidType(), request)

        return types.void(array, row, like), build

    return prefetch


will_read, will_write = _prefetch(to_write=False), _prefetch(to_write=True)


@intrinsic
def quad(_typer: Any, _a: Any, _b: Any, _c: Any, _d: Any) -> Any:
    """A vector of four scalars."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector = ir.VectorType(FLOAT, 4)(None)
        for lane, scalar in enumerate(args):
            vector = builder.insert_element(vector, scalar, INT(lane))
        return vector

    return Vector(4)(*[types.float32] * 4), build


@intrinsic
def total(_typer: Any, vector: Vector) -> Any:
    """The sum of a vector's elements."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.length}f32"
        terms = [FLOAT(0), args[0]]
        return _call(builder, name, FLOAT, terms, fastmath=("reassoc",))

    return types.float32(vector), build


@intrinsic
def _sqrt(_typer: Any, vector: Vector) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{vector.length}f32", args[0].type, [args[0]])

    return vector(vector), build


overload(np.sqrt)(lambda x: (lambda x: _sqrt(x)) if isinstance(x, Vector) else None)


def _define(operations: tuple[Any, ...], instruction: str) -> None:
    """Give vectors an arithmetic operator, whose right side may be a scalar."""

    @intrinsic
    def apply(_typer: Any, left: Vector, right: Any) -> Any:
        def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            first, second = args
            if not isinstance(right, Vector):
                scalar = context.cast(builder, second, right, types.float32)
                one = builder.insert_element(first, scalar, INT(0))
                second = builder.shuffle_vector(one, one, ir.VectorType(INT, left.length)(None))
            return getattr(builder, instruction)(first, second, flags=("contract",))

        return left(left, right), build

    for operation in operations:

        @overload(operation, strict=False)
        def _(left: Any, right: Any) -> Any:
            return (lambda left, right: apply(left, right)) if isinstance(left, Vector) else None


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub,), "fsub")
_define((operator.mul,), "fmul")
_define((operator.truediv,), "fdiv")
