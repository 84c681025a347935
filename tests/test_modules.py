"""Modules, the stateless layers, and the losses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from user_cells import MinGRU

import tinygrad_rnn as tr
from tinygrad_rnn import nn

pytestmark = pytest.mark.usefixtures("device")


class Model(nn.Module):
    def __init__(self):
        self.first = nn.Linear(2, 3)
        self.blocks = [nn.Dropout(), {"head": nn.Linear(3, 1, bias=False)}]
        self.tied, self.itself = self.first.weight, self
        self.scale, self.ids = tr.ones(3), tr.Tensor([1, 2])


def test_nested_and_tied_parameters_are_listed_once():
    assert list(Model().state_dict()) == ["first.weight", "first.bias", "blocks.1.head.weight"]


def test_a_parameter_keeps_its_path_in_the_whole_model():
    layer = nn.Recurrent(MinGRU, 2, 3, compiled=False)
    first = layer.parameters()[0]
    layer(tr.ones(1, 1, 2))
    assert first.path == "cells.0.gate.weight"


def test_mode_and_dtype_changes_are_recursive():
    model = Model()
    model.first([1, 2]).sum().backward()
    assert not model.eval().blocks[0].training and model.train().blocks[0].training
    model.to(dtype=np.float64)
    floats = [*model.parameters(), model.scale, model.first.bias.grad]
    assert {x.dtype for x in floats} == {np.dtype(np.float64)} and model.ids.dtype == np.int64
    model.zero_grad()
    assert model.first.bias.grad is None


def test_a_move_to_the_same_device_keeps_graphs_valid(device):
    layer = nn.Linear(2, 1)
    y = layer([1, 2])
    y.backward()
    layer.to(device).to(device)
    y.backward()
    assert layer.bias.grad.item() == 2


def test_replacing_a_parameter_by_a_tensor_raises():
    layer = nn.Linear(2, 3)
    with pytest.raises(TypeError, match="assign"):
        layer.weight = layer.weight * 2


@pytest.mark.parametrize(
    ("modify_state", "message"),
    [
        (lambda state: state.pop("bias"), "bias is missing"),
        (lambda state: state.update(gain=1), "gain is not in the model"),
        (lambda state: state.update(bias=np.zeros(1)), r"bias has shape \(1,\).*\(3,\)"),
    ],
)
def test_load_state_dict_is_atomic(modify_state, message):
    layer, state = nn.Linear(2, 3), nn.Linear(2, 3).state_dict()
    before = layer.state_dict()
    modify_state(state)
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(state)
    np.testing.assert_equal(layer.state_dict(), before)


def test_linear():
    layer, x = nn.Linear(4, 3), np.ones((2, 5, 4), np.float32)
    assert_allclose(layer(x).numpy(), x @ layer.weight.numpy() + layer.bias.numpy(), 1e-5)
    assert abs(nn.Linear(100, 100).weight.numpy()).max() == pytest.approx(0.1, abs=1e-3)


def test_embedding_accumulates_the_gradients_of_a_repeated_token():
    layer, ids = nn.Embedding(4, 2), [[0, 3], [3, 3]]
    vectors = layer(ids)
    vectors.backward(np.arange(8.0).reshape(2, 2, 2))
    assert_array_equal(vectors.numpy(), layer.weight.numpy()[np.array(ids)])
    assert layer.weight.grad.numpy().tolist() == [[0, 1], [0, 0], [0, 0], [12, 15]]


@pytest.mark.parametrize("convert", [list, tr.Tensor])
@pytest.mark.parametrize(
    ("invalid_id", "error"), [(3, IndexError), (-1, IndexError), (1.0, TypeError)]
)
def test_an_invalid_id_raises(invalid_id, error, convert):
    with pytest.raises(error, match="token id"):
        nn.Embedding(3, 2)(convert([0, invalid_id]))
    with pytest.raises(error, match="label"):
        nn.cross_entropy(tr.zeros(2, 3), convert([0, invalid_id]))


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    layer, x = nn.Dropout(0.2), tr.ones(10_000, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert set(y.numpy()) == {0, 1.25} and y.numpy().mean() == pytest.approx(1, abs=0.02)
    assert_array_equal(x.grad.numpy(), y.numpy())
    assert set(layer([4] * 99).numpy()) == {0, 5}
    assert_array_equal(layer.eval()(x).numpy(), 1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["cross_entropy", "mse_loss", "binary_cross_entropy_with_logits"])
def test_losses_match_pytorch(name, reduction):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    scores, target = rng.normal(0, 30, (2, 3, 4)), rng.random((2, 3, 4))
    our_scores, torch_scores = (
        tr.Tensor(scores, requires_grad=True),
        torch.tensor(scores, requires_grad=True),
    )
    torch_input = torch_scores
    if name == "cross_entropy":  # PyTorch expects the classes on axis 1
        target, torch_input = np.array([[0, -100, 3], [2, 2, 1]]), torch_scores.transpose(1, 2)
    loss = getattr(nn, name)(our_scores, target, reduction=reduction)
    expected = getattr(torch.nn.functional, name)(
        torch_input, torch.tensor(target), reduction=reduction
    )
    weights = rng.standard_normal(loss.shape)
    loss.backward(weights)
    expected.backward(torch.tensor(weights))
    assert_allclose(loss.numpy(), expected.detach().numpy(), 1e-12, 1e-12, strict=True)
    assert_allclose(our_scores.grad.numpy(), torch_scores.grad.numpy(), 1e-12, 1e-12)


def test_losses_have_second_derivatives():
    scores = np.random.default_rng(0).standard_normal((3, 2))
    assert tr.gradcheck(lambda x: nn.cross_entropy(x, [1, -100, 0]), scores, order=2)
    for loss in (nn.mse_loss, nn.binary_cross_entropy_with_logits):
        assert tr.gradcheck(loss, scores, np.full((3, 2), 0.3), order=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("logits", "labels", "value", "gradient"),
    [
        ([0, 0, -np.inf], 0, 0.693147, [-0.5, 0.5, 0]),
        ([[1000, -1000, 0]], [1], 2000, [[1, -1, 0]]),
        ([[1, 2, 3]] * 2, [0, 3], 2.4076, [[-0.90997, 0.24473, 0.66524], [0, 0, 0]]),
        ([[0, 0], [np.nan, np.inf]], [1, 3], 0.693147, [[0.5, -0.5], [0, 0]]),
        ([[1, 2]], [3], 0, [[0, 0]]),
    ],
)
def test_cross_entropy_on_extreme_and_ignored_inputs(logits, labels, value, gradient):
    x = tr.Tensor(logits, requires_grad=True)
    loss = nn.cross_entropy(x, labels, ignore_index=3)
    loss.backward()
    assert_allclose(loss.numpy(), np.float32(value), 1e-5, strict=True)
    assert_allclose(x.grad.numpy(), np.float32(gradient), 1e-4, strict=True)


def test_losses_reject_invalid_arguments():
    for loss in (nn.mse_loss, nn.binary_cross_entropy_with_logits):
        with pytest.raises(ValueError, match=r"\(4, 1\).*\(4,\)"):
            loss(tr.zeros(4, 1), tr.zeros(4))
    with pytest.raises(ValueError, match="last axis"):
        nn.cross_entropy(tr.zeros(2, 5, 3), np.zeros((2, 3), int))
    with pytest.raises(ValueError, match="from 0 to 1"):
        nn.binary_cross_entropy_with_logits(tr.zeros(2), [-1, 1])
    with pytest.raises(ValueError, match="reduction"):
        nn.mse_loss(tr.zeros(2), tr.zeros(2), reduction="average")
