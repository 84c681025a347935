"""Recognizing, on a step's tape, what textbooks have one symbol for: softmax, and √d."""

from __future__ import annotations

import collections
import inspect
import math
from collections.abc import Container
from dataclasses import dataclass, replace

from ...core import primitives as ops
from ...core.backend import convert_array
from ...core.graph import Node, Operand, Primitive
from ...core.tensor import Tensor, wrap_array
from ...nn.loop import Step
from ..step_graph import StepGraph, get_operands


@dataclass(frozen=True)
class Softmax:
    """The operations of `exponentials / total`, where exponentials = exp(logits − shift)."""

    logits: Tensor
    axis: int
    exponentials: Tensor
    total: Tensor
    intermediates: tuple[Tensor, ...]  # every tensor between the logits and the result


def find_softmaxes(step_graph: StepGraph, named: Container[Tensor]) -> dict[Tensor, Softmax]:
    """Each softmax by its result, unless an intermediate is `named` or is used elsewhere."""
    nodes, users = step_graph.nodes, collections.defaultdict(set)
    for tensor, node in step_graph.operations:
        for operand in get_operands(node):
            users[operand].add(tensor)

    def get_inputs(x: Operand, op: Primitive) -> list[Operand]:
        """The two first inputs of `x` if `op` computed it, padded with None."""
        node = nodes.get(x) if isinstance(x, Tensor) else None
        return [*(node.inputs if node and node.op is op else ()), None, None][:2]

    softmaxes = {}
    for result in nodes:
        exponentials, total = get_inputs(result, ops.divide)
        logits, _ = get_inputs(exponentials, ops.exp)
        if logits is None or get_inputs(total, ops.reduce_sum)[0] is not exponentials:
            continue
        params, intermediates = nodes[total].params, [exponentials, total]
        unshifted, shift = get_inputs(logits, ops.subtract)
        detached, _ = get_inputs(shift, ops.reduce_max)
        is_shifted = detached is not None and get_inputs(detached, ops.detach)[0] is unshifted
        if is_shifted and nodes[shift].params == params:
            logits, intermediates = unshifted, [*intermediates, logits, shift, detached]
        is_along_one_axis = params["keepdims"] and len(params["axis"]) == 1
        if is_along_one_axis and not any(
            x in named or users[x] - {result, *intermediates} for x in intermediates
        ):
            softmaxes[result] = Softmax(
                logits, params["axis"][0], exponentials, total, tuple(intermediates)
            )
    return softmaxes


def extract_square_roots(step: Step, cell_type: type) -> tuple[Step, dict[int, Tensor]]:
    """Replace each factor √n or 1/√n, where n is an axis length, by a tensor that can be named.

    Returns the new step, and the tensor for each n. A literal in the source of `cell_type` stays
    a number, so that `0.5 * x` does not become x / √d where d = 4.
    """
    lengths = {n for x in (*step.before, *dict(step.operations)) for n in x.shape[1:] if n > 1}
    methods = inspect.getmembers(cell_type, inspect.isfunction)
    constants = (x for _, method in methods for x in inspect.unwrap(method).__code__.co_consts)
    literals = {x for x in constants if isinstance(x, float)}
    roots: dict[int, Tensor] = {}

    def rewrite_node(result: Tensor, node: Node) -> Node:
        if node.op not in (ops.multiply, ops.divide):
            return node
        index = int(node.op is ops.multiply and not isinstance(node.inputs[0], Tensor))
        operand, number = node.inputs[index], node.inputs[1 - index]
        if not isinstance(number, float) or number in literals:
            return node
        inverse = ops.multiply if node.op is ops.divide else ops.divide
        for length in lengths:
            for op, value in ((node.op, length**0.5), (inverse, length**-0.5)):
                if math.isclose(number, value, rel_tol=1e-15):
                    array = convert_array(length**0.5, result.device, result.dtype)
                    root = roots.setdefault(length, wrap_array(array))
                    root.serial = step.x.serial  # a tape is sorted by serial, inputs first
                    return Node(op, (operand, root), (node.arrays[index], array), {}, (True, False))
        return node

    operations = [(tensor, rewrite_node(tensor, node)) for tensor, node in step.operations]
    return replace(step, operations=operations), roots
