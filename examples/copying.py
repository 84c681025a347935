"""The copy task: read some digits, wait, and at a cue write them out again."""

import numpy as np
from options import ExampleParser, configure_cell, create_figure, run_main, save_figure

from tinygrad_rnn import nn, optim, softmax
from tinygrad_rnn.tasks.training import evaluation_mode, fit

SYMBOLS = "12345678·!"
DIGIT_COUNT, BLANK, CUE = 8, 8, 9
BATCH_SIZE, LEARNING_RATE = 64, 0.02


def generate_batch(digits, delay, count, rng):
    """Inputs, (2 · digits + delay, count): digits, blanks, the cue, blanks. And those digits."""
    ids = np.full((2 * digits + delay, count), BLANK)
    ids[:digits] = rng.integers(DIGIT_COUNT, size=(digits, count))
    ids[-digits - 1] = CUE
    return ids, ids[:digits]


class Model(nn.Module):
    def __init__(self, cell_type, hidden):
        self.embedding = nn.Embedding(len(SYMBOLS), 16)
        self.rnn = nn.Recurrent(cell_type, 16, hidden)
        self.output = nn.Linear(hidden, DIGIT_COUNT)

    def forward(self, ids, digits):
        """Logits for the steps after the cue, (digits, batch, DIGIT_COUNT)."""
        ys, _ = self.rnn(self.embedding(ids))
        return self.output(ys[-digits:])


def main(arguments=None):
    parser = ExampleParser("copying", __doc__, cell="gru", hidden=64, steps=1500)
    parser.add_number("digits", 5, 1, 20, "digits to remember")
    parser.add_number("delay", 50, 1, 1000, "steps from the last digit to the cue")
    args = parser.parse_and_apply(arguments)
    model = Model(configure_cell(args.cell, chrono=args.digits + args.delay), args.hidden)
    rng = np.random.default_rng([args.seed, 0])

    def compute_loss(_):
        ids, targets = generate_batch(args.digits, args.delay, BATCH_SIZE, rng)
        return nn.cross_entropy(model(ids, args.digits), targets)

    history = fit(
        model,
        optim.Adam(model.parameters()),
        compute_loss,
        args.steps,
        schedule=lambda step: LEARNING_RATE * (1 - step / args.steps),
    )
    ids, targets = generate_batch(
        args.digits, args.delay, 500, np.random.default_rng([args.seed, 1])
    )
    with evaluation_mode(model):
        probabilities = softmax(model(ids, args.digits), axis=-1).numpy()
    accuracy = np.mean(probabilities.argmax(-1) == targets)
    print(f"Digits recalled in 500 new problems: {accuracy:.1%} (guessing: {1 / DIGIT_COUNT:.1%})")

    figure, (left, right) = create_figure(1, 2, (9, 3.6), width_ratios=(3, 2))
    left.semilogy(history.losses, linewidth=1, label=args.cell)
    left.axhline(np.log(DIGIT_COUNT), color="0.4", linestyle=":", label="no memory")
    left.set(xlabel="training step", ylabel="cross-entropy of a digit")
    left.set_title(f"Copying {args.digits} digits after {args.delay} steps", loc="left")
    left.legend(frameon=False)
    image = right.imshow(probabilities[:, 0].T, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    right.set_xticks(range(args.digits), [SYMBOLS[digit] for digit in targets[:, 0]])
    right.set_yticks(range(DIGIT_COUNT), SYMBOLS[:DIGIT_COUNT])
    right.set(xlabel="digits read", ylabel="digit written")
    right.set_title("A new problem", loc="left")
    figure.colorbar(image, label="probability")
    save_figure(figure, args.output)
    return accuracy


if __name__ == "__main__":
    run_main(main)
