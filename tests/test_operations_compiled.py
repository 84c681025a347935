"""Elementwise functions, normalizations and users' primitives inside a compiled step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scan_comparison import assert_matches_plain_loop, create_scan_inputs

import tinygrad_rnn as tr
from tinygrad_rnn import nn


class EquationCell(nn.Cell):
    def __init__(self, equation, size=5):
        super().__init__(size, size)
        self.equation, self.W, self.threshold = equation, self.weight(size), self.bias(0.25)
        self.norms = nn.Sequential(nn.LayerNorm(size), tr.silu, nn.RMSNorm(size))

    def step(self, x, h):
        return self.equation(self, (x + h @ self.W).named("u"))


spike = tr.primitive(
    "spike",
    lambda u, threshold: u > threshold,
    lambda g, out, u, threshold: g * tr.sigmoid(u - threshold),
    lambda g, out, u, threshold: -g * tr.sigmoid(u - threshold),
)
quantize = tr.primitive(
    "quantize",
    lambda x, levels: tr.round(x * levels) / levels,
    lambda g, out, x, levels: g * (abs(x) < 1).to(dtype=g.dtype),
)
EQUATIONS = {
    "smooth": lambda cell, u: (
        tr.sin(u) * tr.cos(2 * u) + tr.log1p(tr.abs(u)) + tr.expm1(-u * u) + tr.gelu(u)
    ),
    "piecewise": lambda cell, u: (
        tr.clip(u, -0.5, cell.threshold) * (tr.sign(u) + tr.floor(u) - tr.round(3 * u))
        + tr.zeros_like(u)
        + tr.ones_like(u) * tr.one_hot(2, 5)
        + tr.pad(tr.roll(u, 2, 1)[:, 1:], ((0, 0), (1, 0))) @ tr.eye(5)
    ),
    "reductions": lambda cell, u: (
        cell.norms(u) * u.std(1, keepdims=True) * (u > 1).any(1, keepdims=True)
        + tr.log_sigmoid(u)
        + tr.logsumexp(u, -1)[:, None]
    ),
    "primitives": lambda cell, u: spike(u, cell.threshold) - spike(u, 0.5) + quantize(u, levels=4),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_a_step_compiles(name, device):
    for dtype in [np.float64, np.float32][: 2 if device == "cpu" else 1]:
        cell = EquationCell(EQUATIONS[name]).to(dtype=dtype)
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, 2))


class FunctionsCell(nn.Cell):
    functions = (tr.sin, tr.cos, tr.expm1, tr.log1p, tr.sign, tr.floor, tr.round, tr.gelu)

    def __init__(self):
        super().__init__(1, len(self.functions))
        self.b = self.bias()

    def step(self, x, h):
        return tr.concat([function(x) for function in self.functions], 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::tinygrad_rnn.PlainLoopWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_functions_at_extreme_values(dtype):
    values = np.array([0, 1e-30, 1e-7, 0.3, 0.5, 1, 2.5, 3.5, 39, 41, 88.5, 709.5, 1e30, np.inf])
    xs, cell = np.r_[values, -values, np.nan].reshape(1, -1, 1), FunctionsCell().to(dtype=dtype)
    actual, expected = (tr.scan(cell, xs, compiled=x)[0].numpy() for x in (True, False))
    assert_allclose(actual, expected, 8 * np.finfo(dtype).eps)


def test_a_primitive_takes_its_own_gradient(device):
    u, threshold = tr.Tensor([[-1.0], [2.0]], True), tr.Tensor([0.0, 3.0], True)
    y = spike(u, threshold)
    y.sum().backward()
    slopes = 1 / (1 + np.exp(threshold.numpy() - u.numpy()))
    assert (y.tolist(), y.dtype) == ([[0, 0], [1, 0]], np.float32)
    assert_allclose(u.grad.numpy(), slopes.sum(1, keepdims=True), 1e-6)
    assert_allclose(threshold.grad.numpy(), -slopes.sum(0), 1e-6)
    assert spike([1, -1], 0).tolist() == [1, 0]


def test_a_primitive_has_second_derivatives(device):
    operation = tr.primitive(
        "scaled_softplus",
        lambda x, scale: scale * tr.softplus(x),
        lambda g, out, x, scale: g * scale * tr.sigmoid(x),
        lambda g, out, x, scale: g * out / scale,
    )
    inputs = tr.randn(2, 2), tr.rand(2) + 1
    assert tr.gradcheck(lambda *xs: tr.tanh(operation(*xs)), *inputs, order=2)


@pytest.mark.filterwarnings("error::tinygrad_rnn.PlainLoopWarning")
def test_second_derivatives_through_a_compiled_primitive():
    cell, results = EquationCell(EQUATIONS["primitives"]).to(dtype=np.float64), []
    xs, _ = create_scan_inputs(cell, 3, 2)
    for compiled in (True, False):
        (first,) = tr.grad(tr.scan(cell, xs, compiled=compiled)[0].sum(), xs, create_graph=True)
        results.append(tr.grad((first**2).sum(), cell.threshold)[0].numpy())
    assert results[0].all()
    assert_allclose(*results, 1e-10)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "formula", [lambda x, w: x > w, lambda x, w: x * (2 * w), lambda x, w: np.maximum(x, w)]
)
def test_a_captured_parameter_raises(formula, compiled):
    cell = EquationCell(lambda cell, u: cell.operation(u))
    cell.operation = tr.primitive("f", lambda x: formula(x, cell.threshold), lambda g, out, x: g)
    with pytest.raises(tr.GraphError, match="threshold, which requires a gradient"):
        tr.scan(cell, tr.ones(2, 2, 5), compiled=compiled)


CONSTANT = tr.Tensor(np.arange(5, dtype=np.float32))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x - x.sum(-1, keepdims=True),
        lambda x: x / x.shape[-1],
        lambda x: x * CONSTANT,
        lambda x: ((x > 0) + (x > -1)) * x,
    ],
)
def test_a_formula_without_a_kernel_falls_back(formula):
    operation = tr.primitive("f", formula, lambda g, out, x: g)
    xs = tr.randn(1, 2, 5)
    with pytest.warns(tr.PlainLoopWarning, match="primitive f"):
        ys, _ = tr.scan(EquationCell(lambda cell, u: operation(u)), xs)
    assert ys[0].tolist() == formula(xs[0]).tolist()


@pytest.mark.filterwarnings("ignore::tinygrad_rnn.PlainLoopWarning")
@pytest.mark.parametrize("wrap", [nn.Sequential, lambda f: tr.primitive("f", f, None)])
def test_a_side_effect_happens_once_for_each_step(wrap):
    calls = []
    cell = EquationCell(lambda cell, u: cell.operation(u))
    cell.operation = wrap(lambda x: calls.append(1) or x)
    tr.scan(cell, tr.ones(7, 2, 5))
    assert len(calls) == 7


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tr.primitive("f", tr.exp), TypeError, "for each input"),
        (lambda x: spike(x), TypeError, "1 inputs but has 2 VJPs"),
        (lambda x: tr.primitive("f", lambda x: x.sum(), None)(x), ValueError, "elementwise"),
        (lambda x: tr.primitive("f", tr.exp, lambda *_: 1)(x).backward(x), TypeError, "a tensor"),
    ],
)
def test_a_misused_primitive_raises(call, error, message):
    with pytest.raises(error, match=message):
        call(tr.ones(2, requires_grad=True))


def test_a_primitive_derives_like_a_built_in():
    text = str(tr.derive(EquationCell(lambda cell, u: spike(u, cell.threshold))))
    assert "spike(u, threshold)" in text
    assert "σ(u − threshold)" in text
