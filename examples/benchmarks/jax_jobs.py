"""The jobs in JAX, on the CPU: each is one `jit` around a `lax.scan`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jobs import LEARNING_RATE, MAX_GRADIENT_NORM, Builder, Job, Runner, Weights
from peer_cells import define_cell, fuse_weights
from peer_modern_cells import SEQUENCE_FUNCTIONS, Operations, prepare_weights

# (hoist the input projection, unroll factor). The fastest depends on the cell and the size.
SCAN_VARIANTS = [(True, 1), (False, 1), (True, 4)]
# (matrix-vector products as matmuls and not as sums, recompute steps in the backward pass).
MATRIX_VARIANTS = [(True, False), (False, False), (False, True)]
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

type Parameters = dict[str, jax.Array]


def apply_layer_norm(z: jax.Array, gain: jax.Array) -> jax.Array:
    centered = z - z.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-5) * gain


def create_cell(job: Job) -> tuple[Callable, Callable, tuple[jax.Array, ...]]:
    """Return the input projection, the step function and the initial state."""
    split = functools.partial(jnp.split, axis=-1)
    project_input, step, state_count = define_cell(
        job.cell, jnp.tanh, jax.nn.sigmoid, split, apply_layer_norm
    )
    return project_input, step, (jnp.zeros((job.size.batch, job.size.hidden)),) * state_count


def create_parameters(job: Job, weights: Weights) -> Parameters:
    arrays = fuse_weights(job.cell, weights["cell"])
    if job.vocabulary_size:
        names = "embedding.weight", "output.weight", "output.bias"
        arrays = arrays | {name: weights["model"][name] for name in names}
    return jax.tree.map(jnp.array, arrays)


def scan_cell(job: Job, parameters: Parameters, xs: jax.Array, hoist: bool, unroll: int):
    project_input, step, initial_state = create_cell(job)

    def advance_state(state, x):
        state = step(parameters, x if hoist else project_input(parameters, x), *state)
        return state, state[0]

    inputs = project_input(parameters, xs) if hoist else xs
    return jax.lax.scan(advance_state, initial_state, inputs, unroll=unroll)[1]


def add_backward(forward: Callable, parameters: Parameters, job: Job) -> Runner:
    arguments = parameters, *map(jnp.asarray, job.create_data())

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def compute_gradients(parameters, xs, loss_weights):
        ys = forward(parameters, xs)
        return (ys * loss_weights).sum(), ys

    def run():
        gradients, ys = jax.block_until_ready(compute_gradients(*arguments))
        return [ys], [gradient for gradient in gradients.values() if gradient.ndim >= 2]

    return run


def build_layer(job: Job, weights: Weights, hoist: bool, unroll: int) -> Runner:
    forward = functools.partial(scan_cell, job, hoist=hoist, unroll=unroll)
    return add_backward(forward, create_parameters(job, weights), job)


def create_operations(matmul: bool = True, recompute: bool = False, unroll: int = 1) -> Operations:
    def scan(step, state, inputs):
        step = jax.checkpoint(step, prevent_cse=False) if recompute else step
        return jax.lax.scan(step, state, inputs, unroll=unroll)

    return Operations(
        xp=jnp,
        sigmoid=jax.nn.sigmoid,
        log_sigmoid=jax.nn.log_sigmoid,
        softplus=jax.nn.softplus,
        softmax=jax.nn.softmax,
        split=functools.partial(jnp.split, axis=-1),
        zeros=jnp.zeros,
        scan=scan,
        add_product=lambda c, a, b: c + a * b,
        add_outer=lambda M, a, b: M + a[:, :, None] * b[:, None],
        vecmat=jnp.vecmat if matmul else lambda v, M: (v[:, :, None] * M).sum(1),
        matvec=jnp.matvec if matmul else lambda M, v: (M * v[:, None]).sum(2),
    )


def build_modern_cell(job: Job, weights: Weights) -> list[Runner]:
    parameters = jax.tree.map(jnp.array, prepare_weights(job.cell, weights["cell"]))
    if job.head_size:
        variants = [create_operations(*variant) for variant in MATRIX_VARIANTS]
    else:
        variants = [create_operations(unroll=unroll) for unroll in (1, 4)]
    forwards = [functools.partial(SEQUENCE_FUNCTIONS[job.cell], variant) for variant in variants]
    return [add_backward(forward, parameters, job) for forward in forwards]


def build_inference(job: Job, weights: Weights, hoist: bool, unroll: int) -> Runner:
    parameters, xs = create_parameters(job, weights), jnp.asarray(job.create_data()[0])
    forward = jax.jit(lambda parameters, xs: scan_cell(job, parameters, xs, hoist, unroll))
    return lambda: ([forward(parameters, xs).block_until_ready()], [])


def build_training(job: Job, weights: Weights, hoist: bool, unroll: int) -> Runner:
    parameters, tokens = create_parameters(job, weights), jnp.asarray(job.create_tokens())
    moments = {name: (jnp.zeros_like(p), jnp.zeros_like(p)) for name, p in parameters.items()}
    state = parameters, moments, jnp.float32(1)

    def compute_loss(parameters, tokens):
        ys = scan_cell(job, parameters, parameters["embedding.weight"][tokens[:-1]], hoist, unroll)
        rows = ys.reshape(-1, job.size.hidden)
        logits = rows @ parameters["output.weight"] + parameters["output.bias"]
        label_logits = jnp.take_along_axis(logits, tokens[1:].reshape(-1, 1), axis=-1)
        return jax.nn.logsumexp(logits, axis=-1).mean() - label_logits.mean()

    # Donating the state lets XLA update the parameters and Adam's moments in place.
    @functools.partial(jax.jit, donate_argnums=0)
    def train_batch(state, tokens):
        parameters, moments, t = state
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, tokens)
        norm = jnp.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        scale = jnp.minimum(1, MAX_GRADIENT_NORM / norm)
        new_parameters, new_moments = {}, {}
        for name, (m, v) in moments.items():
            g = scale * gradients[name]
            m, v = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * g * g
            update = m / (1 - BETA1**t) / (jnp.sqrt(v / (1 - BETA2**t)) + EPSILON)
            new_parameters[name] = parameters[name] - LEARNING_RATE * update
            new_moments[name] = m, v
        return (new_parameters, new_moments, t + 1), [loss, norm]

    def run():
        nonlocal state
        state, outputs = jax.block_until_ready(train_batch(state, tokens))
        return outputs, []

    return run


def build_sampling(job: Job, weights: Weights) -> list[Runner]:
    parameters, noise_rows = create_parameters(job, weights), jnp.asarray(job.create_gumbel_noise())
    project_input, step, initial_state = create_cell(job)

    @jax.jit
    def sample_tokens(parameters, noise_rows):
        def sample_token(carry, noise):
            token, state = carry
            x = parameters["embedding.weight"][token][None]
            state = step(parameters, project_input(parameters, x), *state)
            logits = state[0] @ parameters["output.weight"] + parameters["output.bias"]
            token = (logits + noise).argmax()
            return (token, state), token

        return jax.lax.scan(sample_token, (jnp.int32(0), initial_state), noise_rows)[1]

    return [lambda: ([sample_tokens(parameters, noise_rows).tolist()], [])]


def add_scan_variants(build: Callable[[Job, Weights, bool, int], Runner]) -> Builder:
    return lambda job, weights: [build(job, weights, *variant) for variant in SCAN_VARIANTS]


def load_builders(device: str) -> dict[str, Builder]:
    """There are no loop jobs: a loop in JAX is a scan, which the other jobs measure."""
    jax.config.update("jax_platforms", device)
    return {
        "layer": add_scan_variants(build_layer),
        "custom_cell": add_scan_variants(build_layer),
        "modern_cell": build_modern_cell,
        "training": add_scan_variants(build_training),
        "inference": add_scan_variants(build_inference),
        "sampling": build_sampling,
    }


def synchronize(device: str) -> None:
    """Every runner blocks until its results are ready."""


to_numpy = np.asarray
