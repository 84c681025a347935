"""Train a character model, and show over the text the units that track its structure.

Quotes, brackets and lines are not labeled for the model (Karpathy, Johnson and Fei-Fei, 2015).
Without a file, the text is synthetic: random words with parentheses and quotes, in short lines.
"""

import textwrap

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from options import ExampleParser, configure_cell, create_figure, run_main, save_figure

import tinygrad_rnn as tr
from tinygrad_rnn import optim
from tinygrad_rnn.nn.cell import as_states
from tinygrad_rnn.tasks.agreement import WORDS
from tinygrad_rnn.tasks.char_model import CharModel
from tinygrad_rnn.tasks.text import ENCODING, Corpus, read_text, stretches
from tinygrad_rnn.tasks.training import evaluation_mode, fit

WINDOW, BATCH_SIZE, LEARNING_RATE = 100, 16, 0.01
PASSAGE_LENGTH, MIN_LENGTH = 3000, 1000  # characters
ROWS, COLUMNS = 5, 80


def generate_data(rng):
    def generate_phrase(words):
        return " ".join(rng.choice(words, rng.geometric(0.45)))

    def generate_sentence(template, words):
        aside = f" ({generate_phrase(words)})" if rng.random() < 0.5 else ""
        return template.format(f"{generate_phrase(words)}{aside} {generate_phrase(words)}")

    templates = ("{}.", WORDS), ('"{}"', WORDS + ["I", "you", "my", "your"] * 2)
    prose = " ".join(generate_sentence(*templates[i]) for i in rng.integers(2, size=8000))
    return "\n".join(line[0].upper() + line[1:] for line in textwrap.wrap(prose, 60))


def train_model(model, ids, steps):
    """Truncated backpropagation: the state crosses from window to window, and no gradient does."""
    carried_state = None

    def compute_loss(step):
        nonlocal carried_state
        if step % 10 == 0:  # inference starts from zeros, so training resets periodically
            carried_state = None
        loss, state = model.loss(
            stretches(ids, BATCH_SIZE, step * WINDOW, WINDOW + 1), carried_state
        )
        carried_state = tuple(part.detach() for part in as_states(state, model.rnn.cells[0]))
        return loss

    optimizer = optim.Adam(model.parameters())
    fit(
        model,
        optimizer,
        compute_loss,
        steps,
        schedule=lambda step: LEARNING_RATE * (1 - step / steps),
    )


def extract_features(text):
    """Three structural features of `text`, each with one value per character."""
    quoted, depth, column, results = False, 0, 0, []
    for before, character in zip("\n" + text, text, strict=False):
        opens = character in "“‘«"
        closes = character in "”»" or (character == "’" and not before.isalpha())  # not in "it’s"
        quoted = not quoted if character == '"' else opens or (quoted and not closes)
        depth = max(0, depth + (character in "([{") - (character in ")]}"))
        column = 0 if character == "\n" else column + 1
        if before == character == "\n":  # a paragraph break closes quotes and brackets
            quoted, depth = False, 0
        results.append((quoted, depth > 0, column))
    names = "inside quotes", "inside brackets", "position in the line"
    return dict(zip(names, np.array(results, float).T, strict=True))


def compute_correlations(feature, units):
    """Pearson's r of a feature, (T,), with each of the units, (T, hidden); 0 for a constant."""
    a, b = feature - feature.mean(), units - units.mean(0)
    return a @ b / np.maximum(np.linalg.norm(a) * np.linalg.norm(b, axis=0), 1e-12)


def select_unit(feature, units):
    """The unit selected on the first half, and its r on the second, free of selection bias."""
    half = len(feature) // 2
    is_active = units[:half].std(0) > 0.02  # a saturated unit varies only by rounding error
    unit = int(abs(is_active * compute_correlations(feature[:half], units[:half])).argmax())
    return unit, compute_correlations(feature[half:], units[half:])[unit]


def plot_text(ax, text, values):
    """Draw each character on a background color that encodes its value."""
    low, high = np.percentile(values, [2, 98])
    colors, row, column = np.full((ROWS, COLUMNS), np.nan), 0, 0
    for character, value in zip(text, values, strict=True):
        colors[row, column] = value
        if character.isprintable():
            style = {"family": "monospace", "ha": "center", "va": "center", "parse_math": False}
            ax.text(column, row, character, **style)
        row, column = (
            (row + 1, 0) if character == "\n" or column == COLUMNS - 1 else (row, column + 1)
        )
        if row == ROWS:
            break
    palette = LinearSegmentedColormap.from_list("", ["#6fa8dc", "white", "#f08a6c"])
    image = ax.imshow(colors, palette, vmin=low, vmax=high, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, pad=0.01, aspect=8)
    ax.set_xlim(-0.5, max(60, np.isfinite(colors).sum(1).max()))
    ax.set_axis_off()


def main(arguments=None):
    parser = ExampleParser("characters", __doc__, cell="lstm", hidden=96, steps=2000)
    parser.add_file("a text file")
    parser.add_argument("--encoding", default=ENCODING, help="the file's (default: UTF-8)")
    args = parser.parse_and_apply(arguments)
    text = (
        read_text(args.file, args.encoding)
        if args.file
        else generate_data(np.random.default_rng(0))
    )
    if len(text) < MIN_LENGTH:
        raise ValueError(f"the text has {len(text)} characters, but the minimum is {MIN_LENGTH:,}")
    # Hold out a tenth from the middle: a book's last pages may be an index or a license.
    text = text[len(text) // 2 :] + text[: len(text) // 2]
    corpus = Corpus(text, split="tail")  # the plot needs one contiguous passage
    model = CharModel(
        corpus.vocabulary, configure_cell(args.cell, chrono=WINDOW), hidden=args.hidden
    )
    train_model(model, corpus.training, args.steps)
    print(f"Validation loss: {model.score(corpus.validation):.3f} nats per character")

    ids = corpus.validation[:PASSAGE_LENGTH]
    passage = text[len(corpus.training) :][:PASSAGE_LENGTH]
    with evaluation_mode(model), tr.record() as runs:
        model(ids[:, None])
    cell = model.rnn.cells[0]
    state = cell.output_name or ("c" if "c" in cell.state_names else cell.state_names[-1])
    # An LSTM's c can grow without bound; tanh(c) is what the output uses.
    units = np.tanh(runs[0].value(state)[:, 0].astype(float))
    # The passage may open inside a quotation, so read from the start of its paragraph.
    prefix = text[: len(corpus.training)].rpartition("\n\n")[2]
    features = {
        name: values[len(prefix) :] for name, values in extract_features(prefix + passage).items()
    }

    half, results = len(passage) // 2, {}
    for name, feature in list(features.items()):
        if not (np.ptp(feature[:half]) and np.ptp(feature[half:])):
            print(f"{name}: too rare in the held-out passage to measure")
            del features[name]
    rows = max(len(features), 1)  # a text of empty lines has none
    figure, axes = create_figure(rows, 1, (8, 1.8 * rows), squeeze=False)
    for ax, (name, feature) in zip(axes.flat, features.items(), strict=False):
        unit, r = select_unit(feature, units)
        results[name], note = r, " (no unit follows it)" if abs(r) < 0.3 else ""
        title = f"{name}: tanh({state}) of unit {unit}, r = {r:+.2f}{note}"
        change = half + np.flatnonzero(np.diff(feature[half:]))[0]
        first = max(passage.rfind("\n", 0, change) + 1, change - COLUMNS)
        plot_text(ax, passage[first:], units[first:, unit])
        ax.set_title(title, loc="left")
        print(title)
    save_figure(figure, args.output)
    return results


if __name__ == "__main__":
    run_main(main)
