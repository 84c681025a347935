"""Cells, layers and losses."""

from typing import TYPE_CHECKING

from ..core.torch_spellings import NN_SPELLINGS, create_attribute_error
from .cell import Cell
from .cells import FullGRUCell, GRUCell, LSTMCell, RNNCell, SimpleGRUCell
from .layers import Dropout, Embedding, Linear
from .losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from .modern_cells import GatedDeltaNetCell, MambaCell, MinGRUCell, MLSTMCell, SLSTMCell
from .module import Module, Parameter
from .normalization import LayerNorm, RMSNorm
from .recurrent import GRU, LSTM, RNN, Recurrent
from .sequential import Sequential

if not TYPE_CHECKING:

    def __getattr__(name: str) -> None:
        raise create_attribute_error(f"module {__name__!r}", name, NN_SPELLINGS)


__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Cell",
    "Dropout",
    "Embedding",
    "FullGRUCell",
    "GRUCell",
    "GatedDeltaNetCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MLSTMCell",
    "MambaCell",
    "MinGRUCell",
    "Module",
    "Parameter",
    "RMSNorm",
    "RNNCell",
    "Recurrent",
    "SLSTMCell",
    "Sequential",
    "SimpleGRUCell",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "mse_loss",
]
