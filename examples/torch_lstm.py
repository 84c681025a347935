"""Train an LSTM in PyTorch, then inspect the gates and gradients that PyTorch does not expose.

The task is the adding problem. `look_inside` takes any torch.nn.RNN, GRU or LSTM of your own.
"""

import adding
import numpy as np
from options import ExampleParser, create_figure, run_main, save_figure
from tqdm import trange

import tinygrad_rnn as tr
from tinygrad_rnn import interop, nn


def train_in_torch(args):
    """A recurrent layer and a linear one, trained by PyTorch alone."""
    try:
        import torch
    except ImportError as error:
        raise ValueError("this example needs PyTorch: pip install torch") from error
    torch.manual_seed(args.seed)
    layer = getattr(torch.nn, args.cell.upper())(2, args.hidden)
    head = torch.nn.Linear(args.hidden, 1)
    parameters = [*layer.parameters(), *head.parameters()]
    optimizer, rng = torch.optim.Adam(parameters, lr=0.02), np.random.default_rng([args.seed, 0])
    for _ in trange(args.steps, desc="PyTorch", unit="step", leave=False, disable=None):
        xs, sums = map(torch.from_numpy, adding.generate_batch(args.length, adding.BATCH_SIZE, rng))
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(head(layer(xs)[0][-1]), sums)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
    print(f"PyTorch's MSE on its last batch: {loss.item():.2e}")
    return layer, head


def look_inside(torch_layer, xs):
    """Run a PyTorch layer's weights here. Returns the outputs, and a `Run` for each cell."""
    options = {name: getattr(torch_layer, name) for name in ("bidirectional", "batch_first")}
    if torch_layer.mode == "RNN_RELU":
        options["nonlinearity"] = "relu"
    layer_type = getattr(nn, torch_layer.mode.partition("_")[0])
    layer = layer_type(
        torch_layer.input_size, torch_layer.hidden_size, torch_layer.num_layers, **options
    )
    interop.load_torch(layer, torch_layer.state_dict())
    with tr.record() as runs:
        ys, _ = layer(xs)
    return ys, runs


def main(arguments=None):
    cells = "rnn, gru or lstm"
    parser = ExampleParser("torch_lstm", __doc__, cell="lstm", hidden=16, steps=1500, cells=cells)
    parser.add_number("length", 30, 2, 1000, "numbers in a sequence")
    args = parser.parse_and_apply(arguments)
    if args.cell.lower() not in ("rnn", "gru", "lstm"):
        raise ValueError(f"PyTorch has no cell {args.cell!r}: use {cells}")
    layer, head = train_in_torch(args)

    xs, _ = adding.generate_batch(args.length, 1, np.random.default_rng([args.seed, 1]))
    ys, (recorded_run,) = look_inside(layer, xs)
    (ys[-1] @ head.weight.detach().numpy().T).sum().backward()

    torch_xs = head.weight.new_tensor(xs, requires_grad=True)
    torch_ys, _ = layer(torch_xs)
    head(torch_ys[-1]).sum().backward()
    differences = {
        "outputs": abs(ys.numpy() - torch_ys.detach().numpy()).max(),
        "gradients": abs(recorded_run.grad("x") - torch_xs.grad.numpy()).max(),
    }
    print(
        "Largest difference from PyTorch:",
        ", ".join(f"{k} {v:.0e}" for k, v in differences.items()),
    )

    gates = [name for name, kind in recorded_run.activations.items() if kind == "sigmoid"]
    names = [*gates[:2], recorded_run.state_names[-1]]
    figure, (top, *rest) = create_figure(
        1 + len(names), 1, (8, 2.4 + 1.3 * len(names)), sharex=True
    )
    marked = np.flatnonzero(xs[:, 0, 1]) + 1
    top.bar(range(1, args.length + 1), recorded_run.grad("x")[:, 0, 0])
    top.plot(marked, [1, 1], "o", color="C1", label="marked: a true sum has slope 1")
    top.set_title("How the answer depends on each number", loc="left")
    top.set(ylabel="d answer / dx", ylim=(None, 1.6))
    top.legend(frameon=False, loc="upper right", borderaxespad=0)
    tr.plots.gates(recorded_run, names, axes=rest)
    save_figure(figure, args.output)
    return differences


if __name__ == "__main__":
    run_main(main)
