"""Thread groups: several threads on one wide matmul, when the batch has too few rows to split.

Rank 0 of a group runs the loop over time. At a wide matmul it posts a range of panels to the
mailbox of each rank, its own included. The other ranks poll their mailboxes, and rank 0 steals any
unclaimed range. So it never waits for a thread that has not started, and the result is bitwise
independent of the scheduling.
"""

import contextlib
import functools
from collections.abc import Iterator

from .code import Code, Register
from .machine import Library, Target
from .routines import MATMUL_TYPES, Matrix, load_routines
from .thread_pool import spin_while

# A mailbox is a state, the arguments of a matmul, and a stop flag, in cache lines of its own.
MAILBOX_SIZE, _IS_STOPPED = 256, 120  # its size and the flag's offset, in bytes
_EMPTY, _POSTED, _CLAIMED = range(3)
_MIN_PARALLEL_WORK = 2**11  # rows × panels × depth; less is faster than signalling a thread


@functools.cache
def load_group_routines(target: Target) -> None:
    """Compile `group_matmul` for rank 0, and `serve_mailbox` for the other ranks."""
    load_routines(target)
    code = Code()
    _emit_claim_mailbox(code, target)
    _emit_group_matmul(code, target)
    _emit_serve_mailbox(code, target)
    library = Library(str(code))
    for name in ("group_matmul", "serve_mailbox"):
        library.export_symbol(target.get_symbol(name))


@contextlib.contextmanager
def run_on_rank_zero(
    code: Code, target: Target, mailboxes: Register, group_size: Register, rank: Register
) -> Iterator[None]:
    """Emit the body for rank 0, while other ranks serve their mailboxes, which start zeroed."""
    with code.if_then(rank > 0):
        code.call(target.get_symbol("serve_mailbox"), mailboxes + rank * MAILBOX_SIZE)
    with code.if_then(rank == 0):
        yield
        with code.for_range(MAILBOX_SIZE, group_size * MAILBOX_SIZE, MAILBOX_SIZE) as offset:
            code.store_release(1, mailboxes + (offset + _IS_STOPPED))


def _emit_claim_mailbox(code: Code, target: Target) -> None:
    """claim_mailbox(mailbox): run the posted matmul, unless another thread claims it first."""
    with (
        code.function("claim_mailbox", "ptr", linkage="internal") as (mailbox,),
        code.if_then(code.compare_exchange(mailbox, _POSTED, _CLAIMED)),
    ):
        args = [code.load(mailbox + 8 * i, type) for i, type in enumerate(MATMUL_TYPES, 1)]
        code.call(target.get_symbol("matmul"), *args)
        code.store_release(_EMPTY, mailbox)


def _emit_group_matmul(code: Code, target: Target) -> None:
    """group_matmul(mailboxes, group_size, ...): `matmul(...)`, split over a thread group."""
    with code.function(target.get_symbol("group_matmul"), "ptr", "i64", *MATMUL_TYPES) as args:
        mailboxes, group_size, (rows, panel_count, depth, _) = args[0], args[1], args[11:]
        is_serial = (group_size == 1) | (rows * panel_count * depth < _MIN_PARALLEL_WORK)
        with code.if_then(is_serial):
            code.call(target.get_symbol("matmul"), *args[2:])
        with code.if_then(is_serial == 0):
            _post_panels(code, mailboxes, group_size, args[2:])
            with code.for_range(0, group_size * MAILBOX_SIZE, MAILBOX_SIZE) as offset:
                code.call("claim_mailbox", mailboxes + offset)
            with code.for_range(0, group_size * MAILBOX_SIZE, MAILBOX_SIZE) as offset:
                spin_while(code, lambda _: code.load_acquire(mailboxes + offset) != _EMPTY)


def _post_panels(
    code: Code, mailboxes: Register, group_size: Register, matmul_args: list[Register]
) -> None:
    c, a, b = (Matrix(*matmul_args[i : i + 3]) for i in (0, 3, 6))
    rows, panel_count, depth, accumulate = matmul_args[9:]
    with code.for_range(0, group_size) as rank:
        mailbox = mailboxes + rank * MAILBOX_SIZE
        first, last = rank * panel_count // group_size, (rank + 1) * panel_count // group_size
        own_args = *c.at(0, first), *a, *b.at(0, first), rows, last - first, depth, accumulate
        for i, arg in enumerate(own_args, 1):
            code.store(code.integer(arg), mailbox + 8 * i)
        code.store_release(_POSTED, mailbox)


def _emit_serve_mailbox(code: Code, target: Target) -> None:
    """serve_mailbox(mailbox): run what is posted there, until the stop flag is set."""
    with code.function(target.get_symbol("serve_mailbox"), "ptr") as (mailbox,):

        def is_running() -> Register:
            return code.load_acquire(mailbox + _IS_STOPPED) == 0

        with code.while_loop(is_running):
            code.call("claim_mailbox", mailbox)
            spin_while(code, lambda _: is_running() & (code.load_acquire(mailbox) != _POSTED))
