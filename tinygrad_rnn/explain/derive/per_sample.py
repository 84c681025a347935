"""A step's equations for one sample and one head, for cells that have more than rows."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from .axes import AxisRoles, has_only_rows, iter_axis_roles
from .equations import Equation, StepEquations
from .expression import Symbol, drop_tie_case
from .labeling import Labeler
from .matrix_form import write_term
from .terms import NoMatrixFormError


class SampleEquations:
    """`equations` in column vectors, given the `roles` of the axes; or `NoMatrixFormError`."""

    def __init__(self, equations: StepEquations, roles: AxisRoles) -> None:
        tensors = {symbol: x for x, symbol in equations.symbols.items()} | equations.pre_activations
        self.head_count = roles.head_count
        self._labeler = labeler = Labeler(tensors, roles, len(equations.step_graph.step.x))
        self.forward, self.backward, self.weights = (
            [self._convert_equation(equation) for equation in group]
            for group in (equations.forward, equations.backward, equations.weights)
        )
        self.symbols_by_rank: tuple[list[Symbol], ...] = ([], [], [])  # scalars, vectors, matrices
        self.shared_symbols: list[Symbol] = []  # the same for every head
        self.batched_captures: list[Symbol] = []  # such as an encoder's output
        for tensor, symbol in equations.symbols.items():
            if symbol.time not in (None, 0) or not symbol.shape:
                continue
            term, layout = labeler.label_symbol(symbol)
            if len(term.labels) > 2:
                raise NoMatrixFormError
            symbol = replace(symbol, time=None)
            self.symbols_by_rank[len(term.labels)].append(symbol)
            if not any(labeler.head in axis for axis in layout):
                self.shared_symbols.append(symbol)
            if tensor in equations.step_graph.step.captured and (tensor, 0) in roles.batch:
                self.batched_captures.append(symbol)

    def _convert_equation(self, equation: Equation) -> Equation:
        value = drop_tie_case(equation.value) if equation.target.is_gradient else equation.value
        left, right = self._labeler.label_equation(equation.target, value)
        target = write_term(left, left.labels)
        assert isinstance(target, Symbol)
        return Equation(target, 0 if value == 0 else write_term(right, left.labels), equation.adds)


def write_per_sample(equations: StepEquations) -> SampleEquations | None:
    """`equations` for one sample and one head. None if rows suffice, or if that form has no
    notation for them, as for a sum over the batch or a value of three axes in one head."""
    if has_only_rows(equations.step_graph):
        return None
    for roles in iter_axis_roles(equations.step_graph):
        with contextlib.suppress(NoMatrixFormError):
            return SampleEquations(equations, roles)
    return None
