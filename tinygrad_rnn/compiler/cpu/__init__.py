"""The CPU backend: LLVM code, with explicit vectors, for whole loops over time."""
