"""Calls of a scan share their packed weights, as in a decoder that makes one call per step."""

import gc
import tracemalloc

import pytest
from scan_comparison import assert_close, assert_matches_plain_loop, create_scan_inputs

import tinygrad_rnn as tr
from tinygrad_rnn import nn

memory = pytest.importorskip("tinygrad_rnn.compiler.cpu.memory")


def decode(cell, xs, compiled=True, before_step=lambda t: None):
    state, loss = None, 0
    for t in range(len(xs)):
        before_step(t)
        ys, state = tr.scan(cell, xs[t : t + 1], state, compiled=compiled)
        loss = loss + (ys * ys).sum()
    return loss


def compute_gradients(loss, cell):
    return [g.numpy() for g in tr.grad(loss, cell.parameters())]


@pytest.mark.parametrize("cell_type", [nn.LSTMCell, nn.FullGRUCell])
def test_one_scan_per_step_gives_the_plain_loops_gradients_repeatedly(cell_type, device):
    cell, xs = cell_type(5, 19), tr.randn(4, 3, 5)
    expected, loss = compute_gradients(decode(cell, xs, compiled=False), cell), decode(cell, xs)
    for _ in range(2):
        assert_close(compute_gradients(loss, cell), expected)


def test_a_live_graph_does_not_make_packed_weights_stale(device):
    cell = nn.LSTMCell(5, 19)
    xs, state = create_scan_inputs(cell, 3, 2)
    live_graphs = []
    for parameter in (cell.W_hf, cell.b_o, cell.W_xi):
        live_graphs.append(tr.scan(cell, xs, state))
        parameter.assign(parameter * -2 + 1)
        assert_matches_plain_loop(cell, xs, state)


class Annealed(nn.RNNCell):
    def step(self, x, a):
        return self.alpha * super().step(x, a)


def test_a_number_may_change_between_calls(device):
    cell, xs = Annealed(5, 19), tr.randn(4, 3, 5)

    def anneal(t):
        cell.alpha = 0.2 + 0.1 * t

    actual, expected = (compute_gradients(decode(cell, xs, c, anneal), cell) for c in (True, False))
    assert_close(actual, expected)


class UsesAWeightTwice(nn.Cell):
    def __init__(self):
        super().__init__(4, 4)
        self.W = self.weight(4)

    def step(self, x, h):
        return tr.tanh(tr.tanh(h @ self.W) * x @ self.W + x)


class IgnoresSomeColumns(UsesAWeightTwice):
    def __init__(self):
        super().__init__()
        self.W = self.weight(4, 9)

    def step(self, x, h):
        return tr.tanh((h @ self.W)[:, 2:6] + x)


@pytest.mark.parametrize("cell_type", [UsesAWeightTwice, IgnoresSomeColumns])
def test_a_weight_that_is_used_twice_or_only_in_part(cell_type):
    cell = cell_type()
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 5, 3))


def test_many_calls_hold_one_copy_of_the_weights_and_then_none(monkeypatch):
    monkeypatch.setattr(memory, "MAX_POOLED_BYTES", 0)
    cell, xs = nn.GRUCell(100, 200), tr.randn(50, 1, 100)
    weight_bytes = sum(parameter.array.nbytes for parameter in cell.parameters())
    tr.grad(decode(other := nn.GRUCell(100, 200), xs), other.parameters())  # compiles it
    tracemalloc.start()
    loss = decode(cell, xs)
    compute_gradients(loss, cell)
    del loss
    gc.collect()
    retained_bytes, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 12 * weight_bytes  # a copy for each of the 50 calls would be over 100
    assert retained_bytes < weight_bytes / 2
