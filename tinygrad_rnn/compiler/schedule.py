"""Third pass: order a step's values into stages, and give a buffer to those that need one.

Time is taken in chunks of steps. For each chunk there are three phases:

- before: what does not depend on the carried state, for all the chunk's steps at once;
- loop: the recurrence itself, one step at a time;
- after: what the recurrence does not wait for, such as the weights' gradients, all at once.

Within a phase, only matmuls, reductions and changes of shape start a new stage. All else is fused,
and stays in registers. A `gather` belongs to no stage: each user reads its source directly.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core import primitives as ops
from ..core.backend import Shape
from ..ir.program import Instruction, find_ancestors
from .row_program import Block, Carry, LoopBody, ParameterGradient, RowProgram, get_access
from .strided import AXIS_REDUCTIONS, gather

BEFORE, LOOP, AFTER = range(3)

type _Time = tuple[int, int]  # a phase, and a level of dependencies within it


@dataclass(eq=False)
class Buffer:
    """Rows of one or more values side by side, for one "step", one "chunk" or "all" steps."""

    widths: list[int]
    span: str
    is_carried: bool = False  # if so, it has rows for one step more


class BufferSlot(NamedTuple):
    """Where a value's rows are. `later` is 1 where step t uses the rows of step t + 1."""

    buffer: Buffer
    member: int = 0  # its index among the values that share the buffer
    later: int = 0


class MapStage(NamedTuple):
    """One pass along each row: elementwise values of one width, and reductions of such.

    With a `shape`, the pass is a loop nest over those axes, which every `Access` in it shares.
    """

    width: int
    values: list[Instruction]
    shape: Shape = ()


class MatmulStage(NamedTuple):
    """One wide matmul that gives every value that is `left` times some weight."""

    left: Instruction
    values: list[Instruction]


type Stage = MapStage | MatmulStage | ParameterGradient


@dataclass
class Loop:
    """A scheduled loop over time. A value without a buffer exists only inside its stage."""

    backward: bool
    carries: list[Carry]
    writes: list[tuple[Instruction, Block]]
    reads: list[Instruction] = field(default_factory=list)  # sequences
    vectors: list[Instruction] = field(default_factory=list)
    phases: tuple[list[Stage], ...] = field(default_factory=lambda: ([], [], []))
    slots: dict[Instruction, BufferSlot] = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        """The stages of all three phases."""
        return [stage for phase in self.phases for stage in phase]

    @property
    def buffers(self) -> list[Buffer]:
        """Every buffer that this loop touches."""
        return list(dict.fromkeys(slot.buffer for slot in self.slots.values()))


def get_source(operand: Instruction) -> Instruction:
    """The value whose elements an operand reads: itself, unless it is a `gather`."""
    return operand.inputs[0] if operand.op is gather else operand


def schedule(
    forward: LoopBody, backward: LoopBody | None, program: RowProgram
) -> tuple[Loop, Loop | None]:
    """The forward loop and, if there is one, the backward loop that reads what it saved."""
    if backward is None:
        return _schedule_loop(forward, False, {}, []), None
    # The states are in memory anyway, each both as one step's result and as the next one's input.
    holders = {x.new.inputs[0]: x.new for x in forward.carries if x.new.inputs[0].inputs}
    holders |= {carry.old: carry.old for carry in forward.carries}
    for value in _select_saved(forward, backward, set(holders)):
        # A matmul shares its buffer with its siblings, which need not be saved with it.
        holders[value] = program.append_copy(value) if value.op is ops.matmul else value
    used = find_ancestors(backward.get_results(), holders)
    holders = {value: holders[value] for value in used if value in holders}

    forward_loop = _schedule_loop(forward, False, {}, list(holders.values()))
    given = {value: forward_loop.slots[holder] for value, holder in holders.items()}
    for slot in given.values():
        slot.buffer.span = "all"
    return forward_loop, _schedule_loop(backward, True, given, [])


def _select_saved(
    forward: LoopBody, backward: LoopBody, available: set[Instruction]
) -> list[Instruction]:
    """The forward values that the backward step needs and cannot recompute elementwise."""
    values = find_ancestors(forward.get_results())
    forward_values, needed = set(values), set(backward.get_results())
    for value in find_ancestors(backward.get_results(), forward_values):
        needed.update(() if value in forward_values else value.inputs)
    # A tensor is larger than what it is broadcast from, so it is always recomputed from that.
    shapes = _assign_shapes([x for x in values if x.inputs and x.op is not gather])
    for value in reversed(values):
        is_tensor = value.op is gather or (value in shapes and value.is_elementwise)
        if is_tensor and value in needed and value not in available:
            needed.update(value.inputs)
    saved = []
    for value in values:
        is_cheap = value.is_elementwise or value.op is gather
        if not value.inputs or (is_cheap and available.issuperset(value.inputs)):
            available.add(value)
        elif value in needed and value not in available:
            available.add(value)
            saved.append(value)
    return saved


def _schedule_loop(
    body: LoopBody, backward: bool, given: dict[Instruction, BufferSlot], saved: list[Instruction]
) -> Loop:
    loop = Loop(backward, body.carries, body.writes, slots=dict(given))
    roots = {*body.get_results(), *saved}
    ancestors = find_ancestors(roots, given)
    values = [x for x in ancestors if x.inputs and x not in given and x.op is not gather]
    shapes = _assign_shapes(values)
    times = _assign_times(values, shapes, body, given)

    stages: dict[tuple[int, int, int, int, Shape], list[Instruction]] = defaultdict(list)
    for value in values:
        if value.op is ops.matmul:  # matmuls come after the maps of their level
            stages[*times[value], 1, value.inputs[0].index, ()].append(value)
        else:  # narrow maps first, since a wide one may broadcast their results
            stages[*times[value], 0, _get_loop_width(value), shapes.get(value, ())].append(value)
    stage_of = {value: key for key, members in stages.items() for value in members}
    readers = defaultdict(set)
    for value in values:
        for operand in value.inputs:
            readers[get_source(operand)].add(stage_of[value])

    def get_span(*members: Instruction) -> str:
        phases = {key[0] for value in members for key in (stage_of[value], *readers[value])}
        return "step" if phases == {LOOP} and roots.isdisjoint(members) else "chunk"

    for old, new, _, _ in body.carries:
        buffer = Buffer([old.width], "chunk", is_carried=True)
        loop.slots[old] = BufferSlot(buffer, later=int(backward))
        loop.slots[new] = BufferSlot(buffer, later=int(not backward))
    loop.vectors = [value for value in ancestors if value.op == "vector"]
    loop.reads = [value for value in ancestors if value.op == "sequence"]
    for value in loop.reads:
        loop.slots[value] = BufferSlot(Buffer([value.width], "chunk"))

    for key, members in sorted(stages.items()):
        phase, _, is_matmul, width, shape = key
        if is_matmul:
            loop.phases[phase].append(MatmulStage(members[0].inputs[0], members))
            buffer = Buffer([value.width for value in members], get_span(*members))
            loop.slots |= {value: BufferSlot(buffer, i) for i, value in enumerate(members)}
            continue
        loop.phases[phase].append(MapStage(width, members, shape))
        for value in members:
            if value not in loop.slots and (value in roots or readers[value] != {key}):
                loop.slots[value] = BufferSlot(Buffer([value.width], get_span(value)))
    loop.phases[AFTER].extend(body.parameter_gradients)
    return loop


def _get_loop_width(value: Instruction) -> int:
    """The number of elements in the loop that computes a value."""
    return value.width if value.is_elementwise else value.inputs[0].width


def _assign_shapes(values: list[Instruction]) -> dict[Instruction, Shape]:
    """The loop nest of each value that has an `Access`, and of those that can be fused with it."""
    shapes, computed = dict[Instruction, Shape](), set(values)

    def find_fusible_inputs(value: Instruction) -> list[Instruction]:
        inputs = [x for x in value.inputs if x in computed and value.op is not ops.matmul]
        return [x for x in inputs if x.is_elementwise and x.width == _get_loop_width(value)]

    for value in values:
        strided = [value] if value.op in AXIS_REDUCTIONS else []
        strided += [x for x in value.inputs if x.op is gather]
        candidates = [get_access(x).shape for x in strided]
        candidates += [shapes[x] for x in find_fusible_inputs(value) if x in shapes]
        if candidates:
            shapes[value] = candidates[0]
    for value in reversed(values):
        for operand in find_fusible_inputs(value) if value in shapes else ():
            shapes.setdefault(operand, shapes[value])
    return shapes


def _assign_times(
    values: list[Instruction],
    shapes: dict[Instruction, Shape],
    body: LoopBody,
    given: dict[Instruction, BufferSlot],
) -> dict[Instruction, _Time]:
    """When each value is computed."""
    carried = {carry.new for carry in body.carries}
    recurrent = {carry.old for carry in body.carries}
    for value in values:
        if value in carried or recurrent.intersection(map(get_source, value.inputs)):
            recurrent.add(value)
    # A tensor is reduced while it is in registers, even if the recurrence does not need the result.
    reductions = [x for x in values if x in shapes and x in recurrent and not x.is_elementwise]
    awaited = set(find_ancestors([*carried, *reductions], given))

    def needs_own_stage(operand: Instruction, user: Instruction) -> bool:
        """Whether an operand that is not narrower must be complete before its user starts."""
        source = get_source(operand)
        if user.op is ops.matmul or source.width < _get_loop_width(user):
            return False
        return operand is not source or shapes.get(source) != shapes.get(user)

    times: dict[Instruction, _Time] = {}
    for value in values:  # as early as possible
        phase = AFTER if value not in awaited else LOOP if value in recurrent else BEFORE
        level = 0
        for operand in value.inputs:
            if (source := get_source(operand)) in times and times[source][0] == phase:
                delay = not source.is_elementwise or needs_own_stage(operand, value)
                level = max(level, times[source][1] + delay)
        times[value] = phase, level

    deadlines: dict[Instruction, _Time] = {}
    for value in reversed(values):  # but an elementwise value waits, to fuse with its first user
        if value.is_elementwise and value in deadlines and value not in carried:
            times[value] = deadlines[value]
        phase, level = times[value]
        for operand in value.inputs:
            deadline, source = (phase, level - needs_own_stage(operand, value)), get_source(operand)
            deadlines[source] = min(deadline, deadlines.get(source, deadline))
    return times
