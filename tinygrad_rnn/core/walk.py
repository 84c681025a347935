"""The reverse pass: the chain rule, applied from a result back to its inputs."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import primitives as ops
from .backend import Array, Shape
from .graph import Node, Operand, SparseGradient, Tape, Value


def history(*results: Value) -> list[tuple[Any, Node | None]]:
    """The results and their ancestors that require a gradient, in topological order."""
    visited = set(results)
    values = list(visited)
    for value in values:  # the list grows as it is read; recursion would overflow the stack
        if node := value.node:
            for i, source in enumerate(node.inputs):
                if node.needs_grad[i] and source._requires_grad and source not in visited:
                    visited.add(source)
                    values.append(source)
    values.sort(key=operator.attrgetter("serial"))
    return [(value, value.node) for value in values]


def backpropagate(
    tape: Tape, seeds: Mapping[Any, Operand], create_graph: bool = False, mask_all: bool = False
) -> Iterator[tuple[Any, Operand]]:
    """Yield (value, total gradient) for each value on the tape that the seeds reach, last first.

    Gradients are arrays, or with `create_graph` tensors that can be differentiated again.
    `mask_all` is for a tape whose results are inputs of a masking primitive that is not on it.
    """
    gradients = GradientAccumulator(tape, seeds)
    masked = find_masked_values(tape)
    for value, node in reversed(tape):
        g = gradients.pop(value)  # complete, since every use of a value is later on the tape
        if g is None:
            continue
        yield value, g
        if node is None:
            continue
        out, inputs = (value, node.inputs) if create_graph else (value.array, node.arrays)
        needs_grad = gradients.get_needs_grad(node)
        input_grads = node.op.compute_input_grads(g, out, inputs, node.params, needs_grad)
        if node.op.elementwise and (mask_all or value in masked):
            input_grads = mask_input_grads(g, input_grads)
        gradients.add(node, input_grads)


class GradientAccumulator:
    """For each value of a tape, the sum of the gradients that its uses have given it so far."""

    def __init__(self, tape: Tape, seeds: Mapping[Any, Operand]) -> None:
        self._totals: dict[Value, Operand | None] = {value: seeds.get(value) for value, _ in tape}
        self._owned: set[Value] = set()  # those whose total is an array that nothing else holds
        self._sparse: dict[Value, list[SparseGradient]] = {}

    def get_needs_grad(self, node: Node) -> list[bool]:
        """For each input of a node, whether it takes a gradient and is on the tape."""
        totals, needs_grad = self._totals, node.needs_grad
        return [needs_grad[i] and source in totals for i, source in enumerate(node.inputs)]

    def add(self, node: Node, input_grads: Iterable[Operand | None]) -> None:
        """Add a gradient to the total of each of a node's inputs, in its shape and dtype."""
        totals = self._totals
        for i, input_grad in enumerate(input_grads):
            if input_grad is None:
                continue
            source, array = node.inputs[i], node.arrays[i]
            if type(input_grad) is SparseGradient:
                self._sparse.setdefault(source, []).append(input_grad)
                continue
            if input_grad.shape != array.shape:
                input_grad = unbroadcast(input_grad, array.shape)
            if input_grad.dtype != array.dtype:
                input_grad = ops.convert(input_grad, dtype=array.dtype)
            if totals[source] is None:
                totals[source] = input_grad
            elif source in self._owned:
                totals[source] += input_grad
            else:
                totals[source] = totals[source] + input_grad
                self._owned.add(source)

    def pop(self, value: Value) -> Operand | None:
        """Remove and return a value's total, or None if no gradient reached it."""
        total = self._totals.pop(value)
        if value not in self._sparse:
            return total
        dense = densify(self._sparse.pop(value), value.array)
        return dense if total is None else total + dense


def unbroadcast(g: Operand, shape: Shape) -> Operand:
    """Sum a gradient to `shape`: an element that was broadcast was used many times."""
    if added_count := g.ndim - len(shape):
        g = ops.reduce_sum(g, axis=tuple(range(added_count)), keepdims=False)
    if g.shape != shape:
        repeated_axes = tuple(i for i, size in enumerate(shape) if size != g.shape[i])
        g = ops.reduce_sum(g, axis=repeated_axes, keepdims=True)
    return g


def densify(gradients: list[SparseGradient], array: Array) -> Operand:
    """The sum of sparse gradients of `array`, in its shape."""
    if isinstance(array, tuple):  # a primitive with several results gets {index: gradient}
        return dict(gradients)
    indices, parts = zip(*gradients, strict=True)
    return ops.scatter(*parts, indices=indices, shape=array.shape)


def find_masked_values(tape: Tape) -> set[Value]:
    """The values that a masking primitive depends on. It may have discarded their elements."""
    masked: set[Value] = set()
    for value, node in reversed(tape):
        if node and (node.op.masks or value in masked):
            masked.update([source for source in node.inputs if isinstance(source, Value)])
    return masked


def mask_input_grads(g: Operand, input_grads: Iterable[Operand | None]) -> list[Operand | None]:
    """Keep a discarded element's gradient at 0, although 0 times an infinite derivative is NaN."""
    return [x if x is None or x is g else ops.mask_nan(g, x) for x in input_grads]


def select_descendants(sources: Sequence[Value], tape: Tape) -> Tape:
    """The part of a tape that depends on `sources`: no other gradient can reach them."""
    descendants = set(sources)
    for value, node in tape:
        if node and any(isinstance(x, Value) and x in descendants for x in node.inputs):
            descendants.add(value)
    return [entry for entry in tape if entry[0] in descendants]
