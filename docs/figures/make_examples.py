"""The pictures of docs/examples.md: each is what a script draws with its defaults."""

import subprocess
import sys
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples"


def make_figures(output_directory: Path) -> None:
    for name in "adding", "characters", "forecast", "classify", "attention":
        figure_path = output_directory / f"example-{name}.png"
        subprocess.run(
            [sys.executable, EXAMPLES_DIRECTORY / f"{name}.py", "-o", figure_path], check=True
        )


if __name__ == "__main__":
    make_figures(Path(__file__).parent)
