"""Layers without a state."""

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..core.backend import convert_array
from ..core.functions import as_float, where
from ..core.random import get_generator, rand_like
from ..core.tensor import Tensor, TensorLike
from .cell import require_positive
from .fusion import fused
from .module import Module, Parameter, as_input, create_uniform_parameter


class Linear(Module):
    """x W + b: (..., in_features) to (..., out_features). `weight` is (in, out)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        require_positive(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = create_uniform_parameter((in_features, out_features), in_features**-0.5)
        self.bias = create_uniform_parameter((out_features,), in_features**-0.5) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        y = as_input(x, self.weight) @ self.weight
        return y if self.bias is None else y + self.bias


class Embedding(Module):
    """A learned vector for each token: integer ids (...) to (..., embedding_dim).

    The vector of `padding_idx` starts as zeros, and gets no gradient.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        require_positive(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        vectors = get_generator().standard_normal((num_embeddings, embedding_dim))
        if padding_idx is not None:
            if not -num_embeddings <= operator.index(padding_idx) < num_embeddings:
                raise ValueError(
                    f"padding_idx {padding_idx} is out of range for {num_embeddings} embeddings"
                )
            padding_idx = int(padding_idx) % num_embeddings
            vectors[padding_idx] = 0
        self.padding_idx, self.weight = padding_idx, Parameter(vectors)

    def forward(self, ids: TensorLike) -> Tensor:
        ids = validate_ids(ids, self.num_embeddings, "token id")
        vectors = self.weight[ids]
        if self.padding_idx is None:
            return vectors
        return where(ids[..., None] == self.padding_idx, vectors.detach(), vectors)


def one_hot(ids: TensorLike, num_classes: int, dtype: DTypeLike | None = None) -> Tensor:
    """Integer ids (...) as floats (..., num_classes): 1 at each id's index, and 0 elsewhere."""
    require_positive(num_classes=num_classes)
    is_selected = validate_ids(ids, num_classes, "class id")[..., None] == np.arange(num_classes)
    mask = Tensor(is_selected, device=ids.device if isinstance(ids, Tensor) else None)
    return mask * 1.0 if dtype is None else mask.to(dtype=dtype)


class Dropout(Module):
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 − p)."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"dropout is a probability between 0 and 1, not {p!r}")
        self.p = p

    def forward(self, x: TensorLike) -> Tensor:
        x = as_float(x)
        if not self.training or self.p == 0:
            return x  # type: ignore[no-any-return]
        scale = 1 / (1 - self.p) if self.p < 1 else 0
        return _dropout(x, rand_like(x), float(self.p), float(scale))


@fused("dropout")
def _dropout(x: Tensor, noise: Tensor, p: float, scale: float) -> Tensor:
    return x * (noise >= p) * scale


def validate_ids(
    ids: TensorLike, count: int, label: str, ignored: int | None = None
) -> NDArray[Any]:
    """Ids on the host, each in [0, count) or ignored. Indexing alone would accept negative ones."""
    array: NDArray[Any] = convert_array(ids.array if isinstance(ids, Tensor) else ids, "cpu")
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"each {label} must be an integer, but their dtype is {array.dtype}")
    array = array.astype(np.intp, copy=False)
    is_outside = array.view(np.uintp) >= count  # unsigned, a negative id is huge
    if np.count_nonzero(is_outside if ignored is None else is_outside & (array != ignored)):
        invalid = array[is_outside & (array != ignored)][0]
        raise IndexError(f"{label} {invalid} is out of range: it must be from 0 to {count - 1}")
    return array
