"""Optimizers and gradient clipping."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim

pytestmark = pytest.mark.usefixtures("device")

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.1, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
]
OPTIMIZER_TYPES = [optim.SGD, optim.RMSprop, optim.Adam, optim.AdamW]


def create_parameter_with_gradient(gradient):
    parameter = nn.Parameter(np.zeros(np.shape(gradient)))
    parameter.grad = tr.Tensor(gradient, dtype=np.float32)
    return parameter


def take_step(layer, optimizer):
    optimizer.zero_grad()
    (layer([[1, 2], [3, 5]]) ** 2).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_steps_and_clipping_match_pytorch(name, settings, dtype, tolerance):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in [(), (3, 2), (201, 200), (0,)]]
    parameters = [tr.Tensor(array.T, requires_grad=True) for array in arrays]
    torch_parameters = [torch.tensor(array.T, requires_grad=True) for array in arrays]
    optimizer = getattr(optim, name)(iter(parameters), **settings)
    reference = getattr(torch.optim, name)(torch_parameters, **settings)
    for step in range(6):
        optimizer.zero_grad()
        reference.zero_grad()
        for a, b in list(zip(parameters, torch_parameters, strict=True))[
            step % 2 :
        ]:  # one skips every other step
            g = np.asarray(rng.uniform(1, 2, a.shape[::-1]) * rng.choice([-1, 1]), dtype).T
            a.grad, b.grad = tr.Tensor(g), torch.tensor(g)
        max_norm = 1000 if step % 3 else 100
        norm = torch.nn.utils.clip_grad_norm_(torch_parameters, max_norm).item()
        assert optim.clip_grad_norm(parameters, max_norm) == pytest.approx(norm, rel=tolerance)
        optimizer.step()
        reference.step()
        optimizer.lr *= 0.9
        reference.param_groups[0]["lr"] *= 0.9
    for a, b in zip(parameters, torch_parameters, strict=True):
        assert_allclose(a.numpy(), b.detach().numpy(), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("optimizer_type", OPTIMIZER_TYPES)
def test_a_step_descends_and_mutates_no_array_of_a_graph(optimizer_type):
    w = nn.Parameter([1.0, -2.0])
    old = w.detach()
    (w * w).sum().backward()
    optimizer_type([w], lr=np.float64(0.01), weight_decay=0.1).step()
    assert (old.numpy().tolist(), w.grad.numpy().tolist()) == ([1, -2], [2, -4])
    assert w.dtype == np.float32 and all(abs(w.numpy()) < [1, 2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("optimizer_type", OPTIMIZER_TYPES)
def test_a_non_finite_gradient_raises_with_its_name_and_changes_nothing(optimizer_type, non_finite):
    model = nn.Module()
    model.head = nn.Linear(2, 2)
    optimizer = optimizer_type(model.parameters())
    take_step(model.head, optimizer)
    model.head.bias.grad = tr.Tensor([1, non_finite])

    def get_snapshot():
        return model.state_dict(), optimizer.state_dict(), model.head.weight.grad.numpy()

    before = get_snapshot()
    for operation in (optimizer.step, lambda: optim.clip_grad_norm(model.parameters(), 1e-3)):
        with pytest.raises(FloatingPointError, match=r"head\.bias"):
            operation()
    assert_equal(get_snapshot(), before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scale", "clipped"),
    [
        (1e20, [0.6, 0.8]),
        (1e37, [0.6, 0.8]),
        (0.125, [0.375, 0.5]),
        (1e-30, [3e-30, 4e-30]),
        (0, 0),
    ],
)
def test_clipping_at_the_limits_of_float32(scale, clipped):
    w = create_parameter_with_gradient([3 * scale, 4 * scale])
    assert_allclose(optim.clip_grad_norm([w], 1), 5 * scale, 1e-6)
    assert_allclose(w.grad.numpy(), clipped, 1e-6)
    assert w.grad.dtype == np.float32


def test_clipping_scales_a_shared_gradient_once():
    a, b = nn.Parameter([0.0, 0.0]), nn.Parameter([0.0, 0.0])
    ((a + b) * 10).sum().backward()
    optim.clip_grad_norm([a, b, a], 1)
    assert_allclose([a.grad.numpy(), b.grad.numpy()], 0.5, 1e-6)


def test_moments_follow_the_parameters_device_and_dtype(device):
    results = []
    for initial_placement in ({"device": "cpu", "dtype": np.float32}, {"dtype": np.float64}):
        tr.manual_seed(0)
        layer = nn.Linear(2, 2).to(**initial_placement)
        optimizer = optim.Adam(layer.parameters(), 0.1)
        take_step(layer, optimizer)
        take_step(layer.to(device, np.float64), optimizer)
        results.append(optimizer.state_dict()["moments"]["0.m"])
    assert_allclose(*results, 1e-5, strict=True)


def test_state_dict_and_load_state_dict_copy_the_moments():
    layer = nn.Linear(2, 2)
    optimizer = optim.Adam(layer.parameters())
    take_step(layer, optimizer)
    state = optimizer.state_dict()
    first = state["moments"]["0.m"].copy()
    take_step(layer, optimizer)
    optimizer.load_state_dict(state)
    take_step(layer, optimizer)
    assert_equal(state["moments"]["0.m"], first)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: optim.SGD([]), ValueError, "no parameters"),
        (lambda w: optim.SGD(nn.Linear(1, 1)), TypeError, r"parameters\(\)"),
        (lambda w: optim.SGD([w * 2]), ValueError, "leaf"),
        (lambda w: optim.SGD([w], lr=-1), ValueError, "lr"),
        (lambda w: optim.Adam([w], lr=np.nan), ValueError, "lr"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), ValueError, "betas"),
        (lambda w: optim.clip_grad_norm([w], -1), ValueError, "max_norm"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(create_parameter_with_gradient([1.0]))


@pytest.mark.parametrize("max_norm", [0.1, 100])
def test_a_gradient_that_becomes_nan_after_clipping_raises(max_norm, device):
    w, scale = tr.Tensor([1.0, 2.0], requires_grad=True), tr.Tensor(3.0, requires_grad=True)
    (w * scale).sum().backward()
    optim.clip_grad_norm([w, scale], max_norm)
    (w * np.nan).sum().backward()
    with pytest.raises(FloatingPointError):
        optim.SGD([w, scale], lr=0.1).step()
    assert w.numpy().tolist() == [1, 2]


def test_a_users_optimizer_gets_all_of_a_large_parameter():
    class UnitSteps(optim.Optimizer):
        def change(self, w, g, t):
            return g / np.sqrt((g * g).sum())

    weight = nn.Parameter(np.zeros((1000, 1000)))
    weight.grad = tr.ones(1000, 1000)
    UnitSteps([weight]).step()
    np.testing.assert_allclose(weight.numpy(), -1e-3, rtol=1e-6)
