"""Time whole jobs in tinygrad_rnn, PyTorch and JAX, and print Markdown tables.

docs/benchmarks.md describes the method.
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jobs import GROUPS, Job, select_jobs
from worker import JobExecutor, Worker

# An idle thread pool spins before it sleeps, and would take cores from the next library.
SPIN_DOWN_SECONDS = 0.1


class Library(NamedTuple):
    """One column of the tables."""

    label: str
    package: str  # its jobs are in <package>_jobs.py
    options: tuple[tuple[str, bool], ...] = ()  # keyword arguments of `load_builders`
    tolerance: float = 1e-4  # relative to a result's largest element
    checkout: Path = Path(__file__).resolve().parents[2]


OURS = Library("tinygrad_rnn", "tinygrad_rnn")
PYTORCH, JAX = Library("PyTorch", "torch"), Library("JAX", "jax")
PEERS = {
    "cpu": {"torch": PYTORCH, "jax": JAX},
    "cuda": {
        "torch": PYTORCH,
        "torch-tf32": Library("PyTorch, TF32", "torch", (("tf32", True),), tolerance=1e-2),
        "torch-loop": Library("PyTorch loop", "torch", (("loop", True),)),
    },
}

type Timings = dict[Library, float]


def check_agreement(
    actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float, message: str
) -> None:
    for actual_array, expected_array in zip(actual, expected, strict=True):
        atol = tolerance * np.abs(expected_array).max()
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=0, atol=atol, equal_nan=False, err_msg=message
        )


def time_job(job: Job, workers: dict[Library, Worker], rounds: int, seconds: float) -> Timings:
    """The median seconds per call in each library that implements `job`."""
    weights = workers[OURS].call(JobExecutor.create_weights, job)
    results = {
        library: worker.call(JobExecutor.prepare_job, job, weights, seconds)
        for library, worker in workers.items()
    }
    samples = {library: [] for library in workers if results[library] is not None}
    for library in samples:
        message = f"{library.label} disagrees with {OURS.label} on {job}"
        check_agreement(results[library], results[OURS], library.tolerance, message)
    for _ in range(rounds):
        for library, durations in samples.items():
            time.sleep(SPIN_DOWN_SECONDS)
            durations.append(workers[library].call(JobExecutor.time_job, seconds))
    return {library: statistics.median(durations) for library, durations in samples.items()}


def format_milliseconds(seconds: float) -> str:
    return np.format_float_positional(1e3 * seconds, precision=3, fractional=False, trim="-")


def format_table(timings: dict[Job, Timings]) -> str:
    """Milliseconds per call, each peer's time divided by ours, and the ratios' geometric means."""
    rows = list(timings.values())
    peers = [library for library in max(rows, key=len) if library != OURS]
    header = ["Cell", "T, batch, input, hidden", OURS.label, *(peer.label for peer in peers)]
    table = [header, ["---"] * len(header)]
    for job, row in timings.items():
        cells = [
            f"{format_milliseconds(row[p])} ({row[p] / row[OURS]:.2f}×)" if p in row else "n/a"
            for p in peers
        ]
        size = ", ".join(map(str, job.size))
        table.append([job.label, size, format_milliseconds(row[OURS]), *cells])
    if peers:
        means = [
            statistics.geometric_mean(row[p] / row[OURS] for row in rows if p in row) for p in peers
        ]
        table.append(["Geometric mean", "", "", *(f"{mean:.2f}×" for mean in means)])
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in table)
    if PYTORCH in peers and JAX in peers:
        ratios = [min(row[PYTORCH], row[JAX]) / row[OURS] for row in rows]
        text += (
            "\n\nAgainst the faster of PyTorch and JAX: geometric mean "
            f"{statistics.geometric_mean(ratios):.2f}×, minimum {min(ratios):.2f}×."
        )
    return text


def parse_arguments() -> tuple[argparse.Namespace, list[Library]]:
    """The command-line arguments, and the libraries that they select."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_argument = parser.add_argument
    add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="default: all")
    add_argument("--device", choices=PEERS, default="cpu", help="default: cpu")
    peer_names = "; ".join(f"{device}: {', '.join(peers)}" for device, peers in PEERS.items())
    add_argument("--peers", nargs="*", metavar="PEER", help=f"{peer_names} (default: all)")
    add_argument("--baseline", type=Path, metavar="DIRECTORY", help="another checkout to time")
    add_argument("--rounds", type=int, default=3, help="measurements per library (default: 3)")
    add_argument("--seconds", type=float, default=0.1, help="per measurement (default: 0.1)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    libraries, peers = [OURS], PEERS[arguments.device]
    for name in peers if arguments.peers is None else dict.fromkeys(arguments.peers):
        if name not in peers:
            parser.error(f"--peers {name} is invalid for --device {arguments.device}: {peer_names}")
        if not importlib.util.find_spec(peers[name].package):
            parser.error(f"{peers[name].package} is not installed: install it, or set --peers")
        libraries.append(peers[name])
    if arguments.baseline:
        # Without this check, the baseline's worker would import the installed package instead.
        if not (arguments.baseline / "tinygrad_rnn" / "__init__.py").is_file():
            parser.error(f"--baseline {arguments.baseline} has no tinygrad_rnn/__init__.py")
        libraries.append(OURS._replace(label="Baseline", checkout=arguments.baseline.resolve()))
    return arguments, libraries


def main() -> None:
    arguments, libraries = parse_arguments()
    # JAX uses every available core and has no thread setting. `taskset` restricts all libraries.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    os.environ["OMP_NUM_THREADS"] = str(cores)
    with contextlib.ExitStack() as stack:
        workers = {library: stack.enter_context(Worker()) for library in libraries}
        for library, worker in workers.items():
            settings = library.checkout, arguments.device, dict(library.options)
            try:
                worker.call(JobExecutor.load_library, f"{library.package}_jobs", *settings)
            except RuntimeError as error:  # the device is unavailable
                sys.exit(f"error: cannot load {library.label}: {error}")
        print(f"float32 on {arguments.device}, {cores} threads.")
        print("Milliseconds per call. In parentheses, the peer's time divided by ours.")
        for group in arguments.groups:
            print(f"\n### {group}\n", flush=True)
            timings = {
                job: time_job(job, workers, arguments.rounds, arguments.seconds)
                for job in select_jobs(group, arguments.device)
            }
            print(format_table(timings), flush=True)


if __name__ == "__main__":
    main()
