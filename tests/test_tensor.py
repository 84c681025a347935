"""Tensors: dtypes, copying, repr, devices and error messages."""

import copy
import operator
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rnn as tr
from tinygrad_rnn import nn
from tinygrad_rnn.core.backend import get_array_module

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("data", "options", "dtype"),
    [
        ([1.0], {}, np.float32),
        (1.0, {}, np.float32),
        ([1], {}, np.int64),
        ([True], {}, np.bool_),
        ([1], {"requires_grad": True}, np.float32),
        (np.ones(1), {}, np.float64),
        (np.ones(1, np.float16), {}, np.float32),
        ([0.1], {"dtype": np.float64}, np.float64),
    ],
)
def test_dtype_of_new_tensors(data, options, dtype):
    tensor = tr.Tensor(data, **options)
    assert_array_equal(tensor.numpy(), np.array(data, dtype), strict=True)


@pytest.mark.parametrize(
    "create",
    [
        lambda: tr.Tensor(["a"]),
        lambda: tr.Tensor([1j]),
        lambda: tr.Tensor([1], requires_grad=True, dtype=np.int64),
        lambda: tr.Tensor([1], dtype=np.float16),
        lambda: tr.zeros(1, dtype=np.float16),
        lambda: tr.zeros(1).to(dtype=np.float16),
    ],
)
def test_unsupported_dtypes_raise(create):
    with pytest.raises(TypeError, match="dtype"):
        create()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 - x * 0.5 / 3,
        lambda x: 2**x + x**2,
        lambda x: x * np.float64(2),
        lambda x: np.array([2.0, 3.0]) * x,
        lambda x: x * tr.Tensor([2, 3]),
        lambda x: (x > 1) * 0.5 + x,
        lambda x: tr.where(x > 1, 1.0, 0.0) * x,
        lambda x: x.mean() + x.var(),
        lambda x: tr.concat([x, np.ones(1)]),
        lambda x: tr.stack([x[0], 2.0]),
    ],
)
def test_float32_stays_float32(function):
    x = tr.Tensor([1.0, 2.0], requires_grad=True)
    y = function(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == np.float32


def test_mixed_floats_widen_and_each_gradient_keeps_its_own_dtype():
    a, b = (tr.Tensor([0.1], True, dtype) for dtype in (np.float32, np.float64))
    (a * b).backward()
    assert ((a * b).dtype, a.grad.dtype, b.grad.dtype) == (np.float64, np.float32, np.float64)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64])
def test_integers_are_promoted_to_float32(dtype):
    data = np.array([0, 3, 2], dtype)
    x, exact = tr.Tensor(data), tr.Tensor(data, dtype=np.float32)
    for function in (tr.sigmoid, tr.tanh, tr.exp, tr.softplus, tr.softmax, tr.Tensor.mean):
        assert_array_equal(function(x).numpy(), function(exact).numpy(), strict=True)
    assert x.min().item() == 0
    assert abs(x).numpy().tolist() == [0, 3, 2]
    assert tr.minimum(x, x[::-1]).numpy().tolist() == [0, 3, 0]


def test_functions_take_lists_and_numpy_integers():
    assert tr.minimum([1.0, 2.0], [3.0, 0.0]).numpy().tolist() == [1, 0]
    assert [part.shape for part in tr.split(np.ones(4), np.int64(2))] == [(2,), (2,)]


@pytest.mark.parametrize("function", [operator.mul, operator.matmul])
def test_an_array_on_the_left_gives_a_tensor(function):
    x = tr.Tensor([1.0, 1.0], requires_grad=True)
    y = function(np.array([2.0, 3.0]), x)
    assert isinstance(y, tr.Tensor)
    y.sum().backward()
    assert x.grad.numpy().tolist() == [2, 3]


@pytest.mark.parametrize(
    "create",
    [
        lambda: np.array([3.0], np.float32),
        lambda: np.array([3.0]),
        lambda: pickle.loads(pickle.dumps(np.array([3.0], np.float32))),  # as from a worker process
        lambda: tr.Tensor([3.0]).numpy(),
    ],
)
@pytest.mark.parametrize("function", [lambda c: c, lambda c: tr.Tensor(c, dtype=np.float32)])
def test_changing_an_array_afterwards_does_not_change_the_gradient(create, function):
    w, c = tr.Tensor([1.0], requires_grad=True), create()
    y = w * function(c)
    c[0] = 100
    y.backward()
    assert w.grad.item() == 3


def test_numpy_and_indices_are_copies():
    w, c = tr.Tensor([1.0, 1.0], requires_grad=True), tr.Tensor([3.0, 4.0])
    index = np.array([0])
    y = (w * c)[index]
    c.numpy()[0], np.asarray(c)[0], index[0] = 100, 100, 1
    y.backward()
    assert w.grad.numpy().tolist() == [3, 0]


@pytest.mark.parametrize(
    "function",
    [tr.Tensor, tr.tanh, lambda rows: tr.ones(2) * rows, lambda rows: nn.RNN(2, 2)(rows)],
)
def test_a_list_of_tensors_that_require_grad_raises(function):
    w = tr.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="stack"):
        function([w * 2, w * 3])


@pytest.mark.parametrize(
    ("name", "function", "left", "right"),
    [
        ("add", operator.add, (2, 3), (4,)),
        ("multiply", operator.mul, (2, 3), (3, 2)),
        ("maximum", tr.maximum, (2,), (3,)),
        ("matmul", operator.matmul, (2, 3), (4, 5)),
        ("matmul", operator.matmul, (2, 3), (2, 3)),
        ("matmul", operator.matmul, (3,), (4,)),
        ("matmul", operator.matmul, (), (4,)),
        ("matmul", operator.matmul, (2, 3, 4), (5, 2)),
        ("matmul", operator.matmul, (2, 3, 4), (3, 4, 2)),
        ("concat", lambda a, b: tr.concat([a, b]), (2, 3), (2, 4)),
        ("stack", lambda a, b: tr.stack([a, b]), (2, 3), (3, 2)),
        ("reshape", lambda a, b: a.reshape(b.shape), (2, 3), (4, 2)),
    ],
)
def test_shape_errors_name_the_operation_and_both_shapes(name, function, left, right):
    pattern = ".*".join(re.escape(str(part)) for part in (name, left, right))
    with pytest.raises(ValueError, match=pattern.replace(" ", " ?")):  # NumPy writes (4,2)
        function(tr.zeros(left), tr.zeros(right))


@pytest.mark.parametrize(
    "index",
    [3, -4, [0, 3], (0, [2]), np.array([True, False]), [0, 3, 1], [1, -4, 2], (..., [0, 2, 1])],
)
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError):
        tr.zeros(3, 2)[index]


@pytest.mark.parametrize(
    ("rows", "expected"), [([2, 0, -2], [2, 3, 1]), ([0, -3, 1], [3, 3, 0]), ([0, 1], [1, 2, 0])]
)
def test_separately_indexed_rows_accumulate_their_gradients(rows, expected):
    x = tr.zeros(3, 2, requires_grad=True)
    sum(weight * x[row].sum() for weight, row in enumerate(rows, 1)).backward()
    assert x.grad.numpy().tolist() == [[value, value] for value in expected]


def test_other_errors_name_their_cause():
    with pytest.raises(ValueError, match="no 2 equal parts"):
        tr.split(tr.zeros(3), 2)
    with pytest.raises(ValueError, match="no tensors"):
        tr.stack([])
    with pytest.raises(ValueError, match=r"\(2,\) is not a single number"):
        bool(tr.zeros(2))
    with pytest.raises(tr.GraphError, match="leaf"):
        (tr.ones(1, requires_grad=True) * 2).assign(0)


def test_repr(device):
    w = tr.Tensor([1.0, 2.5], requires_grad=True).named("w")
    device_field = ", device='cuda'" * (device == "cuda")
    assert repr(w) == f"Tensor([1. , 2.5], name='w'{device_field}, requires_grad=True)"
    assert repr(w.sum()) == f"Tensor(3.5{device_field}, op=sum)"
    assert f"{w.sum():.2f}" == "3.50"
    large = repr(tr.zeros(300, 400, dtype=np.float64))
    assert "shape=(300, 400)" in large and "float64" in large and len(large) < 500


def test_a_deep_copy_is_an_independent_leaf():
    w = tr.Tensor([1.0], requires_grad=True).named("w")
    copied = copy.deepcopy(w)
    copied.assign(5)
    (copied * copied).backward()
    assert (w.item(), w.grad, copied.name, copied.grad.item()) == (1, None, "w", 10)


def test_a_seed_reproduces_every_source_of_randomness():
    def draw_samples(seed):
        tr.manual_seed(seed)
        dropped = nn.Dropout()(tr.ones(64))
        tensors = [tr.rand(3), tr.randn(3), dropped, nn.LSTMCell(2, 3, chrono=50).b_f]
        return [x.numpy().tolist() for x in (*tensors, nn.Embedding(2, 2).weight)]

    assert draw_samples(1) == draw_samples(1)
    assert all(a != b for a, b in zip(draw_samples(1), draw_samples(2), strict=True))
    with pytest.raises(ValueError, match="seed"):
        tr.manual_seed(-1)


def test_random_numbers_have_their_distributions():
    uniform, normal = tr.rand(20_000).numpy(), tr.randn(20_000).numpy()
    assert uniform.min() >= 0 and uniform.max() < 1
    assert_allclose([uniform.mean(), uniform.var()], [1 / 2, 1 / 12], atol=0.01)
    assert_allclose([normal.mean(), normal.std()], [0, 1], atol=0.03)


def test_a_seed_gives_the_same_weights_on_every_device(device):
    weights = []
    for device_name in ("cpu", device):
        tr.set_device(device_name)
        tr.manual_seed(3)
        weights.append(nn.LSTM(2, 3, chrono=9).state_dict())
    np.testing.assert_equal(*weights)


def test_unknown_devices_raise(device):
    for function in (tr.set_device, tr.ones(1).to, nn.Linear(1, 1).to):
        with pytest.raises(tr.DeviceError, match="'cpu' or 'cuda'"):
            function("gpu")
    with pytest.raises(tr.DeviceError, match="dtype="):
        nn.Linear(1, 1).to(np.float64)
    assert tr.get_device() == device


def test_a_missing_gpu_says_what_to_install():
    try:
        get_array_module("cuda")
    except tr.DeviceError:
        for function in (tr.set_device, tr.ones(1).to, nn.Linear(1, 1).to):
            with pytest.raises(tr.DeviceError, match="pip install cupy"):
                function("cuda")
    else:
        pytest.skip("a GPU is present")


def test_mixed_devices_raise_and_gradients_flow_through_a_transfer(device):
    if device == "cpu":
        pytest.skip("needs a second device")
    x = tr.Tensor([1.0, 2.0], requires_grad=True, device="cpu")
    with pytest.raises(tr.DeviceError, match=r"add.*'cpu'.*'cuda'"):
        x + tr.ones(2)
    (x.to("cuda") ** 2).sum().backward()
    assert (x.grad.device, x.grad.numpy().tolist()) == ("cpu", [2, 4])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_zero_times_nan_is_nan_in_a_matmul_of_any_size():
    for rows in (1, 2):
        assert np.isnan((tr.zeros(rows, 1) @ tr.Tensor([[np.nan, np.inf]])).numpy()).all()
        assert np.isnan((tr.Tensor([[np.nan], [np.nan]]) @ tr.zeros(1, rows)).numpy()).all()
        assert np.isnan((tr.zeros(rows, 2) @ tr.Tensor([[np.nan] * 3, [1] * 3])).numpy()).all()


def test_assign_rejects_an_extra_axis():
    with pytest.raises(ValueError, match=r"shapes \(1, 3\)"):
        tr.zeros(3).assign(np.ones((1, 3)))
