"""Cells whose output is no state, as users write them."""

import tinygrad_rnn as tr
from tinygrad_rnn import nn


class AttentionDecoder(nn.Cell):
    """Attends to a captured encoder output of shape (batch, L, hidden_size)."""

    output_name = "y"

    def __init__(self, input_size, hidden_size, encoded):
        super().__init__(input_size, hidden_size)
        self.encoded = encoded
        self.W_x, self.W_y = self.weight(input_size), self.weight(2 * hidden_size)
        self.W_q, self.W_h, self.W_c = (self.weight(hidden_size) for _ in range(3))

    def step(self, x, h):
        query = (h @ self.W_q).named("query")
        alpha = tr.softmax(tr.einsum("bld,bd->bl", self.encoded, query)).named("alpha")
        context = (alpha[..., None] * self.encoded).sum(1).named("context")
        h = tr.tanh(x @ self.W_x + h @ self.W_h + context @ self.W_c)
        return tr.concat([h, context], axis=-1) @ self.W_y, h


class StateAsOutput(nn.LSTMCell):
    """Returns the tensor of its second state as its output too."""

    output_name = "y"

    def step(self, x, h, c):
        h, c = super().step(x, h, c)
        return c, h, c


class PreviousStateAsOutput(nn.GRUCell):
    output_name = "y"

    def step(self, x, h):
        return h, super().step(x, h)


class ConstantOutput(nn.GRUCell):
    output_name = "y"

    def step(self, x, h):
        return tr.ones(*h.shape), super().step(x, h)


class FedBackOutput(nn.Cell):
    """Computes its state from its output, which has rank 3 and a second name."""

    state_names = ("M",)
    output_name = "Y"

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W_u, self.W_f = self.weight(input_size), self.weight(input_size, 1)

    def initial_state(self, batch_size):
        return self.create_zeros(batch_size, self.hidden_size, self.hidden_size)

    def step(self, x, M):
        u, f = (x @ self.W_u).named("u"), tr.sigmoid(x @ self.W_f).named("f")
        Y = tr.tanh(M + u[:, :, None] * (u * u)[:, None, :]).named("readout")
        return Y, (f * M.reshape(len(x), -1)).reshape(M.shape) + Y


def create_cell(name, batch_size, input_size=3, hidden_size=4):
    """The cell of this name from `CELL_NAMES`. Multi-head cells have two heads."""
    if name == "AttentionDecoder":
        encoded = tr.randn(batch_size, 5, hidden_size, requires_grad=True).named("encoded")
        return AttentionDecoder(input_size, hidden_size, encoded)
    options = {"MambaCell": [3], "MLSTMCell": [2], "GatedDeltaNetCell": [2]}.get(name, [])
    return (globals().get(name) or getattr(nn, name))(input_size, hidden_size, *options)


MODERN_CELL_NAMES = ["MinGRUCell", "SLSTMCell", "MLSTMCell", "MambaCell", "GatedDeltaNetCell"]
CELL_NAMES = [
    *MODERN_CELL_NAMES,
    "AttentionDecoder",
    "StateAsOutput",
    "PreviousStateAsOutput",
    "ConstantOutput",
    "FedBackOutput",
]
