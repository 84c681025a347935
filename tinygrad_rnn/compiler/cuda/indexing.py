"""C expressions that convert between a column of a row and the indices of a tensor's element."""

import math
from collections.abc import Sequence

from ...core.backend import Shape
from ..strided import Access, get_contiguous_strides


def format_indices(flat_index: str, shape: Shape) -> list[str]:
    """The index along each axis of the element at `flat_index`, in C order."""
    pairs = zip(get_contiguous_strides(shape), shape, strict=True)
    return [f"({flat_index} / {stride} % {size})" for stride, size in pairs]


def format_column(access: Access, indices: Sequence[str]) -> str:
    """The column that `access` pairs with the element at `indices`."""
    pairs = zip(indices, access.strides, strict=True)
    terms = [f"{index} * {stride}" for index, stride in pairs if stride]
    return f"({' + '.join([str(access.offset), *terms])})"


def invert_access(access: Access, column: str, depth_index: str) -> tuple[str, list[str]]:
    """The condition that `access` reaches `column`, and the indices of an element that does.

    `depth_index` selects that element: it is a flat index over the axes that have stride 0.
    """
    shape, strides, row_width, offset = access
    reduced = [axis for axis, stride in enumerate(strides) if not stride]
    reduced_shape = tuple(shape[axis] for axis in reduced)
    indices = dict(zip(reduced, format_indices(depth_index, reduced_shape), strict=True))
    # An access permutes and slices a C-ordered tensor, so each stride exceeds the extent of the
    # axes with smaller strides, and division recovers the indices from the largest stride down.
    remainder, conditions = f"({column} - {offset})", [f"{column} >= {offset}"]
    for axis in sorted(set(range(len(shape))) - set(reduced), key=lambda axis: -strides[axis]):
        indices[axis] = f"({remainder} / {strides[axis]})"
        conditions.append(f"{indices[axis]} < {shape[axis]}")
        remainder += f" % {strides[axis]}"
    conditions.append(f"{remainder} == 0")
    reaches_all = math.prod(shape) == row_width * math.prod(reduced_shape)
    return "true" if reaches_all else " && ".join(conditions), [indices[i] for i in sorted(indices)]
