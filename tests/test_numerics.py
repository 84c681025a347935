"""Accuracy of long sums, infinities, extreme integers and Python floats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim

pytestmark = pytest.mark.usefixtures("device")
both_loops = pytest.mark.parametrize("compiled", [False, True])


def create_leaf(data, dtype=None):
    return tr.Tensor(data, requires_grad=True, dtype=dtype)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x[:, :3].mean(0),
        lambda x: x.mean(0),
        lambda x: x.T.mean(1),
        lambda x: x[::-1, ::2].mean(),
        lambda x: x.reshape(1000, 1000, 4)[..., 1:].mean((0, 1)),
        lambda x: x.reshape(2, -1, 2).mean(1),
        lambda x: x.reshape(-1, 2, 2).mean((0, 2)),
        lambda x: x.reshape(2, -1).mean(1),
    ],
)
def test_a_long_float32_mean_is_accurate_for_any_strides(reduce):
    mean = reduce(tr.Tensor(np.full((10**6, 4), 290.15, np.float32)))
    assert mean.dtype == np.float32
    assert_allclose(mean.numpy(), 290.15, rtol=1e-5)


def test_gradients_summed_over_many_rows_are_accurate(device):
    row_count = 800_000
    linear, embedding = nn.Linear(2, 3), nn.Embedding(2, 3)
    linear(tr.ones(row_count, 2)).mean().backward()
    embedding(np.zeros(row_count, int)).mean().backward()
    by_matmul = [linear.weight.grad] if device == "cpu" else []  # a GPU's is cuBLAS's
    for gradient in (linear.bias.grad, embedding.weight.grad[0], *by_matmul):
        assert_allclose(gradient.numpy(), 1 / 3, rtol=1e-5)


@pytest.mark.parametrize(("step_count", "batch_size"), [(1, 800_000), (400, 2000), (8000, 100)])
def test_a_compiled_scan_sums_many_rows_accurately(step_count, batch_size, device):
    class Affine(nn.RNNCell):
        def step(self, x, a):
            return x @ self.W_a[:1] + self.b_a + 0 * a

    if device == "cuda":
        pytest.skip("cuBLAS computes these sums")
    cell = Affine(1, 1)
    tr.scan(cell, tr.ones(step_count, batch_size, 1))[0].mean().backward()
    assert_allclose([cell.b_a.grad.item(), cell.W_a.grad[0].item()], 1, rtol=1e-4)


@pytest.mark.parametrize(
    "select",
    [lambda y, x: y[x > 0], lambda y, x: y[1:], lambda y, x: y[[1, 2]], lambda y, x: y[1] + y[2]],
)
def test_an_element_that_indexing_drops_has_gradient_zero(select):
    x = create_leaf([0.0, 2.0, 4.0])
    for create_graph in (False, True):
        (gradient,) = tr.grad(select(tr.log(x), x).sum(), x, create_graph)
        assert gradient.numpy().tolist() == [0, 0.5, 0.25]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda y: y.max(), [0, 0, 0.25]),
        (lambda y: tr.maximum(y, -100).sum(), [0, 0.5, 0.25]),
        (lambda y: tr.minimum(-y, 100).sum(), [0, -0.5, -0.25]),
        (lambda y: tr.relu(y).sum(), [0, 0.5, 0.25]),
    ],
)
def test_an_element_that_a_maximum_drops_has_gradient_zero(function, expected):
    x = create_leaf([0.0, 2.0, 4.0])
    assert tr.grad(function(tr.log(x)), x)[0].numpy().tolist() == expected


def test_binary_cross_entropy_of_infinite_logits():
    loss = nn.binary_cross_entropy_with_logits
    assert loss([-np.inf, 0], [0, 1]).item() == pytest.approx(0.346574, abs=1e-6)
    logits = create_leaf([-np.inf, np.inf, -np.inf, np.inf, np.inf, 20, 0])
    losses = loss(logits, [0, 1, 1, 0, 0.5, 1, 0.25], "none")
    expected = [0, 0, np.inf, np.inf, np.inf, np.log1p(np.exp(-20)), np.log(2)]
    assert_allclose(losses.numpy(), expected, rtol=1e-6)
    expected = [0, 0, -1, 1, 0.5, -np.exp(-20), 0.25]
    assert_allclose(tr.grad(losses.sum(), logits)[0].numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("optimizer_type", [optim.Adam, optim.AdamW, optim.RMSprop])
@pytest.mark.parametrize("is_clipped", [False, True])
def test_a_gradient_whose_square_overflows_raises(optimizer_type, is_clipped):
    w = nn.Parameter([1.0]).named("w")
    optimizer = optimizer_type([w], lr=0.1)
    w.grad = tr.Tensor([1e21])
    if is_clipped:
        optim.clip_grad_norm([w], 1e30)
    with pytest.raises(FloatingPointError, match=r"gradient of w.*clip_grad_norm"):
        optimizer.step()
    assert (w.item(), optimizer.state_dict()["steps"]) == (1, [0])


def test_the_same_gradient_is_in_range_for_float64():
    w = nn.Parameter([1.0], dtype=np.float64)
    optimizer = optim.Adam([w], lr=0.1)
    for gradient in (1e21, 1, 1):
        w.grad = tr.Tensor([gradient], dtype=np.float64)
        optimizer.step()
    assert w.item() == pytest.approx(0.781198, abs=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int64, np.bool_])
def test_the_minimum_of_integers_and_booleans(dtype):
    values = np.array([False, True] if dtype is np.bool_ else [np.iinfo(dtype).min, 7], dtype)
    x = tr.Tensor(values)
    assert_array_equal(x.min().numpy(), values[0], strict=True)
    assert_array_equal(tr.minimum(x, x[::-1]).numpy(), values[[0, 0]], strict=True)


def test_an_unsigned_integer_beyond_int64_raises():
    with pytest.raises(ValueError, match="int64"):
        tr.Tensor(np.array([2**63], np.uint64))


SCALED_MASKS = [
    lambda mask: tr.where(mask, 0.1, 0.2),
    lambda mask: mask * 0.1,
    lambda mask: mask * [0.1, 0.1],
    lambda mask: (1 - mask * 0.9)[:1] * mask,
    lambda mask: tr.where(mask, 1, 2) / 10,
    lambda mask: mask.mean() / 5,
    lambda mask: 1 / tr.sqrt(2) ** 2 / 5,
    lambda mask: (mask * 0.1).to(dtype=np.float64),
]


@pytest.mark.parametrize("scale", SCALED_MASKS)
def test_python_floats_keep_float64_precision_until_promotion(scale):
    x = create_leaf([1.0, 0.0], np.float64)
    y = (scale(x > 0) * x).sum()
    y.backward()
    assert_allclose([y.item(), x.grad[0].item()], 0.1, rtol=1e-15)


@pytest.mark.parametrize("scale", SCALED_MASKS[:-1])
def test_python_floats_alone_give_float32(scale):
    x = tr.Tensor([1.0, 0.0])
    assert scale(x > 0).dtype == (scale(x > 0) * x).dtype == np.float32


@both_loops
@pytest.mark.filterwarnings("error")
def test_python_floats_keep_float64_precision_in_a_step(compiled):
    class Leaky(nn.RNNCell):
        def step(self, x, a):
            return tr.where(x > 0, 0.1, 0.2) * x + (x > 0) * 0.1 * a + self.offset * 0.1

    cell = Leaky(1, 1).to(dtype=np.float64)
    cell.offset = tr.Tensor([True])
    ys, _ = tr.scan(cell, np.ones((2, 1, 1)), compiled=compiled)
    assert_allclose(ys.numpy().ravel(), [0.2, 0.22], rtol=1e-15)


@both_loops
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("nan_sample", [0, 1])
def test_a_nan_stays_in_its_own_sample(nan_sample, reverse, compiled):
    cell, values = nn.GRUCell(2, 3), tr.randn(4, 4, 2).numpy()
    lengths, others = [4, 2, 3, 0], [i for i in range(4) if i != nan_sample]

    def compute_gradients():
        xs, h = create_leaf(values), tr.zeros(4, 3, requires_grad=True)
        ys, final = tr.scan(cell, xs, h, lengths, reverse, compiled)
        dxs, dh = tr.grad(ys.sum() + final.sum(), [xs, h])
        return dxs.numpy(), dh.numpy()[None]

    expected = compute_gradients()
    values[0, nan_sample, 0] = np.nan
    for actual, clean in zip(compute_gradients(), expected, strict=True):
        assert np.isnan(actual[0, nan_sample]).all()
        assert_array_equal(actual[:, others], clean[:, others])
