"""The shared training loop, and the agreement task."""

import functools
import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tinygrad_rnn import nn, optim
from tinygrad_rnn.tasks import agreement
from tinygrad_rnn.tasks.training import fit


class LinearLoss(nn.Module):
    """The loss 10 w, whose gradient is 10 everywhere."""

    def __init__(self):
        self.w = nn.Parameter(0.0)

    def fit(self, steps, before_step=lambda step: None, **options):
        def compute_loss(step):
            before_step(step)
            return 10 * self.w

        return fit(self, optim.SGD([self.w], lr=1.0), compute_loss, steps, **options)


@pytest.mark.parametrize(
    ("options", "w"),
    [
        ({"max_norm": None}, -40),
        ({"max_norm": 2}, -8),
        ({"schedule": lambda step: step}, -(0 + 1 + 2 + 3)),
        ({"schedule": lambda step: step, "start": 2}, -(2 + 3)),
    ],
)
def test_clipping_schedule_and_start(device, options, w):
    model = LinearLoss()
    history = model.fit(4, **options)
    assert model.w.item() == pytest.approx(w, rel=1e-5)
    assert (history.step, history.interrupted) == (4, False)


def test_evaluation_has_dropout_and_gradients_off_and_follows_the_last_step():
    model, modes = LinearLoss(), []

    def evaluate(step):
        assert not model.training and not (2 * model.w).requires_grad
        return {"w": round(model.w.item())}

    history = model.fit(5, lambda _: modes.append(model.training), evaluate=evaluate, every=2)
    assert history.scores == {2: {"w": -2}, 4: {"w": -4}, 5: {"w": -5}}
    assert history.losses == pytest.approx([0, -10, -20, -30, -40], rel=1e-5)
    assert modes == [True] * 5


def test_until_ends_training_early():
    history = LinearLoss().fit(99, evaluate=lambda n: {"n": n}, every=3, until=lambda s: s["n"] > 4)
    assert history.step == 6


def test_sigint_finishes_the_step_and_evaluates():
    model, handler = LinearLoss(), signal.getsignal(signal.SIGINT)
    history = model.fit(
        99, lambda step: step == 2 and signal.raise_signal(signal.SIGINT), evaluate=lambda _: {}
    )
    assert (history.step, history.interrupted, list(history.scores)) == (3, True, [3])
    assert model.w.item() == pytest.approx(-3, rel=1e-5)
    assert signal.getsignal(signal.SIGINT) is handler


def test_second_sigint_raises():
    with pytest.raises(KeyboardInterrupt):
        LinearLoss().fit(9, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])


def test_sigterm_evaluates_and_then_exits():
    def send_signal(step):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL, "the signal would kill pytest"
        signal.raise_signal(signal.SIGTERM)

    evaluated_steps = []
    with pytest.raises(SystemExit) as caught:
        LinearLoss().fit(9, send_signal, evaluate=lambda step: evaluated_steps.append(step) or {})
    assert (caught.value.code, evaluated_steps) == (128 + signal.SIGTERM, [1])


def test_ignored_signal_stays_ignored():
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert LinearLoss().fit(3, lambda _: signal.raise_signal(signal.SIGTERM)).step == 3
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_fit_runs_outside_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(LinearLoss().fit, 3).result().step == 3


def test_varying_sequence_lengths_do_not_leak_memory():
    layer, rng = nn.GRU(4, 16), np.random.default_rng(0)

    def compute_loss(step):
        ys, _ = layer(rng.normal(size=(rng.integers(1, 6), rng.integers(1, 40), 4)))
        return (ys * ys).mean()

    def count_objects(step):
        gc.collect()
        return {"objects": len(gc.get_objects())}

    scores = fit(
        layer, optim.Adam(layer.parameters()), compute_loss, 800, evaluate=count_objects, every=200
    ).scores
    assert scores[800]["objects"] - scores[200]["objects"] < 600  # not even one a step


def test_only_the_subject_determines_the_label():
    ids, answers = agreement.generate_test_set(500, seed=0)
    is_plural = np.array([word.endswith("s") for word in agreement.WORDS])[ids]
    assert [agreement.ANSWERS[a] for a in answers] == np.where(is_plural[1], "were", "was").tolist()
    assert np.abs((is_plural[2:] == answers).mean(axis=1) - 0.5).max() < 0.1


def test_a_gate_that_starts_open_learns_what_the_vanilla_rnn_cannot(device):
    gated = functools.partial(nn.SimpleGRUCell, chrono=len(agreement.SLOTS))
    models = [agreement.create_model(cell, seed=1) for cell in (nn.RNNCell, gated)]
    assert np.array_equal(*[model.embedding.weight.numpy() for model in models])
    vanilla_ratio, gated_ratio = [
        model.compute_gradient_ratio(*agreement.generate_test_set(8, 1)) for model in models
    ]
    assert vanilla_ratio < 1e-5 and gated_ratio > 1e-2
    vanilla, gru = [agreement.train_model(model, 1, 90).scores[90]["accuracy"] for model in models]
    assert vanilla < 0.6 and gru > 0.95
