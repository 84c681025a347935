"""Recorded values, gradients and paths, against PyTorch and against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from picture_parser import ParsedPicture, parse_number
from user_cells import BUILT_IN, USER, LayerNormLSTM, Peephole, WithDropout

import tinygrad_rnn as tr
from tinygrad_rnn import nn
from tinygrad_rnn.nn.loop import PlainScan

plain_and_compiled = pytest.mark.parametrize("compiled", [False, True])


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def as_tuple(state):
    return state if isinstance(state, tuple) else (state,)


def compute_loss(ys, state):
    return (ys * ys).sum() + sum((k * part).sum() for k, part in enumerate(as_tuple(state), 1))


def record_run(cell, xs=None, state=None, **options):
    xs = sample_normal(5, 2, 3) if xs is None else xs
    with tr.record() as runs:
        compute_loss(*tr.scan(cell.to(dtype=np.float64), xs, state, **options)).backward()
    return runs[0]


def assert_near(actual, expected, tolerance=1e-12):
    assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False, strict=True)


def assert_parts_sum(run):
    for name in run.names:
        total = run.grad(name)
        assert_near(sum(run.flow(name).values(), np.zeros_like(total)), total)


def compute_torch_step(torch, cell_type, w, retain, x, h, c=None):
    """Each cell's equations in PyTorch. `retain(name, z, activation)` retains both gradients."""
    sigmoid, tanh = torch.sigmoid, torch.tanh

    def concat_affine(k, state):
        return torch.cat([state, x], 1) @ w[f"W_{k}"] + w[f"b_{k}"]

    def split_affine(k):
        return x @ w[f"W_x{k}"] + h @ w[f"W_h{k}"] + w[f"b_{k}"]

    def layer_norm(z):
        return torch.nn.functional.layer_norm(z, z.shape[-1:])

    if cell_type is nn.RNNCell:
        return (retain("a", concat_affine("a", h), tanh),)
    if cell_type in (nn.SimpleGRUCell, nn.FullGRUCell):
        r = retain("gamma_r", concat_affine("r", h), sigmoid) if cell_type is nn.FullGRUCell else 1
        u = retain("gamma_u", concat_affine("u", h), sigmoid)
        return (retain("c", h + u * (retain("c_tilde", concat_affine("c", r * h), tanh) - h)),)
    if cell_type is nn.GRUCell:
        r, z = retain("r", split_affine("r"), sigmoid), retain("z", split_affine("z"), sigmoid)
        new = retain("h_tilde", x @ w["W_xh"] + w["b_xh"] + r * (h @ w["W_hh"] + w["b_h"]), tanh)
        return (retain("h", h + z * (new - h)),)
    if cell_type is LayerNormLSTM:
        z = layer_norm(x @ w["W_x"]) * w["g_x"] + layer_norm(h @ w["W_h"]) * w["g_h"] + w["b"]
        z = dict(zip("fico", z.chunk(4, 1), strict=True))
    else:
        z = {k: split_affine(k) for k in "fico"}
    peephole = {k: w.get(f"p_{k}", 0) for k in "fio"}
    f, i = (retain(k, z[k] + peephole[k] * c, sigmoid) for k in "fi")
    c = retain("c", f * c + i * retain("c_tilde", z["c"], tanh))
    o = retain("o", z["o"] + peephole["o"] * c, sigmoid)
    visible = layer_norm(c) * w["g_c"] + w["b_c"] if cell_type is LayerNormLSTM else c
    return retain("h", o * tanh(visible)), c


@pytest.mark.parametrize(("reverse", "compiled"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("cell_type", [*BUILT_IN, Peephole, LayerNormLSTM])
def test_against_pytorch_retain_grad(device, cell_type, reverse, compiled):
    torch = pytest.importorskip("torch")
    cell, xs = cell_type(3, 4), sample_normal(5, 2, 3)
    initial_arrays = tuple(sample_normal(2, 4, seed=k + 1) for k in range(len(cell.state_names)))
    run = record_run(cell, xs, initial_arrays, reverse=reverse, compiled=compiled)

    weights = {name: torch.tensor(array) for name, array in cell.state_dict().items()}
    state = initial = tuple(torch.tensor(part, requires_grad=True) for part in initial_arrays)
    retained, ys, jacobians = {}, [], {}

    def retain(name, z, activation=None):
        result = activation(z) if activation else z
        for before, tensor in [(False, result), (True, z)][: 2 if activation else 1]:
            tensor.retain_grad()
            retained.setdefault((name, before), {})[t] = tensor
        return result

    def step_first_sample(flat):
        def apply_activation(name, z, activation=None):
            return activation(z) if activation else z

        return torch.cat(
            compute_torch_step(
                torch, cell_type, weights, apply_activation, x[:1], *flat.split(4, 1)
            ),
            1,
        )

    for t in run.times:
        x = retain("x", torch.tensor(xs[t], requires_grad=True))
        jacobian = torch.autograd.functional.jacobian(step_first_sample, torch.cat(state, 1)[:1])
        jacobians[t] = torch.linalg.matrix_norm(jacobian[0, :, 0], 2).item()
        state = compute_torch_step(torch, cell_type, weights, retain, x, *state)
        ys.append(state[0])
    compute_loss(torch.stack(ys), state).backward()

    assert {name for name, _ in retained} == set(run.names)
    for (name, before), steps in retained.items():
        assert_near(run.value(name, before), np.stack([steps[t].detach() for t in range(5)]), 1e-10)
        assert_near(run.grad(name, before), np.stack([steps[t].grad for t in range(5)]), 1e-10)
    for name, part, array in zip(cell.state_names, initial, initial_arrays, strict=True):
        assert_array_equal(run.initial_value(name), array)
        assert_near(run.initial_grad(name), part.grad.numpy(), 1e-10)
    assert_near(run.jacobian_norm(sample=0), np.array([jacobians[t] for t in range(5)]), 1e-10)
    assert_parts_sum(run)


@pytest.mark.parametrize(
    ("cell_type", "compiled"),
    [*((cell, False) for cell in BUILT_IN + USER), (nn.LSTMCell, True), (WithDropout, True)],
)
def test_recording_gives_bit_identical_results(device, cell_type, compiled):
    cell, results = cell_type(3, 4).to(dtype=np.float64), []
    for run_scan in (
        record_run,
        lambda c, **o: compute_loss(*tr.scan(c, sample_normal(5, 2, 3), **o)).backward(),
    ):
        tr.manual_seed(1)
        cell.zero_grad()
        if run := run_scan(cell, lengths=[5, 3], compiled=compiled):
            assert_parts_sum(run)
        results.append([p.grad.numpy() for p in cell.parameters()] + [tr.rand(1).numpy()])
    for with_recording, without in zip(*results, strict=True):
        assert_array_equal(with_recording, without)


@plain_and_compiled
def test_lstm_matches_closed_forms(device, compiled):
    run = record_run(nn.LSTMCell(3, 4), compiled=compiled)
    f, o, c, dc, dh = *map(run.value, "foc"), *map(run.grad, "ch")
    flow = run.flow("c")
    assert list(flow) == ["c[t+1]", "h[t]", "loss"] and list(run.flow("f")) == ["c[t]"]
    assert_near(flow["c[t+1]"][:-1], dc[1:] * f[1:])
    assert_near(flow["h[t]"], dh * o * (1 - np.tanh(c) ** 2))
    assert not flow["loss"][:-1].any() and (flow["loss"][-1] == 2).all()
    assert_near(run.highway("c"), np.stack([dc[-1] * f[t + 1 :].prod(0) for t in range(5)]))
    assert not run.highway("h")[:-1].any()
    assert_near(run.jacobian_norm("c"), f.max(-1))
    for split in (flow, run.highway_flow("c")):
        assert_near(sum(split.shares().values()), np.ones(5))
    last = (flow["h[t]"][4] * dc[4]).sum() / (dc[4] ** 2).sum()
    assert str(flow).splitlines()[-1].split()[2:4] == ["0.0%", f"{last:.1%}"]

    assert [line.split()[0] for line in str(flow).splitlines()[1:]] == list("t12345")

    step = run.at(2)
    assert ("c[t-1]", "c") in step.step_graph.edges and ("f", "h") not in step.step_graph.edges
    assert_near(step.values["c[t-1]"], c[1])
    assert_near(step.grads["c[t-1]"], dc[1])
    assert_near(step.parts["f", "c"], dc[2] * c[1])
    assert_near(step.to_loss["h"], 2 * run.value("h")[2])


@plain_and_compiled
@pytest.mark.parametrize("reverse", [False, True])
def test_padded_sequence_matches_unpadded_run(device, reverse, compiled):
    cell, xs, lengths = Peephole(3, 4), sample_normal(5, 3, 3), [5, 2, 0]
    xs[2:, 1] = xs[:, 2] = np.nan
    run = record_run(cell, xs, lengths=lengths, reverse=reverse, compiled=compiled)
    assert_array_equal(run.real.sum(0), lengths)
    assert next(iter(run.flow("c"))) == ("c[t-1]" if reverse else "c[t+1]")

    def collect_arrays(run):
        arrays = [read(name) for name in run.names for read in (run.value, run.grad)]
        arrays += [part for name in run.names for part in run.flow(name).values()]
        return [*arrays, run.highway("c"), run.jacobian_norm()]

    padded = collect_arrays(run)
    assert not any(array[~run.real].any() for array in padded)
    for b, length in enumerate(lengths):
        initial_arrays = tuple(tr.zeros(1, 4, requires_grad=True) for _ in "hc")
        unpadded = record_run(
            cell, xs[:length, b : b + 1], initial_arrays, reverse=reverse, compiled=False
        )
        assert_near(run.initial_grad("c")[b], unpadded.initial_grad("c")[0])
        for array, expected in zip(padded, collect_arrays(unpadded), strict=True) if length else ():
            assert_near(array[:length, b], expected[:, 0])


@plain_and_compiled
def test_stacked_and_bidirectional(device, compiled):
    layer = nn.GRU(3, 4, 2, bidirectional=True, compiled=compiled).to(dtype=np.float64)
    xs = tr.Tensor(sample_normal(5, 2, 3), requires_grad=True)
    with tr.record() as runs:
        ys, _ = layer(xs, lengths=[5, 3])
    (ys * ys).sum().backward()
    assert [run.reverse for run in runs] == [False, True, False, True]
    assert_near(np.concatenate([run.value("h") for run in runs[2:]], -1), ys.numpy())
    assert_near(runs[0].grad("x") + runs[1].grad("x"), xs.grad.numpy())
    assert_near(runs[1].flow("h")["loss"], (runs[2].grad("x") + runs[3].grad("x"))[..., 4:])


@plain_and_compiled
def test_gradients_accumulate_and_run_stays_valid_after_updates(device, compiled):
    cell = nn.LSTMCell(3, 4).to(dtype=np.float64)
    expected = record_run(cell, compiled=False)
    optimizer = tr.optim.SGD(cell.parameters(), lr=0.1)
    with tr.record() as runs:
        loss = compute_loss(*tr.scan(cell, sample_normal(5, 2, 3), compiled=compiled))
    loss.backward()
    assert_near(runs[0].grad("f"), expected.grad("f"))
    (0.3 * loss).backward()
    for _ in range(3):
        optimizer.step()
        compute_loss(*tr.scan(cell, sample_normal(5, 2, 3), compiled=compiled)).backward()
    assert len(runs) == 1 and list(runs[0].flow("f")) == ["c[t]"]
    assert_near(runs[0].grad("x"), 1.3 * expected.grad("x"))
    runs[0].value("f")[:] = runs[0].at(0).values["f"][:] = 0  # both are copies
    assert_near(runs[0].value("f"), expected.value("f"))


@plain_and_compiled
def test_a_run_from_a_scan_node_and_seeds(device, compiled):
    run = record_run(nn.LSTMCell(3, 4), compiled=compiled)
    ones = tr.ones(2, 4, dtype=np.float64).array
    seeded = tr.Run(run.scan, {0: tr.Tensor(2 * run.value("h")).array, 1: ones, 2: 2 * ones})
    assert_near(seeded.grad("c"), run.grad("c"))


@plain_and_compiled
def test_no_grad_run_and_invalid_arguments(device, compiled):
    with tr.no_grad(), tr.record() as runs:
        ys, _ = tr.scan(nn.LSTMCell(3, 4), sample_normal(5, 2, 3), compiled=compiled)
    (run,) = runs
    assert_near(run.value("h"), ys.numpy(), 1e-6)
    for method in (run.grad, run.flow, run.highway, run.initial_grad):
        with pytest.raises(tr.GraphError, match=r"call backward\(\)"):
            method("c")
    with pytest.raises(KeyError, match=r"Did you mean 'c_tilde'.*x, f, i, c_tilde, o, c, h"):
        run.value("ctilde")
    with pytest.raises(ValueError, match="not a state"):
        run.highway("f")
    with pytest.raises(ValueError, match="not the result of an activation"):
        run.value("c", before_activation=True)
    with pytest.raises(IndexError, match="5 steps"):
        run.at(5)


def test_jacobian_size_limit_and_empty_run():
    with pytest.raises(ValueError, match="limit is 256"):
        record_run(nn.LSTMCell(3, 129), compiled=False).jacobian_norm()
    empty = record_run(nn.GRUCell(3, 4), sample_normal(0, 2, 3), tr.zeros(2, 4, requires_grad=True))
    assert empty.grad("h").shape == empty.highway("h").shape == (0, 2, 4)


def test_norms_and_shares_do_not_underflow(device):
    with tr.record() as runs:
        tr.scan(nn.LSTMCell(3, 4, memory_bias=-1), sample_normal(70, 1, 3))[1][1].sum().backward()
    flow = runs[0].flow("c")
    t = int(np.argmax(abs(flow.total).max((1, 2)) > 1e-30))
    assert np.linalg.norm(flow.total[t]) == 0  # the squares underflow in float32
    assert sum(flow.shares().values())[t] == pytest.approx(1, abs=1e-5)
    size = np.linalg.norm(flow.total[t].astype(np.float64))
    assert f"{size:.2e}" in flow.table(rows=None)


class Penalized(nn.Cell):
    """Exposes its gate, or a function of it, to the loss."""

    def __init__(self, make_penalty_term):
        super().__init__(3, 4)
        self.W, self.U, self.make_penalty_term, self.out = (
            self.weight(3),
            self.weight(4),
            make_penalty_term,
            [],
        )

    def step(self, x, h):
        u = tr.sigmoid(x @ self.W + h @ self.U).named("u")
        self.out.append(self.make_penalty_term(u))
        return u * h + u


@plain_and_compiled
@pytest.mark.filterwarnings("ignore::tinygrad_rnn.PlainLoopWarning")
@pytest.mark.parametrize("weight", [0, 1], ids=["penalty alone", "with outputs"])
@pytest.mark.parametrize("inside", [False, True])
def test_intermediate_used_by_the_loss(device, inside, weight, compiled):
    cell = Penalized((lambda u: u * u) if inside else (lambda u: u)).to(dtype=np.float64)
    xs = tr.Tensor(sample_normal(5, 2, 3), requires_grad=True)
    with tr.record() as runs:
        ys, _ = tr.scan(cell, xs, compiled=compiled)
    penalty = sum((u if inside else u * u).sum() for u in cell.out)
    (penalty + ys.sum() if weight else penalty).backward()
    (run,) = runs
    assert_near(run.flow("u")["loss"], 2 * run.value("u"))
    assert_near(run.grad("x"), xs.grad.numpy())
    assert_parts_sum(run)
    assert tr.check_backward(run, {"U": cell.U.grad}, layout="TBH")


class NameCollisions(nn.Cell):
    """Has duplicate names, and returns aliased and unchanged states."""

    state_names = ("h", "twin", "late", "fixed")

    def __init__(self):
        super().__init__(3, 4)
        self.W, self.b = self.weight(3), self.bias(0.5)

    def step(self, x, h, twin, late, fixed):
        first = tr.sigmoid(x @ self.W + fixed).named("g")
        second = tr.tanh(first * twin + late).named("g")
        root = tr.sqrt(first - 0.5).named("h")
        selected = tr.where(first > 0.5, root, h.detach()) * tr.sigmoid(self.b).named("x")
        new = (second + selected).named("output")
        return new, new, h, fixed


@plain_and_compiled
def test_name_collisions_and_aliased_states(device, compiled):
    initial_arrays = tuple(
        tr.Tensor(sample_normal(2, 4, seed=k), requires_grad=True) for k in range(4)
    )
    run = record_run(NameCollisions(), state=initial_arrays, compiled=compiled)
    assert run.names == ("x", "g", "g#2", "h#2", "x#2", "h", "twin", "late", "fixed")
    assert_array_equal(run.value("output"), run.value("h"))
    assert_array_equal(run.value("late")[1:], run.value("h")[:-1])
    assert list(run.flow("fixed")) == ["fixed[t+1]", "g[t+1]", "loss"]
    assert (run.highway("fixed") == 4).all()
    assert run.grad("x#2", before_activation=True).shape == (5, 4)
    for name, part in zip(run.state_names, initial_arrays, strict=True):
        assert_near(run.initial_grad(name), part.grad.numpy())
    assert_parts_sum(run)


def test_a_value_that_only_some_steps_compute(device):
    class Conditional(nn.RNNCell):
        def step(self, x, a):
            a = super().step(x, a)
            return a * tr.sigmoid(a).named("g") if x.sum() > 0 else a

    xs = sample_normal(5, 2, 3)
    run = record_run(Conditional(3, 4), xs, compiled=False)
    assert_array_equal(np.isnan(run.value("g")).all((1, 2)), xs.sum((1, 2)) <= 0)
    assert_parts_sum(run)


def test_picture_shows_the_loss_gradient_of_an_intermediate(device):
    cell = Penalized(lambda u: u).to(dtype=np.float64)
    with tr.record() as runs:
        ys, _ = tr.scan(cell, sample_normal(2, 1, 3), compiled=False)
    (ys[-1].sum() + 3 * cell.out[0].sum()).backward()
    dh, u = runs[0].grad("h")[0, 0], runs[0].value("u")[0, 0]
    for level in ("gates", "ops"):
        drawn = ParsedPicture(tr.draw(runs[0], level=level, sample=0, unit=1))
        assert [text for text in drawn.texts if text.endswith(" from L")] == ["3 from L"]
    before_sigmoid = (dh + 3) * u * (1 - u)  # the initial state is 0
    arrow = ParsedPicture(tr.draw(runs[0])).find_arrow("u", "x⟨1⟩")
    expected = np.linalg.norm(before_sigmoid @ cell.W.numpy().T)
    assert parse_number(arrow.label) == pytest.approx(expected, rel=0.05)


class SLSTM(nn.LSTMCell):
    """sLSTM (Beck et al. 2024). Its stabilizer m changes no output, so m's paths cancel."""

    state_names = ("h", "c", "n", "m")

    def step(self, x, h, c, n, m):
        log_i, log_f = x @ self.W_xi + h @ self.W_hi, x @ self.W_xf + h @ self.W_hf + m
        m = tr.maximum(log_f, log_i)
        i, f = tr.exp(log_i - m).named("i"), tr.exp(log_f - m).named("f")
        c, n = f * c + i * tr.tanh(x @ self.W_xc + h @ self.W_hc), f * n + i
        return tr.sigmoid(x @ self.W_xo + h @ self.W_ho) * c / n, c, n, m


def test_the_memory_is_the_first_state_with_a_highway():
    for cell_type, memory in {nn.RNNCell: "a", nn.LSTMCell: "c", SLSTM: "c"}.items():
        assert record_run(cell_type(3, 4), compiled=False).memory == memory


def test_table_reports_cancellation():
    with tr.record() as runs:
        tr.scan(SLSTM(3, 4), sample_normal(5, 2, 3), compiled=False)[0].sum().backward()
    assert ">999%" in str(runs[0].flow("m")) and "nearly cancel" in str(runs[0].flow("m"))
    assert "cancel" not in str(runs[0].flow("c"))


@pytest.mark.parametrize("cell_type", [nn.FullGRUCell, nn.LSTMCell, WithDropout])
def test_compiled_and_plain_runs_render_identically(cell_type, tmp_path):
    def render(compiled):
        tr.manual_seed(0)
        layer = nn.Recurrent(cell_type, 3, 4, bidirectional=True, compiled=compiled)
        with tr.record() as runs:
            ys, _ = layer.to(dtype=np.float64)(sample_normal(3, 2, 3), lengths=[3, 2])
        loss = (ys * ys).sum()
        loss.backward()
        assert isinstance(runs[0].scan, PlainScan) != compiled
        return [
            *(tr.draw(x, level=level).source for x in (loss, *runs) for level in ("gates", "ops")),
            *(str(run.flow(name)) for run in runs for name in run.names),
            tr.explore(runs, tmp_path / "run.html").read_text("utf-8"),
        ]

    assert render(True) == render(False)


def test_canceling_backward_calls_add_no_external_gradient(device):
    with tr.record() as runs:
        loss = compute_loss(*tr.scan(nn.LSTMCell(3, 4), sample_normal(5, 2, 3), compiled=False))
    loss.backward()
    (-0.9999 * loss).backward()
    assert all(set(runs[0].at(t).to_loss) == {"h", "c"} for t in range(5))


GATE_FACTORIES = {
    "ones": lambda cell, h: tr.ones(*h.shape, dtype=h.dtype),
    "zeros": lambda cell, h: tr.zeros(4, dtype=h.dtype),
    "Tensor": lambda cell, h: tr.Tensor([0.5, 0.25, 1.0, 2.0], dtype=h.dtype),
    "leaf with requires_grad": lambda cell, h: tr.ones(4, dtype=np.float64, requires_grad=True),
    "from parameters": lambda cell, h: tr.sigmoid(cell.b),
}


class FixedGate(nn.Cell):
    def __init__(self, make_gate):
        super().__init__(3, 4)
        self.W, self.b, self.make_gate = self.weight(3), self.bias(0.5), make_gate

    def step(self, x, h):
        return self.make_gate(self, h).named("f") * h + tr.tanh(x @ self.W)


@plain_and_compiled
@pytest.mark.filterwarnings("error::tinygrad_rnn.PlainLoopWarning")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", GATE_FACTORIES)
def test_named_value_independent_of_the_input_is_recorded(device, kind, reverse, compiled):
    # These are older than the parameters, and batch == hidden makes f's shape ambiguous.
    xs, initial = tr.Tensor(sample_normal(5, 4, 3)), tr.Tensor(sample_normal(4, 4))
    cell = FixedGate(GATE_FACTORIES[kind])
    run = record_run(cell, xs, initial, lengths=[5, 5, 3, 1], reverse=reverse, compiled=compiled)
    assert run.names == ("x", "f", "h") and set(run.weights) <= {"W", "b"} and "W" in run.weights

    f = cell.make_gate(cell, initial).numpy()
    assert_array_equal(run.value("f"), f * run.real[..., None] if f.ndim == 2 else [f] * 5)
    previous = np.stack([run.at(t).values["h[t+1]" if reverse else "h[t-1]"] for t in range(5)])
    df = run.grad("h") * previous
    df = df if f.ndim == 2 else df.sum(1)
    assert_allclose(run.grad("f"), df, rtol=1e-6)
    assert_allclose(run.flow("f")["h[t]"], df, rtol=1e-6)
    assert tr.check_backward(run, {"f": df, "W": cell.W.grad}, layout="TBH")
    assert tr.check_backward(run, {"f": -df}, layout="TBH").slip == "sign"


@plain_and_compiled
def test_named_constant_is_drawn_and_explored(compiled, tmp_path):
    run = record_run(FixedGate(GATE_FACTORIES["ones"]), compiled=compiled)
    for level in ("gates", "ops"):
        assert "mean 1" in tr.draw(run, level=level).source
    assert '"key":"f"' in tr.explore(run, tmp_path / "run.html").read_text("utf-8").replace(" ", "")


def test_mask_that_only_some_steps_compute_is_nan_at_the_others(device):
    class Masked(nn.RNNCell):
        def step(self, x, a):
            a = super().step(x, a)
            return a * (a > 0).named("mask") if x.sum() > 0 else a

    xs = sample_normal(5, 2, 3)
    run = record_run(Masked(3, 4), xs, compiled=False)
    assert_array_equal(np.isnan(run.value("mask")).all((1, 2)), xs.sum((1, 2)) <= 0)


def test_jacobian_norm_when_samples_interact(device):
    class BatchCentered(nn.Cell):
        def step(self, x, h):
            return h - h.mean(0, keepdims=True) + x

    xs = tr.Tensor(sample_normal(2, 3, 4), requires_grad=True)
    run = record_run(BatchCentered(4, 4), xs, compiled=False)
    assert_allclose(run.jacobian_norm(), np.full((2, 3), 1 - 1 / 3), rtol=1e-6)
