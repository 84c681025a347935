"""Deferred signal handling, so that training stops between steps and not during an update."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Sent by kill, a closed terminal, a CPU limit or a cluster scheduler. Windows has only some.
_TERMINATION_NAMES = {"SIGTERM", "SIGHUP", "SIGXCPU", "SIGUSR1", "SIGUSR2", "SIGBREAK"}
_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in _TERMINATION_NAMES]


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list to which SIGINT and termination signals are appended when they arrive.

    A second SIGINT raises `KeyboardInterrupt`. A repeated termination signal does not: `timeout`
    and closing terminals send two. A termination signal that the program ignores (`nohup`) or
    handles itself keeps its handler.
    """
    received: list[int] = []

    def record_signal(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it can set handlers
            unhandled = [n for n in _TERMINATION_SIGNALS if signal.getsignal(n) == signal.SIG_DFL]
            for number in (signal.SIGINT, *unhandled):
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
        yield received
