"""Atomic file replacement: a failed write leaves the existing file intact."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

type PathLike = str | os.PathLike[str]

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file to write, then rename it to `path`. An `OSError` names `path`.

    An existing file keeps its owner, group and permissions. A read-only file is an error.
    """
    with _create_replacement(path) as (temporary, target):
        default_mode = stat.S_IMODE(temporary.stat().st_mode)
        with contextlib.suppress(OSError):  # FAT file systems have no permissions
            temporary.chmod(0o600)
        yield temporary
        with temporary.open("r+b") as file:
            with contextlib.suppress(OSError):
                temporary.chmod(default_mode)
                shutil.copystat(target, temporary)  # the mode and access control lists
                os.utime(temporary)
            os.fsync(file.fileno())  # otherwise a power failure could leave an empty file
        temporary.replace(target)


def check_replaceable(path: PathLike) -> None:
    """Raise the `OSError` that entering `atomic_write(path)` would, without changing `path`."""
    with _create_replacement(path):
        pass


@contextlib.contextmanager
def _create_replacement(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield an empty temporary file with the target's owner, and the resolved target."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".tinygrad-rnn-{os.urandom(6).hex()}.tmp")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            _check_writable(target)
            _copy_owner(target, temporary)
        yield temporary, target
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _check_writable(target: Path) -> None:
    if not target.is_file():
        raise OSError(errno.EEXIST, "it exists and is not a regular file")
    # A rename ignores the file's permissions, and os.access() is always true for root.
    if not (target.stat().st_mode & _WRITE_BITS and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "the file is read-only; make it writable or use another path")


def _copy_owner(source: Path, destination: Path) -> None:
    expected, actual = source.stat(), destination.stat()
    if (expected.st_uid, expected.st_gid) != (actual.st_uid, actual.st_gid):
        try:
            os.chown(destination, expected.st_uid, expected.st_gid)
        except PermissionError as error:
            owner = f"{expected.st_uid}:{expected.st_gid}"
            message = f"cannot preserve the file's owner and group ({owner}); use another path"
            raise OSError(error.errno, message) from error
