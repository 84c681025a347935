"""Two cells that no library has a fused kernel for, each written as its equations.

The script checks a cell's gradients, prints its backward equations, and trains it on the adding
problem beside the built-in LSTM. Elsewhere, name one as examples/custom_cells.py:Peephole.
"""

import adding
import numpy as np
from options import ExampleParser, create_figure, run_main, save_figure

import tinygrad_rnn as tr
from tinygrad_rnn import nn
from tinygrad_rnn.tasks.cell_names import CHOICES, find_cell


class Peephole(nn.LSTMCell):
    """An LSTM whose gates also see the cell state (Gers and Schmidhuber, 2000)."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.p_f, self.p_i, self.p_o = self.bias(0.1), self.bias(-0.1), self.bias(0.2)

    def step(self, x, h, c):
        f = tr.sigmoid(x @ self.W_xf + h @ self.W_hf + self.p_f * c + self.b_f).named("f")
        i = tr.sigmoid(x @ self.W_xi + h @ self.W_hi + self.p_i * c + self.b_i).named("i")
        c = f * c + i * tr.tanh(x @ self.W_xc + h @ self.W_hc + self.b_c).named("c_tilde")
        o = tr.sigmoid(x @ self.W_xo + h @ self.W_ho + self.p_o * c + self.b_o).named("o")
        return o * tr.tanh(c), c


def normalize(z):
    centered = z - z.mean(-1, keepdims=True)
    return centered * ((centered * centered).mean(-1, keepdims=True) + 1e-5) ** -0.5


class LayerNorm(nn.Cell):
    """An LSTM with layer normalization (Ba et al., 2016)."""

    state_names = ("h", "c")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        gate_size = 4 * hidden_size
        self.W_x, self.W_h = self.weight(input_size, gate_size), self.weight(hidden_size, gate_size)
        # With gains of 1 the recurrence is chaotic, and no two libraries' results would agree.
        self.g_x, self.g_h = nn.Parameter(np.ones(gate_size)), nn.Parameter(np.full(gate_size, 0.1))
        self.b, self.g_c, self.b_c = nn.Parameter(np.zeros(gate_size)), self.bias(1.0), self.bias()

    def step(self, x, h, c):
        z = normalize(x @ self.W_x) * self.g_x + normalize(h @ self.W_h) * self.g_h + self.b
        f, i, c_tilde, o = tr.split(z, 4, axis=-1)
        c = tr.sigmoid(f).named("f") * c + tr.sigmoid(i).named("i") * tr.tanh(c_tilde).named(
            "c_tilde"
        )
        return tr.sigmoid(o).named("o") * tr.tanh(normalize(c) * self.g_c + self.b_c), c


CUSTOM_CELLS = {"peephole": Peephole, "layer-norm": LayerNorm}


def check_gradients(cell_type):
    """Raise an error unless the gradients of a small cell's inputs match finite differences."""
    cell, xs = cell_type(2, 3).to(dtype=np.float64), tr.randn(3, 2, 2)
    tr.gradcheck(lambda xs: tr.scan(cell, xs, compiled=False)[0], xs)


def main(arguments=None):
    cells = f"{', '.join(CUSTOM_CELLS)}, {CHOICES}"
    parser = ExampleParser(
        "custom_cells", __doc__, cell="peephole", hidden=32, steps=1500, cells=cells
    )
    parser.add_number("length", 30, 2, 2000, "numbers in a sequence")
    args = parser.parse_and_apply(arguments)
    cell_type = CUSTOM_CELLS.get(args.cell.lower()) or find_cell(args.cell)
    check_gradients(cell_type)
    print(
        tr.derive(cell_type(2, args.hidden)), "\n\nThe inputs' gradients match finite differences."
    )

    models, histories, errors = {}, {}, {}
    for label, kind in (args.cell, cell_type), ("built-in LSTM", nn.LSTMCell):
        tr.manual_seed(args.seed)
        models[label] = adding.Model(kind, args.hidden)
        histories[label] = history = adding.train_model(
            models[label], args.length, args.steps, args.seed
        )
        errors[label] = history.scores[history.step]["held out"]
        print(f"{label}: held-out MSE {errors[label]:.2e}")

    xs, _ = adding.generate_batch(args.length, 1, np.random.default_rng([args.seed, 2]))
    with tr.record() as runs:
        tr.scan(models[args.cell].cell, xs)
    gates = [name for name, kind in runs[0].activations.items() if kind == "sigmoid"]
    names = [*gates[:2], models[args.cell].cell.output_name or runs[0].state_names[-1]]
    figure, axes = create_figure(len(names), 2, (10, 4.2))
    left = figure.add_subplot(axes.flat[0].get_gridspec()[:, 0])
    left.spines[["top", "right"]].set_visible(False)
    for ax in axes.flat[::2]:
        ax.remove()
    adding.plot_errors(left, histories)
    left.set_title(f"Adding, T = {args.length}", loc="left")
    tr.plots.gates(runs[0], names, axes=axes.flat[1::2])
    first, second = np.flatnonzero(xs[:, 0, 1]) + 1
    axes.flat[-1].set_xlabel(f"step t (the marks are at {first} and {second})")
    save_figure(figure, args.output)
    return errors


if __name__ == "__main__":
    run_main(main)
