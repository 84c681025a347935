"""Composed operations: values and two orders of derivative against PyTorch, NumPy and gradcheck."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rnn as tr
from tinygrad_rnn import nn

inf = math.inf
# Zeros, ties, and the bounds of `clip`.
VALUES = [[0, 0.5, -1.5, 0.5, 2], [1, 0, -0.25, 0, 2.5], [3, -2, 0.75, 1.25, -0.5]]
INDICES = np.array([[0, 0, 4], [3, 1, 1], [2, 2, 2]])


def create_case(name, *args):
    return lambda x: getattr(tr, name)(x, *args), lambda torch, x: getattr(torch, name)(x, *args)


CASES = {
    **{x: create_case(x) for x in ("sin", "cos", "abs", "sign", "round", "floor", "expm1")},
    **{x: create_case(x, 1) for x in ("cumsum", "cumprod", "logsumexp", "logcumsumexp", "tril")},
    "triu": create_case("triu", -1),
    "roll": create_case("roll", (1, -7), (0, 1)),
    "flip": create_case("flip", (1,)),
    "log1p": (lambda x: tr.log1p(x + 2.5), lambda torch, x: torch.log1p(x + 2.5)),
    "silu": (tr.silu, lambda torch, x: torch.nn.functional.silu(x)),
    "gelu": (tr.gelu, lambda torch, x: torch.nn.functional.gelu(x)),
    "log_sigmoid": (tr.log_sigmoid, lambda torch, x: torch.nn.functional.logsigmoid(x)),
    "clip": create_case("clip", -0.5, 1),
    "std": (lambda x: x.std(1), lambda torch, x: x.std(1, correction=0)),
    "prod": (lambda x: x.prod(1, keepdims=True), lambda torch, x: x.prod(1, keepdim=True)),
    "prod of all": (lambda x: x[::2].prod(), lambda torch, x: x[::2].prod()),
    "pad": (
        lambda x: tr.pad(x, ((0, 1), (2, 1)), constant_values=0.3),
        lambda torch, x: torch.nn.functional.pad(x, (2, 1, 0, 1), value=0.3),
    ),
    "take_along_axis": (
        lambda x: tr.take_along_axis(x, INDICES, 1),
        lambda torch, x: x.gather(1, torch.tensor(INDICES)),
    ),
}


def differentiate_twice(function, x, grad, tanh):
    y = function(x)
    (first,) = grad(tanh(y).sum() + (x**3).sum() / 100, [x], create_graph=True)
    (second,) = grad(tanh(first / 4).sum(), [x])
    return y, first, second


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_match_pytorch(name, device):
    torch = pytest.importorskip("torch")
    ours, theirs = CASES[name]
    x = torch.tensor(VALUES, dtype=torch.float64, requires_grad=True)
    expected = differentiate_twice(lambda x: theirs(torch, x), x, torch.autograd.grad, torch.tanh)
    for dtype, tolerance in [(np.float64, 1e-12), (np.float32, 1e-5)]:
        x = tr.Tensor(VALUES, requires_grad=True, dtype=dtype)
        actual = differentiate_twice(ours, x, tr.grad, tr.tanh)
        (tr.tanh(ours(x)).sum() + (x**3).sum() / 100).backward()
        for a, b in zip([*actual, x.grad], [*expected, expected[1]], strict=True):
            assert (a.shape, a.dtype, a.device) == (b.shape, dtype, device)
            assert_allclose(a.numpy(), b.detach().numpy(), tolerance, tolerance)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["logsumexp", "logcumsumexp", "cumprod", "cumsum"])
def test_extreme_values_match_pytorch(name, dtype):
    torch = pytest.importorskip("torch")
    big = float(np.finfo(dtype).max) ** 0.75
    rows = [[-inf] * 4, [-inf, 0, -inf, -inf], [1, inf, inf, 2], [np.nan, -inf, inf, 1]]
    rows += [[1000, 1000, -1000, 999], [1 / big, 1, big, big], [0, 1, big, big]]
    x = np.array(rows, dtype)
    expected = getattr(torch, name)(torch.tensor(x), 1).numpy()
    assert_allclose(getattr(tr, name)(x, 1).numpy(), expected, 1e-6, strict=True)


@pytest.mark.parametrize("function", [tr.logsumexp, lambda x, i: tr.logcumsumexp(x, i)[:, -1]])
def test_masked_scores_get_gradient_zero(function):
    x = tr.Tensor([[-inf, -inf, 0, 0, -inf], [1000, 1000, -inf, -inf, -1000]], requires_grad=True)
    function(x, 1).sum().backward()
    assert x.grad.tolist() == [[0, 0, 0.5, 0.5, 0], [0.5, 0.5, 0, 0, 0]]


def test_gelu_is_accurate_in_both_tails():
    x = np.linspace(-37, 37, 1001)
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x]
    assert_allclose(tr.gelu(x).numpy(), expected, 1e-12)
    assert_allclose(tr.gelu(x[470:]).numpy(), expected[470:], 3e-15)


@pytest.mark.parametrize("length", range(1, 8))
def test_cumprod_has_right_gradients_at_zeros(length):
    x = np.random.default_rng(length).uniform(0.5, 1.5, (length, 3))
    x[length // 2, :2], x[-1, 0] = 0, 0
    assert tr.gradcheck(lambda x: tr.cumprod(x, 0), x, order=2)


@pytest.mark.parametrize("function", [tr.cumprod, tr.logcumsumexp, tr.Tensor.prod])
def test_memory_is_linear_in_the_length(function):
    peaks = []
    for length in (2**12, 2**16):
        x = tr.ones(length, requires_grad=True)
        tracemalloc.start()
        function(x).sum().backward()
        peaks.append(tracemalloc.get_traced_memory()[1] / length)
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_float32_cumsum_does_not_drift():
    assert tr.cumsum(tr.full(10**6, 0.1, dtype=np.float32))[-1].item() == pytest.approx(1e5, 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_std_of_equal_numbers_has_gradient_zero(dtype, device):
    x = tr.Tensor([[0.1] * 3, [0] * 3, [1e30] * 3], requires_grad=True, dtype=dtype)
    (first,) = tr.grad(x.std(1).sum(), x, create_graph=True)
    assert x.std(1).tolist() == [0, 0, 0]
    assert not first.any() and not tr.grad(first.sum(), x)[0].any()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_std_of_extreme_magnitudes(scale):
    x = tr.Tensor([scale, 3 * scale], requires_grad=True)
    x.std().backward()
    assert_allclose([x.std().item() / scale, *x.grad.tolist()], [1, -0.5, 0.5], 1e-6)


NUMPY_CALLS = [
    *(np.sin, np.cos, np.sign, np.round, np.rint, np.floor, np.expm1),
    *(np.cumsum, np.cumprod, np.std, np.prod, np.squeeze, np.flip, np.tril, np.triu),
    lambda x: np.log1p(abs(x)),
    lambda x: np.clip(x, -0.5, None),
    lambda x: np.clip(0.1, x[0] - 1, x[1] + 3),
    lambda x: np.prod(x, (2, 0), keepdims=True),
    lambda x: np.prod(x[:0], 0),
    lambda x: np.cumprod(x[:0], axis=0),
    lambda x: np.std(x, axis=(0, -1)),
    lambda x: np.roll(x, 4),
    lambda x: np.pad(x[0], 1),
    lambda x: np.pad(x[0], (0, 2), constant_values=((1, 2), (3, 4))),
    lambda x: np.take_along_axis(x, np.array([[[-1, 0]]]), 2),
    lambda x: np.einsum("ijk,ljk", x, x),
    lambda x: x.mT.flatten(),
    lambda x: x.transpose(np.array([2, 0, 1])),
]


@pytest.mark.parametrize("function", NUMPY_CALLS)
def test_numpys_function_runs_ours(function, device):
    x = np.random.default_rng(0).standard_normal((2, 1, 3))
    y = function(tr.Tensor(x, requires_grad=True))
    assert y.requires_grad
    assert_allclose(y.numpy(), function(x), 1e-13, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int64])
@pytest.mark.parametrize("name", ["cumsum", "prod", "tril", "flip", "std", "any", "all"])
def test_integers_and_booleans_match_numpy(name, dtype, device):
    x = np.array([[2, 0, -1], [1, 3, 4]]).astype(dtype)
    function = getattr(tr, name, None) or getattr(tr.Tensor, name)
    actual, expected = function(tr.Tensor(x)).numpy(), getattr(np, name)(x)
    assert actual.dtype.kind == expected.dtype.kind
    assert_allclose(actual, expected, 1e-6)


EINSUMS = {
    "ij,jk": [(2, 3), (3, 2)],
    "bhk,bhv->bhkv": [(2, 1, 2), (2, 1, 3)],
    "bkv,bk->bv": [(2, 2, 3), (2, 2)],
    "...ij,...jk->...ik": [(2, 1, 1, 2), (3, 2, 2)],
    "i...,i...": [(2, 3), (2, 1)],
    "ii": [(3, 3)],
    "iji->ji": [(2, 3, 2)],
    "...ii,i->...": [(2, 2, 2), (2,)],
    "i,ij,j,->": [(2,), (2, 3), (3,), ()],
    "ij,ij->i": [(2, 1), (2, 3)],
    "Ba, aC": [(2, 3), (3, 1)],
    "ij,jk->ki": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum_matches_numpy(subscripts, device):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.standard_normal(shape)) for shape in EINSUMS[subscripts]]
    actual = tr.einsum(subscripts, *map(tr.Tensor, arrays))
    assert_allclose(actual.numpy(), np.einsum(subscripts, *arrays), 1e-12, strict=True)
    if device == "cpu":
        assert tr.gradcheck(lambda *xs: tr.tanh(tr.einsum(subscripts, *xs)), *arrays, order=2)


@pytest.mark.parametrize(
    "subscripts", ["ij", "ij,ij,ij", "i,ij", "ij,jk", "ii,ij", "ij,ij->k", "ij,ij->ii", "i1,ij"]
)
def test_einsum_rejects_what_numpy_rejects(subscripts):
    for einsum in (np.einsum, tr.einsum):
        with pytest.raises(ValueError, match="einsum" if einsum is tr.einsum else None):
            einsum(subscripts, np.ones((2, 3)), np.ones((2, 3)))


def test_constants(device):
    x = tr.ones(2, dtype=np.float64, requires_grad=True)
    for actual, expected in [
        (tr.eye(2, 3), np.eye(2, 3, dtype=np.float32)),
        (tr.arange(3), np.arange(3)),
        (tr.arange(1, 2, 0.5), np.float32([1, 1.5])),
        (tr.full((1, 2), 7, requires_grad=True), np.float32([[7, 7]])),
        (tr.full(2, 0.1) * x, np.float64([0.1, 0.1])),
        (tr.zeros_like(x * inf), np.zeros(2)),
        (tr.ones_like(x > 2), np.ones(2, bool)),
        (tr.ones_like(x, dtype=np.int64), np.ones(2, np.int64)),
        (tr.one_hot([[2], [0]], 3), np.float32([[[0, 0, 1]], [[1, 0, 0]]])),
        (tr.clip(x, np.nan, 2), np.full(2, np.nan)),
    ]:
        assert actual.device == device
        assert_array_equal(actual.numpy(), expected, strict=True)
    assert not tr.ones_like(x).requires_grad
    assert tr.grad(tr.full((3, 2), x).sum(), x)[0].tolist() == [3, 3]


def test_an_integer_tensor_is_an_index(device):
    index = tr.Tensor([[0.0, 3.0, 1.0]], requires_grad=True).argmax(-1)
    assert ("abc"[index], [*range(index)], tr.arange(4)[index:].tolist()) == ("b", [0], [1, 2, 3])
    assert tr.ones(2, 3)[index].shape == (1, 3)


def test_axes_may_be_an_array():
    x, axes = tr.ones(2, 3, 4), np.array([0, -1])
    assert x.sum(axes).tolist() == [8, 8, 8]
    assert x.mean(axes).shape == x.std(axes).shape == tr.logsumexp(x, axes).shape == (3,)


def test_size_is_a_usable_int():
    x = tr.ones(2, 3, dtype=np.float64)
    assert (json.dumps(x.size), (x / x.size).sum().item()) == ("6", pytest.approx(1, 1e-15))
    assert (np.ones(1, np.float32) / x.size).dtype == np.float32
    assert (tr.sqrt(x.size) * x).max().item() == math.sqrt(6)
    assert "view" not in dir(x)


def test_no_grad_decorates_without_brackets():
    x = tr.ones(1, requires_grad=True)
    double = tr.no_grad(lambda x: 2 * x)
    assert not double(x).requires_grad and not double(x).requires_grad
    assert (2 * x).requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.size(0), TypeError, r"x\.shape\[axis\]"),
        (lambda x: x.sum(dim=1, keepdim=True), TypeError, "use axis=.*use keepdims="),
        (lambda x: tr.softmax(x, dim=1), TypeError, "use axis="),
        (lambda x: tr.stack([x], dim=1), TypeError, "use axis="),
        (lambda x: x.unsqueeze(0), AttributeError, "None"),
        (lambda x: x.view(-1), AttributeError, "reshape"),
        (lambda x: x.tanh(), AttributeError, r"tr\.tanh"),
        (lambda x: tr.cat([x]), AttributeError, r"tr\.concat"),
        (lambda x: nn.ModuleList(), AttributeError, "a list"),
        (lambda x: "abc"[x[0, 0]], TypeError, "integer tensor"),
        (lambda x: x.squeeze(0), ValueError, "size 1"),
        (lambda x: x[0].mT, ValueError, "2 axes"),
        (lambda x: tr.pad(x, (1, 1, 0, 0)), ValueError, "pad_width"),
        (lambda x: tr.pad(x, -1), ValueError, "pad_width"),
        (lambda x: tr.roll(x, 0.5), TypeError, "shift"),
        (lambda x: tr.take_along_axis(x, [0], 1), ValueError, "number of axes"),
        (lambda x: tr.one_hot([-1], 3), IndexError, "out of range"),
    ],
)
def test_errors_name_the_cause_or_our_spelling(call, error, message):
    with pytest.raises(error, match=message):
        call(tr.ones(2, 3))
