"""Checkpoints: exact resumption, integrity checks and atomic writes."""

import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_equal

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim
from tinygrad_rnn.io.checkpoint import read_metadata

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


def train_steps(layer, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        (layer(np.ones((2, 1, 2)))[0] ** 2).sum().backward()
        optimizer.step()
    return layer, optimizer


def create_model(kind=optim.Adam, hidden=3, **settings):
    layer = nn.GRU(2, hidden, compiled=False)
    return layer, kind(layer.parameters(), **settings)


@pytest.fixture
def path(tmp_path):
    """A checkpoint, alone in its directory."""
    layer, optimizer = train_steps(*create_model())
    tr.save(layer, tmp_path / "model.safetensors", optimizer=optimizer, metadata={"step": 1})
    return tmp_path / "model.safetensors"


def rewrite_checkpoint(path, drop=None, **changes):
    """Change header entries or drop a tensor, and recompute the checksum as the docs specify."""
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata() | changes | {"checksum": "0" * 64}
    arrays = safetensors.numpy.load(path.read_bytes())
    arrays.pop(drop, None)
    content = safetensors.numpy.save(arrays, header)
    path.write_bytes(content.replace(b"0" * 64, hashlib.sha256(content).hexdigest().encode(), 1))


def assert_load_fails(path, message, layer, optimizer):
    before = layer.state_dict(), optimizer.state_dict()
    with pytest.raises(tr.CheckpointError, match=message) as caught:
        tr.load(layer, path, optimizer=optimizer)
    assert path.name in str(caught.value)
    assert_equal((layer.state_dict(), optimizer.state_dict()), before)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(optim.SGD, {"momentum": 0.9}), (optim.RMSprop, {}), (optim.AdamW, {"betas": (0.5, 0.9)})],
)
@pytest.mark.parametrize("completed_steps", [0, 3])
def test_resumed_training_equals_uninterrupted_training(
    device, tmp_path, kind, settings, completed_steps
):
    layer, optimizer = train_steps(*create_model(kind, lr=0.1, **settings), completed_steps)
    metadata = {"vocabulary": "añ語\0\n\ud800", "loss": np.float32(0.5), "big": 2**100}
    tr.save(layer, str(tmp_path / "a"), optimizer=optimizer, metadata=metadata)
    resumed, resumed_optimizer = create_model(kind)
    assert tr.load(resumed, tmp_path / "a", optimizer=resumed_optimizer) == metadata
    assert read_metadata(tmp_path / "a") == metadata
    train_steps(layer, optimizer, 2)
    train_steps(resumed, resumed_optimizer, 2)
    assert_equal(resumed.state_dict(), layer.state_dict())


def test_any_layout_is_saved_and_the_model_keeps_its_dtype(device, tmp_path):
    saved, loaded = nn.Module(), nn.Module()
    saved.matrix, saved.number = nn.Parameter(np.arange(6.0).reshape(2, 3).T), nn.Parameter(7)
    loaded.matrix, loaded.number = nn.Parameter(np.zeros((3, 2))), nn.Parameter(0)
    tr.save(saved, tmp_path / "a")
    assert tr.load(loaded.to(dtype=np.float64), tmp_path / "a") == {}
    assert_equal(loaded.state_dict(), {"matrix": [[0, 3], [1, 4], [2, 5]], "number": 7})
    assert (loaded.matrix.dtype, loaded.matrix.device) == (np.float64, device)


def test_format_1_loads(device):
    """It holds weights of 1 after one Adam step of size 0.25, with every gradient 2."""
    layer = nn.RNN(1, 1)
    optimizer = optim.Adam(layer.parameters())
    fixture = Path(__file__).parent / "fixtures" / "format-1.safetensors"
    assert tr.load(layer, fixture, optimizer=optimizer) == {"vocabulary": "abé"}
    for parameter in layer.parameters():
        assert_allclose(parameter.numpy(), 0.75)
        parameter.grad = tr.zeros(parameter.shape)
    optimizer.step()
    update = 0.25 * (0.9 * 0.2 / (1 - 0.9**2)) / np.sqrt(0.999 * 0.004 / (1 - 0.999**2))
    assert_allclose(layer.cells[0].W_a.numpy(), 0.75 - update, 1e-6)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("Once upon a time"), "not a checkpoint"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path), "not a tinygrad_rnn"),
        (lambda path: rewrite_checkpoint(path, version="3"), "version 3.*upgrade"),
        (lambda path: rewrite_checkpoint(path, version="one"), "damaged"),
        (lambda path: rewrite_checkpoint(path, metadata="{"), "damaged"),
        (lambda path: rewrite_checkpoint(path, optimizer="{}"), "damaged"),
        (lambda path: rewrite_checkpoint(path, drop="model.cells.0.b_h"), "b_h is missing"),
        (lambda path: rewrite_checkpoint(path, drop="optimizer.9.v"), "lacks v .* for cells.0.b_h"),
        (lambda path: tr.save(create_model()[0], path), "no optimizer state"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.unlink() or path.mkdir(), "cannot read"),
    ],
)
def test_invalid_file_leaves_model_unchanged(path, corrupt, message):
    corrupt(path)
    assert_load_fails(path, message, *train_steps(*create_model(), 2))


def test_every_single_bit_flip_is_detected(tmp_path):
    path, module = tmp_path / "model", nn.Module()
    module.w = nn.Parameter([0.137])
    optimizer = optim.SGD([module.w], lr=0.1)
    tr.save(module, path, optimizer=optimizer, metadata={"step": 1})
    content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(content):
            for bit in range(8):
                file.seek(offset)
                file.write(bytes([byte ^ 1 << bit]))
                with pytest.raises(tr.CheckpointError):
                    tr.load(module, path)
                with pytest.raises(tr.CheckpointError):
                    read_metadata(path)
            file.seek(offset)
            file.write(bytes([byte]))
    assert tr.load(module, path, optimizer=optimizer) == {"step": 1}


@pytest.mark.parametrize(
    "metadata",
    [
        {0: "a", "0": "b", None: 1, 2.5: 2, True: 3, (1, "x"): 4},
        {"nested": [{"symbols": {0: "a"}, "betas": (0.9, (1, [2]))}]},
        {"losses": [float("nan"), float("inf"), -float("inf"), -0.0]},
        {"mean": np.array([[0.1, np.nan]], np.float32), "none": np.zeros((0, 3), np.int8)},
        {"$type": "tuple", "value": [1], "checksum": "0" * 64},
    ],
)
def test_metadata_round_trips_as_strict_json(tmp_path, metadata):
    tr.save(nn.Linear(1, 1), tmp_path / "model", metadata=metadata)
    assert repr(tr.load(nn.Linear(1, 1), tmp_path / "model")) == repr(metadata)
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        json.loads(file.metadata()["metadata"], parse_constant=pytest.fail)


class Reservoir(nn.Module):
    """Fixed random features, and a trained readout."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.matrices = [tr.Tensor(rng.normal(size=(3, 3)), dtype=np.float32)]
        self.order = tr.Tensor(rng.integers(3, size=3))
        self.readout = nn.Linear(3, 1)
        self.readout.mask = rng.random(3) > 0.5
        self.cache = tr.zeros(seed + 1)

    def forward(self, x):
        return self.readout((x @ self.matrices[0])[:, self.order] * self.readout.mask)


def test_constants_are_restored(device, tmp_path):
    saved, loaded, x = Reservoir(0), Reservoir(1), tr.randn(2, 3)
    tr.save(saved, tmp_path / "model")
    tr.load(loaded, tmp_path / "model")
    assert_equal(loaded(x).numpy(), saved(x).numpy())
    assert_equal(loaded.readout.mask, saved.readout.mask)
    assert loaded.cache.shape == (2,)


def test_mismatched_checkpoint_leaves_model_unchanged(path):
    assert_load_fails(path, r"W_xr has shape \(2, 3\).*\(2, 4\)", *create_model(hidden=4))
    assert_load_fails(path, "from Adam, not SGD", *create_model(optim.SGD))
    layer, _ = create_model()
    assert_load_fails(path, "another order", layer, optim.Adam(layer.parameters()[::-1]))


def assert_save_fails(path, message, **options):
    before = path.read_bytes()
    with pytest.raises(tr.CheckpointError, match=message):
        tr.save(create_model()[0], path, **options)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_full_disk_preserves_previous_file(path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    assert_save_fails(path, "No space left")


@needs_posix
def test_partial_write_preserves_previous_file(path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        assert_save_fails(path, "too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@needs_posix
def test_read_only_directory_preserves_previous_file(path):
    path.parent.chmod(0o500)
    try:
        if os.access(path.parent, os.W_OK):
            pytest.skip("this user may write to a read-only directory")
        assert_save_fails(path, "Permission denied")
    finally:
        path.parent.chmod(0o700)


@needs_posix
def test_sigkill_during_save_preserves_previous_file(path):
    before = path.read_bytes()
    script = (
        "import os, signal, sys, tinygrad_rnn as tr\n"
        "os.fsync = lambda descriptor: signal.raise_signal(signal.SIGKILL)\n"
        "tr.save(tr.nn.Linear(2, 2), sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_save_errors_name_their_cause(path):
    assert_save_fails(path, r"\['seen'\]\[0\] has unsupported type set", metadata={"seen": [{1}]})
    with pytest.raises(tr.CheckpointError, match="No such file or directory"):
        tr.save(create_model()[0], path.parent / "absent" / "a")
    with pytest.raises(tr.CheckpointError, match="not a regular file"):
        tr.save(create_model()[0], path.parent)
    with pytest.raises(TypeError, match="module"):
        tr.save(create_model()[0].state_dict(), path)


@needs_posix
def test_save_preserves_permissions_and_symlinks(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    tr.save(create_model()[0], link, metadata={"step": 2})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert read_metadata(path) == {"step": 2}
