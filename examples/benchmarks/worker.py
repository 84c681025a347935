"""Runs one library's jobs in a separate process, so that no two libraries share threads."""

import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
from jobs import Job, Runner, Weights


def collect_results(library: ModuleType, run: Runner) -> list[np.ndarray]:
    """The outputs and the gradient norm of two calls. The second tests an optimizer's update."""
    results = []
    for _ in range(2):
        outputs, gradients = run()
        results += map(library.to_numpy, outputs)
        # The libraries lay out their weights differently, and the joint norm is layout-independent.
        norms = [np.linalg.norm(library.to_numpy(g).astype(np.float64)) for g in gradients]
        results.append(np.linalg.norm(norms))
    return results


class JobExecutor:
    """The state of a worker process: its library, and the job that was prepared last."""

    def load_library(self, module_name: str, checkout: Path, device: str, options: dict) -> None:
        # These entries precede PYTHONPATH and any installed copy of tinygrad_rnn.
        sys.path[:0] = [str(checkout), str(checkout / "examples")]
        self.library, self.device = importlib.import_module(module_name), device
        self.builders = self.library.load_builders(device, **options)

    def create_weights(self, job: Job) -> Weights:
        return self.library.create_weights(job)

    def prepare_job(self, job: Job, weights: Weights, seconds: float) -> list[np.ndarray] | None:
        """Select the job's fastest runner and return its results, or None if it has no runner."""
        runners = self.builders[job.kind](job, weights) if job.kind in self.builders else []
        if not runners:
            return None
        results = {run: collect_results(self.library, run) for run in runners}
        if len(runners) > 1:
            runners.sort(key=lambda run: self.time_runner(run, seconds))
        self.run = runners[0]
        return results[self.run]

    def time_job(self, seconds: float) -> float:
        return self.time_runner(self.run, seconds)

    def time_runner(self, run: Runner, seconds: float) -> float:
        """The median duration of at least two calls that together take at least `seconds`."""
        durations, deadline = [], time.perf_counter() + seconds
        while len(durations) < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            run()
            self.library.synchronize(self.device)
            durations.append(time.perf_counter() - start)
        return statistics.median(durations)


_executor = JobExecutor()


def _dispatch_call(method: Callable, *arguments: object):
    return method(_executor, *arguments)


class Worker(ProcessPoolExecutor):
    """One new process with its own `JobExecutor`."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    def call(self, method: Callable, *arguments: object):
        """Call a method of `JobExecutor` in the process, and return its result."""
        return self.submit(_dispatch_call, method, *arguments).result()
