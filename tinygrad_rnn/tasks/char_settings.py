"""The hyperparameters of a character model, and their limits."""

from dataclasses import dataclass, fields

from .checks import MAX_SEED, require_between, require_choice
from .text import SPLITS

LIMITS: dict[str, tuple[float, float]] = {
    "embedding": (1, 1024),
    "hidden": (1, 2048),
    "heads": (1, 2048),
    "layers": (1, 8),
    "dropout": (0, 0.9),
    "window": (1, 4096),
    "batch": (1, 4096),
    "steps": (1, 10_000_000),
    "lr": (1e-8, 1),
    "seed": (0, MAX_SEED),
}
MAX_WEIGHTS = 30_000_000
MAX_ACTIVATIONS = 20_000_000
MAX_STATE_ELEMENTS = 300_000_000  # over one window
SAVE_EVERY = 250


@dataclass(frozen=True)
class Settings:
    """Model sizes and hyperparameters. One step trains on `batch` × `window` characters."""

    cell: str = "lstm"
    embedding: int = 32
    hidden: int = 128
    layers: int = 1
    dropout: float = 0.0
    window: int = 64
    batch: int = 32
    steps: int = 2000
    lr: float = 0.01
    seed: int = 0
    split: str = "interleaved"
    heads: int | None = None  # None is the cell's default

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), type(field.default) | int):
                raise TypeError(f"{field.name} cannot be {value!r}")
        for name, (minimum, maximum) in LIMITS.items():
            if (value := getattr(self, name)) is not None:
                require_between(f"--{name}", value, minimum, maximum)
        require_choice("--split", self.split, SPLITS)

    def check_size_limits(self, vocabulary_size: int) -> None:
        """Raise `ValueError` if the sizes together exceed a limit, before any allocation."""
        input_output_size = self.embedding + self.hidden
        weight_count = (
            4 * self.hidden * (input_output_size + 2 * self.hidden * (self.layers - 1))
            + vocabulary_size * input_output_size
        )
        if weight_count > MAX_WEIGHTS:
            raise ValueError(
                f"an LSTM of these sizes has {weight_count:,} weights, and the limit for any "
                f"cell is {MAX_WEIGHTS:,}: lower --hidden or --layers"
            )
        width = self.embedding + self.layers * self.hidden + vocabulary_size
        if (activations := self.window * self.batch * width) > MAX_ACTIVATIONS:
            raise ValueError(
                f"window × batch × (embedding + layers × hidden + {vocabulary_size:,} symbols) "
                f"is {activations:,}, and the limit is {MAX_ACTIVATIONS:,}: "
                "lower --batch or --window"
            )

    def check_state_size(self, state_size: int) -> None:
        """Raise `ValueError` if `state_size`, the elements of one sample's states, is too large."""
        if (element_count := self.window * self.batch * state_size) > MAX_STATE_ELEMENTS:
            raise ValueError(
                f"window × batch × {state_size:,} state elements is {element_count:,}, and the "
                f"limit is {MAX_STATE_ELEMENTS:,}: lower --hidden, --batch or --window, "
                "or raise --heads if the cell has heads"
            )

    def get_learning_rate(self, step: int) -> float:
        """The learning rate. It is independent of `steps`, so a finished run can be extended."""
        return self.lr / (1 + step / 1000)
