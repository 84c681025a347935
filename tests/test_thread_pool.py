"""The thread pool runs every part of a compiled function exactly once."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from guards import needs_linux, run_in_child

pytest.importorskip("llvmlite")
from tinygrad_rnn.compiler.cpu import thread_pool
from tinygrad_rnn.compiler.cpu.code import Code
from tinygrad_rnn.compiler.cpu.machine import Library
from tinygrad_rnn.compiler.cpu.thread_pool import PART_TYPES, ParallelFunction

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def wrap_callback(function):
    """A Python function of (part, part_count), callable as if it were compiled."""
    callback = ParallelFunction._signature(lambda _, part, part_count: function(part, part_count))
    address = ctypes.cast(callback, ctypes.c_void_p).value
    return ParallelFunction(SimpleNamespace(get_address=lambda _: address, callback=callback), "")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def are_workers_asleep():
    spinning_count = thread_pool._work_queue[thread_pool._SPINNING // 8]
    return spinning_count == 0 and thread_pool._wakeups.empty()


def test_every_part_runs_once_before_the_call_returns():
    code = Code()
    with code.function("count", *PART_TYPES) as (table, part, part_count):
        counter = code.load(table, "ptr") + 8 * part
        code.store(code.load(counter, "i64") + part_count, counter)
    count = ParallelFunction(Library(str(code)), "count")

    def run_repeatedly(seed):
        counts = np.zeros(6, np.int64)
        table = np.uint64(counts.ctypes.data).tobytes()
        for part_count in np.random.default_rng(seed).integers(1, 6, 3000).tolist():
            counts[:] = 0
            count.run(table, part_count)
            assert counts.tolist() == [part_count] * part_count + [0] * (6 - part_count)

    run_repeatedly(0)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_repeatedly, range(3)))


def can_run_concurrently():
    """Whether three parts ever run at once. Retries, as a worker can miss a call."""
    for _ in range(20):
        barrier, arrivals = threading.Barrier(3), []

        def wait_at_barrier(part, part_count, barrier=barrier, arrivals=arrivals):
            try:
                arrivals.append(barrier.wait(1))
            except threading.BrokenBarrierError:
                arrivals.clear()

        wrap_callback(wait_at_barrier).run(b"", 3)
        if len(arrivals) == 3:
            return True
    return False


def test_workers_claim_parts_then_sleep_and_can_be_woken():
    assert can_run_concurrently()
    assert wait_until(are_workers_asleep)
    assert can_run_concurrently()


def test_python_exits_while_a_worker_spins():
    script = (
        "import tinygrad_rnn as tr\n"
        "from tinygrad_rnn.compiler.cpu import matmul, thread_pool as pool\n"
        "pool._SPINS_BEFORE_SLEEP, matmul.get_thread_count = 2**62, lambda: 2\n"
        "x = tr.ones(200, 200)\n"
        "while not pool._work_queue[pool._SPINNING // 8]: x @ x\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.fixture
def busy_work_queue():
    started, release = threading.Event(), threading.Event()
    blocking_function = wrap_callback(lambda part, part_count: (started.set(), release.wait(60)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(blocking_function.run, b"", 2)
        started.wait(30)
        yield
        release.set()


def test_a_second_caller_runs_its_parts_serially(busy_work_queue):
    done = []
    wrap_callback(lambda part, part_count: done.append((part, threading.get_ident()))).run(b"", 3)
    assert done == [(part, threading.get_ident()) for part in range(3)]


@needs_linux
def test_a_forked_child_has_its_own_work_queue(busy_work_queue):
    assert run_in_child(lambda: sys.exit(not can_run_concurrently())) == 0


@needs_linux
def test_ctrl_c_waits_for_every_part():
    code = Code()
    with code.function("interrupt", *PART_TYPES) as (table, part, _):
        with code.if_then(part == 0):
            code.call("raise", code.constant("i32", int(signal.SIGINT)), returns="i32")
        code.call("usleep", code.constant("i32", 20_000), returns="i32")
        code.store_release(1, code.load(table, "ptr") + 8 * part)
    function, done = ParallelFunction(Library(str(code)), "interrupt"), np.zeros(5, np.int64)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            function.run(np.uint64(done.ctypes.data).tobytes(), 5)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert done.all()
    assert can_run_concurrently()


@needs_linux
def test_thread_count_follows_the_cores_and_omp_num_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    for setting, expected in [("", 6), ("2", 2), ("3,1", 3), ("64", 6), ("0", 6), ("many", 6)]:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        assert thread_pool.get_thread_count() == expected
