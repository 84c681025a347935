"""Operations across the lanes of one vector."""

from ...core.graph import Primitive
from .. import formulas
from .code import Register
from .vector_math import VectorMath


def reduce_lanes(math: VectorMath, op: Primitive, vector: Register) -> Register:
    """The reduction of a vector's lanes, as a vector of one lane."""
    half = math.lanes
    while half := half // 2:
        halves = [math.code.shuffle(vector, vector, [*range(i, i + half)]) for i in (0, half)]
        vector = formulas.REDUCTIONS[op][1](math, *halves)
    return vector


def create_lane_mask(math: VectorMath, count: Register) -> Register:
    """True in the first `count` lanes."""
    code, lanes, integer = math.code, math.lanes, f"i{8 * math.target.itemsize}"
    limit = code.emit("<1 x i64>", f"bitcast {code.maximum(count, 0).typed} to <1 x i64>")
    limit = limit.cast("trunc", integer) if integer != "i64" else limit
    literals = ", ".join(f"{integer} {lane}" for lane in range(lanes))
    lane_indices = Register(code, f"<{lanes} x {integer}>", f"<{literals}>")
    return lane_indices < code.shuffle(limit, limit, [0] * lanes)
