"""The adding problem: of a long sequence of numbers, two are marked. What is their sum?

A model with no memory can only answer 1, for a mean squared error of 0.167.
"""

import numpy as np
from options import ExampleParser, configure_cell, create_figure, run_main, save_figure

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim
from tinygrad_rnn.tasks.training import evaluation_mode, fit

BATCH_SIZE, LEARNING_RATE, EVALUATION_INTERVAL = 32, 0.01, 100
BASELINE_MSE = 1 / 6


def generate_batch(length, count, rng):
    """Values and markers, (length, count, 2), one marker per half; and the sums, (count, 1)."""
    xs = np.zeros((length, count, 2), np.float32)
    xs[..., 0] = rng.random((length, count))
    for start, stop in (0, length // 2), (length // 2, length):
        xs[rng.integers(start, stop, count), np.arange(count), 1] = 1
    return xs, (xs[..., :1] * xs[..., 1:]).sum(0)


class Model(nn.Module):
    def __init__(self, cell_type, hidden):
        self.cell, self.output = cell_type(2, hidden), nn.Linear(hidden, 1)

    def loss(self, xs, sums):
        ys, _ = tr.scan(self.cell, xs)
        return nn.mse_loss(self.output(ys[-1]), sums)


def train_model(model, length, steps, seed, label="training"):
    """Train on new problems at every step, and track the error on a held-out batch."""
    rng = np.random.default_rng([seed, 0])
    held_out = generate_batch(length, 128, np.random.default_rng([seed, 1]))
    return fit(
        model,
        optim.Adam(model.parameters()),
        lambda _: model.loss(*generate_batch(length, BATCH_SIZE, rng)),
        steps,
        schedule=lambda step: LEARNING_RATE * min(1, 2 * (1 - step / steps)),
        evaluate=lambda _: {"held out": model.loss(*held_out).item()},
        every=EVALUATION_INTERVAL,
        label=label,
    )


def plot_errors(ax, histories):
    for label, history in histories.items():
        errors = [scores["held out"] for scores in history.scores.values()]
        ax.semilogy(list(history.scores), errors, "o-", markersize=3, label=label)
    ax.axhline(BASELINE_MSE, color="0.4", linestyle=":", label="no memory")
    ax.set(xlabel="training step", ylabel="held-out MSE")
    ax.legend(frameon=False)


def main(arguments=None):
    parser = ExampleParser("adding", __doc__, cell="lstm", hidden=32, steps=2000)
    parser.add_number("length", 600, 2, 2000, "numbers in a sequence")
    parser.add_argument("--no-chrono", action="store_true", help="use the default initialization")
    args = parser.parse_and_apply(arguments)
    model = Model(
        configure_cell(args.cell, chrono=None if args.no_chrono else args.length), args.hidden
    )
    history = train_model(model, args.length, args.steps, args.seed)

    test_rng = np.random.default_rng([args.seed, 2])
    with evaluation_mode(model):
        error = np.mean(
            [model.loss(*generate_batch(args.length, 100, test_rng)).item() for _ in range(10)]
        )
        xs, sums = generate_batch(args.length, 1, test_rng)
        outputs = model.output(tr.scan(model.cell, xs)[0]).numpy().ravel()
    print(f"MSE on 1,000 new problems: {error:.2e} (no memory: {BASELINE_MSE:.3f})")

    figure, (left, right) = create_figure(1, 2, (10, 3.6))
    plot_errors(left, {args.cell: history})
    left.set_title(f"Adding, T = {args.length}", loc="left")
    t, marked = np.arange(1, args.length + 1), xs[:, 0, 1] == 1
    right.plot(t, xs[:, 0, 0], ".", color="0.8", markersize=3)
    right.plot(t[marked], xs[marked, 0, 0], "o", color="C1", label="marked")
    right.plot(t, outputs, linewidth=2, label="output at each step")
    right.plot(args.length, sums.item(), "*", color="C3", markersize=12, label="their sum")
    right.set_title("A new problem", loc="left")
    right.set_xlabel("step")
    right.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    save_figure(figure, args.output)
    return error


if __name__ == "__main__":
    run_main(main)
