"""The reverse pass: edge cases, a graph's lifetime, and `gradcheck`."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim
from tinygrad_rnn.core.graph import Elementwise

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error")]


def create_leaf(data, dtype=None):
    return tr.Tensor(data, requires_grad=True, dtype=dtype)


def compute_diamond(x):
    u = x * x
    return 2 * (u + u)


GRADIENTS = {
    "a value used twice": (compute_diamond, 3, 24),
    "broadcast": (lambda x: x * [[1, 2, 3]], [[1], [1]], [[6], [6]]),
    "broadcast in where": (
        lambda x: tr.where([[True, False, True]], x, 0) * [[1, 2, 3]],
        [[1], [1]],
        [[4], [4]],
    ),
    "a repeated index": (lambda x: x[[0, 0, 2, 0]], [1, 2, 3], [3, 0, 1]),
    "a tie in max": (lambda x: x.max(), [1, 3, 3], [0, 0.5, 0.5]),
    "a tie in maximum": (lambda x: tr.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "relu at 0": (tr.relu, [-1, 0, 1], [0, 0, 1]),
    "abs at 0": (abs, [-1, 0, 1], [-1, 0, 1]),
    "x ** 0 at 0": (lambda x: x**0, 0, 0),
    "x ** zeros at 0": (lambda x: x ** tr.zeros(2), [0, 2], [0, 0]),
    "0 ** x": (lambda x: 0**x, [1, 2], [0, 0]),
    "saturated sigmoid": (tr.sigmoid, [-1000, 0, 1000], [0, 0.25, 0]),
    "saturated softplus": (tr.softplus, [-1000, 0, 1000], [0, 0.5, 1]),
    "saturated log_softmax": (lambda x: tr.log_softmax(x)[0], [-1000, 1000], [1, -1]),
    "unselected sqrt": (lambda x: tr.where(x > 0, tr.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
    "unselected log": (lambda x: tr.where(x > 0, tr.log(x), 0), [-1, 0, 4], [0, 0, 0.25]),
    "unselected division": (lambda x: tr.where(x == 0, 0, -4 / x), [0, 4], [0, 0.25]),
    "unselected power": (lambda x: tr.where(x > 0, x**0.5, 0), [-1, 0, 4], [0, 0, 0.25]),
    "unselected overflow": (lambda x: tr.where(x < 9, 2 * tr.exp(x), 0), [1000, 0], [0, 2]),
    "a selected NaN propagates": (lambda x: tr.where(x < 9, tr.sqrt(x), 0), [-1], [np.nan]),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_known_gradients(case):
    function, values, expected = GRADIENTS[case]
    x = create_leaf(values)
    function(x).sum().backward()
    for g in (x.grad, *tr.grad(function(x).sum(), x, create_graph=True)):
        assert_allclose(g.numpy(), np.float32(expected), 1e-6, strict=True)


def test_the_second_derivative_of_an_unselected_branch_is_zero():
    x = create_leaf([-1, 4])
    (g,) = tr.grad(tr.where(x > 0, tr.sqrt(x), 0).sum(), x, create_graph=True)
    assert tr.grad(g.sum(), x)[0].numpy().tolist() == [0, -1 / 32]


def test_a_second_backward_accumulates():
    x = create_leaf(3)
    y = 2 * x * x
    y.backward()
    first = x.grad
    y.backward()
    assert (first.item(), x.grad.item()) == (12, 24)


def test_a_very_long_chain_can_be_walked_and_deleted():
    x = y = create_leaf(1, np.float64)
    for _ in range(100_000):
        y = y * 1.00001
    y.backward()
    del y
    assert x.grad.item() == pytest.approx(2.718268237, abs=1e-9)


def test_grad_returns_gradients_without_setting_the_grad_attribute():
    x, unused = create_leaf(2), create_leaf([1, 1])
    u = x * x
    assert [g.numpy().tolist() for g in tr.grad(u * x, [x, u, unused])] == [12, 2, [0, 0]]
    assert x.grad is u.grad is None


def test_derivatives_of_any_order():
    x = create_leaf(2)
    y, derivatives = x**3, []
    for _ in range(5):
        (y,) = tr.grad(y, x, create_graph=True)
        derivatives.append(y.item())
    assert derivatives == [12, 12, 6, 0, 0]


def test_a_given_gradient_and_a_retained_one():
    x = create_leaf([1, 2])
    u = (x * x).retain_grad()
    (u * 3).backward([1, 10])
    assert (u.grad.numpy().tolist(), x.grad.numpy().tolist()) == ([3, 30], [6, 120])


def test_backward_rejects_a_non_scalar_or_a_tensor_without_a_graph():
    with pytest.raises(tr.GraphError, match=r"shape \(2,\).*sum"):
        (create_leaf([1, 2]) * 2).backward()
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        (create_leaf([1, 2]) * 2).backward([1, 1, 1])
    with pytest.raises(tr.GraphError, match="requires_grad"):
        tr.ones(1).backward()
    with pytest.raises(tr.GraphError, match="requires_grad"):
        tr.grad(create_leaf(1) * 2, tr.ones(1))


def test_no_grad_is_a_block_or_a_decorator_and_ends_after_an_error():
    x = create_leaf(1)
    with pytest.raises(KeyError), tr.no_grad():
        assert not (x * 2).requires_grad
        raise KeyError
    double = tr.no_grad()(lambda x: x * 2)
    assert not double(x).requires_grad and not double(x).requires_grad
    assert (x * 2).requires_grad


def test_no_grad_is_thread_local():
    x, flags = create_leaf(1), []
    with tr.no_grad():
        thread = threading.Thread(target=lambda: flags.append((x * 2).requires_grad))
        thread.start()
        thread.join()
    assert flags == [True]


def test_a_manual_update_keeps_the_leaf():
    w = original = create_leaf([1, 2])
    with pytest.raises(tr.GraphError, match="no_grad"):
        w -= 1
    with tr.no_grad():
        w -= 1
    assert w is original and w.requires_grad and w.numpy().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((2, 3), np.ones((2, 3), np.float32)),
        ((2, 3), np.ones((2, 3), np.float64)),
        ((2, 3), np.ones(3, np.float32)),
        ((), np.ones((), np.float32)),
        ((500, 500), np.ones((500, 500), np.float32)),
    ],
)
def test_a_manual_update_keeps_the_shape_and_dtype(shape, step):
    w = tr.zeros(shape, requires_grad=True)
    before = w.detach()
    with tr.no_grad():
        w -= tr.Tensor(step)
        with pytest.raises(ValueError, match="shape"):
            w -= tr.ones(2, *shape)
    np.testing.assert_array_equal(w.numpy(), np.full(shape, -1, np.float32), strict=True)
    assert not before.numpy().any()
    assert w.device == "cuda" or (type(w.array) is np.ndarray and not w.array.flags.writeable)


def test_an_update_between_forward_and_backward_raises():
    w, other = create_leaf(1).named("w"), create_leaf(1)
    y = w * w + other
    w.assign(2)
    with pytest.raises(tr.GraphError, match="'w' was updated"):
        y.backward()
    assert w.grad is other.grad is None


def test_grad_of_an_old_graph_is_an_error_and_never_zero():
    w = create_leaf(1)
    y = tr.tanh(w * w)
    y.backward()
    for _ in range(2):
        w.assign(2)
        with pytest.raises(tr.GraphError, match="updated"):
            tr.grad(y, w)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_state_reused_after_an_update_raises_and_suggests_detach(compiled):
    layer, xs = nn.RNN(3, 4, compiled=compiled), tr.randn(3, 2, 3)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    ys, state = layer(xs)
    ys.sum().backward()
    for _ in range(2):  # by the second update, the old graph has been released
        optimizer.step()
        with pytest.raises(tr.GraphError, match=r"detach\(\)"):
            layer(xs, state)[0].sum().backward()
    layer(xs, state.detach())[0].sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_kept_losses_do_not_keep_their_graphs(compiled):
    layer, xs = nn.RNN(3, 4, compiled=compiled), tr.randn(2, 256, 3)
    optimizer, losses = optim.SGD(layer.parameters(), 0.01), []

    def train(steps):
        for _ in range(steps):
            losses.append(layer(xs)[0].mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        gc.collect()

    train(900)
    tracemalloc.start()
    train(100)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 100 * 256 * 4 * 4  # less than one state for each step
    assert losses[-1].item() < losses[0].item()


def test_gradcheck_detects_a_wrong_vjp():
    def create_cube(vjp):
        return Elementwise("cube", lambda x: x**3, vjp)

    assert tr.gradcheck(create_cube(lambda g, out, x: g * 3 * x * x), [1.0, 2.0], order=3)
    with pytest.raises(AssertionError, match=r"input 0, element \(1,\)"):
        tr.gradcheck(create_cube(lambda g, out, x: g * 3 * x), [1.0, 2.0])
    with pytest.raises(AssertionError, match="nan"):
        tr.gradcheck(create_cube(lambda g, out, x: g * np.nan), [1.0])


def test_gradcheck_detects_errors_that_cancel_in_a_sum():
    flip = Elementwise("flip", lambda x: x[::-1], lambda g, out, x: g)
    with pytest.raises(AssertionError):
        tr.gradcheck(flip, [1.0, 2.0])


def test_gradcheck_detects_a_vjp_that_is_wrong_only_in_second_order():
    def detach_if_tensor(x):
        return x.detach() if isinstance(x, tr.Tensor) else x

    square = Elementwise("square", np.square, lambda g, out, x: g * 2 * detach_if_tensor(x))
    assert tr.gradcheck(square, [1.0, 2.0])
    with pytest.raises(AssertionError, match="order 2"):
        tr.gradcheck(square, [1.0, 2.0], order=2)


def test_gradcheck_rejects_float32_and_unused_arguments():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="float64"):
        tr.gradcheck(layer, [1.0, 2.0])
    layer.to(dtype=np.float64)
    with pytest.raises(tr.GraphError, match="arguments"):
        tr.gradcheck(lambda weight: layer([1.0, 2.0]), layer.weight)
    with tr.no_grad():
        assert tr.gradcheck(layer, [1.0, 2.0])


@pytest.mark.parametrize("row_count", [3, 800_000])
def test_a_users_primitive_may_have_params_a_missing_vjp_and_float64_constants(row_count):
    scale = Elementwise("scale", lambda x, by: x * by, lambda g, out, x, by: g * by)
    shift = Elementwise("shift", np.add, lambda g, out, x, y: g, None)
    halve = Elementwise("halve", lambda x: x / 2, lambda g, out, x: g * np.float64(0.5))
    x, y = tr.ones(row_count, requires_grad=True), tr.ones(row_count, requires_grad=True)
    shift(scale(halve(x), by=6), y).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), np.full(row_count, 3, np.float32), strict=True)
    assert y.grad is None


def test_softplus_is_accurate_where_it_is_tiny():
    x = np.linspace(-80, 30, 1001, dtype=np.float32)
    np.testing.assert_allclose(tr.softplus(x).numpy(), np.logaddexp(0, x.astype(float)), rtol=1e-6)
