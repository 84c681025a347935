"""Classify texts of different lengths, a character at a time, in padded batches.

The file is a CSV with a header, a column of texts and a column of labels. Without a file, the
texts are synthetic strings of brackets: balanced, left open, or closed too early.
"""

from collections import Counter

import numpy as np
from options import ExampleParser, create_figure, run_main, save_figure

from tinygrad_rnn import nn, optim, softmax
from tinygrad_rnn.tasks.cell_names import find_cell
from tinygrad_rnn.tasks.training import evaluation_mode, fit

BATCH_SIZE, LEARNING_RATE = 32, 0.01
MAX_LENGTH, MAX_CLASSES, MIN_TEXT_COUNT = 2000, 30, 10


def generate_data(rng):
    examples = []
    for length in rng.integers(2, 25, 20_000):
        depth_changes = rng.choice([1, -1, 0], length)
        depth = depth_changes.cumsum()
        label = "closed early" if depth.min() < 0 else "left open" if depth[-1] else "balanced"
        if rng.random() < {"balanced": 1, "left open": 0.3, "closed early": 0.1}[label]:
            examples.append(("".join("x()"[change] for change in depth_changes), label))
    return examples


def load_examples(args):
    """Pairs of a text and its label."""
    if args.file is None:
        return generate_data(np.random.default_rng(0))
    from csv_input import find_column, read_table  # needs pandas

    def find_header(rows):
        names = {args.text.casefold(), args.label.casefold()}
        return next((i for i, row in rows.iterrows() if names <= set(row.str.casefold())), None)

    table = read_table(args, find_header)
    texts = table.iloc[:, find_column(table, args.text, "--text", args.file)]
    labels = table.iloc[:, find_column(table, args.label, "--label", args.file)]
    for line, text in texts.items():
        if not (0 < len(text) <= MAX_LENGTH and labels[line]):
            raise ValueError(
                f"{args.file}, line {line} needs a label, and 1 to {MAX_LENGTH:,} characters"
            )
    return list(zip(texts, labels, strict=True))


def split_examples(examples, rng):
    """Training and test examples. Duplicates stay in one split, so none leaks into the test."""
    texts = sorted({text for text, _ in examples})
    if len(texts) < MIN_TEXT_COUNT:
        raise ValueError(
            f"there are {len(texts)} different texts, but the minimum is {MIN_TEXT_COUNT}"
        )
    held_out = {texts[i] for i in rng.permutation(len(texts))[: len(texts) // 5]}
    return [e for e in examples if e[0] not in held_out], [e for e in examples if e[0] in held_out]


class Classifier(nn.Module):
    def __init__(self, cell_type, hidden, training_texts, classes):
        # Id 0 is padding, and any character that training did not have.
        self.ids = {c: i for i, c in enumerate(sorted(set("".join(training_texts))), 1)}
        self.embedding = nn.Embedding(len(self.ids) + 1, 16)
        self.rnn = nn.Recurrent(cell_type, 16, hidden)
        self.output = nn.Linear(hidden, classes)

    def encode_texts(self, texts):
        """Outputs, (longest, batch, hidden), and those after each text's own last character."""
        lengths = np.array([len(text) for text in texts])
        ids = np.zeros((lengths.max(), len(texts)), int)
        for column, text in enumerate(texts):
            ids[: len(text), column] = [self.ids.get(character, 0) for character in text]
        ys, _ = self.rnn(self.embedding(ids), lengths=lengths)
        return ys, ys[lengths - 1, np.arange(len(texts))]

    def forward(self, texts):
        return self.output(self.encode_texts(texts)[1])

    def compute_probabilities(self, text):
        """Each class's probability after each character, (len(text), classes)."""
        return softmax(self.output(self.encode_texts([text])[0]), axis=-1).numpy()[:, 0]


def plot_results(confusion, classes, text, probabilities):
    figure, (left, right) = create_figure(1, 2, (11, 3.6 + len(classes) / 6), width_ratios=(2, 3))
    names, text_options = [name[:24] for name in classes], {"parse_math": False}
    left.imshow(confusion, cmap="Blues", vmin=0, vmax=1.6 * confusion.max())
    for (row, column), count in np.ndenumerate(confusion):
        left.text(column, row, count or "", ha="center", va="center")
    left.set_xticks(range(len(names)), names, rotation=30, ha="right", **text_options)
    left.set_yticks(range(len(names)), names, **text_options)
    left.set(xlabel="answer", ylabel="label")
    left.set_title("Test texts", loc="left")
    image = right.imshow(probabilities.T, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    tick_labels = [character if character.isprintable() else "·" for character in text]
    right.set_xticks(range(len(text)), tick_labels, family="monospace", size=12, **text_options)
    right.set_yticks(range(len(names)), names, **text_options)
    right.set_title("One of them: the answer after each character", loc="left")
    figure.colorbar(image, label="probability")
    return figure


def main(arguments=None):
    parser = ExampleParser("classify", __doc__, cell="lstm", hidden=32, steps=600)
    parser.add_csv_file("texts and labels, as CSV")
    parser.add_argument("--text", default="text", help="the column of texts (default: text)")
    parser.add_argument("--label", default="label", help="the column of labels (default: label)")
    args = parser.parse_and_apply(arguments)
    examples, rng = load_examples(args), np.random.default_rng(args.seed)
    classes = sorted({label for _, label in examples})
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(f"there are {len(classes):,} different labels: use 2 to {MAX_CLASSES}")
    train, test = split_examples(examples, rng)
    print(f"{len(train):,} texts for training, {len(test):,} for the test; labels: {classes}")
    model = Classifier(find_cell(args.cell), args.hidden, [text for text, _ in train], len(classes))

    def compute_loss(_):
        texts, labels = zip(
            *[train[i] for i in rng.integers(len(train), size=BATCH_SIZE)], strict=True
        )
        return nn.cross_entropy(model(texts), [classes.index(label) for label in labels])

    optimizer = optim.Adam(model.parameters())
    fit(
        model,
        optimizer,
        compute_loss,
        args.steps,
        schedule=lambda step: LEARNING_RATE * (1 - step / args.steps),
    )

    texts, targets = [text for text, _ in test], [classes.index(label) for _, label in test]
    with evaluation_mode(model):
        logits = [
            model(texts[i : i + BATCH_SIZE]).numpy() for i in range(0, len(texts), BATCH_SIZE)
        ]
        probabilities_by_text = {
            text[:40]: model.compute_probabilities(text[:40]) for text in texts[:100]
        }
    plotted_text = max(
        probabilities_by_text,
        key=lambda text: np.count_nonzero(np.diff(probabilities_by_text[text].argmax(-1))),
    )
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (targets, np.concatenate(logits).argmax(-1)), 1)
    majority_label = Counter(label for _, label in train).most_common(1)[0][0]
    accuracy, baseline = (
        confusion.trace() / len(test),
        targets.count(classes.index(majority_label)) / len(test),
    )
    print(f"Test accuracy: {accuracy:.1%} (always {majority_label!r}: {baseline:.1%})")
    save_figure(
        plot_results(confusion, classes, plotted_text, probabilities_by_text[plotted_text]),
        args.output,
    )
    return accuracy, baseline


if __name__ == "__main__":
    run_main(main)
