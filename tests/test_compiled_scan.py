"""A compiled scan's outputs and gradients equal the plain loop's."""

import numpy as np
import pytest
from scan_comparison import (
    assert_close,
    assert_matches_plain_loop,
    compute_scan_results,
    create_scan_inputs,
)
from user_cells import BUILT_IN, USER, Leaky, WithDropout

import tinygrad_rnn as tr
from tinygrad_rnn import nn


@pytest.mark.parametrize("cell_type", BUILT_IN + USER)
def test_cells_in_float32(cell_type, device):
    cell = cell_type(5, 19)
    for steps, batch in [(7, 3), (1, 1), (3, 19)]:  # the last has batch == hidden
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, steps, batch))


@pytest.mark.parametrize("cell_type", BUILT_IN + USER)
def test_cells_in_float64_with_lengths_in_both_directions(cell_type):
    cell = cell_type(3, 9).to(dtype=np.float64)
    for reverse in (False, True):  # long enough for three chunks
        inputs = create_scan_inputs(cell, 40, 7)
        assert_matches_plain_loop(cell, *inputs, lengths=[40, 0, 3, 19, 18, 1, 37], reverse=reverse)


def test_inference_builds_no_graph_and_uses_updated_weights(device):
    cell = nn.LSTMCell(5, 19)
    xs, state = create_scan_inputs(cell, 50, 7)
    with tr.no_grad():
        for _ in range(2):
            assert_matches_plain_loop(cell, xs, state)
            assert_matches_plain_loop(
                cell, xs, state
            )  # on the weights that the previous call packed
            cell.W_hf.assign(cell.W_hf * -2)
        assert tr.scan(cell, xs)[0].node is None


def test_only_some_parameters_require_grad(device):
    cell = nn.GRUCell(5, 19)
    for parameter in cell.parameters()[1:]:
        parameter.requires_grad = False
    assert_matches_plain_loop(cell, tr.randn(6, 3, 5))


def test_a_loss_on_one_final_state_alone(device):
    cell = nn.LSTMCell(5, 19)
    xs, state = create_scan_inputs(cell, 6, 3)
    actual, expected = (
        [g.numpy() for g in tr.grad(tr.scan(cell, xs, state, compiled=c)[1][1].sum(), [xs, *state])]
        for c in (True, False)
    )
    assert_close(actual, expected)


class Decoder(Leaky):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.W_c, self.decay = self.weight(hidden_size), nn.Parameter(0.3)
        self.scale = 0.7

    def step(self, x, h):
        retention = tr.sigmoid(self.decay).named("keep")
        tied = h @ self.W_h + h @ self.W_h.T * self.scale + (h * self.context) @ self.W_h
        return retention * h + tr.tanh(x @ self.W_u + self.context @ self.W_c + tied) * np.float32(
            0.5
        )


@pytest.mark.parametrize("batch", [1, 4, 6])  # 6 is the hidden size too
def test_a_captured_non_leaf_context(batch, device):
    cell = Decoder(3, 6).to(dtype=np.float64)
    source = tr.randn(batch, 6, requires_grad=True, dtype=np.float64)
    cell.context = tr.tanh(source)
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 5, batch), extra=[source])


def test_one_tensor_in_several_roles():
    cell = Decoder(3, 6).to(dtype=np.float64)
    xs, state = create_scan_inputs(cell, 5, 4)
    cell.context = state[0]
    assert_matches_plain_loop(cell, xs, state)


def test_new_sizes_and_numbers_compile_nothing_and_are_never_stale(compiled_plans):
    cell = Decoder(3, 6).to(dtype=np.float64)
    for steps, batch, scale in [(5, 4, 0.7), (9, 2, -0.1), (1, 3, 1.0), (2, 6, 0.0)]:
        cell.context, cell.scale = tr.randn(batch, 6, dtype=np.float64), scale
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, steps, batch))
        with tr.no_grad():
            assert_matches_plain_loop(cell, *create_scan_inputs(cell, steps, batch))
    assert len(compiled_plans) == 2  # with gradients, and without


def test_eval_mode_is_never_stale():
    cell = WithDropout(5, 19)
    inputs = create_scan_inputs(cell, 7, 3)
    training = compute_scan_results(cell, *inputs)
    assert_matches_plain_loop(cell.eval(), *inputs)
    assert not np.allclose(training[0], compute_scan_results(cell, *inputs)[0])


def test_two_forward_passes_before_one_backward_and_then_another(device):
    cell = nn.LSTMCell(5, 19)
    (first, state), (second, _) = create_scan_inputs(cell, 4, 3), create_scan_inputs(cell, 9, 3)
    results = []
    for compiled in (True, False):
        cell.zero_grad()
        a, b = (tr.scan(cell, xs, state, compiled=compiled)[0] for xs in (first, second))
        loss = (a * b[:4]).sum()
        loss.backward()
        loss.backward()
        results.append([parameter.grad.numpy() for parameter in cell.parameters()])
    assert_close(*results)


@pytest.mark.parametrize("cell_type", [nn.LSTMCell, WithDropout, Decoder])
def test_second_derivatives_replay_the_step_as_it_was(cell_type):
    results = []
    for compiled in (True, False):
        tr.manual_seed(0)
        cell = cell_type(3, 9).to(dtype=np.float64)
        cell.context = tr.randn(7, 9, dtype=np.float64)
        xs, state = create_scan_inputs(cell, 4, 7)
        ys, _ = tr.scan(cell, xs, state, [4, 0, 3, 1, 2, 4, 4], reverse=True, compiled=compiled)
        cell.eval().scale, cell.step = 5.0, None
        sources = [xs, *state, *cell.parameters()]
        first = tr.grad((ys**2).sum(), sources, create_graph=True)
        second = tr.grad(sum((g**2).sum() for g in first), sources)
        results.append([g.numpy() for g in first + second])
    assert_close(*results)


class Written(nn.Cell):
    """A cell whose step is any function of (cell, x, h)."""

    def __init__(self, equation, size=6):
        super().__init__(size, size)
        self.equation = equation
        self.W, self.wide = self.weight(size), self.weight(size, 2 * size)
        self.v = self.bias(np.linspace(-1, 1, size))

    def step(self, x, h):
        return self.equation(self, x, h)


def split_gates_by_reshape(cell, x, h):
    gates = (h @ cell.wide).reshape(len(h), 2, -1)
    return tr.tanh(gates[:, 0] + x) * tr.sigmoid(gates[:, 1, :])


def scale_under_no_grad(cell, x, h):
    with tr.no_grad():
        scale = tr.sigmoid(h @ cell.W)
    return tr.tanh(h * scale + x)


SPELLINGS = {
    "unchanged": lambda cell, x, h: h,
    "input only": lambda cell, x, h: x,
    "bare matmul": lambda cell, x, h: h @ cell.W,
    "shift register": lambda cell, x, h: tr.concat([x[:, :2], h[:, :-2]], axis=1),
    "strided slices": lambda cell, x, h: tr.concat([h[:, ::2], x[:, 1::2]], 1) * h,
    "gates by reshape": split_gates_by_reshape,
    "own no_grad block": scale_under_no_grad,
    "detach": lambda cell, x, h: h + (tr.tanh(h + x) - h).detach() * cell.v,
    "scalar gate": lambda cell, x, h: tr.sigmoid(h @ cell.v)[:, None] * x + h / 3,
    "softmax": lambda cell, x, h: tr.softmax(tr.concat([h, x], 1))[:, 3:9] @ cell.W,
    "powers of a number": lambda cell, x, h: 2**x * 0.5 ** tr.tanh(h),
    "row max": lambda cell, x, h: (h @ cell.W + x).max(1, keepdims=True) * cell.v,
    "sliced weight": lambda cell, x, h: tr.tanh(x @ cell.wide[:, ::2] + h @ cell.wide[::-1, 3:9]),
    "numpy constant": lambda cell, x, h: tr.tanh(h @ np.eye(6)[::-1] + x * np.arange(6)),
    "masks": lambda cell, x, h: x * ((x > 0) & ~(h >= 0.5) | (h == 0)) + h * (1 - (x < 0)),
    "stack": lambda cell, x, h: tr.stack([h, tr.ones(h.shape, dtype=h.dtype)], 1)[:, 0] * x,
    "masked sqrt": lambda cell, x, h: tr.where(x > 0, tr.sqrt(x) * h, h),
    "masked weight": lambda cell, x, h: tr.where(cell.v > 0, tr.sqrt(cell.v) * h, x),
    "ties": lambda cell, x, h: (
        h * (tr.relu(x) <= 0) + x * (tr.relu(x) >= tr.relu(h)) - (tr.relu(h) > 0) * cell.v
    ),
    "softmax of large parts": lambda cell, x, h: tr.softmax(tr.concat([h, x], 1) + 900)[:, 3:9],
    "numbers outside the loop": lambda cell, x, h: tr.tanh(h * (cell.v * 0.3) + x * 0.7),
    "bias before a matmul": lambda cell, x, h: (
        tr.tanh((h + cell.v) @ cell.W + x) * tr.sigmoid((h + cell.v**2) @ cell.W.T)
    ),
    "NumPy scalar after a float": lambda cell, x, h: tr.where(x > h, 0.3, np.float64(0.7)) * h,
    "minimum of a concatenated row": lambda cell, x, h: (
        h * tr.concat([h, x], 1).detach().min(1, keepdims=True) + x
    ),
    "sums of two widths": lambda cell, x, h: (
        tr.tanh((h @ cell.wide).sum(1, keepdims=True) + x.sum(1, keepdims=True)) * cell.v
    ),
    "noise": lambda cell, x, h: (
        h * tr.rand(h.shape, dtype=h.dtype) + tr.randn(len(h), 1, dtype=h.dtype)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_formulation_of_a_step_matches_the_plain_loop(name):
    cell = Written(SPELLINGS[name]).to(dtype=np.float64)
    for batch in (2, 6):
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 4, batch))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_context_concatenated_with_the_state(batch):
    context = tr.randn(batch, 2, requires_grad=True)
    cell = Written(lambda cell, x, h: tr.tanh(tr.concat([context, h[:, 2:]], 1) @ cell.W + x))
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 4, batch), extra=[context])


def test_two_states_that_are_one_tensor():
    class AliasedStates(Leaky):
        state_names = ("h", "c")

        def step(self, x, h, c):
            new = super().step(x, h) + c / 2
            return new, new

    cell = AliasedStates(3, 6).to(dtype=np.float64)
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 4, 2))


def test_inference_uses_a_changed_number_with_unchanged_weights(device):
    cell = Written(lambda cell, x, h: tr.tanh(h @ cell.W * cell.scale + x))
    inputs = create_scan_inputs(cell, 3, 2)
    with tr.no_grad():
        for cell.scale in (0.7, -0.2, 0.7):
            assert_matches_plain_loop(cell, *inputs)


def test_inference_uses_a_new_weight_at_a_reused_address():
    cell = Written(lambda cell, x, h: tr.tanh(h @ cell.W + x))
    inputs, addresses = create_scan_inputs(cell, 3, 2), []
    with tr.no_grad():
        for _ in range(100):
            cell.W.assign(tr.randn(6, 6) / 3)
            addresses.append(id(cell.W.array))
            assert_matches_plain_loop(cell, *inputs)
    assert len(set(addresses)) < len(addresses)


def test_a_run_first_read_after_an_update_has_the_old_weights():
    cell = Leaky(3, 6)
    inputs = create_scan_inputs(cell, 4, 2)
    expected = tr.scan(cell, *inputs, compiled=False)[0].numpy()
    with tr.record() as runs:
        tr.scan(cell, *inputs)
    cell.W_h.assign(cell.W_h * -2)
    assert_close([runs[0].value("h")], [expected])


def test_a_runs_gradients_read_after_an_update_use_the_old_weights():
    cell, xs = Leaky(3, 6), tr.randn(4, 2, 3)
    with tr.record() as runs:
        for compiled in (True, False):
            tr.scan(cell, xs, compiled=compiled)[0].sum().backward()
    expected = runs[1].grad("h")
    cell.W_h.assign(cell.W_h * -2)
    assert_close([runs[0].grad("h")], [expected])


def test_the_report_shows_each_pass():
    text = tr.compiler_report(nn.FullGRUCell(3, 4))
    traced, split, backward, forward_loop, _ = text.split("\n\n")
    assert "concat(c, x)" in traced
    assert "concat" not in split and "x @ W_r[4:7, 0:4]" in split
    assert "dW_r[0:4, 0:4] += cᵀ @" in backward
    before, inside = forward_loop.split("In the recurrence")
    assert "x @ [W_r[4:7, 0:4] W_u[4:7, 0:4] W_c[4:7, 0:4]]" in before
    assert inside.count("matmul:") == 2 and "x @" not in inside


@pytest.mark.parametrize("cell_type", USER)
def test_the_report_covers_users_cells(cell_type):
    assert "5. Scheduled: backward" in tr.compiler_report(cell_type(3, 4))


class Penalized(nn.Cell):
    """The second state sums the distances that the first one moves, scaled by `gain`."""

    state_names = ("h", "distance")

    def __init__(self):
        super().__init__(2, 3)
        self.W, self.gain = self.weight(2), self.bias(1.0)

    def step(self, x, h, distance):
        new = tr.tanh(x @ self.W + h)
        return new, distance + self.gain * tr.sqrt(((new - h) ** 2).sum(1, keepdims=True))


def test_a_state_that_the_loss_ignores_gives_no_gradient(device):
    cell, xs = Penalized(), tr.randn(3, 2, 2) * [[[0]], [[1]], [[1]]]
    gradients = []
    for compiled in (True, False):
        state = [tr.zeros(2, 3, requires_grad=True) for _ in range(2)]
        cell.zero_grad()
        tr.scan(cell, xs, state, compiled=compiled)[0].sum().backward()
        assert cell.gain.grad is None and state[1].grad is None
        gradients.append([cell.W.grad.numpy(), state[0].grad.numpy()])
    assert np.isfinite(gradients[0][0]).all()
    assert_close(*gradients)


class DelayLine(nn.Cell):
    """Each state reaches the output one step later than the one before it."""

    state_names = ("h", "c", "n")

    def __init__(self):
        super().__init__(2, 2)
        self.U, self.V, self.W, self.ignored = (self.weight(2) for _ in range(4))

    def step(self, x, h, c, n):
        sliced_away = tr.concat([x, x @ self.ignored], 1)[:, :2]
        return c @ self.U + h.detach(), n @ self.V, sliced_away @ self.W


@pytest.mark.parametrize("step_count", [1, 2, 3, 4])
@pytest.mark.parametrize("output", range(4))
def test_the_same_inputs_get_a_gradient_as_in_the_plain_loop(step_count, output):
    cell, has_gradient = DelayLine(), []
    for compiled in (True, False):
        xs, state = create_scan_inputs(cell, step_count, 2)
        cell.zero_grad()
        ys, final = tr.scan(cell, xs, state, compiled=compiled)
        (ys, *final)[output].sum().backward()
        has_gradient.append([x.grad is not None for x in (xs, *state, *cell.parameters())])
    assert has_gradient[0] == has_gradient[1]


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        (lambda cell, x, h: tr.log(tr.softmax(x)), [0, -90]),
        (lambda cell, x, h: tr.log(tr.softplus(-x)), [-90, np.log(np.log(2))]),
        (lambda cell, x, h: tr.log(tr.exp(-x / 2) * tr.exp(-x / 2)), [-90, 0]),
    ],
)
def test_a_denormal_is_kept_where_it_matters(equation, expected):
    _, h = tr.scan(Written(equation, 2), [[[90.0, 0.0]]])
    np.testing.assert_allclose(h.numpy()[0], expected, rtol=1e-5)


def test_a_step_that_slices_every_column_is_not_compiled(compiled_plans):
    cell = Written(
        lambda cell, x, h: tr.tanh(
            x @ cell.W + h @ cell.W.T + tr.concat([h[:, -1:], h[:, :-1]], 1)
        ),
        size=24,
    )
    with pytest.warns(tr.PlainLoopWarning, match="more than the"):
        tr.scan(cell, *create_scan_inputs(cell, 2, 2))
    assert not compiled_plans
