"""Writing a `Term` with scalars, column vectors and matrices."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace

from ...core import primitives as ops
from ...core.graph import Primitive
from .expression import (
    ONES,
    Call,
    Expression,
    Symbol,
    diagonal,
    dot,
    get_shape,
    inner,
    juxtapose,
    merge_heads,
    select_head,
    softmax,
    sum_elements,
    sum_heads,
)
from .terms import Label, NoMatrixFormError, Term, join_factors, split_factors

type Order = tuple[Label, ...]  # the labels of an expression's axes: none, (rows,), (rows, columns)


def write_term(term: Term, order: Order) -> Expression:
    """`term` as an expression whose axes are `order`. It is repeated along those that it lacks."""
    if len(order) > 2:
        raise NoMatrixFormError
    op, shape = term.op, tuple(label.size for label in order)
    if op is ops.negative:
        return Call(ops.negative, (write_term(term.args[0], order),), shape)
    if op in (ops.multiply, ops.divide) or len(term.labels) < len(order):
        return _write_product(*split_factors(term), order)
    if isinstance(op, Symbol):
        symbol = replace(op, shape=tuple(x.size for x in term.labels), time=op.time or None)
        return symbol if order == term.labels else _transpose(symbol)
    if not isinstance(op, Primitive):
        return op
    if op is ops.reduce_sum:
        return _write_sum(term, order)
    if op is ops.getitem:
        return _write_slice(term, order)
    if op is ops.concat:
        axis = order.index(term.labels[0])
        if len(order) == 2 and any(label.size == 1 for label in term.along):
            raise NoMatrixFormError
        parts = [
            write_term(arg, (*order[:axis], label, *order[axis + 1 :]) if label.size > 1 else ())
            for arg, label in zip(term.args, term.along, strict=True)
        ]
        return Call(op, tuple(parts), shape, {"axis": axis, "is_vertical": axis == 0})
    if term.along:  # a function of a whole vector, such as softmax, or of each row of a matrix
        rows = tuple(x for x in term.args[0].labels if x not in term.along)
        if rows and op not in (select_head, merge_heads, softmax):
            raise NoMatrixFormError
        result = Call(op, (write_term(term.args[0], (*rows, *term.along)),), shape)
        return result if order == term.labels else _transpose(result)
    args = [write_term(x, order if x.labels or op is sum_heads else ()) for x in term.args]
    return Call(op, tuple(args), shape)


def _transpose(x: Expression) -> Call:
    return Call(ops.transpose, (x,), get_shape(x)[::-1], {"axes": (1, 0)})


def _fold_factors(op: Primitive, factors: Sequence[Expression], order: Order) -> Expression:
    shape = tuple(label.size for label in order)
    return functools.reduce(lambda a, b: Call(op, (a, b), shape), factors)


def _square_duplicates(factors: Sequence[Term]) -> list[Term]:
    counts = collections.Counter(factors)
    return [x if n == 1 else Term(ops.power, (x, Term(n)), x.labels) for x, n in counts.items()]


def _write_product(numerator: list[Term], denominator: list[Term], order: Order) -> Expression:
    """Scalars, then a vector or a matrix, over scalars."""
    numerator, denominator = _square_duplicates(numerator), _square_duplicates(denominator)
    factors = [write_term(x, ()) for x in numerator if not x.labels]
    divisors = [write_term(x, ()) for x in denominator if not x.labels]

    def write_factors(*labels: Label) -> list[Expression]:
        """The elementwise product of the factors that have exactly `labels`, if there are any."""
        top, bottom = (
            [write_term(x, labels) for x in side if {*x.labels} == {*labels}]
            for side in (numerator, denominator)
        )
        sides = [_fold_factors(ops.multiply, side or [1], labels) for side in (top, bottom)]
        return [_fold_factors(ops.divide, sides, labels)] if bottom else sides[: len(top[:1])]

    if len(order) == 1:
        factors += write_factors(*order) or [ONES]
    elif order:
        rows, columns = map(write_factors, order)
        if matrix := write_factors(*order):
            left, right = ([Call(diagonal, (x,), ()) for x in side] for side in (rows, columns))
            factors += [*left, *matrix, *right]
        else:
            factors += [*(rows or [ONES]), _transpose((columns or [ONES])[0])]
    factors = [x for x in factors if x != 1] or [1]
    product = _fold_factors(juxtapose, factors, order)
    if divisors:
        return _fold_factors(ops.divide, [product, _fold_factors(juxtapose, divisors, ())], order)
    return product


def _write_sum(term: Term, order: Order) -> Expression:
    """A sum along one label: a dot product, or a matrix times a vector or a matrix."""
    (label,), (summand,) = term.along, term.args
    if not order:
        if summand.op is ops.reduce_sum:  # a sum along both axes of a matrix
            matrix = summand.args[0]
            numerator, denominator = split_factors(matrix)
            if all(len(x.labels) == 2 for x in (*numerator, *denominator)):
                return _write_inner_product(inner, matrix, matrix.labels)
        return _write_inner_product(dot, summand, (label,))
    groups: dict[Order, tuple[list[Term], list[Term]]] = collections.defaultdict(lambda: ([], []))
    for side, factors in enumerate(split_factors(summand)):
        for factor in factors:
            groups[tuple(x for x in factor.labels if x is not label)][side].append(factor)
    if any(len(others) > 1 for others in groups):
        raise NoMatrixFormError
    left = write_term(join_factors(*groups[order[:1]]), (order[0], label))
    if len(order) == 1:
        right = write_term(join_factors(*groups[()]), (label,))
    else:
        numerator, denominator = (a + b for a, b in zip(groups[()], groups[order[1:]], strict=True))
        right = write_term(join_factors(numerator, denominator), (label, order[1]))
    return _fold_factors(juxtapose, [left, right], order)


def _write_inner_product(op: Primitive, summand: Term, order: Order) -> Expression:
    numerator, denominator = split_factors(summand)
    if summand.op is ops.power and summand.args[1].op == 2 and not summand.args[0].args:
        numerator = [summand.args[0]] * 2
    if len(numerator) == 1:
        return Call(sum_elements, (write_term(summand, order),), ())
    sides = join_factors(numerator[:-1], denominator), numerator[-1]
    return Call(op, tuple(write_term(side, order) for side in sides), ())


def _write_slice(term: Term, order: Order) -> Expression:
    (source,), (label,) = term.args, term.along
    axis = source.labels.index(label)
    index = (*[slice(None)] * axis, term.index)
    shape = tuple(x.size for x in term.labels)
    result = Call(ops.getitem, (write_term(source, source.labels),), shape, {"index": index})
    return result if order == term.labels else _transpose(result)
