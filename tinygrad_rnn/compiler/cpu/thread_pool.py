"""The thread pool, which runs a compiled function in parts.

Waking a thread and then being woken by it takes longer than many calls do. So the caller posts its
parts to a work queue in native memory, on which workers spin for a while after each call, without
the GIL. The caller runs whichever parts no worker has claimed.
"""

import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable

from .code import Code, Register, Variable
from .machine import Library, is_x86

PART_TYPES = "ptr", "i64", "i64"  # every such function is f(table, part, part_count)

# The work queue is 64-bit integers. These are their offsets in bytes.
_IS_IN_USE, _FUNCTION, _TABLE, _PART_COUNT, _UNCLAIMED, _UNFINISHED, _SPINNING = range(0, 56, 8)
_SPINS_BEFORE_YIELD = 2**8
_SPINS_BEFORE_SLEEP = _SPINS_BEFORE_YIELD + 2**10  # about half a millisecond
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"

_work_queue = (ctypes.c_int64 * 8)()
_wakeups: queue.SimpleQueue[None]
_workers: list[threading.Thread]


def _reset_pool() -> None:
    global _wakeups, _workers
    _wakeups, _workers = queue.SimpleQueue(), []
    ctypes.memset(_work_queue, 0, ctypes.sizeof(_work_queue))


_reset_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)  # a child inherits no threads


def get_thread_count() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is fewer."""
    core_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1  # new in Python 3.13
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(core_count, int(limit) or core_count) if limit.isdecimal() else core_count


def split_evenly(part: int, part_count: int, item_count: int) -> slice:
    """One part's range of `item_count` items."""
    return slice(part * item_count // part_count, (part + 1) * item_count // part_count)


class ParallelFunction:
    """A function of `PART_TYPES` in a library."""

    _signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)

    def __init__(self, library: Library, name: str) -> None:
        self._library, self._address = library, library.get_address(name)
        self._call_directly = self._signature(self._address)

    def run(self, table: bytes, part_count: int) -> None:
        """Run every part, starting them in order. Not even Ctrl-C leaves one running."""
        if part_count == 1:
            self._call_directly(table, 0, 1)
            return
        post, spin = _compile_pool()
        _wake_workers(part_count - 1, spin)
        post(_work_queue, self._address, table, part_count)


def _wake_workers(count: int, spin: Callable[[object], None]) -> None:
    """Ensure that `count` workers spin on the work queue, starting threads if necessary."""
    while len(_workers) < count:
        worker = threading.Thread(target=_run_worker, args=[spin], name="tinygrad_rnn", daemon=True)
        worker.start()
        _workers.append(worker)
    for _ in range(count - _work_queue[_SPINNING // 8] - _wakeups.qsize()):
        _wakeups.put(None)


def _run_worker(spin: Callable[[object], None]) -> None:
    while True:
        _wakeups.get()
        spin(_work_queue)


def spin_while(code: Code, condition: Callable[[Register], Register]) -> None:
    """Spin while `condition(spin_count)`, yielding the core after `_SPINS_BEFORE_YIELD` spins."""
    spins = Variable(code, code.integer(0))
    with code.while_loop(lambda: condition(spins.get())):
        spins.set(spins.get() + 1)
        if is_x86():
            code.call("llvm.x86.sse2.pause")
        with code.if_then(spins.get() > _SPINS_BEFORE_YIELD):
            code.call(_YIELD, returns="i32")


@functools.cache
def _compile_pool() -> tuple[Callable[[object, int, bytes, int], None], Callable[[object], None]]:
    code = Code()
    _emit_claim(code)
    _emit_post(code)
    _emit_spin(code)
    library, pointer = Library(str(code)), ctypes.c_void_p
    post = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_char_p, ctypes.c_int64)
    return post(library.pin_address("post")), ctypes.CFUNCTYPE(None, pointer)(
        library.pin_address("spin")
    )


def _emit_claim(code: Code) -> None:
    """claim(work_queue): run parts until none is left unclaimed."""
    with code.function("claim", "ptr", linkage="internal") as (work_queue,):
        unclaimed = Variable(code, code.load_acquire(work_queue + _UNCLAIMED))
        with code.while_loop(lambda: unclaimed.get() > 0):
            with code.if_then(
                code.compare_exchange(work_queue + _UNCLAIMED, unclaimed.get(), unclaimed.get() - 1)
            ):
                # The call cannot end before this part does, so the queue cannot change now.
                function, table = (code.load(work_queue + i, "ptr") for i in (_FUNCTION, _TABLE))
                part_count = code.load(work_queue + _PART_COUNT, "i64")
                code.call_indirect(function, table, part_count - unclaimed.get(), part_count)
                code.atomic_add(work_queue + _UNFINISHED, -1)
            unclaimed.set(code.load_acquire(work_queue + _UNCLAIMED))


def _emit_post(code: Code) -> None:
    """post(work_queue, function, table, part_count). If the queue is in use, run serially."""
    with code.function("post", "ptr", "ptr", "ptr", "i64") as (
        work_queue,
        function,
        table,
        part_count,
    ):
        has_queue = code.compare_exchange(work_queue + _IS_IN_USE, 0, 1)
        with code.if_then(has_queue):
            for offset, item in [(_FUNCTION, function), (_TABLE, table), (_PART_COUNT, part_count)]:
                code.store(item, work_queue + offset)
            code.store_release(part_count - 1, work_queue + _UNFINISHED)
            code.store_release(part_count - 1, work_queue + _UNCLAIMED)
        own_part_count = code.select(has_queue, 1, part_count)
        with code.for_range(0, own_part_count) as part:
            code.call_indirect(function, table, part, part_count)
        with code.if_then(has_queue):
            code.call("claim", work_queue)
            spin_while(code, lambda _: code.load_acquire(work_queue + _UNFINISHED) != 0)
            code.store_release(0, work_queue + _IS_IN_USE)


def _emit_spin(code: Code) -> None:
    """spin(work_queue): claim parts until none is posted for `_SPINS_BEFORE_SLEEP` spins."""
    with code.function("spin", "ptr") as (work_queue,):

        def is_idle(spins: Register) -> Register:
            return (code.load_acquire(work_queue + _UNCLAIMED) == 0) & (spins < _SPINS_BEFORE_SLEEP)

        def has_work() -> Register:
            spin_while(code, is_idle)
            return code.load_acquire(work_queue + _UNCLAIMED) > 0

        code.atomic_add(work_queue + _SPINNING, 1)
        with code.while_loop(has_work):
            code.call("claim", work_queue)
        code.atomic_add(work_queue + _SPINNING, -1)
