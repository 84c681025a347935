"""Which operations the compiler has kernels for, and what each does to one row of the batch.

The compiler flattens each sample's value to one row, so the batch size is no part of its code.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core import primitives as ops
from ..core.backend import Array, Shape
from ..core.graph import Params, Primitive
from ..ir.abstract import AbstractArray, Number
from ..ir.errors import UntraceableError
from .formulas import REDUCTIONS
from .strided import Access, gather

# Compiled code holds booleans as 0.0 and 1.0, for which `+`, say, would not be a logical or.
_BOOLEAN_OPS: set[Primitive] = {ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.logical_and}
_BOOLEAN_OPS |= {ops.logical_or, ops.detach, ops.where}
_MAX_MATRIX_WORK = 2**16  # for each sample; beyond it, the plain loop's BLAS is faster


class RowOperation(NamedTuple):
    """An operation as it acts on one row."""

    op: Primitive  # `getitem` for any range of columns, `concat` for any join
    roles: tuple[str, ...]  # of each operand, if it is captured: "weight", "vector" or "context"
    accesses: tuple[Access, ...] = ()  # to each operand; or, for a join, to its part of the result
    result_access: Access | None = None  # for a reduction, or a matmul that has no weight
    start: int = 0  # the first column that a `getitem` takes


def validate_operation(
    op: Primitive, operands: Sequence[AbstractArray | Number], params: Params, result: AbstractArray
) -> None:
    """Raise `UntraceableError` for an operation that cannot be compiled."""
    arrays = [x for x in (*operands, result) if isinstance(x, AbstractArray)]
    if len({x.dtype for x in arrays if x.dtype.kind == "f" and not x.is_weak}) > 1:
        raise UntraceableError(f"mixes float64 with float32, in {op.name}")
    if not result.is_batched:
        raise UntraceableError(f"mixes the samples of a batch, in {op.name}")
    lower_operation(op, operands, params, result)


def lower_operation(
    op: Primitive, operands: Sequence[AbstractArray | Number], params: Params, result: AbstractArray
) -> RowOperation:
    """The row operation for a batched result, or `UntraceableError`."""
    shapes: list[Shape] = [getattr(x, "shape", ()) for x in operands]
    is_batched = [getattr(x, "is_batched", False) for x in operands]
    batch_size, *_ = result.shape
    roles = tuple(
        "context" if len(shape) == result.ndim and shape[0] == batch_size > 1 else "vector"
        for shape in shapes
    )
    # Broadcasting aligns axis 0 of an operand of the result's rank with the batch.
    sample_shapes = [shape[1:] if len(shape) == result.ndim else shape for shape in shapes]
    sample_shape, width = result.shape[1:], math.prod(result.shape[1:])
    row: RowOperation | None = None

    if not width or any(0 in shape for shape in shapes):
        supported = "operands that are not empty"
    elif op.elementwise:
        supported = "operands that are not both boolean"
        if op in _BOOLEAN_OPS or result.dtype.kind != "b":
            accesses = tuple(Access.broadcast(shape, sample_shape) for shape in sample_shapes)
            row = RowOperation(op, roles, accesses)
    elif op is ops.matmul:
        supported = f"floats; and up to {_MAX_MATRIX_WORK} multiplications, for two matrices"
        if result.dtype.kind != "f":
            pass
        elif is_batched == [True, False] and len(shapes[1]) == 2 and width == result.shape[-1]:
            row = RowOperation(op, ("vector", "weight"))
        else:
            row = _lower_contraction(sample_shapes[0], sample_shapes[1], sample_shape, roles)
    elif op in REDUCTIONS:
        shape = shapes[0][1:]
        reduced = tuple(1 if axis in params["axis"] else n for axis, n in enumerate(shape, 1))
        row = RowOperation(op, roles, result_access=Access.broadcast(reduced, shape))
    elif op in (ops.concat, ops.stack):
        sizes = [shape[params["axis"]] if op is ops.concat else 1 for shape in shapes]
        roles = ("context" if batch_size > 1 else "vector",) * len(shapes)
        row = RowOperation(
            ops.concat, roles, _locate_parts(sample_shape, params["axis"] - 1, sizes)
        )
    elif op is ops.convert:
        supported = "a conversion to the cell's dtype"
        if result.dtype.kind == "f" and params.get("device") is None:
            row = RowOperation(ops.getitem, roles)
    elif op in (ops.getitem, ops.reshape, ops.transpose):
        supported = "slices with positive steps"
        row_shape = (1, *shapes[0][1:])
        columns = np.broadcast_to(np.arange(math.prod(row_shape)).reshape(row_shape), shapes[0])
        row = _lower_selection(op.forward(columns, **params)[0], math.prod(row_shape), roles)
    else:
        supported = "none"
    if row is None:
        listed = " and ".join(map(str, shapes))
        raise UntraceableError(
            f"uses {op.name} on shapes {listed}, for which there is no kernel "
            f"(supported: {supported})"
        )
    return row


def _lower_contraction(
    a: Shape, b: Shape, result: Shape, roles: tuple[str, ...]
) -> RowOperation | None:
    """A sample's matmul, as a product over (…, rows, depth, columns) that is summed over depth."""
    *stack, rows, columns = result
    shape = (*stack, rows, a[-1], columns)
    if min(shape[-3:]) > 1 and math.prod(shape) > _MAX_MATRIX_WORK:
        return None
    accesses = Access.broadcast((*a, 1), shape), Access.broadcast((*b[:-2], 1, *b[-2:]), shape)
    return RowOperation(
        ops.matmul, roles, accesses, Access.broadcast((*stack, rows, 1, columns), shape)
    )


def _locate_parts(shape: Shape, axis: int, sizes: list[int]) -> tuple[Access, ...]:
    """Where each part of a join lies in the result; or () if they simply follow each other."""
    if math.prod(shape[:axis]) == 1:
        return ()
    whole, starts = Access.broadcast(shape, shape), itertools.accumulate(sizes, initial=0)
    return tuple(
        whole._replace(
            shape=(*shape[:axis], size, *shape[axis + 1 :]), offset=start * whole.strides[axis]
        )
        for size, start in zip(sizes, starts, strict=False)
    )


def _lower_selection(columns: Array, row_width: int, roles: tuple[str, ...]) -> RowOperation | None:
    """The operation that takes these `columns` of a row."""
    start, selected = int(columns.flat[0]), columns.ravel()
    if np.array_equal(selected, np.arange(start, start + selected.size)):
        return RowOperation(ops.getitem, roles, start=start)
    neighbors = [columns.take(min(1, size - 1), axis) for axis, size in enumerate(columns.shape)]
    strides = tuple(int(x.flat[0]) - start for x in neighbors)
    access = Access(columns.shape, strides, row_width, start)
    is_strided = min(strides) >= 0 and np.array_equal(selected, access.compute_columns())
    return RowOperation(gather, roles, (access,)) if is_strided else None
