"""Fused functions and optimizer updates on the CPU match the same operations in NumPy."""

import faulthandler
import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from guards import copy_to_guarded, guard_outputs, needs_linux, run_in_child
from scan_comparison import assert_close

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim
from tinygrad_rnn.core.tensor import wrap_array
from tinygrad_rnn.nn import fusion

pytest.importorskip("llvmlite")
from tinygrad_rnn.compiler.cpu import row_call

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore::RuntimeWarning")
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(row_call, "get_thread_count", lambda: 3)
    monkeypatch.setattr(row_call, "_WORK_PER_THREAD", 1)


def fuse(function):
    return fusion.fused("test", masks=True)(function)


def record_row_calls(patch):
    """A list that gains an item at each call of a compiled pass."""
    calls, call = [], row_call.RowCall.__call__
    patch.setattr(row_call.RowCall, "__call__", lambda *args: (calls.append(1), call(*args))[1])
    return calls


def create_leaf(array):
    """A trainable tensor that keeps the array's strides and address."""
    x = wrap_array(array)
    x.requires_grad = array.dtype.kind == "f"
    return x


def compute_results(function, arrays, transform_seed=None):
    leaves = [create_leaf(array) for array in arrays]
    y = function(*leaves)
    gradient = np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
    gradient = wrap_array(np.asarray(transform_seed(gradient) if transform_seed else gradient))
    actual = tr.grad(y, [x for x in leaves if x.requires_grad], gradient=gradient)
    with tr.no_grad():
        return [x.numpy() for x in (y, function(*leaves), *actual)]


def compute_both_ways(function, *arrays, transform_seed=None, is_compiled=True):
    """The results and gradients from compiled code, and from NumPy."""
    with pytest.MonkeyPatch.context() as patch:
        calls = record_row_calls(patch)
        actual = compute_results(function, arrays, transform_seed)
        assert bool(calls) == is_compiled
        calls.clear()
        patch.setattr(fusion, "can_compile", lambda device: False)
        expected = compute_results(function, arrays, transform_seed)
        assert not calls
    return actual, expected


def assert_matches_numpy(*args, **options):
    assert_close(*compute_both_ways(*args, **options))


def create_normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def create_labels(x):
    return np.arange(x.size // x.shape[-1]).reshape(x.shape[:-1]) * 7 % x.shape[-1]


ELEMENTWISE = {
    "arithmetic": lambda a, b: (a * b - b) / (a * a + 1) - a**2 + 0.3 * -b,
    "activations": lambda a, b: tr.sigmoid(a) * tr.tanh(b) + tr.relu(a) + tr.softplus(a),
    "powers": lambda a, b: (p := tr.exp(a)) ** 1.7 + p**-0.5 + p**0 + 2**a + tr.log(p) + p**b,
    "choices": lambda a, b: tr.where(a > 0, tr.sqrt(a), b) + tr.maximum(a, b) * (a < b),
}
ROW_FUNCTIONS = {
    "softmax": tr.softmax,
    "log_softmax": tr.log_softmax,
    "cross_entropy": lambda x: nn.cross_entropy(x, create_labels(x), reduction="none"),
    "sum": fuse(lambda x: x.sum(-1)),
    "max": fuse(lambda x: x.max(-1)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_functions(name, dtype):
    assert_matches_numpy(
        fuse(ELEMENTWISE[name]),
        create_normal(211, 157, dtype=dtype),
        create_normal(211, 157, dtype=dtype),
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((211, 157), (157,)),
        ((211, 157), (211, 1)),
        ((11_000, 3), (11_000, 1)),
        ((7, 31, 157), (31, 157)),
        ((7, 31, 157), (7, 1, 157)),
        ((1, 33_001), (2, 1, 1)),
        ((2, 33_001), ()),
        ((1, 33_001), (2, 33_001)),
        ((211, 1), (157,)),
        ((7, 31, 1), (7, 1, 157)),
        ((3, 1, 5, 41), (3, 61, 1, 1)),
        ((2, 1, 9001), (1, 2, 9001)),  # threads split the columns
    ],
    ids=str,
)
def test_broadcasting(shapes):
    assert_matches_numpy(
        fuse(lambda a, b: tr.relu(a * b)),
        *(create_normal(*shape, dtype=np.float64) for shape in shapes),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.mse_loss(x[:, 1:, 2:], x[::-1, :-1, :-2]),
        lambda x: nn.mse_loss(x.swapaxes(0, 1), x.swapaxes(0, 1) ** 2, "none"),
        lambda x: nn.mse_loss(x.swapaxes(0, 2), x.swapaxes(0, 2) ** 2),
        lambda x: tr.softmax(x.swapaxes(0, 1)),
        lambda x: tr.softmax(x.swapaxes(1, 2)),
    ],
)
@pytest.mark.parametrize("shape", [(8, 33, 157), (2, 2, 17_001), (201, 13, 18)], ids=str)
def test_views_whose_axes_cannot_be_merged(function, shape):
    assert_matches_numpy(function, create_normal(*shape, dtype=np.float64))


LAYOUTS = {
    "transposed": lambda x: np.ascontiguousarray(x.T).T,
    "time and batch swapped": lambda x: np.ascontiguousarray(x.swapaxes(0, 1)).swapaxes(0, 1),
    "some columns": lambda x: np.concatenate([x, x], -1)[..., 3 : 3 + x.shape[-1]],
    "every other column": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "backwards": lambda x: x[::-1, ::-1],
    "one row": lambda x: np.broadcast_to(x[0, 0], x.shape),
    "one column": lambda x: np.broadcast_to(x[..., :1], x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arguments_and_gradients_may_have_any_strides(layout):
    x, restride = create_normal(3, 5, 19), LAYOUTS[layout]
    for function in (
        tr.log_softmax,
        lambda x: nn.mse_loss(x, x * x, "none"),
        fuse(lambda x: x * x + x),
    ):
        assert_matches_numpy(function, x, transform_seed=restride)
        assert_matches_numpy(lambda x, f=function: f(x) + tr.softmax(x), restride(x))


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_rows_of_any_width(name):
    for width in (1, 2, 3, 7, 16, 17, 31, 4096, 4099, 9000):
        assert_matches_numpy(ROW_FUNCTIONS[name], create_normal(5, width))
    assert_matches_numpy(ROW_FUNCTIONS[name], create_normal(2, 3, 13, dtype=np.float64))


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_any_number_of_rows(name):
    for rows in (1, 2, 23, 47, 48, 49, 100):
        for width in (3, 300):
            assert_matches_numpy(ROW_FUNCTIONS[name], create_normal(rows, width))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 37), 0), ((700, 3), 0), ((3, 4, 17), -2), ((2, 5, 1), 1), ((1, 9), 0), ((4, 3, 2, 5), 1)],
)
def test_softmax_along_another_axis_matches_the_fused_last_axis(shape, axis):
    x = create_normal(*shape, dtype=np.float64)
    for function in (tr.softmax, tr.log_softmax):
        along_axis = functools.partial(function, axis=axis)
        swapped = compute_results(
            lambda x, f=function: f(x.swapaxes(axis, -1)).swapaxes(axis, -1), [x]
        )
        assert_close(compute_results(along_axis, [x]), swapped)
    assert tr.gradcheck(along_axis, x[:2, :2], order=2)


LOSSES = {
    "mse": nn.mse_loss,
    "binary": lambda x, y, reduction: nn.binary_cross_entropy_with_logits(
        x, tr.sigmoid(y), reduction
    ),
    "labels": lambda x, y, reduction: nn.cross_entropy(
        x * y, create_labels(x), reduction=reduction
    ),
    "ignored": lambda x, y, reduction: nn.cross_entropy(x * y, create_labels(x), 0, reduction),
}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_reduction_are_one_node(name, reduction):
    def loss(x, y):
        return LOSSES[name](x, y, reduction)

    for shape in [(5,), (3, 1), (2, 3, 5), (211, 157), (20_000, 2), (2, 20_000)]:
        x, y = create_normal(2, *shape, dtype=np.float64)
        assert_matches_numpy(loss, x, y)
    assert loss(create_leaf(x), create_leaf(y)).node.inputs[0].shape == x.shape
    assert loss(*map(create_leaf, create_normal(2, 3, 5))).dtype == np.float32
    assert tr.gradcheck(lambda x, y: loss(x, y) ** 2, *create_normal(2, 2, 3), order=2)


def test_large_losses_that_are_not_reduced_keep_their_shape():
    x, y = create_normal(2, 211, 157)
    assert_close([nn.mse_loss(x, y, "none").numpy()], [(x - y) ** 2])


def test_second_derivatives_of_a_mean_loss():
    x = create_leaf(create_normal(211, 157, dtype=np.float64))
    (gradient,) = tr.grad(nn.mse_loss(x, np.zeros(x.shape)), x, create_graph=True)
    assert_close([gradient.numpy()], [2 * x.array / x.size])
    assert_close([tr.grad(gradient.sum(), x)[0].numpy()], [np.full(x.shape, 2 / x.size)])


def test_tied_maxima_split_the_gradient():
    assert_matches_numpy(ROW_FUNCTIONS["max"], create_normal(2000, 19).round())


def test_a_long_row_is_summed_accurately():
    sums = ROW_FUNCTIONS["sum"](tr.Tensor(np.full((2, 4_000_001), 0.1, np.float32))).numpy()
    np.testing.assert_allclose(sums, 400_000.1, rtol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [tr.exp, tr.log, tr.sqrt, tr.tanh, tr.sigmoid, tr.softplus])
def test_every_magnitude_is_accurate_down_to_the_denormals(function, dtype):
    info = np.finfo(dtype)
    lowest, highest = np.log(float(info.smallest_subnormal)), np.log(float(info.max))
    logs = np.linspace(lowest - 3, highest + 3, 12_000)
    x = np.concatenate([logs, np.exp(logs), -np.exp(logs), [0, np.inf, -np.inf, np.nan]])
    (actual, *_), (expected, *_) = compute_both_ways(fuse(function), x.astype(dtype))
    np.testing.assert_allclose(
        actual, expected, rtol=6 * info.eps, atol=2 * info.smallest_subnormal
    )


@pytest.mark.parametrize(("dtype", "max_ulps"), [(np.float32, 1), (np.float64, 2)])
def test_any_power_of_any_number(dtype, max_ulps):
    info = np.finfo(dtype)
    smallest, eps, integer_limit = info.smallest_subnormal, info.eps, 2 / info.eps
    edge_cases = [0, smallest, info.tiny / 12, 1e-9, 0.5, 1 - eps / 2, 1, 1 + eps, 1.7, 2, 3, 127]
    edge_cases += [integer_limit - 1, integer_limit, 0.9 * info.max, np.inf, np.nan]
    logs = rng.uniform(np.log(smallest), np.log(info.max), 200)
    x = np.concatenate([edge_cases, np.exp(logs), rng.uniform(0, 2, 200)])
    n = np.concatenate(
        [edge_cases, *(rng.uniform(0, limit, 50) for limit in (2, 200, 3000)), range(30)]
    )
    x, n = np.meshgrid(*(np.concatenate([y, -y]).astype(dtype) for y in (x, n)))
    (actual, *_), _ = compute_both_ways(fuse(lambda x, n: x**n), x, n)
    expected = (x.astype(np.longdouble) ** n.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(actual, expected, rtol=max_ulps * eps, atol=max_ulps * smallest)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_rows_with_infinities_and_nan(name):
    x = create_normal(6, 19)
    x[0, 3], x[1, 5], x[2, 18], x[3], x[4] = -np.inf, np.inf, np.nan, -np.inf, x[4] * 1e4
    actual, expected = compute_both_ways(ROW_FUNCTIONS[name], x)
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(actual[2][[0, 4, 5]], expected[2][[0, 4, 5]], rtol=1e-5, atol=1e-6)


def test_a_branch_not_taken_gives_no_nan_through_fused_functions():
    def function(x):
        return tr.where(np.array([[True], [False]]), tr.softmax(tr.sqrt(x)), 0)

    actual, expected = compute_both_ways(function, np.array([[1.0, 4, 9], [-1, 4, 9]]))
    assert_close(actual, expected)
    assert actual[2][0].all()
    assert not actual[2][1].any()
    x = create_leaf(np.array([[1.0, 4, 9], [-1, 4, 9]]))
    assert not tr.grad(function(x)[:, 0].sum(), x, create_graph=True)[0].numpy()[1].any()


def test_second_derivatives_when_one_argument_comes_from_the_other():
    def function(x):
        return nn.mse_loss(tr.softmax(x * x), x) * x[[1, 1, 0]].max(1).sum()

    assert tr.gradcheck(function, create_normal(2, 3), order=2)


def test_the_gradient_of_only_the_second_argument():
    a, b = map(create_leaf, create_normal(2, 40_000))
    (gradient,) = tr.grad(nn.mse_loss(a, b, "sum"), b)
    np.testing.assert_array_equal(gradient.numpy(), 2 * (b.numpy() - a.numpy()))


def test_the_backward_pass_is_compiled_too(monkeypatch):
    x = create_leaf(create_normal(3, 5))
    y = tr.softmax(x)[0, 0]
    monkeypatch.setattr(row_call.RowCall, "__call__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.backward()


def test_huge_rows_are_recomputed_and_not_saved():
    x = create_leaf(create_normal(3, 700_001))
    for function in (tr.softmax, ROW_FUNCTIONS["cross_entropy"]):
        y = function(x)
        assert not any(
            array.size == x.size and array is not x.array and array is not y.array
            for array in y.node.params["saved"]
        )
        assert_matches_numpy(function, x.array)


def test_no_graph_is_built_unless_a_gradient_is_required():
    x = create_leaf(create_normal(211, 157))
    with tr.no_grad():
        assert not tr.softmax(x).requires_grad
    assert not tr.softmax(x.detach()).requires_grad


def test_setting_requires_grad_after_the_forward_pass_has_no_effect():
    a, b = tr.Tensor([1.0, 2], requires_grad=True), tr.Tensor([3.0, 5])
    loss = nn.mse_loss(a, b)
    b.requires_grad = True
    loss.backward()
    assert (a.grad.numpy().tolist(), b.grad) == ([-2, -3], None)


def test_an_empty_batch_runs_in_numpy():
    assert_matches_numpy(tr.softmax, create_normal(0, 157), is_compiled=False)


def test_arguments_on_different_devices_are_rejected(gpu):
    with pytest.raises(tr.DeviceError):
        nn.mse_loss(tr.ones(3, device="cpu"), tr.ones(3))


def test_second_derivatives_are_masked_through_fused_functions():
    x, log, sqrt = create_leaf(np.array([-1.0, 4])), fuse(tr.log), fuse(tr.sqrt)
    (gradient,) = tr.grad(tr.where(x > 0, log(sqrt(x)), 0).sum(), x, create_graph=True)
    np.testing.assert_allclose(gradient.numpy(), [0, 1 / 8])


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_nan_input_gives_a_nan_gradient(create_graph):
    x = create_leaf(np.array([np.nan, 1]))
    loss = nn.mse_loss(x, np.zeros(2), "sum")
    (gradient,) = tr.grad(loss, x, create_graph=create_graph)
    np.testing.assert_array_equal(gradient.numpy(), [np.nan, 2])


def test_backward_after_a_parameter_update_is_rejected():
    w = nn.Parameter(create_normal(40)).named("w")
    loss = tr.log_softmax(w).sum()
    w.assign(0)
    with pytest.raises(tr.GraphError, match="'w' was updated"):
        loss.backward()


def test_other_processors_vector_widths(processor):
    # New fused functions, so that no call compiled for another processor is reused.
    assert_matches_numpy(fuse(tr.log_softmax), create_normal(19, 37))
    assert_matches_numpy(fuse(ELEMENTWISE["choices"]), *create_normal(2, 3, 2051))


@needs_linux
@pytest.mark.parametrize("at_end", [True, False])
def test_no_access_is_out_of_bounds(at_end):
    apply_mask = fuse(lambda x, mask: tr.where(mask, x, 0))

    def run():
        relocate = functools.partial(copy_to_guarded, at_end=at_end)
        for width in (3, 17, 4099):
            x, mask = relocate(create_normal(2, width)), relocate(create_normal(2, width) > 0)
            for function in ROW_FUNCTIONS.values():
                compute_results(function, [x], relocate)
            compute_results(apply_mask, [x, mask], relocate)
            compute_results(lambda x: nn.mse_loss(x, x[::-1]), [x], relocate)

    run()  # compile once, in the parent
    assert run_in_child(lambda: (guard_outputs(at_end), run())) == 0


@needs_linux
def test_guard_pages_detect_an_overrun():
    def overrun():
        faulthandler.disable()
        guard_outputs(at_end=True, missing_bytes=4)
        nn.mse_loss(tr.ones(17), tr.ones(17), "none")

    assert run_in_child(overrun) == -11


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("optimizer_type", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (optim.RMSprop, {}),
        (optim.Adam, {"weight_decay": 0.1}),
        (optim.AdamW, {}),
    ],
)
def test_compiled_optimizers_match_numpy_bitwise(optimizer_type, options, dtype, monkeypatch):
    start, first, second = create_normal(3, 131, 71, dtype=dtype)
    gradients = [first, np.broadcast_to(first[0, 0], first.shape), LAYOUTS["transposed"](second)]

    def run():
        early, late = (nn.Parameter(start, dtype=dtype) for _ in range(2))
        optimizer = optimizer_type([early, late], lr=0.1, **options)
        for step, gradient in enumerate(gradients):
            early.grad, late.grad = wrap_array(gradient), wrap_array(gradient) if step else None
            optimizer.step()
            optimizer.lr /= 2
        return [early.numpy(), late.numpy(), *optimizer.state_dict()["moments"].values()]

    with monkeypatch.context() as patch:
        patch.setattr(optim, "can_compile", lambda device: False)
        expected = run()
    calls = record_row_calls(monkeypatch)
    for actual, reference in zip(run(), expected, strict=True):
        np.testing.assert_array_equal(actual, reference, strict=True)
    assert len(calls) == 5


@pytest.mark.parametrize("step", [2, -1])
def test_an_optimizer_takes_a_strided_gradient(step):
    w, gradient = nn.Parameter(np.zeros(10_001, np.float32)), create_normal(20_002)[::step][:10_001]
    w.grad = wrap_array(gradient)
    optim.SGD([w], lr=1).step()
    np.testing.assert_array_equal(w.numpy(), -gradient)


def test_several_python_threads_at_once():
    arrays = [create_normal(3 + i, 11, dtype=np.float64) for i in range(4)] * 10
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: compute_results(tr.log_softmax, [x]), arrays))
    for x, result in zip(arrays, actual, strict=True):
        assert_close(result, compute_both_ways(tr.log_softmax, x)[1])


def test_changing_sizes_and_numbers_compiles_nothing():
    def run(size):
        compute_results(lambda x: tr.softmax(x * (1 / size)), [create_normal(size, size)])
        return row_call._compile_row_pass.cache_info().misses

    assert run(200) == run(201) == run(333)


def test_without_llvmlite_fused_functions_run_in_numpy():
    script = (
        "import sys; sys.modules['llvmlite'] = None\n"
        "import tinygrad_rnn as tr\n"
        "print(tr.softmax(tr.exp(tr.zeros(10_000, 4))).max().item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0.25\n"
