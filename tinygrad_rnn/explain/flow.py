"""A gradient decomposed by path, and the norm and projection that compare gradients."""

from __future__ import annotations

import numpy as np

from .formatting import get_step_number

type NDArray = np.ndarray

TABLE_ROWS = 12
MAX_SHOWN_SHARE = 9.99  # above this the parts nearly cancel, so the table shows only a bound


def norm(array: NDArray, kept_axes: int = 0) -> NDArray:
    """The Euclidean norm over all but the first `kept_axes` axes, in float64.

    Scaling first keeps the squares of a vanished or exploded gradient within range.
    """
    rows, scale = _normalize_rows(array, kept_axes)
    return np.asarray(np.sqrt((rows * rows).sum(-1)) * scale[..., 0])


def compute_share(part: NDArray, total: NDArray, kept_axes: int = 0) -> NDArray:
    """⟨part, total⟩ / ‖total‖² over all but the first `kept_axes` axes; NaN for a zero total.

    Norms of parts do not add up, but these signed shares sum to 1.
    """
    rows, scale = _normalize_rows(total, kept_axes)
    with np.errstate(all="ignore"):
        dot_product = (np.reshape(part, rows.shape) / scale * rows).sum(-1)
        return np.asarray(dot_product / (rows * rows).sum(-1))


def _normalize_rows(array: NDArray, kept_axes: int) -> tuple[NDArray, NDArray]:
    """`array` as float64 rows with a maximum magnitude of 1, and each row's divisor."""
    array = np.asarray(array, np.float64)
    rows = array.reshape(*array.shape[:kept_axes], int(np.prod(array.shape[kept_axes:])))
    largest = np.abs(rows).max(-1, keepdims=True, initial=0)
    scale = np.where(np.isfinite(largest) & (largest > 0), largest, 1)
    return rows / scale, scale


class Flow(dict[str, NDArray]):
    """The parts of one value's gradient, by path. Each is (T, batch, size); they sum to `total`.

    Printing it gives a table of signed shares.
    """

    def __init__(self, name: str, total: NDArray, parts: dict[str, NDArray]) -> None:
        super().__init__(parts)
        self.name, self.total = name, total

    def shares(self, sample: int | None = None) -> dict[str, NDArray]:
        """Each part's signed share of the total at every step, (T,), for one sample or for all.

        They sum to 1, and are NaN at a step whose total is zero.
        """
        rows = slice(None) if sample is None else sample
        return {
            path: compute_share(part[:, rows], self.total[:, rows], 1)
            for path, part in self.items()
        }

    def table(self, rows: int | None = TABLE_ROWS, sample: int | None = None) -> str:
        """The shares as text, for at most `rows` evenly spaced steps, or for all with None."""
        norms = norm(self.total if sample is None else self.total[:, sample], 1)
        shares, step_count = self.shares(sample), len(norms)
        row_count = step_count if rows is None else min(rows, step_count)
        lines = [["t", f"‖d{self.name}‖", *shares]]
        for t in np.linspace(0, step_count - 1, row_count).round().astype(int):
            cells = [_format_percent(float(s[t])) for s in shares.values()]
            lines.append([str(get_step_number(t)), f"{norms[t]:.2e}", *cells])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ["  ".join(map(str.rjust, line, widths)) for line in lines]
        if any((abs(s) > MAX_SHOWN_SHARE).any() for s in shares.values()):
            body.append("Where shares are this large, the paths nearly cancel.")
        note = f" ({row_count} of {step_count} steps)" if row_count < step_count else ""
        return "\n".join([f"Share of dL/d{self.name}[t] that comes through each path{note}", *body])

    def __repr__(self) -> str:
        return self.table()


def _format_percent(fraction: float) -> str:
    if abs(fraction) > MAX_SHOWN_SHARE:
        return f">{MAX_SHOWN_SHARE:.0%}" if fraction > 0 else f"<{-MAX_SHOWN_SHARE:.0%}"
    return "–" if np.isnan(fraction) else f"{fraction:z.1%}"
