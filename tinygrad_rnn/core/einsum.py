"""`einsum`, composed from transposes, broadcasting, sums and matmuls."""

import math
import re

import numpy as np

from .functions import as_float
from .numpy_protocols import implements
from .tensor import Tensor, TensorLike, as_tensor

_ELLIPSIS_LABELS = "αβγδεζηθικλμνξοπ"  # stand for the axes of "...", aligned on the right


@implements(np.einsum)
def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """A sum of products in Einstein notation, as in NumPy, evaluated from left to right.

    `einsum("bk,bv->bkv", k, v)` is an outer product, (batch, k, v), and
    `einsum("bkv,bk->bv", C, q)` is Cᵀq for each sample, (batch, v).
    """
    if not isinstance(subscripts, str):
        raise TypeError('einsum takes a string of subscripts first, such as "ij,jk->ik"')
    tensors = [as_tensor(x) for x in operands]
    if floats := [x for x in operands if isinstance(x, Tensor) and x.dtype.kind == "f"]:
        dtype, device = max(x.dtype for x in floats), floats[0].device
        tensors = [
            x if isinstance(x, Tensor) else Tensor(x, False, dtype, device) for x in operands
        ]
    tensors = [as_float(x) if x.dtype.kind == "b" else x for x in tensors]
    inputs, output = _parse(subscripts, tensors)
    result, labels = _take_diagonals(tensors[0], inputs[0])
    for i in range(1, len(tensors)):
        kept = "".join(dict.fromkeys(output + "".join(inputs[i + 1 :])))
        result, labels = _contract(result, labels, *_take_diagonals(tensors[i], inputs[i]), kept)
    result, labels = _sum_others(result, labels, output)
    return _align(result, labels, output)


def _parse(subscripts: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """One label for each axis of each operand, and of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms, inputs, sizes = left.split(","), [], dict[str, int]()
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", x) for x in (*terms, right))
    if not is_valid or len(terms) != len(tensors):
        raise ValueError(f"einsum: {subscripts!r} is no term for each of {len(tensors)} operands")
    for term, tensor in zip(terms, tensors, strict=True):
        count = max(0, tensor.ndim - len(term) + 3)
        inputs.append(term.replace("...", _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - count :]))
        if len(inputs[-1]) != tensor.ndim:
            raise ValueError(f"einsum: {term!r} does not fit an operand of shape {tensor.shape}")
        for label, size in zip(inputs[-1], tensor.shape, strict=True):
            known = sizes.setdefault(label, size)
            if size != known and (1 not in (size, known) or inputs[-1].count(label) > 1):
                name = "..." if label in _ELLIPSIS_LABELS else label
                raise ValueError(f"einsum: {name!r} has the sizes {known} and {size}")
            sizes[label] = size if known == 1 else known
    ellipsis = "".join(label for label in _ELLIPSIS_LABELS if label in sizes)
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    output = right.replace("...", ellipsis)
    if len(set(output)) != len(output) or not set(ellipsis) <= set(output) <= sizes.keys():
        raise ValueError(f"einsum: the output {right!r} repeats, invents or omits an axis")
    return inputs, output


def _take_diagonals(x: Tensor, labels: str) -> tuple[Tensor, str]:
    """Merge the axes that have the same label."""
    unique = "".join(dict.fromkeys(labels))
    if unique == labels:
        return x, labels
    grids = np.indices([x.shape[labels.index(label)] for label in unique], sparse=True)
    return x[tuple(grids[unique.index(label)] for label in labels)], unique


def _sum_others(x: Tensor, labels: str, kept: str) -> tuple[Tensor, str]:
    axes = [i for i, label in enumerate(labels) if label not in kept]
    return (x.sum(axes) if axes else x), _select(labels, kept)


def _select(labels: str, kept: str) -> str:
    return "".join(label for label in labels if label in kept)


def _align(x: Tensor, labels: str, target: str) -> Tensor:
    """x with its axes in the order of `target`, and a new axis of size 1 for any that it lacks."""
    order = [labels.index(label) for label in _select(target, labels)]
    x = x if order == sorted(order) else x.transpose(order)
    index = tuple(slice(None) if label in labels else None for label in target)
    return x[index] if None in index else x


def _contract(a: Tensor, a_labels: str, b: Tensor, b_labels: str, kept: str) -> tuple[Tensor, str]:
    """The product of two operands, summed over the labels that are not `kept`."""
    a, a_labels = _sum_others(a, a_labels, kept + b_labels)
    b, b_labels = _sum_others(b, b_labels, kept + a_labels)
    kept = _select(kept, a_labels + b_labels)
    if kept and kept[0] not in a_labels:  # the leading axis, usually the batch, stays in front
        a, a_labels, b, b_labels = b, b_labels, a, a_labels
    summed = "".join(label for label in a_labels if label not in kept)
    a_sizes = dict(zip(a_labels, a.shape, strict=True))
    b_sizes = dict(zip(b_labels, b.shape, strict=True))
    if not summed or any(a_sizes[label] != b_sizes[label] for label in summed):
        product = _align(a, a_labels, kept + summed) * _align(b, b_labels, kept + summed)
        return _sum_others(product, kept + summed, kept)

    # Every axis up to the last shared one indexes a stack of matrices.
    shared_indices = [kept.index(x) for x in _select(kept, a_labels) if x in b_sizes]
    stack = kept[: max(shared_indices, default=-1) + 1]
    rows, columns = _select(kept[len(stack) :], a_labels), _select(kept[len(stack) :], b_labels)
    a, b = _align(a, a_labels, stack + rows + summed), _align(b, b_labels, stack + summed + columns)
    row_shape, column_shape = [a_sizes[x] for x in rows], [b_sizes[x] for x in columns]
    depth = math.prod(a_sizes[label] for label in summed)
    leading = row_shape if rows and not stack else [math.prod(row_shape)]
    a = _reshape(a, *a.shape[: len(stack)], *leading, depth)
    product = a @ _reshape(b, *b.shape[: len(stack)], depth, math.prod(column_shape))
    result = _reshape(product, *product.shape[: len(stack)], *row_shape, *column_shape)
    return result, stack + rows + columns


def _reshape(x: Tensor, *shape: int) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)
