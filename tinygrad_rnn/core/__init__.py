"""Reverse-mode automatic differentiation.

Read in this order: `graph`, `primitives`, `tensor`, `walk`. The other files are details.
"""
