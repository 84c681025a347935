"""Each cell against its equations, written out again in NumPy for one sample at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from user_cells import BUILT_IN, USER

import tinygrad_rnn as tr
from tinygrad_rnn import nn

pytestmark = [
    pytest.mark.usefixtures("device"),
    # A test of the compiled scan must not pass by falling back.
    pytest.mark.filterwarnings("error:.*runs in the plain loop"),
]


def logistic(z):
    return np.exp(-np.logaddexp(0, -z))


def step_rnn(p, x, a, g=np.tanh):
    return [g(np.r_[a, x].dot(p.W_a) + p.b_a)]


def step_simple_gru(p, x, c):
    update = logistic(np.r_[c, x].dot(p.W_u) + p.b_u)
    return [c + update * (np.tanh(np.r_[c, x].dot(p.W_c) + p.b_c) - c)]


def step_full_gru(p, x, c):
    update = logistic(np.r_[c, x].dot(p.W_u) + p.b_u)
    reset = logistic(np.r_[c, x].dot(p.W_r) + p.b_r)
    return [c + update * (np.tanh(np.r_[reset * c, x].dot(p.W_c) + p.b_c) - c)]


def step_gru(p, x, h):
    reset = logistic(x.dot(p.W_xr) + h.dot(p.W_hr) + p.b_r)
    write = logistic(x.dot(p.W_xz) + h.dot(p.W_hz) + p.b_z)
    candidate = np.tanh(x.dot(p.W_xh) + p.b_xh + reset * (h.dot(p.W_hh) + p.b_h))
    return [h + write * (candidate - h)]


def step_lstm(p, x, h, c):
    w = vars(p)
    z = {k: x.dot(w[f"W_x{k}"]) + h.dot(w[f"W_h{k}"]) + w[f"b_{k}"] for k in "ifoc"}
    memory = logistic(z["f"]) * c + logistic(z["i"]) * np.tanh(z["c"])
    return [logistic(z["o"]) * np.tanh(memory), memory]


CELLS = {
    "rnn": (nn.RNNCell, step_rnn),
    "relu": (
        lambda *sizes: nn.RNNCell(*sizes, nonlinearity="relu"),
        lambda *args: step_rnn(*args, g=lambda z: z.clip(0)),
    ),
    "simple gru": (nn.SimpleGRUCell, step_simple_gru),
    "full gru": (nn.FullGRUCell, step_full_gru),
    "gru": (nn.GRUCell, step_gru),
    "lstm": (nn.LSTMCell, step_lstm),
}


def randomize_parameters(cell):
    """Convert to float64 and make every bias nonzero, so that an omitted bias is detected."""
    for parameter in cell.to(dtype=np.float64).parameters():
        parameter.assign(tr.randn(parameter.shape, dtype=np.float64) / 2)
    return cell


def as_tuple(state):
    return state if isinstance(state, tuple) else (state,)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("lengths", "reverse"), [(None, False), ([2, 5, 0], True)])
@pytest.mark.parametrize("name", CELLS)
def test_a_scan_follows_the_equations(name, lengths, reverse, compiled):
    create_cell, equations = CELLS[name]
    cell, rng = randomize_parameters(create_cell(3, 4)), np.random.default_rng(0)
    xs, initial_state = (
        rng.standard_normal((5, 3, 3)),
        rng.standard_normal((len(cell.state_names), 3, 4)),
    )
    with tr.no_grad():
        ys, final = tr.scan(cell, xs, tuple(initial_state), lengths, reverse, compiled)

    weights, expected = SimpleNamespace(**cell.state_dict()), np.zeros((5, 3, 4))
    for row, length in enumerate(lengths or [5] * 3):
        state = initial_state[:, row]
        for t in sorted(range(length), reverse=reverse):
            state = equations(weights, xs[t, row], *state)
            expected[t, row] = state[0]
        assert_allclose([part.numpy()[row] for part in as_tuple(final)], state, 0, 1e-12)
    assert_allclose(ys.numpy(), expected, 0, 1e-12)


@pytest.mark.parametrize("name", CELLS)
def test_calling_a_cell_takes_one_step_from_zeros(name):
    create_cell, equations = CELLS[name]
    cell, x = randomize_parameters(create_cell(3, 4)), np.array([0.5, -1, 2])
    zeros = np.zeros((len(cell.state_names), 4))
    expected = equations(SimpleNamespace(**cell.state_dict()), x, *zeros)
    assert_allclose([part.numpy()[0] for part in as_tuple(cell([x.tolist()]))], expected, 0, 1e-12)


@pytest.mark.parametrize("cell_type", BUILT_IN + USER)
def test_gradients_of_the_plain_loop_match_finite_differences(cell_type):
    cell = randomize_parameters(cell_type(2, 3))
    names, rng = list(cell.state_dict()), np.random.default_rng(0)
    xs = tr.Tensor(rng.standard_normal((3, 2, 2)), requires_grad=True)
    initial_state = [
        tr.Tensor(rng.uniform(1, 2, (2, 3)), requires_grad=True) for _ in cell.state_names
    ]
    leaves = dict(
        zip(
            [*names, "xs", *cell.state_names], [*cell.parameters(), xs, *initial_state], strict=True
        )
    )

    def compute_loss():
        tr.manual_seed(1)  # the same dropout masks every time
        ys, final = tr.scan(cell, xs, tuple(initial_state), [3, 2], reverse=True, compiled=False)
        return tr.tanh(ys + 1).sum() + sum((part**2).sum() for part in as_tuple(final))

    compute_loss().backward()
    for name, x in leaves.items():
        original, direction = x.numpy(), rng.standard_normal(x.shape)
        losses = []
        for step in (1e-6, -1e-6, 0):
            x.assign(original + step * direction)
            losses.append(compute_loss().item())
        analytic = (x.grad.numpy() * direction).sum()
        assert analytic == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-6, abs=1e-7), name


GATED_CELLS = BUILT_IN[1:]


@pytest.mark.parametrize("cell_type", GATED_CELLS)
@pytest.mark.parametrize("options", [{}, {"memory_bias": 3.0}, {"memory_bias": -2.0}])
def test_memory_bias_sets_the_retention(cell_type, options):
    assert_allclose(
        compute_retention(cell_type(1, 4, **options)), logistic(options.get("memory_bias", 1)), 1e-6
    )


@pytest.mark.parametrize("cell_type", GATED_CELLS)
def test_chrono_initialization_gives_uniform_time_constants(cell_type):
    cell = cell_type(1, 400, chrono=101)
    retention = compute_retention(cell)
    spans = retention / (1 - retention)
    assert_allclose(np.quantile(spans, [0, 0.5, 1]), [1, 50, 100], atol=6)
    assert spans.min() >= 0.999 and spans.max() <= 100.01
    if cell_type is nn.LSTMCell:
        assert_allclose(cell.b_i.numpy(), -cell.b_f.numpy())


def compute_retention(cell):
    """The fraction of its state that each unit retains after one step, with all weights 0."""
    for name, parameter in cell.named_parameters():
        if name.startswith("W"):
            parameter.assign(0)
    state = tuple(tr.ones(1, cell.hidden_size) for _ in cell.state_names)
    return as_tuple(cell([[0.0]], state))[-1].numpy()[0]


@pytest.mark.parametrize(
    ("create_cell", "message"),
    [
        (lambda: nn.LSTMCell(0, 4), "input_size"),
        (lambda: nn.GRUCell(3, 4.0), "hidden_size"),
        (lambda: nn.RNNCell(3, 4, "sigmoid"), "nonlinearity"),
        (lambda: nn.GRUCell(3, 4, chrono=1), "chrono"),
        (lambda: nn.LSTM(3, 4, num_layers=0), "num_layers"),
        (lambda: nn.LSTM(3, 4, dropout=1.5), "dropout"),
    ],
)
def test_an_invalid_argument_raises_with_its_name(create_cell, message):
    with pytest.raises(ValueError, match=message):
        create_cell()


def test_a_state_is_checked_against_an_initial_state_that_is_set_on_the_cell():
    class Narrow(nn.Cell):
        def step(self, x, h):
            return h + x

    cell = Narrow(2, 5)
    cell.initial_state = lambda batch: tr.ones(batch, 2)
    x = tr.ones(3, 2)
    assert_allclose(cell(x, cell(x)).numpy(), np.full((3, 2), 3))
