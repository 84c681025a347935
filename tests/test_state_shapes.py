"""Outputs that are no state, states of any shape, and masks: in cells, scans and layers."""

import re

import numpy as np
import pytest

import tinygrad_rnn as tr
from tinygrad_rnn import nn

pytestmark = pytest.mark.filterwarnings("error::tinygrad_rnn.PlainLoopWarning")
each_loop = pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])

# (T, batch). Padding at the start, in the middle, at the end, everywhere and nowhere.
MASK = np.array([[0, 0, 1, 1], [1, 0, 0, 1], [1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]], bool).T


class LinearAttention(nn.Cell):
    """S is (batch, input, hidden), and the step count n is (batch,)."""

    state_names, output_name = ("S", "n"), "y"

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W = self.weight(input_size)

    def initial_state(self, batch_size):
        S = self.create_zeros(batch_size, self.input_size, self.hidden_size)
        return S, self.create_zeros(batch_size)

    def step(self, x, S, n):
        S, n = 0.5 * S + x[:, :, None] * (x @ self.W)[:, None], n + 1
        return tr.einsum("bkv,bk->bv", S, x) / n[:, None], S, n


class MatrixOutput(nn.Cell):
    """Its only state, (batch, 2, hidden), is its output."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W = self.weight(input_size, 2 * hidden_size)

    def initial_state(self, batch_size):
        return self.create_zeros(batch_size, 2, self.hidden_size)

    def step(self, x, h):
        return tr.tanh(h + (x @ self.W).reshape(h.shape))


def assert_close(actual, expected):
    actual, expected = (x.numpy() if isinstance(x, tr.Tensor) else x for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10, strict=True)


def create_random(*shape):
    return tr.randn(*shape, requires_grad=True, dtype=np.float64)


def as_tuple(state):
    return state if isinstance(state, tuple) else (state,)


def create_layer(**options):
    layer = nn.Recurrent(nn.MLSTMCell, 3, 4, 2, bidirectional=True, num_heads=2, **options)
    return layer.to(dtype=np.float64)


def create_layer_state(batch_size):
    return tuple(create_random(4, batch_size, 2, *shape) for shape in [(2, 2), (2,), ()])


@each_loop
def test_scan_and_single_steps_match_numpy(device, compiled):
    cell, xs = LinearAttention(3, 4).to(dtype=np.float64), create_random(4, 5, 3)
    ys, final = tr.scan(cell, xs, compiled=compiled)
    state, S = None, np.zeros((5, 3, 4))
    for t, x in enumerate(xs.numpy()):
        S = 0.5 * S + np.einsum("bk,bi,iv->bkv", x, x, cell.W.numpy())
        y, state = cell(x, state)
        for actual in y, ys[t]:
            assert_close(actual, np.einsum("bkv,bk->bv", S, x) / (t + 1))
    for actual_S, actual_n in state, final:
        assert_close(actual_S, S)
        assert_close(actual_n, np.full(5, 4.0))


def test_one_state_is_returned_without_a_tuple():
    y, h = nn.MambaCell(3, 4, state_size=2)(np.ones((5, 3)))
    assert (y.shape, h.shape) == ((5, 4), (5, 4, 2))


def test_empty_scan_returns_the_initial_state():
    state = tr.randn(5, 3, 4), tr.randn(5)
    ys, final = tr.scan(LinearAttention(3, 4), np.ones((0, 5, 3)), state)
    assert ys.shape == (0, 5, 4)
    for actual, expected in zip(final, state, strict=True):
        assert_close(actual, expected)


@each_loop
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell_type", [nn.RNNCell, LinearAttention, MatrixOutput])
def test_mask_equals_each_sample_alone(cell_type, reverse, compiled):
    cell = cell_type(3, 4).to(dtype=np.float64)
    inputs = np.where(MASK[..., None], create_random(4, 5, 3).numpy(), np.nan)
    xs = tr.Tensor(inputs, requires_grad=True, dtype=np.float64)
    shapes = [part.shape for part in as_tuple(cell.initial_state(5))]
    state = tuple(tr.rand(shape, requires_grad=True, dtype=np.float64) for shape in shapes)
    ys, final = tr.scan(cell, xs, state, reverse=reverse, compiled=compiled, mask=MASK)
    assert not ys.numpy()[~MASK].any()

    loss, expected_loss = sum(tr.tanh(x).sum() for x in (ys, *as_tuple(final))), 0
    for sample, is_real in enumerate(MASK.T):
        times, rows = np.flatnonzero(is_real), slice(sample, sample + 1)
        start = tuple(part[rows] for part in state)
        alone, end = tr.scan(cell, xs[times, rows], start, reverse=reverse, compiled=False)
        assert_close(ys[times, rows], alone)
        for actual, expected in zip(as_tuple(final), as_tuple(end), strict=True):
            assert_close(actual[rows], expected)
        expected_loss += sum(tr.tanh(x).sum() for x in (alone, *as_tuple(end)))
    sources = [xs, *state, *cell.parameters()]
    for pair in zip(tr.grad(loss, sources), tr.grad(expected_loss, sources), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, tr.Tensor, np.float32, np.int64])
def test_mask_of_any_type_equals_lengths(device, convert):
    cell, xs, lengths = LinearAttention(3, 4), tr.randn(4, 2, 3), [1, 3]
    mask = convert(np.arange(4)[:, None] < lengths)
    actual, _ = tr.scan(cell, xs, compiled=False, mask=mask)
    assert_close(actual, tr.scan(cell, xs, lengths=lengths, compiled=False)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK.T}, "mask has shape (5, 4)"),
        ({"mask": 0.5 * MASK}, "each element of mask must be"),
        ({"mask": MASK, "lengths": [4] * 5}, "either lengths or mask"),
        ({"state": (np.ones((5, 4, 3)), np.ones(5))}, "state 'S' has shape (5, 4, 3)"),
        ({"state": (np.ones((5, 3, 4)), np.ones((5, 1)))}, "state 'n' has shape (5, 1)"),
        ({"state": np.ones((5, 3, 4))}, "but 1 were given"),
    ],
)
def test_invalid_scan_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        tr.scan(LinearAttention(3, 4), np.ones((4, 5, 3)), **options)


@each_loop
@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"output_name": "S"}, ValueError, "also a state's name"),
        ({"step": lambda self, x, S, n: (S, n)}, TypeError, "must return the output 'y', then"),
        ({"step": lambda self, x, S, n: (x[0], S, n)}, ValueError, "output 'y' of shape (3,)"),
        ({"step": lambda self, x, S, n: (x, x, n)}, ValueError, "state 'S' of shape (5, 3, 4)"),
    ],
)
def test_invalid_cells_are_rejected(members, error, message, compiled):
    cell_type = type("Invalid", (LinearAttention,), members)
    with pytest.raises(error, match=re.escape(message)):
        tr.scan(cell_type(3, 4), np.ones((4, 5, 3)), compiled=compiled)


def test_stacked_bidirectional_layer_equals_its_scans():
    layer, xs, state = create_layer(compiled=False), create_random(4, 5, 3), create_layer_state(5)
    ys, final = layer(xs, state)
    for first in 0, 2:
        outputs = []
        for i in first, first + 1:
            start = tuple(part[i] for part in state)
            output, end = tr.scan(layer.cells[i], xs, start, reverse=i > first, compiled=False)
            outputs.append(output)
            for actual, expected in zip(final, end, strict=True):
                assert_close(actual[i], expected)
        xs = tr.concat(outputs, axis=-1)
    assert_close(ys, xs)


@each_loop
def test_masked_batch_first_layer_equals_unbatched_samples(compiled):
    layer = create_layer(batch_first=True, compiled=compiled)
    xs, state = create_random(5, 4, 3), create_layer_state(5)
    ys, final = layer(xs, state, mask=MASK.T)
    layer.compiled = False
    for sample, is_real in enumerate(MASK.T):
        start, times = tuple(part[:, sample] for part in state), np.flatnonzero(is_real)
        alone, end = layer(xs[sample, times], start)
        assert_close(ys[sample, times], alone)
        assert_close(ys[sample], layer(xs[sample], start, mask=is_real)[0])
        for actual, expected in zip(final, end, strict=True):
            assert_close(actual[:, sample], expected)


def test_layer_names_the_expected_state_shape():
    C, n, m = create_layer_state(5)
    with pytest.raises(ValueError, match=r"state 'n' .* needs \(4, 5, 2, 2\)"):
        create_layer()(np.ones((6, 5, 3)), (C, n[0], m))
    with pytest.raises(ValueError, match=r"state 'C' has shape .*2, 2, 1\)"):
        create_layer()(np.ones((6, 5, 3)), (C[..., :1], n, m))


def test_checkpoint_restores_a_layer_and_rejects_other_head_counts(tmp_path):
    saved, loaded = create_layer(compiled=False), create_layer(compiled=False)
    tr.save(saved, tmp_path / "layer")
    tr.load(loaded, tmp_path / "layer")
    xs = create_random(4, 5, 3)
    assert_close(loaded(xs)[0], saved(xs)[0])
    with pytest.raises(tr.CheckpointError, match="W_i"):
        tr.load(nn.Recurrent(nn.MLSTMCell, 3, 4, 2, bidirectional=True), tmp_path / "layer")
