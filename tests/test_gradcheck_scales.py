"""`gradcheck` on gradients and outputs that are far from 1."""

import numpy as np
import pytest

import tinygrad_rnn as tr
from tinygrad_rnn import nn


def cube_with_wrong_gradient(x):
    return x.detach() * x * x


@pytest.mark.parametrize("scale", [1e-8, 1e-11, np.array([1, 1e-9])])
def test_small_wrong_gradient_fails(scale):
    def scale_wrong_element(x):
        return tr.stack([x[0] ** 3, cube_with_wrong_gradient(x[1])]) * scale

    assert tr.gradcheck(lambda x: x**3 * scale, [1.0, 2.0], order=2)
    with pytest.raises(AssertionError, match=r"element \(1,\)"):
        tr.gradcheck(scale_wrong_element, [1.0, 2.0])


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: 1e7 + tr.tanh(x), [0.3, -1.0]),
        (lambda x: (1e7 + x) - 1e7, [0.3, -1.0]),
        (tr.log, [1e-7, 1e-4, 1e9]),
        (lambda x: tr.tanh(1e4 * x), [1e-4, 0.0]),
        (tr.tanh, [8.0, 15.0, 18.0, 30.0]),
        (lambda x: tr.softmax(x).sum() - 1, [0.3, -1.0, 2.0]),
        *[(lambda x: nn.cross_entropy(x, [0]), [[gap, 0.0]]) for gap in (15.0, 25.0, 33.0, 45.0)],
    ],
)
def test_correct_gradient_passes_despite_finite_difference_error(function, inputs):
    assert tr.gradcheck(function, inputs, order=2)


@pytest.mark.parametrize(
    "function", [lambda x: 1e18 + cube_with_wrong_gradient(x + 1), lambda x: x + (x > 0)]
)
def test_inaccurate_finite_difference_confirms_nothing(function):
    with pytest.raises(AssertionError, match="±"):
        tr.gradcheck(function, [0.0])
