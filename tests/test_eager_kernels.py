"""Eager matmuls, reductions, joins and index gradients match NumPy at every size."""

import itertools
import tracemalloc

import numpy as np
import pytest

import tinygrad_rnn as tr
from tinygrad_rnn.core.tensor import wrap_array

rng = np.random.default_rng(0)


def multiply(a, b):
    """a @ b as tensors that keep the arrays' strides and dtypes."""
    return (wrap_array(a) @ wrap_array(b)).numpy()


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1001, 67, 130), (130, 67, 1001), (67, 1001, 130), (1, 2000, 3001), (9, 70_001, 9)],
)
def test_matmul_matches_numpy(m, k, n):
    a, b = rng.standard_normal((k, m)).T, rng.standard_normal((k, n))
    np.testing.assert_allclose(multiply(a, b), a @ b, rtol=0, atol=1e-11)


@pytest.mark.parametrize("depth", [2**14, 2**14 + 1, 2**15, 300_001])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 3), (7, 17)])
def test_a_long_inner_axis_is_summed_accurately(rows, columns, depth):
    a, b = (rng.integers(-3, 4, shape) for shape in [(rows, depth), (depth, columns)])
    a, b = a.astype(np.float32), b.astype(np.float32)
    np.testing.assert_array_equal(multiply(a, b), np.einsum("ik,kj", a, b), strict=True)
    a, b = rng.random(a.shape, np.float32), rng.random(b.shape, np.float32)
    expected = np.einsum("ik,kj", a, b, dtype=np.float64)
    np.testing.assert_allclose(multiply(a, b), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7, 90, 80), (7, 80, 100)),
        ((90, 80), (7, 80, 100)),
        ((6, 1, 90, 80), (3, 80, 100)),
        ((2, 300, 80), (2, 80, 200)),
        ((40, 1, 300), (40, 300, 100)),
        ((7, 190, 1), (7, 1, 101)),
        ((190, 1), (7, 1, 101)),
        ((2, 3, 1), (2, 1, 4)),
        ((0, 2000), (2000, 600)),
        ((0, 9, 2000), (1, 2000, 600)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_batched_matmul_matches_numpy(a, b, dtype):
    a, b = rng.integers(9, size=a).astype(dtype), rng.integers(9, size=b[::-1]).astype(dtype).T
    np.testing.assert_array_equal(multiply(a, b), a @ b, strict=True)


@pytest.mark.parametrize(("depth", "other"), [(1, (4, 1)), (1, (3, 200)), (200, (4, 200))])
def test_a_batched_matmul_error_names_the_shapes(depth, other):
    with pytest.raises(ValueError, match=rf"matmul of shapes \(3, 200, {depth}\) and"):
        tr.ones(3, 200, depth) @ tr.ones(*other, 300)


@pytest.mark.parametrize("dtypes", ["ff", "dd", "fd", "df", "ll"])
@pytest.mark.parametrize(("side", "depth"), [(170, 170), (50, 3000)])
def test_matmul_has_numpys_dtype(dtypes, side, depth):
    a, b = (rng.integers(-9, 9, (side, depth)).astype(kind) for kind in dtypes)
    np.testing.assert_array_equal(multiply(a, b.T), a @ b.T, strict=True)


@pytest.mark.parametrize("rows", [1, 2, 40, 3001])
@pytest.mark.parametrize("columns", [1, 2, 50, 2003])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_outer_product_keeps_every_nan(rows, columns):
    for x, y in [(0, np.nan), (np.inf, 0), (2, 3)]:
        a, b = rng.integers(3, size=(rows, 1)) * 1.0, rng.integers(3, size=(1, columns)) * 1.0
        a[-1, 0], b[0, 0] = x, y
        np.testing.assert_array_equal(multiply(a, b), np.outer(a, b), strict=True)


@pytest.mark.parametrize(
    "shape",
    [(3001, 7, 3), (1, 20_000, 1), (2, 601, 500), (1, 1, 70_000), (3, 625, 5), (30, 47, 48)],
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])
@pytest.mark.parametrize(("method", "limit"), [("sum", 3), ("max", 10**6)])
def test_large_sums_and_maxima_match_numpy(shape, dtype, method, limit):
    x = rng.integers(-limit, limit, size=shape).astype(dtype)
    axes = [(), (0,), (1,), (0, 1), (1, 0), (0, 2), (0, 1, 2), (2,), (1, 2)]
    for array, axis, keepdims in itertools.product((x, x.T), axes, (False, True)):
        actual = getattr(wrap_array(array), method)(axis, keepdims=keepdims).numpy()
        expected = getattr(array, method)(axis, keepdims=keepdims)
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_any_set_of_axes_is_reduced():
    x = rng.integers(-9, 9, size=(6, 5, 1, 9, 11)).astype(np.float32)
    for axis in (a for n in range(6) for a in itertools.combinations(range(5), n)):
        np.testing.assert_array_equal(tr.Tensor(x).sum(axis).numpy(), x.sum(axis), strict=True)
        np.testing.assert_array_equal(tr.Tensor(x).max(axis).numpy(), x.max(axis), strict=True)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_or_an_infinity_stays_in_its_column_of_a_large_sum_or_maximum():
    x = np.ones((9001, 4), np.float32)
    x[5, :3], x[-1, 1] = (np.nan, np.inf, np.inf), -np.inf
    np.testing.assert_array_equal(tr.Tensor(x).sum(0).numpy(), [np.nan, np.nan, np.inf, 9001])
    np.testing.assert_array_equal(tr.Tensor(x).max(0).numpy(), [np.nan, np.inf, np.inf, 1])


def test_equal_columns_have_equal_sums():
    x = rng.random((3000, 1), np.float32).repeat(37, axis=1)
    (actual,) = np.unique(tr.Tensor(x).sum(0).numpy())
    assert actual == pytest.approx(x[:, 0].sum(dtype=np.float64), rel=1e-6)


def test_a_long_row_is_summed_accurately():
    result = tr.Tensor(np.full((2, 4_000_001), 0.1, np.float32)).sum(1).numpy()
    np.testing.assert_allclose(result, 400_000.1, rtol=2e-5)
    result = tr.Tensor(np.full((2, 2_000_000), 0.1, np.float32)).sum().numpy()
    np.testing.assert_allclose(result, 400_000, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_large_arrays_are_joined_as_in_numpy(axis):
    a, b = rng.random((2, 2, 601, 700), np.float32)
    for parts in ([a], [a, b, a], [a, b.astype(np.float64)], [a, b > 0.5]):
        tensors = [tr.Tensor(part) for part in parts]
        for join, numpy_join in [(tr.concat, np.concatenate), (tr.stack, np.stack)]:
            expected = numpy_join(parts, axis)
            np.testing.assert_array_equal(join(tensors, axis).numpy(), expected, strict=True)
    parts = [a, b.take([], axis), b.take([1], axis)]
    np.testing.assert_array_equal(tr.concat(parts, axis).numpy(), np.concatenate(parts, axis))


@pytest.mark.parametrize("join", [tr.concat, tr.stack])
@pytest.mark.parametrize("shape", [(1000, 1), (700,), ()])
def test_joining_mismatched_shapes_does_not_broadcast(join, shape):
    with pytest.raises(ValueError, match=r"of shapes \(1000, 700\) and"):
        join([tr.zeros(1000, 700), tr.zeros(shape)])


def test_errors_name_mismatched_shapes_and_out_of_range_ids():
    with pytest.raises(ValueError, match=r"add of shapes \(900, 900\) and \(901, 900\)"):
        tr.zeros(900, 900) + tr.zeros(901, 900)
    with pytest.raises(IndexError, match="900 is out of bounds"):
        tr.zeros(900, 900)[np.arange(901)]


@pytest.mark.parametrize(
    ("shape", "indices"),
    [
        ((7001, 131), [np.s_[:, 10:75]]),
        ((7001, 131), [np.s_[:, 90:], np.s_[..., -120:40], np.s_[:, 40:80]]),
        ((7001, 131), [np.s_[:, 10:75], np.s_[:, 74:]]),
        ((7001, 131), [np.s_[1:], np.s_[:-1]]),
        ((7001, 131), [np.s_[:, 1:], np.s_[:-1]]),
        ((7001, 131), [np.s_[:, :70:2]]),
        ((7001, 131), [np.s_[:10], np.s_[:, 20:]]),
        ((7001, 131), [np.s_[:, 9:3], np.s_[:, 20:]]),
        ((7001, 131), [np.s_[3000:6000], np.s_[1:2000]]),
        ((7001, 131), [np.s_[:, 10:75], np.s_[..., 70::3], np.s_[:, 72], np.s_[:]]),
        ((7001, 131), [np.s_[:, 10:75], np.s_[5:, :20]]),
        ((7001, 131), [np.s_[..., 3:, 4:]]),  # the ellipsis matches no axis
        ((7001, 131), [np.s_[::-1, 4:]]),
        ((7001, 131), [np.s_[None, :]]),
        ((7001, 131), [np.s_[:, [3, 3, 9]]]),
        ((2, 701, 1000), [np.s_[:, 5], np.s_[..., 7]]),
        ((900_000,), [np.s_[:], np.s_[...]]),
        ((2001, 1573), [np.s_[7], np.s_[7:9]]),
    ],
)
def test_the_gradient_of_a_large_slice_is_zero_around_it(shape, indices):
    x, expected = tr.zeros(shape, requires_grad=True), np.zeros(shape, np.float32)
    weights = [rng.integers(1, 9, expected[index].shape).astype(np.float32) for index in indices]
    for index, weight in zip(indices, weights, strict=True):
        np.add.at(expected, index, weight)
    loss = sum((x[index] * weight).sum() for index, weight in zip(indices, weights, strict=True))
    np.ones(shape, np.float32)  # so that the allocator returns nonzero memory
    np.testing.assert_array_equal(tr.grad(loss, x)[0].numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "function", [lambda x: x[1:41] - x[:40], lambda x: x.detach().max(1) * x[0, 0]]
)
def test_slicing_a_large_tensor_makes_no_extra_copy(function):
    x = tr.zeros(1000, 100, 32, requires_grad=True)
    tr.grad(function(x).sum(), x)
    tracemalloc.start()
    function(x)
    forward_peak = tracemalloc.get_traced_memory()[1]
    tr.grad(function(x).sum(), x)
    total_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert forward_peak < 0.5 * x.array.nbytes
    assert total_peak < 1.5 * x.array.nbytes


@pytest.mark.filterwarnings("error")
def test_infinite_gradients_of_slices_accumulate_without_a_warning():
    x = tr.zeros(7001, 131, requires_grad=True)
    (x[:, :2] - x[:, 1:3]).backward(np.full((7001, 2), np.inf))
    np.testing.assert_array_equal(x.grad.numpy()[-1, :4], [np.inf, np.nan, -np.inf, 0])


ALL, IDS = slice(None), rng.integers(-9, 9, size=(5, 8))
INDICES = [
    *[
        (IDS,),
        (IDS[0], ALL),
        (IDS, ...),
        (IDS, IDS[0]),
        (IDS, IDS, IDS[:, :1]),
        (IDS[0, 0, ...],),
    ],
    *[(ALL, IDS), (ALL, IDS, IDS), (..., IDS), (..., IDS, ALL)],
    *[(ALL, ..., IDS, IDS), (ALL, ALL, IDS, ...), (IDS[:0],)],
    *[(IDS, ALL, IDS), (IDS, ..., IDS), (None, IDS), (IDS, None), (3, IDS), (IDS, 3)],
    *[(slice(1, 4), IDS), (IDS, slice(1, 4)), (np.arange(9) > 2,), (np.arange(9) == 2, IDS), (2,)],
]


@pytest.mark.parametrize("width", [9, 70])
def test_the_gradient_of_any_index_matches_numpy_add_at(width):
    x = tr.randn(9, 10, 11, width, dtype=np.float64, requires_grad=True)
    for indices in [*zip(INDICES), INDICES, INDICES[:3], [(IDS,), (IDS.T,)]]:
        expected, loss = np.zeros(x.shape), 0
        for index in indices:
            seed = rng.standard_normal(x.array[index].shape)
            np.add.at(expected, index, seed)
            loss = loss + (x[index] * seed).sum()
        np.testing.assert_allclose(tr.grad(loss, x)[0].numpy(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(2000, 19), (2, 13, 31), (50,)], ids=str)
def test_the_gradient_of_an_embedding_lookup_with_a_transposed_seed(shape, dtype):
    table = tr.zeros(shape, dtype=dtype, requires_grad=True)
    ids = rng.integers(-shape[0], shape[0], size=(3, 300)).T
    seed = rng.integers(-9, 9, (ids.shape + shape[1:])[::-1]).astype(dtype).T
    np.add.at(expected := np.zeros(shape, dtype), ids, seed)
    (actual,) = tr.grad(table[ids], table, gradient=wrap_array(seed))
    np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


def test_many_lookups_accumulate_into_one_gradient():
    table = tr.randn(100, 256, requires_grad=True)
    loss = sum(table[rng.integers(100, size=128)].sum() for _ in range(100))
    tracemalloc.start()
    tr.grad(loss, table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * table.array.nbytes
