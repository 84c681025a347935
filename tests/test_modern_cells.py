"""The five modern cells against PyTorch transcriptions in a different form.

The transcriptions use the papers' parallel or unstabilized equations, over a whole sequence.
"""

from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_rnn as tr
from tinygrad_rnn import nn

torch = pytest.importorskip("torch")
F = torch.nn.functional

STEPS, BATCH_SIZE, INPUT_SIZE, HIDDEN_SIZE = 7, 3, 5, 6


def compute_decay_matrix(log_decay):
    """From (T, …) to (T, T, …): the product of the decays of steps s + 1 to t, or 0 if s > t."""
    total = log_decay.cumsum(0)
    is_causal = torch.ones(STEPS, STEPS).tril().reshape(STEPS, STEPS, *[1] * (total.ndim - 1))
    return (total[:, None] - total[None]).exp() * is_causal


def project_heads(p, xs, num_heads):
    return [(xs @ W).unflatten(-1, (num_heads, -1)) for W in (p.W_q, p.W_k, p.W_v)]


def compute_min_gru(p, xs):
    gate = xs @ p.W_z + p.b_z
    written = gate.sigmoid() * (xs @ p.W_h + p.b_h)
    return (compute_decay_matrix(F.logsigmoid(-gate)) * written).sum(1)


def compute_slstm(p, xs):
    h, c, n, ys = xs.new_zeros(BATCH_SIZE, HIDDEN_SIZE), 0, 0, []
    gates = [[getattr(p, f"{kind}_{gate}") for kind in "WRb"] for gate in "ifzo"]
    for x in xs:
        i, f, z, o = (x @ W + h @ R + b for W, R, b in gates)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        ys.append(h := o.sigmoid() * c / n)
    return torch.stack(ys)


def compute_mlstm(p, xs, num_heads):
    q, k, v = project_heads(p, xs, num_heads)
    gates = compute_decay_matrix(F.logsigmoid(xs @ p.W_f + p.b_f)) * (xs @ p.W_i + p.b_i).exp()
    scores = gates * (q[:, None] * k).sum(-1) / k.shape[-1] ** 0.5
    h = (scores[..., None] * v).sum(1) / scores.sum(1).abs().clamp(min=1)[..., None]
    return (xs @ p.W_o + p.b_o).sigmoid() * h.flatten(2)


def compute_mamba(p, xs, state_size):
    u = xs @ p.W_u
    delta = F.softplus(u @ p.W_delta + p.b_delta)
    kernel = compute_decay_matrix(-delta[..., None] * p.A_log.exp())
    assert kernel.shape[-1] == state_size
    return torch.einsum("tsbdn,tbn,sbn,sbd->tbd", kernel, u @ p.W_C, u @ p.W_B, delta * u) + p.D * u


def compute_gated_deltanet(p, xs, num_heads):
    """S = S α (I − β k kᵀ) + β v kᵀ, whose S is the transpose of the cell's."""
    q, k, v = (x[..., None] for x in project_heads(p, xs, num_heads))
    q, k = (x * (x.mT @ x + 1e-6).rsqrt() for x in (q, k))
    alpha = (xs @ p.W_alpha + p.b_alpha).sigmoid()[..., None, None]
    beta = (xs @ p.W_beta + p.b_beta).sigmoid()[..., None, None]
    identity = torch.eye(head_size := k.shape[-2], dtype=xs.dtype)
    transitions, S, ys = alpha * (identity - beta * k @ k.mT), 0 * identity, []
    for t in range(STEPS):
        S = S @ transitions[t] + beta[t] * v[t] @ k[t].mT
        ys.append((S @ q[t]).flatten(1) / head_size**0.5)
    return torch.stack(ys)


CASES = {
    "min-gru": (nn.MinGRUCell, compute_min_gru, {}),
    "slstm": (nn.SLSTMCell, compute_slstm, {}),
    "mlstm-1": (nn.MLSTMCell, compute_mlstm, {"num_heads": 1}),
    "mlstm-2": (nn.MLSTMCell, compute_mlstm, {"num_heads": 2}),
    "mamba": (nn.MambaCell, compute_mamba, {"state_size": 4}),
    "gated-deltanet-1": (nn.GatedDeltaNetCell, compute_gated_deltanet, {"num_heads": 1}),
    "gated-deltanet-2": (nn.GatedDeltaNetCell, compute_gated_deltanet, {"num_heads": 2}),
}


@pytest.mark.filterwarnings("error::tinygrad_rnn.PlainLoopWarning")
@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_match_pytorch(name, compiled):
    cell_type, compute_outputs, options = CASES[name]
    cell = cell_type(INPUT_SIZE, HIDDEN_SIZE, **options).to(dtype=np.float64)
    rng = np.random.default_rng(0)
    for parameter in cell.parameters():  # so that no bias is 0 and no gain is 1
        parameter.assign(parameter.numpy() + rng.normal(0, 0.3, parameter.shape))
    xs = tr.randn(STEPS, BATCH_SIZE, INPUT_SIZE, requires_grad=True, dtype=np.float64)
    sources = {"xs": xs, **dict(cell.named_parameters())}
    ys, _ = tr.scan(cell, xs, compiled=compiled)
    seed = rng.standard_normal(ys.shape)
    actual = [ys, *tr.grad((ys * seed).sum(), list(sources.values()))]

    copies = {key: torch.tensor(x.numpy(), requires_grad=True) for key, x in sources.items()}
    ys = compute_outputs(SimpleNamespace(**copies), copies["xs"], **options)
    expected = [ys, *torch.autograd.grad(ys, list(copies.values()), torch.tensor(seed))]
    for key, a, b in zip(["ys", *sources], actual, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=0, atol=1e-10, err_msg=key)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("scale", [0, 1000])
@pytest.mark.parametrize("name", CASES)
def test_extreme_inputs_give_finite_results(name, scale):
    cell_type, _, options = CASES[name]
    cell = cell_type(INPUT_SIZE, HIDDEN_SIZE, **options)
    ys, _ = tr.scan(cell, scale * tr.randn(STEPS, BATCH_SIZE, INPUT_SIZE), compiled=False)
    for result in ys, *tr.grad(ys.sum(), cell.parameters()):
        assert np.isfinite(result.numpy()).all()


def test_slstm_first_output_ignores_an_underflowing_input_gate():
    cell, x = nn.SLSTMCell(INPUT_SIZE, HIDDEN_SIZE), tr.randn(BATCH_SIZE, INPUT_SIZE)
    cell.b_i.assign(-200)
    expected = tr.sigmoid(x @ cell.W_o) * tr.tanh(x @ cell.W_z)
    np.testing.assert_allclose(cell(x)[0].numpy(), expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    ("cell_type", "size", "message"),
    [
        (nn.MLSTMCell, 4, "num_heads=4 does not divide hidden_size=6"),
        (nn.GatedDeltaNetCell, 0, "num_heads must be a positive integer"),
        (nn.MambaCell, 1.5, "state_size must be a positive integer"),
    ],
)
def test_invalid_sizes_are_rejected(cell_type, size, message):
    with pytest.raises(ValueError, match=message):
        cell_type(INPUT_SIZE, HIDDEN_SIZE, size)
