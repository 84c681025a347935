"""Random cells, and extreme values: compiled scans against the plain loop."""

import numpy as np
import pytest
from scan_comparison import (
    TOLERANCE,
    assert_close,
    assert_matches_plain_loop,
    compute_scan_results,
    create_scan_inputs,
)

import tinygrad_rnn as tr
from tinygrad_rnn import nn
from tinygrad_rnn.compiler.formulas import has_formula
from tinygrad_rnn.core import primitives

# Each takes two rows of one width and a parameter vector, and keeps its result of moderate size.
MOVES = (
    lambda a, b, v: a + b,
    lambda a, b, v: a - v,
    lambda a, b, v: tr.tanh(a) * b,
    lambda a, b, v: tr.sigmoid(a) * v,
    lambda a, b, v: a / (1.5 + b**2),
    lambda a, b, v: tr.relu(a) - 0.3 * b,
    lambda a, b, v: tr.exp(-abs(a)),
    lambda a, b, v: tr.log(1 + a * a),
    lambda a, b, v: tr.sqrt(tr.softplus(a) + 0.1),
    lambda a, b, v: tr.maximum(a, b),
    lambda a, b, v: tr.where(a > v, b, -a),
    lambda a, b, v: (1 + tr.sigmoid(a)) ** tr.tanh(b),
    lambda a, b, v: a - b.mean(-1, keepdims=True),
    lambda a, b, v: a * (b.var(-1, keepdims=True) + 1) ** -0.5,
    lambda a, b, v: tr.softmax(a) + b,
    lambda a, b, v: a * b.detach(),
)


class RandomCell(nn.Cell):
    """A random graph of matmuls, concats, slices and MOVES, with one to three states."""

    def __init__(self, rng):
        super().__init__(*(int(size) for size in rng.choice([1, 2, 7, 8, 16, 17, 35], 2)))
        self.state_names = ("h", "c", "n")[: rng.integers(1, 4)]
        widths, instructions = [self.input_size] + [self.hidden_size] * len(self.state_names), []

        def add_instruction(kind, a, b, argument, width):
            instructions.append((kind, a, b, argument))
            widths.append(width)

        def add_matmul(a, width):
            add_instruction(
                "matmul", a, a, nn.Parameter(tr.randn(widths[a], width) / widths[a] ** 0.5), width
            )

        for _ in range(rng.integers(3, 12)):
            a, kind = len(widths) - 1 - int(rng.integers(min(4, len(widths)))), rng.random()
            b = int(rng.choice([i for i, width in enumerate(widths) if width == widths[a]]))
            if kind < 0.25:
                add_matmul(int(rng.integers(len(widths))), int(rng.choice([widths[a], 1, 20])))
            elif kind < 0.35:
                b = int(rng.integers(len(widths)))
                add_instruction("concat", a, b, None, widths[a] + widths[b])
            elif kind < 0.42 and widths[a] > 10:
                add_instruction(
                    "slice", a, a, slice(widths[a] // 2, None), widths[a] - widths[a] // 2
                )
            else:
                argument = MOVES[rng.integers(len(MOVES))], nn.Parameter(tr.randn(widths[a]))
                add_instruction("function", a, b, argument, widths[a])
        add_instruction("concat", 0, len(widths) - 1, None, widths[0] + widths[-1])
        for source in [len(widths) - 1, *rng.integers(len(widths), size=2)][
            : len(self.state_names)
        ]:
            add_matmul(int(source), self.hidden_size)
        self.instructions = tuple(instructions)

    def step(self, x, *state):
        rows = [x, *state]
        for kind, a, b, argument in self.instructions:
            if kind == "matmul":
                rows.append(rows[a] @ argument)
            elif kind == "concat":
                rows.append(tr.concat([rows[a], rows[b]], axis=1))
            elif kind == "slice":
                rows.append(rows[a][:, argument])
            else:
                rows.append(argument[0](rows[a], rows[b], argument[1]))
        new_states = rows[-len(state) :]
        return tuple(
            tr.tanh(new) + old / 2 for new, old in zip(new_states, state[::-1], strict=True)
        )


@pytest.mark.parametrize("seed", range(20))
def test_random_cells(seed):
    rng = np.random.default_rng(seed)
    cell = RandomCell(rng).to(dtype=[np.float32, np.float64][seed % 2])
    steps, batch = int(rng.integers(2, 6)), int(rng.choice([2, 3, 8, 17, 70]))
    options = {"reverse": bool(rng.integers(2))}
    if rng.integers(2):
        options["lengths"] = [steps, *rng.integers(steps, size=batch - 1)]
    xs, state = create_scan_inputs(cell, steps, batch)
    assert_matches_plain_loop(cell, xs, state, **options)
    if seed % 2 == 0:
        return  # beyond here float32 is ill-conditioned: 1 − tanh² is all rounding error
    for extreme_value in (np.nan, np.inf, -np.inf, 30.0, 1e-30):
        modified = xs.numpy()
        modified[1, 0, 0] = extreme_value
        assert_matches_plain_loop(cell, tr.Tensor(modified, requires_grad=True), state, **options)


FUNCTIONS = (tr.exp, tr.log, tr.sqrt, tr.tanh, tr.sigmoid, tr.relu, tr.softplus, abs)
FUNCTIONS += tuple(lambda x, n=n: x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7))
FUNCTIONS += (lambda x: tr.maximum(0.5, x), lambda x: 1 / x, lambda x: x.max(1, keepdims=True))


class EachFunction(nn.Cell):
    """Column i of the state is function i of column i of x."""

    def step(self, x, h):
        return tr.concat([f(x[:, i : i + 1]) for i, f in enumerate(FUNCTIONS)], axis=1)

    def placement(self):
        return self.dtype, tr.get_device()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_function_is_accurate_to_a_few_ulps_over_its_whole_range(dtype, device):
    info = np.finfo(dtype)
    magnitudes = [*np.geomspace(1e-12, 1e12, 97), *np.linspace(0, 12, 97)]
    magnitudes += [20, 50, 80, 88.6, 100, 700]
    numbers = np.array(
        [*magnitudes, *np.negative(magnitudes), 709.7, np.inf, -np.inf, np.nan], dtype
    )
    cell = EachFunction(len(FUNCTIONS), len(FUNCTIONS))
    cell.dtype = np.dtype(dtype)
    xs = tr.Tensor(np.repeat(numbers[None, :, None], len(FUNCTIONS), axis=2), requires_grad=True)
    actual, expected = (
        compute_scan_results(cell, xs),
        compute_scan_results(cell, xs, compiled=False),
    )
    floor = 4 * info.tiny  # results near the denormal numbers may be flushed to zero
    np.testing.assert_allclose(actual[0], expected[0], rtol=8 * info.eps, atol=floor)
    tolerance = TOLERANCE[cell.dtype]
    np.testing.assert_allclose(actual[2], expected[2], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("extreme_value", [np.nan, np.inf, -np.inf, 1e4, 1e-30])
def test_an_extreme_input_in_float32(extreme_value, device):
    cell = nn.LSTMCell(5, 19)
    xs, state = create_scan_inputs(cell, 5, 3)
    modified = xs.numpy()
    modified[2, 1, 0] = extreme_value
    actual, expected = (
        compute_scan_results(cell, tr.Tensor(modified, requires_grad=True), state, compiled=c)
        for c in (True, False)
    )
    assert_close(actual, expected)


def test_every_elementwise_primitive_has_a_formula():
    elementwise_ops = [
        op for op in vars(primitives).values() if isinstance(op, primitives.Elementwise)
    ]
    assert len(elementwise_ops) > 15
    assert [op for op in elementwise_ops if not has_formula(op)] == []
