"""Compare a compiled scan with the plain loop, which is the reference."""

import warnings

import numpy as np

import tinygrad_rnn as tr

TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-10}


def compute_scan_results(cell, xs, state=None, extra=(), compiled=True, **options):
    """The outputs and every gradient, under a loss that weighs each output differently."""
    tr.manual_seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.simplefilter("error", tr.PlainLoopWarning)
        ys, final = tr.scan(cell, xs, state, compiled=compiled, **options)
        outputs = [ys, *(final if isinstance(final, tuple) else [final])]
        rng = np.random.default_rng(2)
        loss = sum((output * rng.standard_normal(output.shape)).sum() for output in outputs)
        sources = [x for x in (xs, *(state or ()), *cell.parameters(), *extra) if x.requires_grad]
        gradients = tr.grad(loss, sources) if loss.requires_grad else []
    return [tensor.numpy() for tensor in outputs + gradients]


def assert_close(actual, expected):
    """NaN and ±inf at the same indices, and the rest close relative to the largest element."""
    assert len(actual) == len(expected)
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        allowed = TOLERANCE[b.dtype] * scale + np.finfo(b.dtype).tiny
        np.testing.assert_allclose(a, b, rtol=0, atol=allowed, err_msg=f"result {index}")


def assert_matches_plain_loop(cell, xs, state=None, extra=(), **options):
    actual = compute_scan_results(cell, xs, state, extra, True, **options)
    assert_close(actual, compute_scan_results(cell, xs, state, extra, False, **options))


def create_scan_inputs(cell, steps, batch):
    """Random xs and initial states in the cell's dtype, all requiring gradients."""
    dtype = cell.placement()[0]
    xs = tr.randn(steps, batch, cell.input_size, requires_grad=True, dtype=dtype)
    shapes = [np.shape(part) for part in cell.prepare(xs.numpy(), None, ("T", "batch"))[1]]
    return xs, tuple(tr.rand(shape, requires_grad=True, dtype=dtype) for shape in shapes)
