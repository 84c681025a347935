"""Compiled steps are cached. Whatever changes between two calls must still take effect."""

import gc
import weakref

import numpy as np
import pytest
from scan_comparison import assert_matches_plain_loop, create_scan_inputs
from test_compiled_scan import Written

import tinygrad_rnn as tr
from tinygrad_rnn import nn

pytest.importorskip("llvmlite")


class Changeable(nn.Cell):
    state_names = ("h", "c")

    def __init__(self):
        super().__init__(3, 4)
        self.W, self.V, self.b = self.weight(3), self.weight(3), self.bias(0.5)
        self.switch = tr.ones(())
        self.scale, self.zero, self.g, self.first = 0.5, 0.0, tr.tanh, 0
        self.is_longer = self.is_swapped = self.is_detached = False
        self.gate_name = "u"

    def step(self, x, h, c):
        u = self.g(x @ self.W + self.b) * (self.scale + 1) + tr.tanh(1 / (h * h * self.zero))
        if self.gate_name:
            u.named(self.gate_name)
        if self.is_detached:
            with tr.no_grad():
                v = u * c[:, self.first : self.first + 1]
        else:
            v = u * c[:, self.first : self.first + 1]
        v, w = v + h, u - h if self.switch else u + h
        w = [w, *map(tr.tanh, [w] * self.is_longer)][-1]
        return (w, v) if self.is_swapped else (v, w)


CHANGES = {
    "a number": {"scale": 0.25},
    "the sign of zero": {"zero": -0.0},
    "a function": {"g": tr.sigmoid},
    "a slice": {"first": 2},
    "one more operation": {"is_longer": True},
    "the order of the results": {"is_swapped": True},
    "a no_grad block": {"is_detached": True},
    "a weight": lambda cell: setattr(cell, "W", cell.V),
    "a tensor that is read": lambda cell: cell.switch.assign(0),
    "a weight's shape": lambda cell: cell.b.replace_array(np.ones(1, np.float32)),
    "a frozen weight": lambda cell: setattr(cell.W, "requires_grad", False),
    "the dtype": lambda cell: cell.to(dtype=np.float64),
}


def compute_outputs(cell, xs, state, compiled):
    ys, (_, c) = tr.scan(cell, xs, state, compiled=compiled)
    return [x.numpy() for x in (ys, c, *tr.grad(ys.sum() + (c * c).sum(), [cell.b, cell.V]))]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_takes_effect_and_can_be_reverted(name):
    cell, change = Changeable(), CHANGES[name]
    xs, state = (tr.randn(1, 2, 3), (tr.rand(2, 4) + 1, tr.rand(2, 4)))
    compute_outputs(cell, xs, state, True)
    before = dict(vars(cell))
    for update in (change, before):
        update(cell) if callable(update) else vars(cell).update(update)
        for actual, expected in zip(
            compute_outputs(cell, xs, state, True),
            compute_outputs(cell, xs, state, False),
            strict=True,
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_each_run_has_the_names_of_its_own_call():
    cell, xs = Changeable(), tr.randn(2, 2, 3)
    with tr.record() as runs:
        for cell.gate_name in ("u", "u", "gate", None):
            tr.scan(cell, xs)
    assert [{"u", "gate"} & set(run.names) for run in runs] == [{"u"}, {"u"}, {"gate"}, set()]


def test_batch_padding_direction_and_mode_may_alternate():
    cell = nn.GRUCell(3, 4)
    for batch, options in [(2, {}), (2, {"reverse": True}), (2, {"lengths": [3, 1]}), (5, {})] * 2:
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, batch), **options)
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, batch), **options)
    with tr.no_grad():
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, 5))


def test_a_loop_invariant_is_recomputed_from_updated_weights():
    class Scaled(nn.RNNCell):
        def step(self, x, a):
            return super().step(x, a * tr.sigmoid(self.b_a))

    cell = Scaled(3, 4)
    for value in (0, 2):
        cell.b_a.assign(value)
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, 2))


def test_a_branch_on_a_weight_is_evaluated_at_each_call():
    class Branching(nn.RNNCell):
        def step(self, x, a):
            return super().step(x, a if self.b_a.sum() > 0 else -a)

    cell = Branching(3, 4)
    for value in (1, -1):
        cell.b_a.assign(value)
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, 2))


def test_no_cache_keeps_an_input_or_a_weight():
    cell, xs = Changeable(), tr.randn(5, 2, 3)
    tr.scan(cell, xs)[0].sum().backward()
    references = [weakref.ref(x) for x in (xs, cell, cell.W, cell.W.array)]
    del xs, cell
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


# In each pair, the steps differ in one part of a cache key. `[unused, result][1]` is `result`.
SIMILAR_STEPS = {
    "tied or untied weights": (
        lambda cell, x, h: x @ cell.W + h @ cell.W,
        lambda cell, x, h: x @ cell.W + h @ cell.U,
    ),
    "an integer": (lambda cell, x, h: h + x * 2, lambda cell, x, h: h + x * -1),
    "an exponent": (lambda cell, x, h: h + x**2, lambda cell, x, h: h + x**3),
    "an unused number": (
        lambda cell, x, h: h - x * 0.7,
        lambda cell, x, h: [x * 0.3, h - x * 0.7][1],
    ),
    "unused noise": (
        lambda cell, x, h: h * cell.v - x,
        lambda cell, x, h: [tr.rand(h.shape), h * cell.v - x][1],
    ),
}


@pytest.mark.parametrize("name", SIMILAR_STEPS)
def test_similar_steps_do_not_share_a_cache_entry(name):
    cell = Written(None)
    cell.U = cell.weight(6)
    for cell.equation in SIMILAR_STEPS[name]:
        with tr.no_grad():  # the indices of the inputs that need a gradient are in the key too
            assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, 2))


def test_parameters_can_be_frozen_in_turn():
    cell = nn.RNNCell(3, 4)
    for frozen in cell.parameters():
        for parameter in cell.parameters():
            parameter.requires_grad = parameter is not frozen
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 3, 2))
