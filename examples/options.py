"""Shared by the examples: option parsing, error reporting and figures."""

import argparse
import functools
import inspect
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.backend_bases import FigureCanvasBase

import tinygrad_rnn as tr
from tinygrad_rnn.io.files import atomic_write
from tinygrad_rnn.tasks.cell_names import CHOICES, find_cell
from tinygrad_rnn.tasks.char_settings import LIMITS
from tinygrad_rnn.tasks.checks import require_between, require_distinct, require_writable
from tinygrad_rnn.tasks.text import ENCODING


class ExampleParser(argparse.ArgumentParser):
    """The options that every example has. A script adds its own with the `add_*` methods."""

    def __init__(self, name, description, *, cell, hidden, steps, cells=CHOICES):
        super().__init__(
            f"{name}.py", description=description, formatter_class=argparse.RawTextHelpFormatter
        )
        self.limits = {}
        self.add_argument("--device", default="cpu", help="cpu or cuda (default: cpu)")
        self.add_argument("--cell", default=cell, help=f"{cells} (default: {cell})")
        self.add_number("seed", 0, *LIMITS["seed"], "determines the weights and the batches")
        self.add_number("hidden", hidden, 1, 1024, "hidden size")
        self.add_number("steps", steps, *LIMITS["steps"], "training steps")
        output_help = f"the figure's path (default: {name}.png)"
        self.add_argument("-o", "--output", type=Path, default=f"{name}.png", help=output_help)

    def add_number(self, name, default, minimum, maximum, description):
        self.limits[name] = minimum, maximum
        description += f" (default: {default})"
        self.add_argument(f"--{name}", type=type(default), default=default, help=description)

    def add_file(self, description):
        self.add_argument("file", type=Path, nargs="?", help=description)

    def add_csv_file(self, description):
        self.add_file(description)
        self.add_argument("--encoding", default=ENCODING, help="the file's (default: UTF-8)")
        self.add_argument("--delimiter", help="between fields (default: detect , ; or tab)")
        self.add_number("skip", 0, 0, 1000, "lines above the header; 0 detects the header")

    def parse_and_apply(self, arguments):
        """Parse and check the options before any training, and set the device and the seed."""
        args = self.parse_args(arguments)
        for name, limits in self.limits.items():
            require_between(f"--{name}", getattr(args, name), *limits)
        if args.output.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--output must end in .png, .svg or .pdf, not {args.output}")
        require_writable(args.output)
        if getattr(args, "file", None):
            require_distinct(args.output, args.file)
        tr.set_device(args.device)
        tr.manual_seed(args.seed)
        return args

    def error(self, message):
        raise ValueError(f"{message} (see --help)")


def configure_cell(name, **settings):
    """The cell class called `name`, with those `settings` bound that its constructor accepts."""
    cell_type = find_cell(name)
    parameters = inspect.signature(cell_type).parameters
    return functools.partial(cell_type, **{k: v for k, v in settings.items() if k in parameters})


def create_figure(rows, columns, size, **options):
    """A figure and its axes, without top and right spines."""
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", **options)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure, path):
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)
    plt.close(figure)
    print(f"Saved {path}")


def run_main(main):
    """Call a script's `main`, and report bad input in one line."""
    try:
        main()
    except (ValueError, OSError, FloatingPointError, tr.DeviceError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name != "pandas":
            raise
        sys.exit('error: reading a CSV file needs pandas: pip install ".[examples]"')
