"""A cell's equations.

`derivation` traces one step, `equations` turns the trace into `expression` trees, and `notation`
formats those as text or LaTeX. For a cell with matrices or heads, `per_sample` first rewrites the
trees for one sample: `axes` finds the batch and the heads, `labeling` converts each tree to the
index notation of `terms`, and `matrix_form` writes that with vectors and matrices.
"""

from .derivation import Derivation, derive

__all__ = ["Derivation", "derive"]
