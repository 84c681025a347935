"""The classic cells. Each `step` is its equations, and none has a backward pass of its own.

Rows are samples, so every matmul is `x @ W`. In the gated cells, a positive `memory_bias` starts
the cell off remembering. `chrono=T_max` replaces it by a spread of memory spans up to T_max steps
(Tallec and Ollivier, 2018).
"""

from typing import Any

import numpy as np

from ..core.functions import concat, relu, sigmoid, tanh
from ..core.random import get_generator
from ..core.tensor import Tensor
from .cell import Cell


class RNNCell(Cell):
    """The vanilla RNN. State `a`: (batch, hidden_size). `nonlinearity` is "tanh" or "relu"."""

    state_names = ("a",)

    def __init__(self, input_size: int, hidden_size: int, nonlinearity: str = "tanh") -> None:
        super().__init__(input_size, hidden_size)
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        self.nonlinearity = nonlinearity
        self.W_a, self.b_a = self.weight(hidden_size + input_size), self.bias()

    def step(self, x: Tensor, a: Tensor) -> Tensor:
        g = tanh if self.nonlinearity == "tanh" else relu
        return g(concat([a, x], axis=1) @ self.W_a + self.b_a)


class SimpleGRUCell(Cell):
    """A GRU with one gate, which says how much to write. State `c`: (batch, hidden_size)."""

    state_names = ("c",)

    def __init__(
        self, input_size: int, hidden_size: int, memory_bias: float = 1.0, chrono: int | None = None
    ) -> None:
        super().__init__(input_size, hidden_size)
        remember = _create_memory_bias(hidden_size, memory_bias, chrono)
        self.W_c, self.b_c = self.weight(hidden_size + input_size), self.bias()
        self.W_u, self.b_u = self.weight(hidden_size + input_size), self.bias(-remember)

    def step(self, x: Tensor, c: Tensor) -> Tensor:
        cx = concat([c, x], axis=1)
        c_tilde = tanh(cx @ self.W_c + self.b_c).named("c_tilde")
        gamma_u = sigmoid(cx @ self.W_u + self.b_u).named("gamma_u")
        return gamma_u * c_tilde + (1 - gamma_u) * c


class FullGRUCell(SimpleGRUCell):
    """The GRU of Cho et al. (2014), reset before the matmul. State `c`: (batch, hidden_size)."""

    def __init__(
        self, input_size: int, hidden_size: int, memory_bias: float = 1.0, chrono: int | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, memory_bias, chrono)
        self.W_r, self.b_r = self.weight(hidden_size + input_size), self.bias()

    def step(self, x: Tensor, c: Tensor) -> Tensor:
        cx = concat([c, x], axis=1)
        gamma_r = sigmoid(cx @ self.W_r + self.b_r).named("gamma_r")
        gamma_u = sigmoid(cx @ self.W_u + self.b_u).named("gamma_u")
        c_tilde = tanh(concat([gamma_r * c, x], axis=1) @ self.W_c + self.b_c).named("c_tilde")
        return gamma_u * c_tilde + (1 - gamma_u) * c


class GRUCell(Cell):
    """The GRU as PyTorch has it, reset after the matmul. State `h`: (batch, hidden_size).

    Here z means "write". In PyTorch, Keras and ONNX it means "keep".
    """

    state_names = ("h",)

    def __init__(
        self, input_size: int, hidden_size: int, memory_bias: float = 1.0, chrono: int | None = None
    ) -> None:
        super().__init__(input_size, hidden_size)
        remember = _create_memory_bias(hidden_size, memory_bias, chrono)
        weight, bias = self.weight, self.bias
        self.W_xr, self.W_hr, self.b_r = weight(input_size), weight(hidden_size), bias()
        self.W_xz, self.W_hz, self.b_z = weight(input_size), weight(hidden_size), bias(-remember)
        self.W_xh, self.W_hh = weight(input_size), weight(hidden_size)
        self.b_xh, self.b_h = bias(), bias()

    def step(self, x: Tensor, h: Tensor) -> Tensor:
        r = sigmoid(x @ self.W_xr + h @ self.W_hr + self.b_r).named("r")
        z = sigmoid(x @ self.W_xz + h @ self.W_hz + self.b_z).named("z")
        h_tilde = tanh(x @ self.W_xh + self.b_xh + r * (h @ self.W_hh + self.b_h)).named("h_tilde")
        return (1 - z) * h + z * h_tilde


class LSTMCell(Cell):
    """The LSTM (Hochreiter and Schmidhuber, 1997) with a forget gate (Gers et al., 2000).

    States `h` and `c`: each (batch, hidden_size).
    """

    state_names = ("h", "c")

    def __init__(
        self, input_size: int, hidden_size: int, memory_bias: float = 1.0, chrono: int | None = None
    ) -> None:
        super().__init__(input_size, hidden_size)
        remember = _create_memory_bias(hidden_size, memory_bias, chrono)
        write = 0.0 if chrono is None else -remember
        weight, bias = self.weight, self.bias
        self.W_xf, self.W_hf, self.b_f = weight(input_size), weight(hidden_size), bias(remember)
        self.W_xi, self.W_hi, self.b_i = weight(input_size), weight(hidden_size), bias(write)
        self.W_xc, self.W_hc, self.b_c = weight(input_size), weight(hidden_size), bias()
        self.W_xo, self.W_ho, self.b_o = weight(input_size), weight(hidden_size), bias()

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        f = sigmoid(x @ self.W_xf + h @ self.W_hf + self.b_f).named("f")
        i = sigmoid(x @ self.W_xi + h @ self.W_hi + self.b_i).named("i")
        c_tilde = tanh(x @ self.W_xc + h @ self.W_hc + self.b_c).named("c_tilde")
        o = sigmoid(x @ self.W_xo + h @ self.W_ho + self.b_o).named("o")
        c = f * c + i * c_tilde
        h = o * tanh(c)
        return h, c


def _create_memory_bias(size: int, memory_bias: float, chrono: int | None) -> Any:
    """The bias of a gate that keeps: σ(log n) forgets over about n steps."""
    if chrono is None:
        return memory_bias
    if chrono < 2:
        raise ValueError(f"chrono is the longest span to remember, at least 2, not {chrono!r}")
    return np.log(get_generator().uniform(1, chrono - 1, size))
