"""Guard pages that turn an out-of-bounds access into a crash, and a child process to crash in."""

import ctypes
import mmap
import multiprocessing
import sys

import numpy as np
import pytest

from tinygrad_rnn.compiler.cpu import memory

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and mprotect")


def run_in_child(function):
    """The exit code of a forked process that calls `function`."""
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(120)
    return child.exitcode


def allocate_guarded(size, at_end):
    """`size` bytes, all NaN as floats, that end (or start) at an inaccessible page."""
    page_size = mmap.PAGESIZE
    accessible_size = -(-size // page_size) * page_size
    mapping = np.frombuffer(mmap.mmap(-1, accessible_size + 2 * page_size), np.uint8)
    mapping[:] = 0xFF
    for start in (0, page_size + accessible_size):
        address = ctypes.c_void_p(mapping.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_size), 0) == 0
    start = page_size + accessible_size - size if at_end else page_size
    return mapping[start : start + size]


def copy_to_guarded(array, at_end):
    """A contiguous copy that is adjacent to a guard page."""
    copy = allocate_guarded(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guard_outputs(at_end, missing_bytes=0):
    """For the rest of this process, compiled calls write their results to guarded memory."""

    def allocate_array(shape, dtype):
        template = np.empty(shape, dtype)
        array = allocate_guarded(template.nbytes - missing_bytes, at_end).view(dtype)
        return np.lib.stride_tricks.as_strided(array, template.shape, template.strides)

    memory.allocate_array = allocate_array


def guard_working_memory(at_end, missing_bytes=0):
    """For the rest of this process, compiled code gets new, guarded memory for every call."""

    def initialize(self, size):
        self.size, self.array = size, allocate_guarded(size - missing_bytes, at_end)
        self.address = self.array.ctypes.data

    memory.AlignedBuffer.__init__, memory.acquire_buffer = initialize, memory.AlignedBuffer
