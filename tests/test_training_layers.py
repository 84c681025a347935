"""Normalizations, `Sequential`, `padding_idx`, Adagrad and value clipping, against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tinygrad_rnn as tr
from tinygrad_rnn import nn, optim


@pytest.mark.parametrize("options", [{}, {"eps": 0.1, "elementwise_affine": False}])
@pytest.mark.parametrize("shape", [4, (3, 4)])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_normalization_matches_pytorch(name, shape, options, device):
    torch = pytest.importorskip("torch")
    ours = getattr(nn, name)(shape, **options).to(dtype=np.float64)
    theirs = getattr(torch.nn, name)(shape, **options).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    data = np.random.default_rng(0).standard_normal((2, 3, 4))
    x, expected_x = tr.Tensor(data, True), torch.tensor(data, requires_grad=True)
    y, expected = ours(x), theirs(expected_x)
    assert_allclose(y.numpy(), expected.detach(), 1e-10)
    (y**3).sum().backward()
    (expected**3).sum().backward()
    for a, b in zip([x, *ours.parameters()], [expected_x, *theirs.parameters()], strict=True):
        assert_allclose(a.grad.numpy(), b.grad, 1e-9)
    with pytest.raises(ValueError, match="ends in"):
        ours(tr.ones(3, 1))


def test_sequential_applies_and_owns_its_layers():
    model, x = nn.Sequential(nn.Linear(2, 3), tr.tanh, nn.Dropout(), nn.Linear(3, 1)), tr.ones(2)
    assert model.eval()(x).item() == model[-1](tr.tanh(model[0](x))).item()
    assert (len(model), len(model.parameters()), len(model[:2].parameters())) == (4, 4, 2)
    with pytest.raises(TypeError, match="argument 0"):
        nn.Sequential([tr.tanh])


def test_the_padding_vector_is_zero_and_gets_no_gradient(device):
    embedding = nn.Embedding(3, 2, padding_idx=-1)
    vectors = embedding([[0, 2], [2, 0]])
    vectors.sum().backward()
    assert vectors.all(-1).tolist() == vectors.any(-1).tolist() == [[True, False], [False, True]]
    assert embedding.weight.grad.tolist() == [[2, 2], [0, 0], [0, 0]]
    with pytest.raises(ValueError, match="padding_idx"):
        nn.Embedding(3, 2, padding_idx=3)


@pytest.mark.parametrize("size", [3, 2**13 + 1])
def test_adagrad_with_value_clipping_matches_pytorch(size, device):
    torch = pytest.importorskip("torch")
    data = np.random.default_rng(0).standard_normal(size)
    ours, theirs = tr.Tensor(data, True), torch.tensor(data, requires_grad=True)
    for w, module, clip in [
        (ours, optim, optim.clip_grad_value),
        (theirs, torch.optim, torch.nn.utils.clip_grad_value_),
    ]:
        optimizer = module.Adagrad([w], 0.1, 0.2, 0.01, 0.3)
        for _ in range(3):
            optimizer.zero_grad()
            (w**3 - w).sum().backward()
            clip([w], 0.7)
            optimizer.step()
    assert_allclose(ours.numpy(), theirs.detach(), 0, 1e-14)


def test_adagrad_resumes_from_a_checkpoint(tmp_path):
    def train(model, optimizer):
        optimizer.zero_grad()
        (model(tr.ones(2)) ** 2).sum().backward()
        optimizer.step()
        return model.state_dict()

    model, resumed = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = optim.Adagrad(model.parameters(), 0.1, 0.5, initial_accumulator_value=0.2)
    resumed_optimizer = optim.Adagrad(resumed.parameters())
    train(model, optimizer)
    tr.save(model, tmp_path / "model.safetensors", optimizer=optimizer)
    tr.load(resumed, tmp_path / "model.safetensors", optimizer=resumed_optimizer)
    assert_equal(train(resumed, resumed_optimizer), train(model, optimizer))


def test_value_clipping_changes_nothing_if_a_gradient_is_nan():
    a, b = nn.Parameter([1.0]), nn.Parameter([1.0]).named("b")
    a.grad, b.grad = tr.Tensor([5.0]), tr.Tensor([np.nan])
    with pytest.raises(FloatingPointError, match="of b"):
        optim.clip_grad_value([a, b], 1)
    assert a.grad.item() == 5
