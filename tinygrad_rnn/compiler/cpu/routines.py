"""The matmul and the strided copy that every compiled loop calls. Strides are in bytes."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .code import Code, Integer, Register, Variable
from .machine import Library, Target, is_x86
from .vector_math import VectorMath

MATMUL_TYPES = ["ptr", "i64", "i64"] * 3 + ["i64"] * 4
_FLUSH_DENORMALS = 0x8040
_TILE_ROWS = 6  # with two registers a row, 12 sums; AVX2's other 4 registers hold the operands
_TILE_PANELS = 3  # where there are registers for them


class Matrix(NamedTuple):
    """A strided view: an address, and the row and column strides in bytes."""

    address: Register
    row_stride: Integer
    column_stride: Integer

    def at(self, row: Integer, column: Integer = 0) -> "Matrix":
        """The matrix that starts at one of this one's elements."""
        return self._replace(
            address=self.address + (row * self.row_stride + column * self.column_stride)
        )

    @property
    def T(self) -> "Matrix":
        """The transpose."""
        return Matrix(self.address, self.column_stride, self.row_stride)


@functools.cache
def load_routines(target: Target) -> None:
    """Compile the routines, once for each float type."""
    code = Code()
    _emit_matmul(code, target)
    _emit_copy(code, target, "copy")
    _emit_copy(code, target, "add")
    library = Library(str(code))
    for name in ("matmul", "copy", "add"):
        library.export_symbol(target.get_symbol(name))


@contextlib.contextmanager
def flush_denormals(code: Code, is_enabled: bool) -> Iterator[None]:
    """Vanishing gradients pass through the denormal numbers, on which x86 can be very slow."""
    if not (is_enabled and is_x86()):
        yield
        return
    saved_flags, new_flags = code.allocate_stack("i32"), code.allocate_stack("i32")
    code.call("llvm.x86.sse.stmxcsr", saved_flags)
    code.store(code.load(saved_flags, "i32") | _FLUSH_DENORMALS, new_flags)
    code.call("llvm.x86.sse.ldmxcsr", new_flags)
    yield
    code.call("llvm.x86.sse.ldmxcsr", saved_flags)


def _emit_matmul(code: Code, target: Target) -> None:
    """matmul(c, a, b, rows, panel_count, depth, accumulate): c = a b, or c += a b.

    The columns of b and c come in panels, and `column_stride` is from panel to panel.
    """
    with code.function(target.get_symbol("matmul"), *MATMUL_TYPES) as args:
        c, a, b = (Matrix(*args[i : i + 3]) for i in (0, 3, 6))
        rows, panel_count, depth, accumulate = args[9:]
        next_panel = Variable(code, code.integer(0))

        def emit_tile(row: Integer, height: int, width: int) -> None:
            panel = next_panel.get()
            origins = c.at(row, panel), a.at(row), b.at(0, panel)
            _emit_tile(code, target, *origins, height, width, depth, accumulate)

        def is_tile_available(height: int, width: int) -> Register:
            return (rows == height) & (next_panel.get() + width <= panel_count)

        # With few rows, wider tiles are needed to hide the latency of the multiply-adds.
        for height, pairs in ((1, 4), (1, 2), (2, 2), (3, 2)):
            width = pairs * target.pair // target.panel
            with code.while_loop(functools.partial(is_tile_available, height, width)):
                emit_tile(0, height, width)
                next_panel.set(next_panel.get() + width)

        panels_in_registers = target.registers * target.lanes // target.panel
        max_width = min(_TILE_PANELS, panels_in_registers // _TILE_ROWS)
        with code.while_loop(lambda: next_panel.get() < panel_count):
            row = Variable(code, code.integer(0))
            tile_width = _choose_tile_size(code, panel_count - next_panel.get(), max_width)
            with code.while_loop(lambda: row.get() < rows):
                first = row.get()
                tile_height = _choose_tile_size(code, rows - first, _TILE_ROWS)
                for width, height in itertools.product(
                    range(max_width, 0, -1), range(_TILE_ROWS, 0, -1)
                ):
                    with code.if_then((tile_width == width) & (tile_height == height)):
                        emit_tile(first, height, width)
                row.set(first + tile_height)
            next_panel.set(next_panel.get() + tile_width)


def _choose_tile_size(code: Code, remaining: Register, max_size: int) -> Register:
    """The next tile's size. The last two are balanced, since a very small tile is inefficient."""
    last_two = code.select(remaining <= max_size, remaining, (remaining + 1) >> 1)
    return code.select(remaining < max_size + 2 * max_size // 3, last_two, max_size)


def _emit_tile(
    code: Code,
    target: Target,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    height: int,
    width: int,
    depth: Register,
    accumulate: Register,
) -> None:
    """The microkernel: `height` rows times `width` panels, accumulated in registers."""
    math, vector = VectorMath(code, target, target.panel), target.get_vector_type(target.panel)
    accumulators = {
        (i, j): Variable(code, math.number(0)) for i in range(height) for j in range(width)
    }
    # Opaque to LLVM, which would otherwise recompute each row's address in every iteration.
    a_rows = [a._replace(address=code.make_opaque(a.at(i).address)) for i in range(height)]
    with code.for_range(0, depth) as k:
        weights = [code.load(b.at(k, j).address, vector) for j in range(width)]
        for i in range(height):
            factor = code.broadcast(a_rows[i].at(0, k).address, target.element, target.panel)
            for j, weight in enumerate(weights):
                accumulators[i, j].set(math.multiply_add(factor, weight, accumulators[i, j].get()))
    with code.if_then(accumulate != 0):
        for (i, j), accumulator in accumulators.items():
            accumulator.set(accumulator.get() + code.load(c.at(i, j).address, vector))
    for (i, j), accumulator in accumulators.items():
        code.store(accumulator.get(), c.at(i, j).address)


def _emit_copy(code: Code, target: Target, name: str) -> None:
    """copy(destination, source, rows, columns), or with +=. It accesses no other element."""
    with code.function(target.get_symbol(name), *["ptr", "i64", "i64"] * 2, "i64", "i64") as args:
        destination, source, (rows, columns) = Matrix(*args[:3]), Matrix(*args[3:6]), args[6:]
        itemsize, lanes = target.itemsize, target.lanes

        def write(value: Register, address: Register) -> None:
            code.store(value + code.load(address, value.type) if name == "add" else value, address)

        # A transposed source is copied in square tiles, if it is not added.
        is_transposed = (args[2] == itemsize) & (args[4] == itemsize) & (args[5] != itemsize)
        tiled_rows = code.select(is_transposed, rows & -lanes, 0) if name == "copy" else 0
        if name == "copy":
            with (
                code.for_range(0, columns & -lanes, lanes) as j,
                code.for_range(0, tiled_rows, lanes) as i,
            ):
                addresses = [source.at(i, j + n).address for n in range(lanes)]
                tile = [code.load(x, target.get_vector_type(lanes)) for x in addresses]
                for n, vector in enumerate(_transpose(code, tile)):
                    write(vector, destination.at(i + n, j).address)
        is_dense = (args[2] == itemsize) & (args[5] == itemsize)
        vector_end = code.select(is_dense, columns & -lanes, 0)
        with code.for_range(0, rows) as i:
            scalar_start = code.select(i < tiled_rows, columns & -lanes, vector_end)
            for start, stop, step in ((0, vector_end, lanes), (scalar_start, columns, 1)):
                with code.for_range(start, stop, step) as j:
                    value = code.load(source.at(i, j).address, target.get_vector_type(step))
                    write(value, destination.at(i, j).address)


def _transpose(code: Code, rows: list[Register]) -> list[Register]:
    """The columns of a square tile, from swapping ever smaller off-diagonal blocks."""
    lanes = block = len(rows)
    while block := block // 2:
        upper = [lanes + j - block if j & block else j for j in range(lanes)]
        lower = [lane + block for lane in upper]
        rows = [
            code.shuffle(rows[i & ~block], rows[i | block], lower if i & block else upper)
            for i in range(lanes)
        ]
    return rows
