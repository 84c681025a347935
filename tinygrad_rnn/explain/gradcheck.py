"""A check of gradients against finite differences."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.backend import Shape
from ..core.gradients import grad
from ..core.lifetime import GraphError
from ..core.mode import set_grad_enabled
from ..core.tensor import Tensor, TensorLike, as_tensor
from ..core.walk import history, select_descendants
from .flow import NDArray

type TensorFunction = Callable[..., Tensor]

OUTPUT_ERROR = 4 * float(np.finfo(np.float64).eps)  # the assumed relative error of `fn`'s output
DEFAULT_STEP = 1e-6
MAX_UNCERTAINTY = 1e-3  # relative; a less accurate finite difference confirms nothing


class Estimate(NamedTuple):
    """A derivative from finite differences."""

    value: float
    uncertainty: float  # absolute


@set_grad_enabled(True)
def gradcheck(
    fn: TensorFunction, *inputs: TensorLike, order: int = 1, tolerance: float = 1e-6
) -> bool:
    """Compare the gradients of `fn(*inputs)` with central differences, on float64 copies.

    `fn` may return any shape. `order=2` checks second derivatives too. `tolerance` is relative to
    each element of the gradient, and the estimated error of the finite difference is added to it.
    Returns True, or raises an AssertionError that names the first wrong element.
    """
    if order < 1:
        raise ValueError(f"gradcheck: order must be at least 1, not {order!r}")
    xs = [Tensor(x, requires_grad=True, dtype=np.float64) for x in inputs]
    result = fn(*xs)
    if not isinstance(result, Tensor):
        raise TypeError(f"gradcheck: fn must return one tensor, not a {type(result).__name__}")
    if result.dtype != np.float64:
        raise TypeError(
            f"gradcheck: fn returned {result.dtype}, but finite differences need float64. "
            "Convert its modules with .to(dtype=np.float64)"
        )
    if not select_descendants(xs, history(result)):  # every gradient would be 0, and so pass
        raise GraphError(
            "gradcheck: the result of fn does not depend on its arguments. Compute it from the "
            "tensors that fn receives"
        )
    for level in range(1, order + 1):
        rng = np.random.default_rng(level)
        weights = rng.standard_normal(fn(*xs).shape)  # in an unweighted sum, errors can cancel
        label = "gradient" if level == 1 else f"derivative of order {level}"
        _check_gradients(fn, xs, weights, tolerance, label)
        fn = _make_directional_derivative(fn, weights, [rng.standard_normal(x.shape) for x in xs])
    return True


def _make_directional_derivative(
    fn: TensorFunction, weights: NDArray, directions: list[NDArray]
) -> TensorFunction:
    """The derivative of `(fn * weights).sum()` in one direction: a function of the next order."""

    def differentiate(*xs: Tensor) -> Tensor:
        gradients = grad((fn(*xs) * weights).sum(), xs, create_graph=True)
        return as_tensor(sum((g * d).sum() for g, d in zip(gradients, directions, strict=True)))

    return differentiate


def _check_gradients(
    fn: TensorFunction, xs: list[Tensor], weights: NDArray, tolerance: float, label: str
) -> None:
    def matches(analytic: float, estimate: Estimate) -> bool:
        size = abs(estimate.value)
        uncertainty = min(estimate.uncertainty, max(tolerance, MAX_UNCERTAINTY * size))
        return abs(analytic - estimate.value) <= tolerance * size + uncertainty < np.inf

    gradients = [g.numpy() for g in grad((fn(*xs) * weights).sum(), xs)]
    for input_index, (x, gradient) in enumerate(zip(xs, gradients, strict=True)):
        for index, element in np.ndenumerate(x.numpy()):
            differentiate = functools.partial(
                _compute_central_difference, fn, xs, weights, x, index
            )
            analytic, size = float(gradient[index]), abs(float(element))
            if matches(analytic, differentiate(DEFAULT_STEP * max(1, size))):
                continue
            output_scale = float(np.nansum(abs(fn(*xs).numpy() * weights)))
            estimate = _search_step_sizes(differentiate, size, output_scale)
            if not matches(analytic, estimate):
                is_inexact = estimate.uncertainty > MAX_UNCERTAINTY * abs(estimate.value)
                raise AssertionError(
                    f"gradcheck: input {input_index}, element {index}: the {label} is "
                    f"{analytic:.8g}, but finite differences give {estimate.value:.8g}"
                    + f" ± {estimate.uncertainty:.1g}"
                    * is_inexact
                )


@np.errstate(all="ignore")
def _compute_central_difference(
    fn: TensorFunction, xs: list[Tensor], weights: NDArray, x: Tensor, index: Shape, step: float
) -> Estimate:
    """The derivative of `(fn * weights).sum()` by `x[index]`, and its rounding error."""
    original, outputs, points = x.numpy(), [], []
    for offset in (step, -step):
        shifted = original.copy()
        shifted[index] += offset
        x.assign(shifted)
        outputs.append(fn(*xs).numpy())
        points.append(shifted[index])
    x.assign(original)
    is_changed = outputs[0] != outputs[1]
    difference = np.sum((outputs[0] - outputs[1]) * weights, where=is_changed)
    rounding = OUTPUT_ERROR * np.sum(abs(outputs[0] * weights), where=is_changed)
    return Estimate(float(difference / (points[0] - points[1])), float(rounding / step))


@np.errstate(all="ignore")
def _search_step_sizes(
    differentiate: Callable[[float], Estimate], input_scale: float, output_scale: float
) -> Estimate:
    """The most accurate central difference. Similar step sizes differ by about their error."""
    steps = [max(1, input_scale) * 10.0**-exponent for exponent in range(2, 9)]
    if 0 < input_scale < 1e-2:  # as for log(x), which varies on the scale of x
        steps += [input_scale * 1e-4, input_scale * 1e-6]
    best = Estimate(np.nan, np.inf)
    for step in sorted(steps):
        values = [differentiate(step * factor).value for factor in (1, 0.83, 0.61, 0.47)]
        # At least 1, because a small output may come from a sum such as log(1 + x).
        rounding = OUTPUT_ERROR * max(1, output_scale) / step
        estimate = Estimate(values[-1], 10 * float(np.ptp(values)) + rounding)
        if abs(estimate.value - best.value) > estimate.uncertainty + best.uncertainty:
            break  # the step is so large that it spans the function's variation
        if estimate.uncertainty < best.uncertainty:
            best = estimate
    return best
