"""The jobs in PyTorch: its built-in layers and cells where they exist, and otherwise a loop."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from jobs import LEARNING_RATE, MAX_GRADIENT_NORM, Builder, Job, Runner, Weights
from peer_cells import define_cell, fuse_weights
from peer_modern_cells import SEQUENCE_FUNCTIONS, Operations, prepare_weights
from torch import nn
from torch.nn import functional as F


def load_module(module: nn.Module, state: dict[str, np.ndarray], device: str) -> nn.Module:
    module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    return module.to(device)


def create_layer(job: Job, weights: Weights) -> nn.Module:
    layer = getattr(nn, job.cell)(job.size.input, job.size.hidden)
    return load_module(layer, weights["torch_layer"], job.device)


def create_cell(job: Job, weights: Weights) -> nn.Module:
    cell = getattr(nn, f"{job.cell}Cell")(job.size.input, job.size.hidden)
    state = {name.removesuffix("_l0"): array for name, array in weights["torch_layer"].items()}
    return load_module(cell, state, job.device)


def create_token_layers(job: Job, weights: Weights) -> tuple[nn.Module, nn.Module]:
    """The embedding and the linear output of a language model."""
    model = weights["model"]
    embedding = nn.Embedding(job.vocabulary_size, job.size.input)
    output = nn.Linear(job.size.hidden, job.vocabulary_size)
    output_state = {"weight": model["output.weight"].T, "bias": model["output.bias"]}
    return (
        load_module(embedding, {"weight": model["embedding.weight"]}, job.device),
        load_module(output, output_state, job.device),
    )


def create_tensors(job: Job) -> list[torch.Tensor]:
    return [torch.tensor(array, device=job.device) for array in job.create_data()]


def create_parameters(arrays: dict[str, np.ndarray], device: str) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(x, device=device, requires_grad=True) for name, x in arrays.items()}


class Trainer:
    """Trains a language model on token ids (T + 1, batch)."""

    def __init__(self, job: Job, weights: Weights, learning_rate: float = LEARNING_RATE):
        self.device, self.rnn = job.device, create_layer(job, weights)
        self.embedding, self.output = create_token_layers(job, weights)
        # PyTorch's LSTM has two biases per gate. Training both would double the bias update.
        self.rnn.bias_hh_l0.requires_grad_(False)
        modules = nn.ModuleList([self.embedding, self.rnn, self.output])
        self.parameters = [p for p in modules.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(self.parameters, lr=learning_rate, fused=True)

    def compute_loss(self, tokens: np.ndarray) -> torch.Tensor:
        ids = torch.as_tensor(tokens, device=self.device)
        ys, _ = self.rnn(self.embedding(ids[:-1]))
        return F.cross_entropy(self.output(ys).flatten(0, 1), ids[1:].flatten())

    def train_batch(self, tokens: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        self.optimizer.zero_grad()
        loss = self.compute_loss(tokens)
        loss.backward()
        gradient_norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        self.optimizer.step()
        return loss, gradient_norm

    @torch.inference_mode()
    def evaluate_batch(self, tokens: np.ndarray) -> float:
        return self.compute_loss(tokens).item()


def add_backward(
    forward: Callable[[], torch.Tensor],
    parameters: Iterable[torch.Tensor],
    loss_weights: torch.Tensor,
) -> Runner:
    parameters = list(parameters)
    matrices = [parameter for parameter in parameters if parameter.ndim >= 2]

    def run():
        for parameter in parameters:
            parameter.grad = None
        ys = forward()
        (ys * loss_weights).sum().backward()
        return [ys.detach()], [matrix.grad for matrix in matrices]

    return run


def build_layer(job: Job, weights: Weights) -> list[Runner]:
    layer, (xs, loss_weights) = create_layer(job, weights), create_tensors(job)
    return [add_backward(lambda: layer(xs)[0], layer.parameters(), loss_weights)]


def build_custom_cell(job: Job, weights: Weights) -> list[Runner]:
    xs, loss_weights = create_tensors(job)
    parameters = create_parameters(fuse_weights(job.cell, weights["cell"]), job.device)
    project_input, step, state_count = define_cell(
        job.cell,
        torch.tanh,
        torch.sigmoid,
        split=lambda z, count: z.chunk(count, -1),
        layer_norm=lambda z, gain: F.layer_norm(z, gain.shape, gain),
    )

    def forward():
        state, ys = [xs.new_zeros(job.size.batch, job.size.hidden)] * state_count, []
        for projected_input in project_input(parameters, xs).unbind():
            state = step(parameters, projected_input, *state)
            ys.append(state[0])
        return torch.stack(ys)

    return [add_backward(forward, parameters.values(), loss_weights)]


def scan_loop(step: Callable, state: object, inputs: tuple[torch.Tensor, ...]):
    """`jax.lax.scan` as a loop. `unbind`, unlike indexing, has a single backward operation."""
    ys = []
    for step_inputs in zip(*[x.unbind() for x in inputs], strict=True):
        state, y = step(state, step_inputs)
        ys.append(y)
    return state, torch.stack(ys)


def build_modern_cell(job: Job, weights: Weights) -> list[Runner]:
    xs, loss_weights = create_tensors(job)
    parameters = create_parameters(prepare_weights(job.cell, weights["cell"]), job.device)
    operations = Operations(
        xp=torch,
        sigmoid=torch.sigmoid,
        log_sigmoid=F.logsigmoid,
        softplus=F.softplus,
        softmax=lambda z: z.softmax(-1),
        split=lambda z, count: z.chunk(count, -1),
        zeros=xs.new_zeros,
        scan=scan_loop,
        add_product=torch.addcmul,
        add_outer=lambda M, a, b: torch.baddbmm(M, a.unsqueeze(2), b.unsqueeze(1)),
        vecmat=lambda v, M: torch.bmm(v.unsqueeze(1), M).squeeze(1),
        matvec=lambda M, v: torch.bmm(v.unsqueeze(1), M.mT).squeeze(1),
    )
    forward = functools.partial(SEQUENCE_FUNCTIONS[job.cell], operations, parameters, xs)
    return [add_backward(forward, parameters.values(), loss_weights)]


def build_cell_loop(job: Job, weights: Weights) -> list[Runner]:
    cell, (inputs, loss_weights) = create_cell(job, weights), create_tensors(job)
    xs = inputs.unbind()

    def forward():
        state, ys = None, []
        for x in xs:
            state = cell(x, state)
            ys.append(state[0] if job.cell == "LSTM" else state)
        return torch.stack(ys)

    return [add_backward(forward, cell.parameters(), loss_weights)]


def build_training(job: Job, weights: Weights) -> list[Runner]:
    trainer, tokens = Trainer(job, weights), job.create_tokens()
    return [lambda: (trainer.train_batch(tokens), [])]


def build_inference(job: Job, weights: Weights) -> list[Runner]:
    layer, (xs, _) = create_layer(job, weights), create_tensors(job)
    return [torch.inference_mode()(lambda: ([layer(xs)[0]], []))]


def build_sampling(job: Job, weights: Weights) -> list[Runner]:
    cell, (embedding, output) = create_cell(job, weights), create_token_layers(job, weights)
    noise_rows = torch.tensor(job.create_gumbel_noise(), device=job.device).unbind()

    @torch.inference_mode()
    def run():
        token, state, tokens = 0, None, []
        for noise in noise_rows:
            state = cell(embedding.weight[token : token + 1], state)
            logits = output(state[0] if job.cell == "LSTM" else state)
            token = (logits + noise).argmax().item()
            tokens.append(token)
        return [tokens], []

    return [run]


def load_builders(device: str, tf32: bool = False, loop: bool = False) -> dict[str, Builder]:
    """With `loop`, the layer jobs run as a Python loop instead of the built-in layer."""
    if device == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError("torch.cuda.is_available() is False: install PyTorch for CUDA")
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    if loop:
        return {"layer": build_custom_cell}
    builders = {"layer": build_layer, "training": build_training, "inference": build_inference}
    if tf32:  # only the jobs that call cuDNN
        return builders
    return builders | {
        "custom_cell": build_custom_cell,
        "modern_cell": build_modern_cell,
        "sampling": build_sampling,
        "sampling_loop": build_sampling,
        "cell_loop": build_cell_loop,
    }


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def to_numpy(value: object) -> np.ndarray:
    return torch.as_tensor(value).numpy(force=True)
