"""Operations on a row that holds a tensor: strided reads, and reductions of some axes.

`gather` broadcasts, transposes and slices. `sum_axes` sums, and fills any other column with 0.
Outer products, matrix-vector products and attention all consist of these two and a multiplication.
Each is the other's VJP, so the set is closed under differentiation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core import primitives as ops
from ..core.backend import Array, Shape
from ..core.graph import Operand, Primitive


class Access(NamedTuple):
    """Pairs element (i, j, …) of a tensor of `shape` with a column of a row of `row_width`.

    The column is offset + i · strides[0] + j · strides[1] + …. A stride of 0 repeats the row along
    that axis, or reduces that axis. The other strides are positive, and never reach a column twice.
    """

    shape: Shape
    strides: Shape
    row_width: int
    offset: int = 0

    @classmethod
    def broadcast(cls, row_shape: Shape, shape: Shape) -> Access:
        """The access to a row of `row_shape` that is broadcast to `shape`."""
        aligned = ((1,) * len(shape) + row_shape)[len(row_shape) :]
        pairs = zip(aligned, get_contiguous_strides(aligned), strict=True)
        return cls(shape, tuple(stride * (n > 1) for n, stride in pairs), math.prod(row_shape))

    @classmethod
    def from_span(cls, columns: range, row_width: int) -> Access:
        """The access to a contiguous range of a row's columns."""
        return cls((len(columns),), (1,), row_width, columns.start)

    @property
    def is_identity(self) -> bool:
        """Whether the tensor is the whole row, in its order."""
        shape, strides, row_width, _ = self.squeeze()
        return math.prod(shape) == row_width and strides == get_contiguous_strides(shape)

    def squeeze(self) -> Access:
        """The same without the axes of size 1, but with at least one axis."""
        squeezed = self.permute([i for i, size in enumerate(self.shape) if size > 1])
        return squeezed if squeezed.shape else self._replace(shape=(1,), strides=(1,))

    def permute(self, axes: Sequence[int]) -> Access:
        """The same pairs, with the tensor's axes in the given order."""
        shape, strides = (tuple(x[i] for i in axes) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def compose(self, inner: Access) -> Access | None:
        """This access to a row that `inner` gathered, as one access to its source; or None."""
        if inner.strides == get_contiguous_strides(inner.shape):
            return self._replace(row_width=inner.row_width, offset=inner.offset + self.offset)
        axes = zip(inner.shape, get_contiguous_strides(inner.shape), strict=True)
        source_strides = dict(zip(axes, inner.strides, strict=True))
        pairs = list(zip(self.shape, self.strides, strict=True))
        moving = {(size, stride) for size, stride in pairs if stride and size > 1}
        if self.offset or not moving <= source_strides.keys():
            return None
        strides = tuple(source_strides.get(pair, 0) for pair in pairs)
        return inner._replace(shape=self.shape, strides=strides)

    def compute_columns(self) -> Array:
        """The column of each element, flattened."""
        return self.offset + np.tensordot(self.strides, np.indices(self.shape), 1).ravel()


def get_contiguous_strides(shape: Shape) -> Shape:
    """The strides, in elements, of an array in C order."""
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


class _RowPrimitive(Primitive):
    keeps_batch_axis = True


def _reduce(combine: np.ufunc, identity: float, x: Array, access: Access) -> Array:
    result = np.full((len(x), access.row_width), identity, x.dtype)
    combine.at(result, (slice(None), access.compute_columns()), x)
    return result


def _extremum_vjp(g: Operand, out: Operand, x: Operand, access: Access) -> Operand:
    expand, add_up = (functools.partial(op, access=access) for op in (gather, sum_axes))
    return ops.distribute_to_extrema(g, out, x, expand, lambda y: expand(add_up(y)))


gather: Primitive = _RowPrimitive(
    "gather",
    lambda x, access: x[:, access.compute_columns()],
    lambda g, out, x, access: sum_axes(g, access=access),
)
sum_axes: Primitive = _RowPrimitive(
    "sum_axes",
    functools.partial(_reduce, np.add, 0),
    lambda g, out, x, access: gather(g, access=access),
)
max_axes = _RowPrimitive("max_axes", functools.partial(_reduce, np.maximum, -np.inf), _extremum_vjp)
min_axes = _RowPrimitive("min_axes", functools.partial(_reduce, np.minimum, np.inf), _extremum_vjp)

# Each reduction of some axes, with the reduction of a whole row that combines elements alike.
AXIS_REDUCTIONS = {sum_axes: ops.reduce_sum, max_axes: ops.reduce_max, min_axes: ops.reduce_min}
