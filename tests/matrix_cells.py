"""Recorded runs of cells with matrices, heads and outputs that are no state, for the viz tests."""

import numpy as np

import tinygrad_rnn as tr
from tinygrad_rnn import nn

# (T, batch): padding at the start and in the middle of sample 0, and at the end of sample 1
MASK = np.array([[0, 1, 1, 0, 0, 1, 1], [1, 1, 1, 1, 1, 0, 0]], bool).T
REAL_STEPS = [1, 2, 5, 6]  # of sample 0


class AttentionDecoder(nn.Cell):
    state_names, output_name = ("s",), "y"

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.encoded = tr.randn(2, 5, hidden_size)
        self.W_x, self.W_q = self.weight(input_size), self.weight(hidden_size)

    def step(self, x, s):
        e = tr.tanh(self.encoded + (s @ self.W_q)[:, None]).named("e")
        alpha = tr.softmax(e.sum(-1), -1).named("alpha")
        context = tr.einsum("bs,bsh->bh", alpha, self.encoded).named("context")
        s = tr.tanh(x @ self.W_x + context)
        return s * context, s


CELL_FACTORIES = {
    "minGRU": lambda: nn.MinGRUCell(3, 4),
    "sLSTM": lambda: nn.SLSTMCell(3, 4),
    "mLSTM": lambda: nn.MLSTMCell(3, 4),
    "mLSTM with heads": lambda: nn.MLSTMCell(3, 12, 3),
    "Mamba": lambda: nn.MambaCell(3, 2, 5),  # A_log has a row for each sample, by coincidence
    "Gated DeltaNet": lambda: nn.GatedDeltaNetCell(3, 8, 2),
    "attention": lambda: AttentionDecoder(3, 4),
}


def record_masked_run(cell_name, compiled=False, reverse=False):
    cell, xs = CELL_FACTORIES[cell_name](), tr.randn(*MASK.shape, 3)
    with tr.record() as runs:
        ys, _ = tr.scan(cell, xs, mask=MASK, compiled=compiled, reverse=reverse)
    (ys * tr.randn(*ys.shape) * MASK[..., None]).sum().backward()
    return runs[0]
