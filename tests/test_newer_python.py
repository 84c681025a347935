"""Cells that use Python 3.15's features, as source strings that an older Python can skip."""

import sys
import warnings

import numpy as np
import pytest
from scan_comparison import assert_matches_plain_loop, create_scan_inputs

import tinygrad_rnn as tr
from tinygrad_rnn import nn

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

MODULE = """
import numpy as np
import tinygrad_rnn as tr

lazy import math
lazy import random
lazy import no_such_package
lazy from tinygrad_rnn import sigmoid

UNSET = sentinel("UNSET")
SIZES = frozenset({{4, 8}})


class Modern(tr.nn.Cell):
    def __init__(self):
        super().__init__(4, 4)
        self.gates = frozendict(u=tr.nn.Linear(4, 4), W=self.weight(4), act=tr.tanh)
        self.leak = UNSET

    def step(self, x, h):
        def squash(v: tr.Tensor | np.ndarray) -> tr.Tensor:
            return tr.tanh(v)

        return {equation}
"""


def create_cell(equation):
    namespace = {"__name__": "modern"}
    exec(MODULE.format(equation=equation), namespace)
    return namespace["Modern"]()


@pytest.mark.parametrize(
    "equation",
    [
        "squash(x + h)",
        "(x + h) / math.sqrt(2)",
        "sigmoid(x + h)",
        "self.gates['act'](self.gates['u'](x) + h @ self.gates['W'])",
        "frozendict(a=x * h)['a'] + x",
        "x + h if self.leak is UNSET else h",
        "x + h if self.hidden_size in SIZES else h",
        "x + h if self.leak is UNSET else no_such_package.f(h)",
        "sum([*pair for pair in [(x, h), (x * h,)]])",
    ],
)
def test_a_step_with_a_new_feature_compiles(equation):
    cell = create_cell(equation)
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 5, 3))


def test_an_impure_call_through_a_lazy_import_is_detected():
    with pytest.warns(tr.PlainLoopWarning, match="calls `Random.random`"):
        _, h = tr.scan(create_cell("x + h + 0 * random.random()"), tr.ones(5, 3, 4))
    np.testing.assert_array_equal(h.numpy(), 5)


def test_a_list_in_a_frozendict_is_still_python_state():
    cell = create_cell("h + (self.gates['log'].append(0) or len(self.gates['log']))")
    cell.gates |= {"log": []}
    with warnings.catch_warnings(action="ignore", category=tr.PlainLoopWarning):
        _, h = tr.scan(cell, tr.ones(4, 3, 4))
    np.testing.assert_array_equal(h.numpy(), 1 + 2 + 3 + 4)


def test_parameters_in_a_frozendict_are_trained_and_saved(tmp_path):
    cell, other = create_cell("h"), create_cell("h")
    paths = [f"gates.u.{path}" for path, _ in nn.Linear(4, 4).named_parameters()]
    assert list(cell.state_dict()) == [*paths, "gates.W"]
    tr.save(cell, tmp_path / "cell.safetensors")
    tr.load(other, tmp_path / "cell.safetensors")
    np.testing.assert_array_equal(other.gates["W"].numpy(), cell.gates["W"].numpy())
