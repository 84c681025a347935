"""Locks that a forked child can still acquire."""

from __future__ import annotations

import os
import threading


def create_fork_safe_lock() -> threading.RLock:
    """A reentrant lock that no other thread holds during a fork. Create it once, at import."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
