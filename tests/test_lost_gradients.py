"""Ordinary code gets its gradient, its update and its saved weight, or else an error."""

import collections
import dataclasses
import functools
import operator
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim
from tinygrad_rnn.core.graph import Elementwise

both_loops = pytest.mark.parametrize("compiled", [False, True])


def create_leaf(data, dtype=None):
    return tr.Tensor(data, requires_grad=True, dtype=dtype)


# NumPy's functions


@pytest.mark.parametrize(
    "function",
    [
        lambda w: np.dot([3, 4], w),
        lambda w: np.concatenate([np.ones(1), w]),
        lambda w: np.stack([w, w]),
        lambda w: np.outer(w, w),
        lambda w: np.clip(np.ones(2), 0, a_max=w),
        lambda w: np.where([True, False], w, 0),
        lambda w: np.linalg.norm(w),
        lambda w: np.split(w, 2),
        lambda w: np.block([[w], [w]]),
        lambda w: np.fft.fft(w),
        lambda w: np.tan(w),
        lambda w: np.add.reduce(w),
        lambda w: np.full_like(np.ones(2), 1) + np.sort(w),
    ],
)
def test_a_numpy_function_that_would_drop_the_gradient_raises(function, device):
    w = create_leaf([1.0, 2.0])
    with pytest.raises(TypeError, match=r"requires_grad=True.*detach\(\)"):
        function(w)
    np.testing.assert_equal(function(w.detach()), function(w.numpy()))
    with tr.no_grad():
        np.testing.assert_equal(function(w), function(w.numpy()))


@pytest.mark.parametrize(
    "function",
    [
        np.exp,
        np.log,
        np.tanh,
        np.abs,
        np.square,
        lambda w: np.maximum(w, 1.5),
        lambda w: np.minimum(1.5, w),
        lambda w: np.matmul(np.arange(2.0), w),
        lambda w: np.arange(2.0) - w,
        lambda w: np.float64(2) ** w,
        lambda w: np.sum(w, 0),
        lambda w: np.mean(w, keepdims=True),
        lambda w: np.min(w),
        lambda w: np.transpose(np.reshape(w, (2, 1))),
    ],
)
def test_a_numpy_function_with_a_tensor_equivalent_keeps_the_graph(function, device):
    values = np.array([1.0, 2.0])
    assert_allclose(function(create_leaf(values)).numpy(), function(values))
    assert tr.gradcheck(function, values)


def test_an_array_cannot_accumulate_a_tensor_in_place():
    total = np.zeros(2)
    with pytest.raises(TypeError, match="out="):
        total += create_leaf([1.0, 2.0])
    assert not total.any()


def test_numpy_and_matplotlib_still_read_a_tensor(device):
    w = create_leaf([1.0, 2.0])
    assert np.allclose(w, [1, 2]) and np.array_equal(w, [1, 2]) and np.isfinite(w).all()
    assert (np.shape(w), np.argmax(w), np.asarray(w).tolist()) == ((2,), 1, [1, 2])
    assert np.zeros_like(w).tolist() == [0, 0]
    assert_allclose(w, [1, 2])
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert axes.plot(w)[0].get_xydata()[:, 1].tolist() == [1, 2]
    assert [bar.get_height() for bar in axes.bar([0, 1], w)] == [1, 2]
    assert axes.hist(w, bins=2)[0].tolist() == [1, 1]
    assert axes.scatter(w, w).get_offsets().tolist() == [[1, 1], [2, 2]]
    assert axes.imshow(w[None]).get_array().tolist() == [[1, 2]]


@both_loops
@pytest.mark.filterwarnings("ignore::tinygrad_rnn.PlainLoopWarning")
def test_a_numpy_function_in_a_step_raises(compiled):
    class Clipped(nn.RNNCell):
        def step(self, x, a):
            return super().step(x, tr.Tensor(np.sort(a)))

    with pytest.raises(TypeError, match=r"np\.sort"):
        tr.scan(Clipped(2, 3), tr.ones(3, 1, 2), compiled=compiled)


@pytest.mark.parametrize(
    "convert_list",
    [
        lambda a: tr.Tensor([[a, 0], [0, a]]),
        lambda a: tr.Tensor([0, a, 0]),
        lambda a: tr.Tensor(([1, 2], (3, a))),
        lambda a: tr.Tensor(collections.deque([a, a])),
        lambda a: tr.ones(2) @ [[1, 0], [a, 1]],
        lambda a: tr.stack([[a, 1], [1, 1]]),
        lambda a: tr.scan(nn.RNNCell(1, 2), [[a[None] * 2], [a[None] * 3]]),
    ],
)
def test_a_nested_list_of_tensors_raises(convert_list):
    with pytest.raises(TypeError, match=r"tr\.stack"):
        convert_list(create_leaf(2.0))
    convert_list(tr.Tensor(2.0))


# What a module owns


class Holder:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "create_weight",
    [
        lambda cell: 0.5 * cell.weight(3),
        lambda cell: cell.W_a.T,
        lambda cell: [cell.bias() + 1],
        lambda cell: tr.randn(3, requires_grad=True),
        lambda cell: tr.randn(3, requires_grad=True) * 0.1,
        lambda cell: nn.Parameter([1.0]).to(dtype=np.float64),
        lambda cell: {cell.weight(3)},
        lambda cell: (lambda W: lambda x: x @ W)(cell.weight(3)),
        lambda cell: functools.partial(tr.maximum, cell.bias()),
        lambda cell: Holder(nn.Linear(3, 3)),
    ],
)
def test_a_weight_that_would_not_be_trained_raises(create_weight):
    class Scaled(nn.RNNCell):
        def __init__(self):
            super().__init__(3, 3)
            self.U = create_weight(self)

    with pytest.raises(TypeError, match=r"Scaled\.U.*nn\.Parameter"):
        Scaled()


@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_module_is_searched_and_checked(slots):
    @dataclasses.dataclass(slots=slots)
    class Model(nn.Module):
        scale: float
        W: tr.Tensor = None

        def __post_init__(self):
            weight = nn.Parameter([1.0])
            self.W = weight if self.scale == 1 else self.scale * weight

    assert list(Model(1).state_dict()) == ["W"]
    with pytest.raises(TypeError, match=r"Model\.W"):
        Model(0.5)


@pytest.mark.parametrize("is_assigned_later", [False, True])
def test_a_cell_may_hold_an_encoder_output(is_assigned_later):
    class Decoder(nn.RNNCell):
        def __init__(self, context=None):
            super().__init__(3, 3)
            self.U, self.context = nn.Parameter(0.5 * self.weight(3)), context

        def step(self, x, a):
            return super().step(x, a) + self.context @ self.U

    encoder = nn.Linear(2, 3)
    context = encoder(tr.ones(1, 2))
    decoder = Decoder(None if is_assigned_later else context)
    decoder.context = context
    tr.scan(decoder, tr.ones(2, 1, 3))[0].sum().backward()
    assert encoder.weight.grad.numpy().all()
    assert list(decoder.state_dict()) == ["W_a", "b_a", "U"]


@dataclasses.dataclass(slots=True)
class Gate:
    W: nn.Parameter


@pytest.mark.parametrize(
    ("create_container", "path"),
    [
        (Gate, "gate.W"),
        (lambda W: types.SimpleNamespace(W=W), "gate.W"),
        (lambda W: [Gate(W)], "gate.0.W"),
        (lambda W: collections.deque([W]), "gate.0"),
        (lambda W: collections.UserDict(W=W), "gate.W"),
    ],
)
def test_a_parameter_in_any_container_is_trained_and_saved(create_container, path, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            self.gate = create_container(nn.Parameter([1.0, 2.0]))

    model, loaded = Model(), Model()
    (W,) = model.parameters()
    (W * W).sum().backward()
    optim.SGD(model.parameters(), lr=0.25).step()
    tr.save(model, tmp_path / "model.safetensors")
    tr.load(loaded, tmp_path / "model.safetensors")
    np.testing.assert_equal(loaded.state_dict(), {path: [0.5, 1]})


# Augmented assignment


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (lambda p: operator.iadd(p, 0.25 * (3 - p)), 2.25),
        (lambda p: operator.isub(p, 1), 1),
        (lambda p: operator.imul(p, 3), 6),
        (lambda p: operator.itruediv(p, 4), 0.5),
        (lambda p: operator.ipow(p, 3), 8),
        (lambda p: operator.imatmul(p, [[5.0]]), 10),
    ],
)
def test_augmented_assignment_updates_a_parameter(update, expected, requires_grad, device):
    p = nn.Parameter([[2.0]], requires_grad)
    with pytest.raises(tr.GraphError, match="no_grad"):
        update(p)
    with tr.no_grad():
        assert update(p) is p
    assert (p.item(), p.requires_grad) == (expected, requires_grad)


class Accumulating(nn.Cell):
    def __init__(self):
        super().__init__(2, 2)
        self.W, self.b, self.h0 = (nn.Parameter(tr.randn(n, 2)) for n in (2, 1, 1))

    def initial_state(self, batch_size):
        return self.h0

    def step(self, x, h):
        z = self.b
        z += x @ self.W
        h += tr.tanh(z)
        return h


@pytest.mark.parametrize("has_graph", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda cell, xs: tr.scan(cell, xs)[1],
        lambda cell, xs: tr.scan(cell, xs, compiled=False)[1],
        lambda cell, xs: cell(xs[1], cell(xs[0])),
        lambda cell, xs: cell.step(xs[1], cell.step(xs[0], cell.h0)),
    ],
)
def test_augmented_assignment_in_a_step_changes_no_leaf(call, has_graph):
    cell, xs = Accumulating(), tr.randn(2, 1, 2)
    weights = cell.state_dict()
    h = (call if has_graph else tr.no_grad()(call))(cell, xs)
    np.testing.assert_equal(cell.state_dict(), weights)
    expected = weights["h0"] + np.tanh(weights["b"] + xs.numpy() @ weights["W"]).sum(0)
    assert_allclose(h.numpy(), expected, atol=1e-6)


# requires_grad


def set_trainable(module, requires_grad):
    for parameter in module.parameters():
        parameter.requires_grad = requires_grad


@both_loops
def test_a_parameter_that_was_frozen_in_the_forward_pass_gets_no_gradient(compiled, device):
    model, xs = nn.Module(), tr.randn(4, 1, 2, requires_grad=True)
    model.rnn, model.head = nn.LSTM(2, 3, compiled=compiled), nn.Linear(3, 1)
    set_trainable(model, False)
    loss = model.head(model.rnn(xs)[0]).sum()
    set_trainable(model, True)
    loss.backward()
    assert [p.grad for p in model.parameters()] == [None] * 14
    assert xs.grad.numpy().all()


@pytest.mark.parametrize("function", [operator.mul, nn.mse_loss, lambda a, b: tr.stack([a, b])])
def test_only_the_uses_that_required_a_gradient_count(function):
    a, b = create_leaf([1.0, 2.0]), create_leaf([3.0, 5.0])
    loss = function(a, b).sum()
    (expected,) = tr.grad(loss, b)
    b.requires_grad = False
    loss = loss + function(a, b).sum()
    b.requires_grad = True
    loss.backward()
    assert_array_equal(b.grad.numpy(), expected.numpy())


def test_only_a_float_leaf_can_change_requires_grad():
    for data in ([1, 2], [True]):
        with pytest.raises(TypeError, match="float"):
            tr.Tensor(data).requires_grad = True
    with pytest.raises(tr.GraphError, match="detach"):
        (create_leaf(1.0) * 2).requires_grad = False


def test_concurrent_backward_calls_all_accumulate():
    layer, x = nn.Linear(500, 500), tr.ones(1, 500)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: layer(x).sum().backward(), range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert [np.unique(p.grad.numpy()).tolist() for p in layer.parameters()] == [[200], [200]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("forward", [lambda x: x > 0, lambda x: (x > 0).astype(np.int8)])
def test_a_primitive_with_a_non_float_forward_has_a_float_gradient(forward, dtype, device):
    spike, x = Elementwise("spike", forward, lambda g, out, x: g), create_leaf([1.0, -1.0], dtype)
    (spike(x) * [-3, 0.5]).sum().backward()
    assert_array_equal(x.grad.numpy(), np.array([-3, 0.5], dtype), strict=True)
    assert (spike(x.detach()) + spike(x.detach())).numpy().tolist() == [2, 0]


def test_dropout_with_one_layer_warns():
    with pytest.warns(UserWarning, match="num_layers=1") as caught:
        nn.LSTM(2, 3, dropout=0.5)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        nn.LSTM(2, 3, 2, dropout=0.5)


# PyTorch tensors as data


def test_a_pytorch_tensor_is_accepted_as_data(device):
    torch = pytest.importorskip("torch")
    source = torch.arange(6.0, requires_grad=True).reshape(2, 3)
    expected = np.arange(6, dtype=np.float32).reshape(2, 3)
    for data in (source, source.to(torch.bfloat16), source.half(), source.T.contiguous().T):
        assert_array_equal(tr.Tensor(data).numpy(), expected, strict=True)
    assert_array_equal(tr.zeros(2, 3).assign(source).numpy(), expected)
    assert_array_equal((tr.ones(2, 3) * source).numpy(), expected)

    linear, layer, embedding = nn.Linear(2, 3, bias=False), nn.GRU(3, 2), nn.Embedding(3, 2)
    linear.load_state_dict({"weight": source})
    assert_array_equal(linear.weight.numpy(), expected)
    for function in (
        lambda convert: layer(convert(source[:, None]), lengths=convert(torch.tensor([1])))[0],
        lambda convert: embedding(convert(torch.tensor([2, 0]))),
        lambda convert: linear.weight[convert(torch.tensor([False, True]))],
        lambda convert: nn.cross_entropy(convert(source), convert(torch.tensor([2, 0]))),
    ):
        assert_array_equal(
            function(lambda x: x).numpy(), function(lambda x: x.detach().numpy()).numpy()
        )
