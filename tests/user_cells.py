"""User-defined cells, and the list of the five built-in ones."""

import numpy as np

import tinygrad_rnn as tr
from tinygrad_rnn import nn

BUILT_IN = [nn.RNNCell, nn.SimpleGRUCell, nn.FullGRUCell, nn.GRUCell, nn.LSTMCell]


class Leaky(nn.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W_u, self.W_h = self.weight(input_size), self.weight(hidden_size)

    def initial_state(self, batch_size):
        """Nonzero, because h = 0 is a fixed point at which every comparison would pass."""
        return tuple(zeros + 0.5 for zeros in super().initial_state(batch_size))

    def step(self, x, h):
        u = tr.sigmoid(x @ self.W_u).named("u")
        return u * tr.tanh(h @ self.W_h) + (1 - u) * h


class Peephole(nn.LSTMCell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.p_f, self.p_i, self.p_o = (nn.Parameter(tr.randn(hidden_size) / 2) for _ in range(3))

    def step(self, x, h, c):
        f = tr.sigmoid(x @ self.W_xf + h @ self.W_hf + self.p_f * c + self.b_f).named("f")
        i = tr.sigmoid(x @ self.W_xi + h @ self.W_hi + self.p_i * c + self.b_i).named("i")
        c_tilde = tr.tanh(x @ self.W_xc + h @ self.W_hc + self.b_c).named("c_tilde")
        c = f * c + i * c_tilde
        o = tr.sigmoid(x @ self.W_xo + h @ self.W_ho + self.p_o * c + self.b_o).named("o")
        return o * tr.tanh(c), c


def normalize_rows(z):
    centered = z - z.mean(-1, keepdims=True)
    return centered / tr.sqrt((centered**2).mean(-1, keepdims=True) + 1e-5)


class LayerNormLSTM(nn.Cell):
    state_names = ("h", "c")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        gates_size = 4 * hidden_size
        self.W_x, self.W_h = (
            self.weight(input_size, gates_size),
            self.weight(hidden_size, gates_size),
        )
        self.g_x, self.g_h = nn.Parameter(np.ones(gates_size)), nn.Parameter(np.ones(gates_size))
        self.b = nn.Parameter(np.zeros(gates_size))
        self.g_c, self.b_c = self.bias(1.0), self.bias()

    def step(self, x, h, c):
        z = (
            normalize_rows(x @ self.W_x) * self.g_x
            + normalize_rows(h @ self.W_h) * self.g_h
            + self.b
        )
        f, i, c_tilde, o = tr.split(z, 4, axis=-1)
        f, i, o = tr.sigmoid(f).named("f"), tr.sigmoid(i).named("i"), tr.sigmoid(o).named("o")
        c = f * c + i * tr.tanh(c_tilde).named("c_tilde")
        return o * tr.tanh(normalize_rows(c) * self.g_c + self.b_c), c


class FusedLSTM(nn.Cell):
    state_names = ("h", "c")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W = self.weight(input_size + hidden_size, 4 * hidden_size)
        self.b = nn.Parameter(np.zeros(4 * hidden_size))

    def step(self, x, h, c):
        i, f, g, o = tr.split(tr.concat([x, h], axis=-1) @ self.W + self.b, 4, axis=-1)
        c = tr.sigmoid(f).named("f") * c + tr.sigmoid(i).named("i") * tr.tanh(g).named("g")
        return tr.sigmoid(o).named("o") * tr.tanh(c), c


class Multiplicative(nn.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W_xm, self.W_hm = self.weight(input_size), self.weight(hidden_size)
        self.W_x, self.W_m, self.b = self.weight(input_size), self.weight(hidden_size), self.bias()

    def step(self, x, h):
        m = ((x @ self.W_xm) * (h @ self.W_hm)).named("m")
        return tr.tanh(m @ self.W_m + x @ self.W_x + self.b)


class MinGRU(nn.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.gate = nn.Linear(input_size, hidden_size)
        self.candidate = nn.Linear(input_size, hidden_size)

    def step(self, x, h):
        z = tr.sigmoid(self.gate(x)).named("z")
        return (1 - z) * h + z * self.candidate(x).named("h_tilde")


class ThreeStates(nn.LSTMCell):
    """An LSTM with an exponential input gate, and a normalizer for it."""

    state_names = ("h", "c", "n")

    def step(self, x, h, c, n):
        f = tr.sigmoid(x @ self.W_xf + h @ self.W_hf + self.b_f).named("f")
        i = tr.exp(x @ self.W_xi + h @ self.W_hi + self.b_i).named("i")
        z = tr.tanh(x @ self.W_xc + h @ self.W_hc + self.b_c).named("z")
        o = tr.sigmoid(x @ self.W_xo + h @ self.W_ho + self.b_o).named("o")
        c, n = f * c + i * z, f * n + i
        return o * c / tr.maximum(n, 1.0), c, n


class WithDropout(nn.GRUCell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.drop = nn.Dropout(0.3)

    def step(self, x, h):
        return super().step(self.drop(x), self.drop(h))


USER = [Leaky, Peephole, LayerNormLSTM, FusedLSTM, Multiplicative, MinGRU, ThreeStates, WithDropout]
