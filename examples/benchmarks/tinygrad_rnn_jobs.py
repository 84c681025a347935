"""The jobs in tinygrad_rnn. Only the public API is used, so that other versions can run them."""

import importlib.util
from collections.abc import Callable

import numpy as np
from jobs import (
    LAYERS,
    LEARNING_RATE,
    MAX_GRADIENT_NORM,
    SOURCE_LENGTH,
    Builder,
    Job,
    Runner,
    Weights,
)

import tinygrad_rnn as tr
from tinygrad_rnn import interop, nn, optim
from tinygrad_rnn.tasks.char_model import CharModel
from tinygrad_rnn.tasks.text import Corpus


def create_attention_decoder(input_size: int, hidden_size: int, batch_size: int) -> nn.Cell:
    """The decoder of examples/attention.py. Its memory is a parameter, so it gets a gradient."""
    from attention import AttentionDecoder

    cell = AttentionDecoder(input_size, hidden_size, hidden_size)
    memory = nn.Parameter(tr.tanh(tr.randn(batch_size, SOURCE_LENGTH, hidden_size)).numpy())
    cell.set_memory(memory, np.ones(memory.shape[:2], bool))
    return cell


def create_layer(job: Job) -> nn.Recurrent:
    sizes = job.size.input, job.size.hidden
    if job.cell in LAYERS:
        return getattr(nn, job.cell)(*sizes)
    if job.cell == "Attention":
        return nn.Recurrent(create_attention_decoder, *sizes, batch_size=job.size.batch)
    if job.cell == "Mamba":
        return nn.Recurrent(nn.MambaCell, *sizes, state_size=job.head_size)
    if cell_type := getattr(nn, f"{job.cell}Cell", None):
        options = {"num_heads": job.size.hidden // job.head_size} if job.head_size else {}
        return nn.Recurrent(cell_type, *sizes, **options)
    import custom_cells  # from examples/; imported late because it requires matplotlib

    return nn.Recurrent(getattr(custom_cells, job.cell), *sizes)


class Model(nn.Module):
    """A recurrent layer, between an embedding and a linear output if the job has a vocabulary."""

    def __init__(self, job: Job, weights: Weights | None = None):
        if job.vocabulary_size:
            self.embedding = nn.Embedding(job.vocabulary_size, job.size.input)
        self.rnn = create_layer(job)
        if job.vocabulary_size:
            self.output = nn.Linear(job.size.hidden, job.vocabulary_size)
        if weights:
            self.load_state_dict(weights["model"])


def create_weights(job: Job, seed: int = 0) -> Weights:
    """The initial weights for every library."""
    tr.manual_seed(seed)
    model = Model(job)
    weights = {"model": model.state_dict(), "cell": model.rnn.cells[0].state_dict()}
    if job.cell in LAYERS:
        weights["torch_layer"] = interop.torch_state_dict(model.rnn)
    return weights


class Trainer:
    """Trains a language model on token ids (T + 1, batch)."""

    def __init__(self, job: Job, weights: Weights, learning_rate: float = LEARNING_RATE):
        self.model = Model(job, weights)
        self.parameters = self.model.parameters()
        self.optimizer = optim.Adam(self.parameters, lr=learning_rate)

    def compute_loss(self, tokens: np.ndarray) -> tr.Tensor:
        ys, _ = self.model.rnn(self.model.embedding(tokens[:-1]))
        return nn.cross_entropy(self.model.output(ys), tokens[1:])

    def train_batch(self, tokens: np.ndarray) -> tuple[tr.Tensor, float]:
        self.optimizer.zero_grad()
        loss = self.compute_loss(tokens)
        loss.backward()
        gradient_norm = optim.clip_grad_norm(self.parameters, MAX_GRADIENT_NORM)
        self.optimizer.step()
        return loss, gradient_norm

    def evaluate_batch(self, tokens: np.ndarray) -> float:
        with tr.no_grad():
            return self.compute_loss(tokens).item()


def add_backward(
    forward: Callable[[], tr.Tensor], module: nn.Module, loss_weights: tr.Tensor
) -> Runner:
    matrices = [parameter for parameter in module.parameters() if parameter.ndim >= 2]

    def run():
        module.zero_grad()
        ys = forward()
        (ys * loss_weights).sum().backward()
        return [ys.detach()], [matrix.grad for matrix in matrices]

    return run


def build_layer(job: Job, weights: Weights) -> list[Runner]:
    layer = Model(job, weights).rnn
    xs, loss_weights = map(tr.Tensor, job.create_data())
    return [add_backward(lambda: layer(xs)[0], layer, loss_weights)]


def build_modern_cell(job: Job, weights: Weights) -> list[Runner]:
    """No runner if this checkout, which may be a baseline, lacks the cell."""
    is_example = job.cell == "Attention" and importlib.util.find_spec("attention")
    return build_layer(job, weights) if is_example or hasattr(nn, f"{job.cell}Cell") else []


def build_cell_loop(job: Job, weights: Weights) -> list[Runner]:
    cell = Model(job, weights).rnn.cells[0]
    inputs, loss_weights = job.create_data()
    xs = [tr.Tensor(x) for x in inputs]

    def forward():
        state, ys = None, []
        for x in xs:
            state = cell(x, state)
            ys.append(state[0] if job.cell == "LSTM" else state)
        return tr.stack(ys)

    return [add_backward(forward, cell, tr.Tensor(loss_weights))]


def build_training(job: Job, weights: Weights) -> list[Runner]:
    trainer, tokens = Trainer(job, weights), job.create_tokens()
    return [lambda: (trainer.train_batch(tokens), [])]


def build_inference(job: Job, weights: Weights) -> list[Runner]:
    layer, xs = Model(job, weights).rnn, tr.Tensor(job.create_data()[0])
    return [tr.no_grad()(lambda: ([layer(xs)[0]], []))]


def build_sampling(job: Job, weights: Weights) -> list[Runner]:
    symbols = "".join(map(chr, range(job.vocabulary_size)))  # a symbol's code point is its id
    vocabulary, cell_type = Corpus(symbols * 10).vocabulary, getattr(nn, f"{job.cell}Cell")
    model = CharModel(vocabulary, cell_type, job.size.input, job.size.hidden)
    model.load_state_dict(weights["model"])

    def run():
        # Seed 0 draws the noise of `job.create_gumbel_noise()`.
        text = model.sample(symbols[0], job.size.steps, temperature=1, seed=0)
        return [list(map(ord, text))], []

    return [run]


def build_sampling_loop(job: Job, weights: Weights) -> list[Runner]:
    model = Model(job, weights)
    cell, noise_rows = model.rnn.cells[0], [tr.Tensor(row) for row in job.create_gumbel_noise()]

    @tr.no_grad()
    def run():
        token, state, tokens = 0, None, []
        for noise in noise_rows:
            state = cell(model.embedding.weight[token : token + 1], state)
            logits = model.output(state[0] if job.cell == "LSTM" else state)
            token = (logits + noise).argmax().item()
            tokens.append(token)
        return [tokens], []

    return [run]


def load_builders(device: str) -> dict[str, Builder]:
    tr.set_device(device)
    return {
        "layer": build_layer,
        "custom_cell": build_layer,
        "modern_cell": build_modern_cell,
        "training": build_training,
        "inference": build_inference,
        "sampling": build_sampling,
        "sampling_loop": build_sampling_loop,
        "cell_loop": build_cell_loop,
    }


def synchronize(device: str) -> None:
    if device == "cuda":
        import cupy

        cupy.cuda.runtime.deviceSynchronize()


def to_numpy(value: object) -> np.ndarray:
    return value.numpy() if isinstance(value, tr.Tensor) else np.asarray(value)
