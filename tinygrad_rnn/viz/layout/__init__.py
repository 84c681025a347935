"""The layout of one step: `grid` assigns columns and rows, `step` coordinates and `curves`."""

from .grid import BOX_HEIGHT, Edge, NodeKey
from .step import StepLayout, lay_out_step

__all__ = ["BOX_HEIGHT", "Edge", "NodeKey", "StepLayout", "lay_out_step"]
