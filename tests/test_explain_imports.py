"""The modules of `explain` form no import cycle."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import tinygrad_rnn as tr

ROOT = Path(tr.__file__).parents[1]


def find_imports(path):
    """Imports anywhere in a file, including inside functions and under TYPE_CHECKING."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def test_explain_has_no_import_cycle():
    imports = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): set(find_imports(path))
        for path in (ROOT / "tinygrad_rnn" / "explain").rglob("*.py")
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("tinygrad_rnn.explain.paths") < order.index("tinygrad_rnn.explain.run")
