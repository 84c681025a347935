"""Time tinygrad_rnn and PyTorch to a validation loss of 1.88 on Tiny Shakespeare, on the CPU.

    python examples/benchmarks/shakespeare.py tinyshakespeare.txt

Embedding 32, LSTM-128, 32 random windows of 64 characters, Adam at 0.01, clipping to norm 1. Both
libraries receive the same initial weights and batches, and alternate, each time in a new process.
Only training steps are timed; our compilation is part of the first.
"""

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from jobs import Job, Size
from tinygrad_rnn_jobs import create_weights
from worker import Worker

from tinygrad_rnn.tasks.text import Corpus

SIZE = Size(steps=64, batch=32, input=32, hidden=128)
LEARNING_RATE, EVALUATION_INTERVAL, MAX_STEPS = 0.01, 10, 1000


def slice_windows(ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Token ids (T + 1, len(starts))."""
    return ids[starts + np.arange(SIZE.steps + 1)[:, None]].astype(np.int64)


def train_to_target(
    package: str, corpus: Corpus, target: float, seed: int
) -> tuple[int, float, float]:
    """Step count, seconds and validation loss at the first evaluation with loss <= `target`."""
    job = Job("training", "LSTM", SIZE, len(corpus.vocabulary))
    library = importlib.import_module(f"{package}_jobs")
    trainer = library.Trainer(job, create_weights(job, seed), LEARNING_RATE)
    rng, seconds = np.random.default_rng(seed), 0.0
    starts = np.arange(0, len(corpus.validation) - SIZE.steps, SIZE.steps)
    validation_batches = [
        slice_windows(corpus.validation, starts[i : i + SIZE.batch])
        for i in range(0, len(starts), SIZE.batch)
    ]
    for step in range(1, MAX_STEPS + 1):
        training_starts = rng.integers(len(corpus.training) - SIZE.steps, size=SIZE.batch)
        tokens = slice_windows(corpus.training, training_starts)
        start_time = time.perf_counter()
        trainer.train_batch(tokens)
        seconds += time.perf_counter() - start_time
        if step % EVALUATION_INTERVAL == 0:
            total = sum(trainer.evaluate_batch(ids) * ids.shape[1] for ids in validation_batches)
            if (loss := total / len(starts)) <= target:
                return step, seconds, loss
    raise ValueError(f"validation loss is {loss:.3f} after {MAX_STEPS:,} steps: increase --target")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--target", type=float, default=1.88)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one per round")
    arguments = parser.parse_args()
    corpus = Corpus(arguments.file.read_text("utf-8-sig"), split="tail")
    if len(corpus.validation) <= SIZE.steps:
        raise ValueError(f"{arguments.file} needs more than {10 * SIZE.steps} characters")

    print("| Seed | Library | Steps | Validation loss | Seconds |\n|---|---|---|---|---|")
    ratios = []
    for seed in arguments.seeds:
        durations = {}
        for package in ("tinygrad_rnn", "torch"):
            with Worker() as worker:
                future = worker.submit(train_to_target, package, corpus, arguments.target, seed)
                step_count, seconds, loss = future.result()
            print(f"| {seed} | {package} | {step_count} | {loss:.4f} | {seconds:.2f} |", flush=True)
            durations[package] = seconds
        ratios.append(durations["torch"] / durations["tinygrad_rnn"])
    listed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"\nPyTorch's time divided by ours: {statistics.median(ratios):.2f} (median of {listed})")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
