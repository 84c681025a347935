"""Layers that normalize each sample over its last axes."""

from collections.abc import Sequence

import numpy as np

from ..core.functions import as_float, sqrt
from ..core.tensor import Tensor, TensorLike, unpack_shape
from .cell import require_positive
from .module import Module, Parameter, as_input


class _Normalization(Module):
    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None, elementwise_affine: bool
    ) -> None:
        self.normalized_shape = unpack_shape((normalized_shape,))
        for size in self.normalized_shape or [normalized_shape]:
            require_positive(normalized_shape=size)
        if eps is not None and not eps >= 0:
            raise ValueError(f"eps must be at least 0, not {eps!r}")
        self.eps = eps
        self.weight = Parameter(np.ones(self.normalized_shape)) if elementwise_affine else None

    def _prepare_input(self, data: TensorLike) -> tuple[Tensor, tuple[int, ...]]:
        """The input as a tensor, and the axes to normalize over."""
        x = as_float(data) if self.weight is None else as_input(data, self.weight)
        axis_count = len(self.normalized_shape)
        if x.shape[-axis_count:] != self.normalized_shape:
            raise ValueError(
                f"{type(self).__name__} takes input whose shape ends in {self.normalized_shape}, "
                f"not {x.shape}"
            )
        return x, tuple(range(-axis_count, 0))

    def _divide_by_rms(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        y = x / sqrt((x**2).mean(axes, keepdims=True) + eps)
        return y if self.weight is None else y * self.weight

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.normalized_shape}, eps={self.eps})"


class LayerNorm(_Normalization):
    """(x − mean) / √(variance + eps) · weight + bias, for x of shape (..., *normalized_shape)."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        has_bias = elementwise_affine and bias
        self.bias = Parameter(np.zeros(self.normalized_shape)) if has_bias else None

    def forward(self, x: TensorLike) -> Tensor:
        x, axes = self._prepare_input(x)
        y = self._divide_by_rms(x - x.mean(axes, keepdims=True), axes)
        return y if self.bias is None else y + self.bias


class RMSNorm(_Normalization):
    """x / √(mean(x²) + eps) · weight, for x of shape (..., *normalized_shape).

    By default `eps` is the machine epsilon of x's dtype.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, x: TensorLike) -> Tensor:
        return self._divide_by_rms(*self._prepare_input(x))
