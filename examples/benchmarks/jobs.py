"""The benchmark's jobs, and the data that every library receives for them.

Each `*_jobs.py` module implements the jobs in one library, with three functions:
`load_builders(device)` maps `Job.kind` to a `Builder`, `synchronize(device)` waits for pending
work, and `to_numpy(value)` converts a result.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

LEARNING_RATE, MAX_GRADIENT_NORM = 1e-3, 1.0
SOURCE_LENGTH = 30  # the steps that the attention decoder attends to


class Size(NamedTuple):
    steps: int
    batch: int
    input: int
    hidden: int


class Job(NamedTuple):
    """One row of a table."""

    kind: str
    cell: str
    size: Size
    vocabulary_size: int = 0  # positive for a language model: embedding, cell, linear output
    device: str = "cpu"
    head_size: int = 0  # for Mamba, the state size; for attention, the hidden size

    @property
    def label(self) -> str:
        vocabulary = f", {self.vocabulary_size:,} tokens" if self.vocabulary_size else ""
        head_size = f", d = {self.head_size}" if self.head_size else ""
        return self.cell + vocabulary + head_size

    def create_data(self) -> list[np.ndarray]:
        """Inputs (T, batch, input), and the weights w (T, batch, hidden) of the loss Σ ys ⊙ w."""
        steps, batch, *widths = self.size
        rng = np.random.default_rng(0)
        return [rng.standard_normal((steps, batch, width), np.float32) for width in widths]

    def create_tokens(self) -> np.ndarray:
        """Token ids (T + 1, batch)."""
        shape = self.size.steps + 1, self.size.batch
        return np.random.default_rng(0).integers(self.vocabulary_size, size=shape)

    def create_gumbel_noise(self) -> np.ndarray:
        """Noise (T, vocabulary_size). argmax(logits + noise) is a sample of softmax(logits)."""
        shape = self.size.steps, self.vocabulary_size
        return np.random.default_rng(0).gumbel(size=shape).astype(np.float32)


# Initial state dicts by module name: see `tinygrad_rnn_jobs.create_weights`.
type Weights = dict[str, dict[str, np.ndarray]]
# Executes a job once, and returns its outputs and the gradients of its weight matrices.
type Runner = Callable[[], tuple[Sequence[object], Sequence[object]]]
# Returns equivalent implementations of a job. The fastest is timed. Empty if it has none.
type Builder = Callable[[Job, Weights], list[Runner]]

LAYERS = ("RNN", "GRU", "LSTM")
GATED_LAYERS = ("GRU", "LSTM")
CUSTOM_CELLS = ("SimpleGRU", "FullGRU", "Peephole", "LayerNorm")

TINY = Size(20, 1, 8, 16)
SMALL = Size(100, 32, 8, 32)
LONG = Size(1000, 8, 16, 64)
MEDIUM = Size(100, 32, 64, 128)
WIDE = Size(64, 64, 256, 512)
SINGLE_SEQUENCE = Size(100, 1, 32, 128)
UNALIGNED_SIZES = [
    Size(37, 5, 11, 23),
    Size(150, 13, 50, 75),
    Size(300, 3, 40, 100),
    Size(45, 50, 100, 200),
    Size(33, 19, 129, 301),
]
CUDA_SIZES = [Size(100, 32, 64, hidden) for hidden in (16, 32, 64, 128, 512)]
# Cell, hidden size and head size.
MATRIX_CASES = [
    *[("MLSTM", *sizes) for sizes in [(64, 8), (64, 32), (128, 128)]],
    *[("GatedDeltaNet", *sizes) for sizes in [(63, 21), (64, 64), (128, 128)]],
    *[("Mamba", *sizes) for sizes in [(64, 8), (100, 21), (128, 64)]],
    *[("Attention", size, size) for size in (21, 64, 128)],
]


def create_grid(kind: str, cells: Sequence[str], sizes: Iterable[Size]) -> list[Job]:
    return [Job(kind, cell, size) for size in sizes for cell in cells]


GROUPS = {
    "layers": create_grid("layer", LAYERS, [SMALL, LONG, MEDIUM, WIDE]),
    "unaligned": create_grid("layer", LAYERS, UNALIGNED_SIZES),
    "tiny": create_grid("layer", LAYERS, [TINY]),
    "custom": [
        *create_grid("custom_cell", CUSTOM_CELLS, [SMALL, MEDIUM]),
        *create_grid("modern_cell", ["MinGRU", "SLSTM"], [SMALL, MEDIUM]),
    ],
    "matrix": [
        Job("modern_cell", cell, Size(64, 16, 32, hidden), head_size=head_size)
        for cell, hidden, head_size in MATRIX_CASES
    ],
    "training": [
        Job("training", "LSTM", Size(64, 32, 32, 128), vocabulary_size=65),
        Job("training", "LSTM", Size(35, 20, 200, 200), vocabulary_size=10_000),
    ],
    "inference": create_grid("inference", GATED_LAYERS, [SINGLE_SEQUENCE, MEDIUM, WIDE]),
    "sampling": [Job("sampling", cell, Size(500, 1, 32, 128), 65) for cell in GATED_LAYERS],
    "loop": [
        *create_grid("cell_loop", GATED_LAYERS, [Size(70, 12, 30, 90)]),
        Job("cell_loop", "LSTM", Size(70, 40, 30, 300)),
        *[Job("sampling_loop", cell, SINGLE_SEQUENCE, 65) for cell in GATED_LAYERS],
    ],
}


def select_jobs(group: str, device: str) -> list[Job]:
    jobs = GROUPS[group]
    if (group, device) == ("layers", "cuda"):
        # The hidden size selects the CUDA kernel structure, so the GPU table varies only that.
        jobs = create_grid("layer", GATED_LAYERS, CUDA_SIZES)
    return [job._replace(device=device) for job in jobs]
