"""Predict the next chord of Bach's chorales, as in Boulanger-Lewandowski et al. (2012).

The file is JSON: {"train": [...], "valid": [...], "test": [...]}. Each piece is a list of steps,
and each step a list of MIDI notes. Without a file, the pieces are synthetic chord progressions.
"""

import json
import math

import numpy as np
from options import ExampleParser, configure_cell, create_figure, run_main, save_figure

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim
from tinygrad_rnn.tasks.training import evaluation_mode, fit

SPLITS = ("train", "valid", "test")
KEY_COUNT, LOWEST_NOTE = 88, 21  # the piano, from MIDI note 21
BATCH_SIZE, EVALUATION_INTERVAL, MAX_STEPS = 8, 100, 2000


def generate_data(rng):
    """Triads over a bass, in a random key. Each leads to one of two others."""
    scale = [0, 2, 4, 5, 7, 9, 11]
    transitions = {0: (3, 5), 1: (4, 4), 3: (1, 4), 4: (0, 5), 5: (1, 3)}
    key, degree, piece = int(rng.integers(57, 63)), 0, []
    for _ in range(rng.integers(12, 24)):
        triad = [key + scale[(degree + third) % 7] for third in (0, 2, 4)]
        piece += [[triad[0] - 12, *triad]] * 2
        degree = rng.choice(transitions[degree])
    return piece


def make_piano_roll(piece, location):
    """A piece as zeros and ones, (steps, KEY_COUNT)."""
    if not isinstance(piece, list) or not 2 <= len(piece) <= MAX_STEPS:
        raise ValueError(f"{location} must be a list of 2 to {MAX_STEPS:,} steps")
    roll = np.zeros((len(piece), KEY_COUNT), np.float32)
    for t, notes in enumerate(piece):
        if not isinstance(notes, list) or any(
            n not in range(LOWEST_NOTE, LOWEST_NOTE + KEY_COUNT) for n in notes
        ):
            raise ValueError(
                f"{location}[{t}] must list MIDI notes from 21 to 108, not {notes!r:.60}"
            )
        roll[t, np.array(notes, int) - LOWEST_NOTE] = 1
    return roll


def load_splits(path):
    """The piano rolls of each split."""
    if path is None:
        rng = np.random.default_rng(0)
        data = {split: [generate_data(rng) for _ in range(200)] for split in SPLITS}
    else:
        try:
            data = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
    for split in SPLITS:
        if not (isinstance(data, dict) and isinstance(data.get(split), list) and data[split]):
            raise ValueError(f'{path} needs a list of pieces under "{split}"')
    return [[make_piano_roll(p, f"{s}[{i}]") for i, p in enumerate(data[s])] for s in SPLITS]


def make_batches(rolls, rng):
    """One epoch of batches, bucketed by length to reduce padding."""
    order = np.argsort([len(roll) * rng.uniform(1, 1.3) for roll in rolls])
    starts = rng.permutation(range(0, len(rolls), BATCH_SIZE))
    return [[rolls[i] for i in order[start : start + BATCH_SIZE]] for start in starts]


class Model(nn.Module):
    def __init__(self, cell_type, hidden, dropout, training_rolls):
        self.rnn = nn.Recurrent(cell_type, KEY_COUNT, hidden)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden, KEY_COUNT)
        # Initialize to each key's log-odds; otherwise the cell saturates to fit the sparsity.
        frequencies = np.concatenate(training_rolls).mean(0).clip(1e-5, 1 - 1e-5)
        self.output.bias.assign(np.log(frequencies / (1 - frequencies)))

    def forward(self, notes):
        ys, _ = self.rnn(notes)
        return self.output(self.dropout(ys))

    def compute_total_nll(self, rolls):
        """Cross-entropy summed over keys, and over every step but the first of each piece."""
        lengths = np.array([len(roll) for roll in rolls])
        notes = np.stack([np.pad(r, ((0, lengths.max() - len(r)), (0, 0))) for r in rolls], axis=1)
        mask = np.arange(1, lengths.max())[:, None] < lengths
        losses = nn.binary_cross_entropy_with_logits(self(notes[:-1]), notes[1:], "none")
        return (losses.sum(-1) * mask).sum()

    def compute_nll(self, rolls):
        """The published metric: negative log-likelihood in nats per predicted step."""
        total = sum(
            self.compute_total_nll(b).item() for b in make_batches(rolls, np.random.default_rng(0))
        )
        return total / sum(len(roll) - 1 for roll in rolls)


class NoisyAdamW(optim.AdamW):
    """Weight noise: the gradient is computed at perturbed weights."""

    def add_noise(self, parameters, noise):
        self.clean_weights = {parameter: parameter.numpy() for parameter in parameters}
        for parameter in parameters:
            parameter.assign(parameter.detach() + noise * tr.randn(*parameter.shape))

    def step(self):
        for parameter, value in self.clean_weights.items():
            parameter.assign(value)
        super().step()


def main(arguments=None):
    parser = ExampleParser("chorales", __doc__, cell="lstm", hidden=200, steps=1200)
    parser.add_file("the pieces, as JSON")
    parser.add_number("lr", 0.005, 1e-8, 1, "the initial learning rate")
    parser.add_number("dropout", 0.3, 0, 0.9, "on the cell's output")
    args = parser.parse_and_apply(arguments)
    train, valid, test = load_splits(args.file)
    model = Model(configure_cell(args.cell, memory_bias=0), args.hidden, args.dropout, train)
    noise = 0.03 if args.cell.lower() == "rnn" else 0.1  # with no gates, 0.1 destabilizes the state
    optimizer = NoisyAdamW(model.parameters(), weight_decay=0.05)
    rng, queue, best = np.random.default_rng(args.seed), [], {}
    # One divisor for all batches, so that a step of a long piece counts as much as any other.
    steps_in_batch = BATCH_SIZE * np.mean([len(roll) - 1 for roll in train])

    def compute_loss(_):
        if not queue:
            queue.extend(make_batches(train, rng))
        optimizer.add_noise(model.rnn.parameters(), noise)
        return model.compute_total_nll(queue.pop()) / float(steps_in_batch)

    def validate(step):
        nll = model.compute_nll(valid)
        if not best or nll < best["valid"]:
            best.update(valid=nll, step=step, weights=model.state_dict())
        return {"valid": nll}

    history = fit(
        model,
        optimizer,
        compute_loss,
        args.steps,
        schedule=lambda step: args.lr * (1 + math.cos(math.pi * step / args.steps)) / 2,
        evaluate=validate,
        every=EVALUATION_INTERVAL,
    )
    model.load_state_dict(best["weights"])
    with evaluation_mode(model):
        nll, probabilities = model.compute_nll(test), tr.sigmoid(model(test[0][:-1])).numpy()
    weights = sum(parameter.size for parameter in model.parameters())
    print(f"{args.cell}, {weights:,} weights, as they were at step {best['step']:,}")
    print(f"NLL: validation {best['valid']:.3f}, test {nll:.3f}")
    save_figure(plot_results(history, test[0][1:], probabilities), args.output)
    return {"step": best["step"], "valid": best["valid"], "test": nll}


def plot_results(history, targets, probabilities):
    figure, (left, right) = create_figure(1, 2, (11, 3.8), width_ratios=(1, 2))
    left.plot(list(history.scores), [scores["valid"] for scores in history.scores.values()], "o-")
    left.set(xlabel="training step", ylabel="nats per step")
    left.set_title("Validation NLL", loc="left")
    edges = 0.5, len(targets) + 0.5, LOWEST_NOTE - 0.5, LOWEST_NOTE + KEY_COUNT - 0.5
    image = right.imshow(
        probabilities.T, "Blues", vmin=0, vmax=1, origin="lower", extent=edges, aspect="auto"
    )
    steps, keys = targets.nonzero()
    right.plot(steps + 1, keys + LOWEST_NOTE, ".", color="C1", markersize=4)
    if keys.size:
        right.set_ylim(LOWEST_NOTE + keys.min() - 3, LOWEST_NOTE + keys.max() + 3)
    right.set(xlabel="step", ylabel="MIDI note")
    right.set_title("A test piece (dots), and the predicted probabilities", loc="left")
    figure.colorbar(image, label="probability")
    return figure


if __name__ == "__main__":
    run_main(main)
