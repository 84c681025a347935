"""Forecast a time series one step ahead, against the naive forecast (the previous value).

The file is a CSV with a header and a row for each step: a value and, optionally, its time.
Without a file, the series is synthetic: two cycles and noise.
"""

import math

import numpy as np
from options import ExampleParser, create_figure, run_main, save_figure

from tinygrad_rnn import nn, optim
from tinygrad_rnn.tasks.cell_names import find_cell
from tinygrad_rnn.tasks.training import evaluation_mode, fit

BATCH_SIZE, LEARNING_RATE, EVALUATION_INTERVAL = 32, 0.005, 25


def generate_data(rng):
    t = np.arange(600)
    return 50 + 10 * np.sin(t / 2) + 6 * np.sin(t / 9) + rng.normal(0, 1, t.size)


def load_series(args):
    """The series and its name."""
    if args.file is None:
        return generate_data(np.random.default_rng(0)), "made-up series"
    from series_input import read_series  # needs pandas

    return read_series(args)


class Forecaster(nn.Module):
    def __init__(self, cell_type, hidden, window, training_values):
        self.rnn, self.output = nn.Recurrent(cell_type, 1, hidden), nn.Linear(hidden, 1)
        # Statistics of the whole series would leak the test period.
        self.mean, self.scale = float(training_values.mean()), float(training_values.std())
        self.window = window

    def forward(self, series, indices):
        """The predicted change at each of `indices`, in units of `scale`, from its window."""
        windows = series[indices + np.arange(-self.window, 0)[:, None]]
        ys, _ = self.rnn((windows[..., None] - self.mean) / self.scale)
        return self.output(ys[-1])[:, 0]

    def forecast(self, series, indices):
        with evaluation_mode(self):
            parts = np.array_split(indices, math.ceil(len(indices) / 256))
            changes = np.concatenate([self(series, part).numpy() for part in parts])
        return series[indices - 1] + self.scale * changes.astype(float)


def compute_rmse(forecast, actual):
    return float(np.sqrt(np.mean((forecast - actual) ** 2)))


def train_model(history, args):
    """A model from the values before the test period. Their last fifth is for early stopping."""
    training = history[: len(history) * 4 // 5]
    if len(training) < args.window + 10 or not np.ptp(training):
        raise ValueError(
            f"the {len(training)} values for training must vary, and be at least --window + 10"
        )
    model = Forecaster(find_cell(args.cell), args.hidden, args.window, training)
    rng, best = np.random.default_rng(args.seed), {}
    validation_indices = np.arange(len(training), len(history))

    def compute_loss(_):
        indices = rng.integers(args.window, len(training), BATCH_SIZE)
        changes = (training[indices] - training[indices - 1]) / model.scale
        return nn.mse_loss(model(training, indices), changes)

    def validate(_):
        error = compute_rmse(
            model.forecast(history, validation_indices), history[validation_indices]
        )
        if not best or error < best["error"]:
            best.update(error=error, weights=model.state_dict())
        return {"validation": error}

    optimizer = optim.Adam(model.parameters(), lr=LEARNING_RATE)
    fit(model, optimizer, compute_loss, args.steps, evaluate=validate, every=EVALUATION_INTERVAL)
    model.load_state_dict(best["weights"])
    return model


def parse_options(arguments):
    parser = ExampleParser("forecast", __doc__, cell="gru", hidden=16, steps=600)
    parser.add_csv_file("the series, as CSV")
    parser.add_argument("--column", help="the column of values (default: the numeric one)")
    parser.add_argument("--time", help="the column of times (default: detected)")
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="SEPARATOR", help=". or , (default: detected)"
    )
    parser.add_argument("--in-order", action="store_true", help="ignore the column of times")
    parser.add_number("window", 24, 1, 1000, "past values per forecast")
    return parser.parse_and_apply(arguments)


def main(arguments=None):
    args = parse_options(arguments)
    series, name = load_series(args)
    test = np.arange(len(series) * 4 // 5, len(series))
    model = train_model(series[: test[0]], args)

    forecast, naive = model.forecast(series, test), series[test - 1]
    errors = {
        args.cell: compute_rmse(forecast, series[test]),
        "naive": compute_rmse(naive, series[test]),
    }
    print(f"{name}: {len(series):,} values from {series.min():g} to {series.max():g}")
    print(f"RMSE on the last {len(test):,}:", ", ".join(f"{k} {v:.4g}" for k, v in errors.items()))

    figure, (overview_axes, detail_axes) = create_figure(2, 1, (9, 5), height_ratios=(1, 2))
    overview_axes.plot(series, color="black", linewidth=0.8)
    overview_axes.axvspan(test[0], test[-1], color="C0", alpha=0.15, linewidth=0)
    overview_axes.set_title(f"{name}, with the test period shaded", loc="left", parse_math=False)
    plotted = slice(-80, None)
    detail_axes.plot(
        test[plotted], series[test][plotted], "o", color="black", markersize=4, label="actual"
    )
    detail_axes.plot(
        test[plotted], naive[plotted], color="0.65", label=f"naive, RMSE {errors['naive']:.3g}"
    )
    detail_axes.plot(
        test[plotted], forecast[plotted], label=f"{args.cell}, RMSE {errors[args.cell]:.3g}"
    )
    detail_axes.set_title("One step ahead, at the end of the test period", loc="left")
    detail_axes.set_xlabel("step")
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    save_figure(figure, args.output)
    return forecast, errors


if __name__ == "__main__":
    run_main(main)
