"""The modern cells and the attention decoder over a sequence, for a JAX scan or a PyTorch loop.

Each function takes `Operations`, the weights `p` and inputs (T, batch, input), and returns the
outputs (T, batch, hidden). Gates and projections that do not depend on the state are hoisted out of
the loop, and heads are part of the batch axis.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
from peer_cells import define_cell, fuse_weights


class Operations(NamedTuple):
    """One library's spellings. Vectors are (batch, d), and matrices (batch, rows, columns)."""

    xp: ModuleType  # torch or jax.numpy
    sigmoid: Callable
    log_sigmoid: Callable
    softplus: Callable
    softmax: Callable
    split: Callable  # (z, count), along the last axis
    zeros: Callable
    scan: Callable  # as jax.lax.scan
    add_product: Callable  # (c, a, b) to c + a ⊙ b
    add_outer: Callable  # (M, a, b) to M + a bᵀ
    vecmat: Callable  # (v, M) to Mᵀ v
    matvec: Callable  # (M, v) to M v


def prepare_weights(cell: str, p: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Fuse the gates of each matmul in the loop, from the state dict `p` of a tinygrad_rnn cell."""
    if cell == "SLSTM":
        return {kind: np.concatenate([p[f"{kind}_{g}"] for g in "ifzo"], -1) for kind in "WRb"}
    if cell == "Attention":
        gru = fuse_weights("GRU", {name.removeprefix("gru."): p[name] for name in p})
        W_x, W_context = np.split(gru["W_x"], [-p["memory"].shape[-1]])
        attention = {name: p[name] for name in ("W_q", "b_q", "memory")}
        return gru | attention | {"W_x": W_x, "W_context": W_context}
    return p


def split_heads(head_count: int, *sequences):
    """Each sequence from (T, batch, heads · d) to (T, batch · heads, d)."""
    return [x.reshape(len(x), x.shape[1] * head_count, -1) for x in sequences]


def scan_min_gru(ops: Operations, p, xs):
    def step(h, inputs):
        keep, written = inputs
        h = ops.add_product(written, keep, h)
        return h, h

    z = ops.sigmoid(xs @ p["W_z"] + p["b_z"])
    return ops.scan(step, ops.zeros(z.shape[1:]), (1 - z, z * (xs @ p["W_h"] + p["b_h"])))[1]


def compute_stabilized_gates(ops: Operations, log_i, log_f, m):
    """The input gate, the forget gate and the new stabilizer of an sLSTM or mLSTM."""
    log_f = log_f + m
    m = ops.xp.maximum(log_i, log_f)
    return ops.xp.exp(log_i - m), ops.xp.exp(log_f - m), m


def scan_slstm(ops: Operations, p, xs):
    def step(state, inputs):
        h, c, n, m = state
        i, f, z, o = ops.split(inputs[0] + h @ p["R"], 4)
        i, f, m = compute_stabilized_gates(ops, i, ops.log_sigmoid(f), m)
        c, n = ops.add_product(f * c, i, ops.xp.tanh(z)), ops.add_product(i, f, n)
        h = ops.sigmoid(o) * c / n
        return (h, c, n, m), h

    state = (ops.zeros((xs.shape[1], len(p["R"]))),) * 4
    return ops.scan(step, state, (xs @ p["W"] + p["b"],))[1]


def scan_mlstm(ops: Operations, p, xs):
    def step(state, inputs):
        (C, n, m), (q, k, v, log_i, log_f) = state, inputs
        i, f, m = compute_stabilized_gates(ops, log_i, log_f, m)
        k = i * k
        C, n = ops.add_outer(f[..., None] * C, k, v), ops.add_product(k, f, n)
        scale = ops.xp.maximum(abs((n * q).sum(-1, keepdims=True)), ops.xp.exp(-m))
        return (C, n, m), ops.vecmat(q, C) / scale

    gates = xs @ p["W_i"] + p["b_i"], ops.log_sigmoid(xs @ p["W_f"] + p["b_f"])
    q, k, v, *gates = split_heads(len(p["b_i"]), *[xs @ p[f"W_{x}"] for x in "qkv"], *gates)
    _, rows, d = q.shape
    state = ops.zeros((rows, d, d)), ops.zeros((rows, d)), ops.zeros((rows, 1))
    o = ops.sigmoid(xs @ p["W_o"] + p["b_o"])
    return o * ops.scan(step, state, (q, k * d**-0.5, v, *gates))[1].reshape(o.shape)


def scan_mamba(ops: Operations, p, xs):
    def step(h, inputs):
        delta, delta_u, B, C = inputs
        h = ops.add_outer(ops.xp.exp(delta[..., None] * A) * h, delta_u, B)
        return h, ops.matvec(h, C)

    A, u = -ops.xp.exp(p["A_log"]), xs @ p["W_u"]
    delta = ops.softplus(u @ p["W_delta"] + p["b_delta"])
    inputs = delta, delta * u, u @ p["W_B"], u @ p["W_C"]
    return ops.scan(step, ops.zeros((xs.shape[1], *A.shape)), inputs)[1] + p["D"] * u


def scan_gated_deltanet(ops: Operations, p, xs):
    def step(S, inputs):
        q, k, beta_k, v, alpha = inputs
        S = alpha * S
        S = ops.add_outer(S, beta_k, v - ops.vecmat(k, S))
        return S, ops.vecmat(q, S)

    gates = [ops.sigmoid(xs @ p[f"W_{gate}"] + p[f"b_{gate}"]) for gate in ("alpha", "beta")]
    q, k, v, alpha, beta = split_heads(len(p["b_beta"]), *[xs @ p[f"W_{x}"] for x in "qkv"], *gates)
    q, k = (x * ((x * x).sum(-1, keepdims=True) + 1e-6) ** -0.5 for x in (q, k))
    _, rows, d = q.shape
    inputs = q * d**-0.5, k, beta * k, v, alpha[..., None]
    return ops.scan(step, ops.zeros((rows, d, d)), inputs)[1].reshape(*xs.shape[:2], -1)


def scan_attention(ops: Operations, p, xs):
    project_input, step_gru, _ = define_cell("GRU", ops.xp.tanh, ops.sigmoid, ops.split, None)

    def step(h, inputs):
        alpha = ops.softmax(ops.matvec(p["memory"], h @ p["W_q"] + p["b_q"]))
        (h,) = step_gru(p, inputs[0] + ops.vecmat(alpha, p["memory"]) @ p["W_context"], h)
        return h, h

    return ops.scan(step, ops.zeros((xs.shape[1], len(p["W_h"]))), (project_input(p, xs),))[1]


SEQUENCE_FUNCTIONS = {
    "MinGRU": scan_min_gru,
    "SLSTM": scan_slstm,
    "MLSTM": scan_mlstm,
    "Mamba": scan_mamba,
    "GatedDeltaNet": scan_gated_deltanet,
    "Attention": scan_attention,
}
