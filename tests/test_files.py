"""Every writer of files respects the permissions and the owner of an existing file."""

import errno
import os

import pytest

import tinygrad_rnn as tr
from tinygrad_rnn import nn

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
OTHER_ID = 12345


def record_run():
    with tr.record() as runs:
        ys, _ = tr.scan(nn.RNNCell(2, 2), tr.randn(2, 1, 2), compiled=False)
    ys.sum().backward()
    return runs[0]


WRITERS = {
    "model.safetensors": lambda path: tr.save(nn.Linear(2, 2), path),
    "graph.dot": lambda path: tr.draw(record_run()).save(path),
    "page.html": lambda path: tr.explore(record_run(), path),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    (tmp_path / request.param).write_bytes(b"previous")
    return tmp_path / request.param


@pytest.fixture
def foreign_path(path):
    """A file that belongs to another user and group."""
    try:
        os.chown(path, OTHER_ID, OTHER_ID)
    except OSError:
        pytest.skip("changing a file's owner needs root")
    return path


def assert_write_fails(path, message):
    with pytest.raises((tr.CheckpointError, PermissionError), match=message):
        WRITERS[path.name](path)
    assert path.read_bytes() == b"previous"
    assert list(path.parent.iterdir()) == [path]


def test_read_only_file_is_not_replaced(path):
    path.chmod(0o444)
    assert_write_fails(path, "read-only")


def test_owner_group_and_mode_are_preserved(foreign_path):
    foreign_path.chmod(0o640)
    os.utime(foreign_path, (0, 0))
    WRITERS[foreign_path.name](foreign_path)
    status = foreign_path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (OTHER_ID, OTHER_ID, 0o640)
    assert foreign_path.read_bytes() != b"previous" and status.st_mtime > 0


def test_write_fails_if_owner_cannot_be_preserved(foreign_path, monkeypatch):
    def deny_chown(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chown", deny_chown)
    assert_write_fails(foreign_path, "cannot preserve the file's owner")
