"""The loops' matmul, on the caller's own arrays. Unlike BLAS, it runs on our thread pool.

Its table is the address of a scratch buffer, and then for each part the `id` of a, b and out, and
their rows, depth and columns.
"""

import functools
import struct

import numpy as np

from ...core.backend import Array
from . import machine, memory
from .code import Code, Register
from .emit import load_matrix
from .machine import Target
from .routines import Matrix, load_routines
from .thread_pool import PART_TYPES, ParallelFunction, get_thread_count, split_evenly

_WORK_PER_THREAD = 2**19  # multiplications
_BLOCK_ROWS, _BLOCK_DEPTH, _BLOCK_COLUMNS = 48, 256, 256  # so that a block stays in the cache
_ROWS_PER_PACK = 16
_PACKED_B_SIZE, _PACKED_A_SIZE = _BLOCK_DEPTH * _BLOCK_COLUMNS, _BLOCK_DEPTH * _BLOCK_ROWS
_SCRATCH_SIZE = _PACKED_B_SIZE + _PACKED_A_SIZE + _BLOCK_ROWS * 16  # elements, with a panel of out


def matmul(a: Array, b: Array) -> Array:
    """a @ b, for matrices (rows, depth) and (depth, columns) of one float dtype."""
    (row_count, depth), column_count = a.shape, b.shape[1]
    part_count = max(1, min(row_count * b.size // _WORK_PER_THREAD, get_thread_count()))
    # Every thread reads all of what is not split. So split the result's longer axis, or the depth
    # if that is so much longer that adding up the parts' results costs little.
    longer_size = max(row_count, column_count)
    splits_depth = part_count > 1 and depth >= 2 * part_count * longer_size
    out = memory.allocate_array(
        (part_count if splits_depth else 1, row_count, column_count), a.dtype
    )
    split_size = depth if splits_depth else longer_size
    spans = [split_evenly(i, part_count, split_size) for i in range(part_count)]
    if splits_depth:
        _run_parts([(a[:, span], b[span], out[i]) for i, span in enumerate(spans)])
        with np.errstate(all="ignore"):
            return out.sum(axis=0)
    if row_count >= column_count:
        _run_parts([(a[span], b, out[0, span]) for span in spans])
    else:
        _run_parts([(a, b[:, span], out[0, :, span]) for span in spans])
    return out[0]


def _run_parts(parts: list[tuple[Array, Array, Array]]) -> None:
    """out = a @ b for each (a, b, out), in parallel. The rows of `out` are contiguous."""
    dtype = parts[0][0].dtype
    scratch = memory.acquire_buffer(len(parts) * _SCRATCH_SIZE * dtype.itemsize)
    table = [scratch.address]
    for a, b, out in parts:
        table += id(a), id(b), id(out), *a.shape, b.shape[1]
    _compile_matmul(machine.host(dtype)).run(struct.pack(f"{len(table)}Q", *table), len(parts))
    memory.release_buffer(scratch)


@functools.cache
def _compile_matmul(target: Target) -> ParallelFunction:
    load_routines(target)
    code = Code()
    with code.function("blocked_matmul", *PART_TYPES) as (table, part, _):
        entry = table + 8 * (1 + 6 * part)
        a, b, out = (load_matrix(code, code.load(entry + 8 * i, "ptr"), 2) for i in range(3))
        sizes = [code.load(entry + 8 * i, "i64") for i in range(3, 6)]
        scratch = code.load(table, "ptr") + part * (_SCRATCH_SIZE * target.itemsize)
        _emit_blocks(code, target, a, b, out, scratch, *sizes)
    return ParallelFunction(machine.Library(str(code)), "blocked_matmul")


def _emit_blocks(
    code: Code,
    target: Target,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    scratch: Register,
    *sizes: Register,
) -> None:
    """Block by block: pack b's into panels, and multiply each block of a's rows by it.

    Whole panels are written straight to `out`. A partial one would overrun its rows, so it is
    computed in `scratch` and then copied.
    """
    row_count, full_depth, column_count = sizes
    itemsize, panel, panel_bytes = target.itemsize, target.panel, target.get_padded_size(1)
    packed_a = Matrix(scratch + _PACKED_B_SIZE * itemsize, itemsize, _BLOCK_ROWS * itemsize)
    partial_out = Matrix(packed_a.address + _PACKED_A_SIZE * itemsize, panel_bytes, itemsize)
    zeros = code.constant(target.get_vector_type(panel), 0)
    copy, add, multiply = map(target.get_symbol, ("copy", "add", "matmul"))
    is_transposed = code.integer(a.row_stride) == itemsize  # if so, a's blocks are packed too

    with (
        code.for_range(0, column_count, _BLOCK_COLUMNS) as j,
        code.for_range(0, full_depth, _BLOCK_DEPTH) as k,
    ):
        columns = code.minimum(column_count - j, _BLOCK_COLUMNS)
        depth = code.minimum(full_depth - k, _BLOCK_DEPTH)
        packed_b, full_panels = Matrix(scratch, panel_bytes, depth * panel_bytes), columns // panel
        remainder, accumulate = columns - full_panels * panel, code.select(k == 0, 0, 1)
        # Zero the padding, since stale bits may be denormals, which are slow.
        with code.if_then(remainder > 0), code.for_range(0, depth) as row:
            code.store(zeros, packed_b.at(row, full_panels).address)
        # A few rows at a time, so that b is read in the order of its memory.
        row_step = code.select(code.integer(b.column_stride) == itemsize, _ROWS_PER_PACK, depth)
        with code.for_range(0, depth, row_step) as row, code.for_range(0, columns, panel) as column:
            destination = packed_b.at(row, column // panel)._replace(column_stride=itemsize)
            shape = code.minimum(depth - row, row_step), code.minimum(columns - column, panel)
            code.call(copy, *destination, *b.at(k + row, j + column), *shape)
        with code.for_range(0, row_count, _BLOCK_ROWS) as i:
            rows, block = code.minimum(row_count - i, _BLOCK_ROWS), a.at(i, k)
            with code.if_then(is_transposed):
                code.call(copy, *packed_a.T, *block.T, depth, rows)
            left = [code.select(is_transposed, *pair) for pair in zip(packed_a, block, strict=True)]
            result = out.at(i, j)._replace(column_stride=panel_bytes)
            code.call(multiply, *result, *left, *packed_b, rows, full_panels, depth, accumulate)
            with code.if_then(remainder > 0):
                last_panel = packed_b.at(0, full_panels)
                code.call(multiply, *partial_out, *left, *last_panel, rows, 1, depth, 0)
                for routine, condition in [(copy, k == 0), (add, k > 0)]:
                    with code.if_then(condition):
                        destination = out.at(i, j + full_panels * panel)
                        code.call(routine, *destination, *partial_out, rows, remainder)
