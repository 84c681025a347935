"""A step before and after each pass, as text."""

import math
from collections.abc import Sequence

from ..core import primitives as ops
from ..core.graph import Primitive
from ..ir.program import Instruction, Program, find_ancestors
from .formulas import copy
from .plan import Plan
from .row_program import Block, LoopBody, ParameterGradient, get_access, get_block
from .schedule import Loop, MapStage, MatmulStage, Stage
from .strided import AXIS_REDUCTIONS, Access, gather

_INFIX = {ops.add: "+", ops.subtract: "−", ops.multiply: "⊙", ops.divide: "/", ops.matmul: "@"}
_PHASES = (
    "Before the recurrence, for many steps at once",
    "In the recurrence, step by step",
    "After the recurrence, for many steps at once",
)


def format_report(step: Program, state_names: Sequence[str], plan: Plan) -> str:
    """Every pass's result, under a heading that says what the pass did."""
    printer = _Printer(step, state_names, plan)
    sections = {
        "As traced": printer.format_traced(),
        "With slices and joins cut away": printer.format_body(plan.forward_step, set()),
    }
    if plan.backward_step:
        known = set(find_ancestors(plan.forward_step.get_results()))
        lines = printer.format_body(plan.backward_step, known)
        sections["Differentiated by the engine's VJPs"] = lines
    sections["Scheduled: forward"] = printer.format_loop(plan.forward)
    if plan.backward:
        sections["Scheduled: backward"] = printer.format_loop(plan.backward)
    return "\n\n".join(
        "\n".join([f"{number}. {title}", *(f"   {line}" for line in lines)])
        for number, (title, lines) in enumerate(sections.items(), 1)
    )


def _format_call(op: Primitive, args: list[str]) -> str:
    if op is copy:
        return args[0]
    return f" {_INFIX[op]} ".join(args) if op in _INFIX else f"{op}({', '.join(args)})"


def _format_index(part: object) -> str:
    if not isinstance(part, slice):
        return "..." if part is ... else str(part)
    bounds = [part.start, part.stop, *([part.step] if part.step else [])]
    return ":".join("" if bound is None else str(bound) for bound in bounds)


def _format_access(access: Access) -> str:
    """The loop indices that select a column, such as "i, k", or "2 + 5i" for a slice."""
    axes = sorted(range(len(access.shape)), key=access.strides.__getitem__, reverse=True)
    letters = {chr(ord("i") + axis): access.strides[axis] for axis in axes if access.strides[axis]}
    if math.prod(access.shape[axis] for axis in axes if access.strides[axis]) == access.row_width:
        return ", ".join(letters)
    return " + ".join([str(access.offset), *[f"{step}{x}" for x, step in letters.items()]])


class _Printer:
    def __init__(self, step: Program, state_names: Sequence[str], plan: Plan) -> None:
        self.step, self.state_names = step, state_names
        self.input_names = ["x", *state_names]
        for x in step.inputs[len(self.input_names) :]:
            self.input_names.append(x.name or f"{'noise' if x.is_batched else 'input'}{x.index}")
        self.numbers = [x.attributes["value"] for x in step.instructions if x.op == "number"]
        self.arrays = plan.arrays
        names = [self.input_names[x.source] for x in plan.arrays.inputs]
        self.array_names = [*names, "numbers", "y", *state_names, *(f"d{name}" for name in names)]
        shapes = [x.shape for x in plan.arrays.inputs]
        y_shape = (step.outputs[0].width,)
        self.array_shapes = [*shapes, (), y_shape, *shapes[1 : 1 + len(state_names)], *shapes]

    def format_traced(self) -> list[str]:
        names, lines = list(self.input_names), list[str]()
        for x in self.step.instructions[len(names) :]:
            if not x.inputs:
                names.append(f"{x.attributes['value']:g}")
                continue
            args = [names[source.index] for source in x.inputs]
            text = _format_call(x.op, args)
            if x.op is ops.getitem:
                text = f"{args[0]}[{', '.join(map(_format_index, x.attributes['index']))}]"
            names.append(f"t{len(lines) + 1}")
            lines.append(f"{names[-1]} = {text}")
        y, *states = self.step.outputs
        lines += [f"y = {names[y.index]}"] if y is not states[0] else []
        pairs = zip(self.state_names, states, strict=True)
        return lines + [f"next {name} = {names[state.index]}" for name, state in pairs]

    def format_block(self, block: Block) -> str:
        if block.array == self.arrays.numbers:
            return f"{self.numbers[block.columns[0]]:g}"
        shape = self.array_shapes[block.array]
        spans = [block.rows, block.columns][-len(shape) :]
        is_whole = tuple(map(len, spans)) == shape
        index = "" if is_whole else f"[{', '.join(f'{s.start}:{s.stop}' for s in spans)}]"
        return self.array_names[block.array] + index + "ᵀ" * block.transposed

    def get_name(self, value: Instruction) -> str:
        if value.op is gather:
            return f"{self.get_name(value.inputs[0])}[{_format_access(get_access(value))}]"
        if value.inputs:
            return f"v{value.index}"
        if value.op == "constant":
            return f"{value.attributes['value']:g}"
        if value.attributes["block"] is None:
            return f"carried{value.index}"
        is_seed = get_block(value).array > self.arrays.numbers
        return "d" * is_seed + self.format_block(get_block(value))

    def format_definition(self, value: Instruction) -> str:
        args = [self.get_name(x) for x in value.inputs]
        if value.op in AXIS_REDUCTIONS:
            target = f"{self.get_name(value)}[{_format_access(get_access(value))}]"
            return f"{target} = {_format_call(AXIS_REDUCTIONS[value.op], args)}"
        return f"{self.get_name(value)} = {_format_call(value.op, args)}"

    def format_sum(self, gradient: ParameterGradient) -> str:
        left = f"{self.get_name(gradient.left)}ᵀ @ " if gradient.left else "Σ "
        return f"{self.format_block(gradient.target)} += {left}{self.get_name(gradient.right)}"

    def format_body(self, body: LoopBody, known: set[Instruction]) -> list[str]:
        values = [x for x in find_ancestors(body.get_results(), known) if x not in known]
        name = self.get_name
        return [
            *(
                self.format_definition(value)
                for value in values
                if value.inputs and value.op is not gather
            ),
            *(f"next {name(old)} = {name(new)}" for old, new, _, _ in body.carries),
            *(f"{self.format_block(block)} = {name(value)}" for value, block in body.writes),
            *map(self.format_sum, body.parameter_gradients),
        ]

    def format_stage(self, stage: Stage) -> list[str]:
        if isinstance(stage, MapStage):
            return [
                f"fused over {stage.shape}:" if stage.shape else "fused:",
                *(f"  {self.format_definition(value)}" for value in stage.values),
            ]
        if isinstance(stage, MatmulStage):
            results = ", ".join(map(self.get_name, stage.values))
            weights = " ".join(self.format_block(get_block(value)) for value in stage.values)
            return [f"matmul: {results} = {self.get_name(stage.left)} @ [{weights}]"]
        return [f"accumulate: {self.format_sum(stage)}"]

    def format_loop(self, loop: Loop) -> list[str]:
        lines = []
        for title, stages in zip(_PHASES, loop.phases, strict=True):
            if stages:
                lines += [title, *(f"  {line}" for x in stages for line in self.format_stage(x))]
        saved = {p.buffer: v for v, p in reversed(loop.slots.items()) if p.buffer.span == "all"}
        if saved and not loop.backward:
            names = ", ".join(map(self.get_name, reversed(saved.values())))
            lines.append(f"Saved for every step: {names}")
        return lines
