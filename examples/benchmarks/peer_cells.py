"""The cells' equations, optimized for a JAX scan or a PyTorch loop.

The gates' weights are fused into one matrix. The input projection is a separate function, so that
it can be hoisted out of the loop.
"""

from collections.abc import Callable

import numpy as np


def fuse_weights(cell: str, p: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert the state dict `p` of a tinygrad_rnn cell to the layout of `define_cell`."""

    def join_gates(pattern, gates, rows=slice(None)):
        return np.concatenate([p[pattern.format(gate)][rows] for gate in gates], axis=-1)

    if cell == "LayerNorm":
        return p
    if cell in ("LSTM", "Peephole"):
        peepholes = {name: p[name] for name in p if name.startswith("p_")}
        fused = {name: join_gates(name + "{}", "fico") for name in ("W_x", "W_h")}
        return fused | {"b": join_gates("b_{}", "fico")} | peepholes
    if cell == "GRU":
        b = np.concatenate([p["b_r"], p["b_z"], p["b_xh"]])
        return {
            "W_x": join_gates("W_x{}", "rzh"),
            "W_h": join_gates("W_h{}", "rzh"),
            "b": b,
            "b_h": p["b_h"],
        }
    gates = {"RNN": "a", "SimpleGRU": "uc", "FullGRU": "ruc"}[cell]
    hidden = len(p[f"b_{gates[0]}"])
    fused = {"W_x": join_gates("W_{}", gates, slice(hidden, None)), "b": join_gates("b_{}", gates)}
    if cell == "FullGRU":
        return fused | {"W_h": join_gates("W_{}", "ru", slice(hidden)), "W_c": p["W_c"][:hidden]}
    return fused | {"W_h": join_gates("W_{}", gates, slice(hidden))}


def define_cell(
    cell: str, tanh: Callable, sigmoid: Callable, split: Callable, layer_norm: Callable
) -> tuple[Callable, Callable, int]:
    """Return project_input(p, x), step(p, projected_input, *state) and the state count."""

    def project_input(p, x):
        if cell == "LayerNorm":
            return layer_norm(x @ p["W_x"], p["g_x"]) + p["b"]
        return x @ p["W_x"] + p["b"]

    def step_rnn(p, u, h):
        return (tanh(u + h @ p["W_h"]),)

    def step_gru(p, u, h):
        (u_r, u_z, u_h), (v_r, v_z, v_h) = split(u, 3), split(h @ p["W_h"], 3)
        candidate = tanh(u_h + sigmoid(u_r + v_r) * (v_h + p["b_h"]))
        return (h + sigmoid(u_z + v_z) * (candidate - h),)

    def step_simple_gru(p, u, c):
        update, candidate = split(u + c @ p["W_h"], 2)
        return (c + sigmoid(update) * (tanh(candidate) - c),)

    def step_full_gru(p, u, c):
        (u_r, u_u, u_c), (v_r, v_u) = split(u, 3), split(c @ p["W_h"], 2)
        candidate = tanh(u_c + (sigmoid(u_r + v_r) * c) @ p["W_c"])
        return (c + sigmoid(u_u + v_u) * (candidate - c),)

    def step_lstm(p, u, h, c):
        f, i, g, o = split(u + h @ p["W_h"], 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return sigmoid(o) * tanh(c), c

    def step_peephole(p, u, h, c):
        f, i, g, o = split(u + h @ p["W_h"], 4)
        c = sigmoid(f + p["p_f"] * c) * c + sigmoid(i + p["p_i"] * c) * tanh(g)
        return sigmoid(o + p["p_o"] * c) * tanh(c), c

    def step_layer_norm(p, u, h, c):
        f, i, g, o = split(u + layer_norm(h @ p["W_h"], p["g_h"]), 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return sigmoid(o) * tanh(layer_norm(c, p["g_c"]) + p["b_c"]), c

    one_state = {
        "RNN": step_rnn,
        "GRU": step_gru,
        "SimpleGRU": step_simple_gru,
        "FullGRU": step_full_gru,
    }
    two_states = {"LSTM": step_lstm, "Peephole": step_peephole, "LayerNorm": step_layer_norm}
    return project_input, (one_state | two_states)[cell], 1 if cell in one_state else 2
