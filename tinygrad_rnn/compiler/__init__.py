"""Compiles programs of the IR to native code. Nothing here knows any cell.

For a scan, `split` and `differentiate` rewrite the step, `schedule` orders it into stages, and a
backend emits those; `step` runs the passes, and `report` prints each one. `fused_function` does the
same for a function without a loop. `eager_kernels` is the kernel provider of `core`.
"""
