"""The benchmark's jobs agree with PyTorch's, and its tables and options are correct."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tinygrad_rnn.tasks.text import Corpus

ROOT = Path(__file__).parents[1]
BENCHMARKS = ROOT / "examples" / "benchmarks"


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def check_job(import_script):
    """Compare a small job on `device` with PyTorch on the CPU."""
    pytest.importorskip("torch")
    jobs, run, worker = map(import_script, ("jobs", "run", "worker"))
    ours, peer = map(import_script, ("tinygrad_rnn_jobs", "torch_jobs"))

    def check_job(kind, cell, vocabulary_size, device="cpu", head_size=0, **peer_options):
        job = jobs.Job(kind, cell, jobs.Size(6, 3, 4, 6), vocabulary_size, head_size=head_size)
        weights = ours.create_weights(job)
        [our_runner] = ours.load_builders(device)[kind](job, weights)
        [peer_runner] = peer.load_builders("cpu", **peer_options)[kind](job, weights)
        actual = worker.collect_results(ours, our_runner)
        ours.synchronize(device)
        run.check_agreement(actual, worker.collect_results(peer, peer_runner), 1e-4, str(job))

    return check_job


@pytest.mark.parametrize(
    ("kind", "cell", "vocabulary_size"),
    [
        ("layer", "LSTM", 0),
        ("training", "LSTM", 11),
        ("inference", "GRU", 0),
        ("sampling", "LSTM", 11),
        ("cell_loop", "GRU", 0),
    ],
)
def test_job_agrees_with_pytorch(check_job, device, kind, cell, vocabulary_size):
    check_job(kind, cell, vocabulary_size, device)


@pytest.mark.parametrize("cell", ["SimpleGRU", "FullGRU", "Peephole", "LayerNorm"])
def test_custom_cell_agrees_with_pytorch(check_job, cell):
    check_job("custom_cell", cell, 0)


@pytest.mark.filterwarnings("error::tinygrad_rnn.PlainLoopWarning")
@pytest.mark.parametrize(
    ("cell", "head_size"),
    [
        ("MinGRU", 0),
        ("SLSTM", 0),
        ("MLSTM", 3),
        ("Mamba", 2),
        ("GatedDeltaNet", 3),
        ("Attention", 6),
    ],
)
def test_modern_cell_agrees_with_pytorch(check_job, cell, head_size):
    check_job("modern_cell", cell, 0, head_size=head_size)


def test_sampling_loop_agrees_with_pytorch(check_job):
    check_job("sampling_loop", "GRU", 11)


def test_job_that_a_baseline_lacks_is_skipped(import_script, monkeypatch):
    jobs, run, worker = map(import_script, ("jobs", "run", "worker"))
    executor, job = worker.JobExecutor(), jobs.GROUPS["matrix"][0]
    executor.load_library("tinygrad_rnn_jobs", ROOT, "cpu", {})
    monkeypatch.delattr("tinygrad_rnn.nn.MLSTMCell")
    assert executor.prepare_job(job, {}, 0) is None
    baseline = run.OURS._replace(label="Baseline")
    timings = {job: {run.OURS: 0.001}, jobs.GROUPS["tiny"][0]: {run.OURS: 0.001, baseline: 0.003}}
    assert run.format_table(timings).splitlines()[2:] == [
        "| MLSTM, d = 8 | 64, 16, 32, 64 | 1 | n/a |",
        "| RNN | 20, 1, 8, 16 | 1 | 3 (3.00×) |",
        "| Geometric mean |  |  | 3.00× |",
    ]


@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
def test_layer_agrees_with_pytorch_loop(check_job, cell):
    check_job("layer", cell, 0, loop=True)


def test_table_reports_ratios_and_geometric_means(import_script):
    jobs, run = import_script("jobs"), import_script("run")
    rnn, gru, _ = jobs.GROUPS["tiny"]
    timings = {
        rnn: {run.OURS: 0.001, run.PYTORCH: 0.002, run.JAX: 0.004},
        gru: {run.OURS: 0.2, run.PYTORCH: 1.6, run.JAX: 0.1},
    }
    assert run.format_table(timings).splitlines()[2:] == [
        "| RNN | 20, 1, 8, 16 | 1 | 2 (2.00×) | 4 (4.00×) |",
        "| GRU | 20, 1, 8, 16 | 200 | 1600 (8.00×) | 100 (0.50×) |",
        "| Geometric mean |  |  | 4.00× | 1.41× |",
        "",
        "Against the faster of PyTorch and JAX: geometric mean 1.00×, minimum 0.50×.",
    ]


def run_with_baseline(checkout):
    options = ["--groups", "sampling", "--peers", "--rounds", "1", "--seconds", "0"]
    command = [sys.executable, BENCHMARKS / "run.py", *options, "--baseline", checkout]
    return subprocess.run(command, capture_output=True, text=True)


def test_baseline_is_imported_from_its_directory_and_checked(tmp_path):
    package = shutil.copytree(ROOT / "tinygrad_rnn", tmp_path / "tinygrad_rnn")
    with (package / "__init__.py").open("a") as file:
        file.write("nn.LSTMCell.step = lambda self, x, h, c: (h, c)\n")
    result = run_with_baseline(tmp_path)
    # The GRU job runs first and agrees. Only the modified copy can disagree on the LSTM job.
    assert (
        "Baseline disagrees with tinygrad_rnn on Job(kind='sampling', cell='LSTM'" in result.stderr
    )
    assert result.returncode == 1


def test_baseline_without_the_package_is_rejected(tmp_path):
    assert "has no tinygrad_rnn/__init__.py" in run_with_baseline(tmp_path).stderr


def test_shakespeare_trains_both_libraries_identically(import_script, monkeypatch):
    pytest.importorskip("torch")
    script = import_script("shakespeare")
    monkeypatch.setattr(script, "SIZE", script.SIZE._replace(hidden=8))
    corpus = Corpus("To be, or not to be, that is the question.\n" * 30)
    step_count, _, loss = script.train_to_target("tinygrad_rnn", corpus, 2.7, seed=0)
    expected_step_count, _, expected_loss = script.train_to_target("torch", corpus, 2.7, seed=0)
    assert step_count == expected_step_count
    assert loss == pytest.approx(expected_loss, rel=1e-4)
