"""Cells with matrix states or attention, each in three spellings of the same contractions."""

import math

import tinygrad_rnn as tr
from tinygrad_rnn import nn


class Einsum:
    """Each method takes stacks of vectors (…, n) and matrices (…, rows, columns)."""

    outer = staticmethod(lambda u, v: tr.einsum("...i,...j->...ij", u, v))
    dot = staticmethod(lambda u, v: tr.einsum("...i,...i->...", u, v))
    sum_rows = staticmethod(lambda M, u: tr.einsum("...ij,...i->...j", M, u))  # Mᵀu
    sum_columns = staticmethod(lambda M, v: tr.einsum("...ij,...j->...i", M, v))  # M v


class Matmul:
    outer = staticmethod(lambda u, v: u[..., None] @ v[..., None, :])
    dot = staticmethod(lambda u, v: (u[..., None, :] @ v[..., None])[..., 0, 0])
    sum_rows = staticmethod(lambda M, u: (M.swapaxes(-1, -2) @ u[..., None])[..., 0])
    sum_columns = staticmethod(lambda M, v: (M @ v[..., None])[..., 0])


class Broadcast:
    outer = staticmethod(lambda u, v: u[..., :, None] * v[..., None, :])
    dot = staticmethod(lambda u, v: (u * v).sum(-1))
    sum_rows = staticmethod(lambda M, u: (M * u[..., None]).sum(-2))
    sum_columns = staticmethod(lambda M, v: (M * v[..., None, :]).sum(-1))


SPELLINGS = [Einsum, Matmul, Broadcast]


class LinearAttention(nn.Cell):
    """`num_heads=None` gives tensors without a head axis."""

    state_names, output_name = ("C", "n"), "y"

    def __init__(self, input_size, hidden_size, spelling, num_heads=None):
        super().__init__(input_size, hidden_size)
        self.spelling, self.head_shape = spelling, (num_heads,) if num_heads else ()
        self.head_size = hidden_size // (num_heads or 1)
        self.W_q, self.W_k, self.W_v = (self.weight(input_size) for _ in range(3))
        self.W_f, self.W_i = (self.weight(input_size, num_heads or 1) for _ in range(2))

    def initial_state(self, batch_size):
        shape = (batch_size, *self.head_shape, self.head_size)
        return self.create_zeros(*shape, self.head_size), self.create_zeros(*shape)

    def step(self, x, C, n):
        shape, spelling = (len(x), *self.head_shape), self.spelling
        q = tr.exp((x @ self.W_q).reshape(*shape, -1)).named("q")
        k = tr.exp((x @ self.W_k).reshape(*shape, -1)).named("k")
        v = (x @ self.W_v).reshape(*shape, -1).named("v")
        f = tr.sigmoid((x @ self.W_f).reshape(shape)).named("f")
        i = tr.sigmoid((x @ self.W_i).reshape(shape)).named("i")
        C = f[..., None, None] * C + i[..., None, None] * spelling.outer(k, v)
        n = f[..., None] * n + k
        s = spelling.dot(n, q).named("s")
        return (spelling.sum_rows(C, q) / s[..., None]).reshape(len(x), -1), C, n


class DotProductDecoder(nn.Cell):
    """Attends to `E`, an encoder's output of shape (batch, length, size)."""

    def __init__(self, input_size, hidden_size, spelling, encoder_shape):
        super().__init__(input_size, hidden_size)
        self.spelling, size = spelling, encoder_shape[-1]
        self.E = nn.Parameter(tr.randn(*encoder_shape))
        self.W_q, self.W = self.weight(hidden_size, size), self.weight(input_size + size)

    def compute_scores(self, q):
        return self.spelling.sum_columns(self.E, q) / math.sqrt(q.shape[-1])

    def step(self, x, h):
        q = (h @ self.W_q).named("q")
        alpha = tr.softmax(self.compute_scores(q).named("e")).named("alpha")
        c = self.spelling.sum_rows(self.E, alpha).named("c")
        return tr.tanh(tr.concat([x, c], -1) @ self.W)


class AdditiveDecoder(DotProductDecoder):
    def __init__(self, input_size, hidden_size, spelling, encoder_shape):
        super().__init__(input_size, hidden_size, spelling, encoder_shape)
        size = encoder_shape[-1]
        self.W_k, self.w = self.weight(size, size), nn.Parameter(tr.randn(size))

    def compute_scores(self, q):
        return self.spelling.sum_columns(tr.tanh(self.E @ self.W_k + q[:, None]).named("U"), self.w)


class FusedProjection(nn.Cell):
    """Slices q, k and v from one row, and multiplies the merged heads by a weight."""

    state_names = ("h", "S")

    def __init__(self, input_size, hidden_size, num_heads):
        super().__init__(input_size, hidden_size)
        self.head_shape = (num_heads, hidden_size // num_heads)
        self.W = self.weight(input_size + hidden_size, 3 * hidden_size)
        self.W_o = self.weight(hidden_size)

    def initial_state(self, batch_size):
        matrices = self.create_zeros(batch_size, *self.head_shape, self.head_shape[-1])
        return self.create_zeros(batch_size, self.hidden_size), matrices

    def step(self, x, h, S):
        parts = tr.split((tr.concat([h, x], -1) @ self.W).named("z"), 3, -1)
        q, k, v = (
            p.reshape(-1, *self.head_shape).named(n) for p, n in zip(parts, "qkv", strict=True)
        )
        S = 0.5 * S + Einsum.outer(k, v)
        return tr.tanh(Einsum.sum_rows(S, q).reshape(h.shape) @ self.W_o), S


class MultiHeadDecoder(nn.Cell):
    """Projects `E` (batch, length, size) to keys and values of shape (batch, length, heads, d)."""

    def __init__(self, input_size, hidden_size, num_heads, encoder_shape):
        super().__init__(input_size, hidden_size)
        self.E, self.num_heads = nn.Parameter(tr.randn(*encoder_shape)), num_heads
        self.W_q, self.W_x = self.weight(hidden_size), self.weight(input_size)
        self.W_k, self.W_v = (self.weight(encoder_shape[-1]) for _ in range(2))

    def step(self, x, h):
        shape = (*self.E.shape[:2], self.num_heads, -1)
        K, V = (self.E @ self.W_k).reshape(shape), (self.E @ self.W_v).reshape(shape)
        q = (h @ self.W_q).reshape(len(x), self.num_heads, -1).named("q")
        a = tr.softmax(tr.einsum("blhd,bhd->bhl", K.named("K"), q) * q.shape[-1] ** -0.5)
        c = tr.einsum("bhl,blhd->bhd", a.named("a"), V.named("V")).named("c")
        return tr.tanh(c.reshape(h.shape) + x @ self.W_x)


class AssortedMatrix(nn.Cell):
    """Broadcasts, transposes and reduces a matrix in the ways that no other cell does."""

    state_names, output_name = ("M",), "y"

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W, self.A, self.gain = (
            self.weight(input_size),
            self.weight(hidden_size),
            nn.Parameter(0.7),
        )

    def initial_state(self, batch_size):
        return self.create_zeros(batch_size, self.hidden_size, self.hidden_size)

    def step(self, x, M):
        u = tr.sigmoid(x @ self.W).named("u")
        g = (M.mean((1, 2)) * self.gain + u.max(-1) + u.mean(-1)).named("g")
        P = tr.tanh(self.A @ M.swapaxes(1, 2) @ M + u[:, :, None] - g[:, None, None]).named("P")
        M = P / u[:, None, :] + u[:, :, None] * M * u[:, None, :] + u[:, None, :] / u[:, :, None]
        return M.sum(1) + (M * P).sum(2) + (M / u[:, None, :]).sum(2), M
