"""Φ, the distribution function of the standard normal, which NumPy lacks. GELU needs it."""

from collections.abc import Callable

from .graph import Operand

# For a ≥ 0, Φ(−a) = exp(−a² / 2) · u · P(1 − 10 u), where u = 1 / (a + 5). These coefficients of P,
# highest power first, are a Chebyshev fit that is accurate to float64's rounding.
_COEFFICIENTS = (
    *(-8.166192616289945e-10, 5.037302126358542e-10, 9.446827515181239e-09),
    *(-5.015649939852349e-09, -6.782555312218415e-08, 3.581840051543276e-08),
    *(4.3402625946851056e-07, -3.310698071527033e-07, -2.7693378710317364e-06),
    *(3.977912640593268e-06, 1.6681099115856945e-05, -4.97617711897922e-05),
    *(-5.93756732864864e-05, 0.00054489883090093, -0.0007978694094808069),
    *(-0.00299337673822322, 0.020795066800941616, -0.06911863870881432),
    *(0.16502036617034282, -0.3135331566712138, 0.4953056159699768),
    *(-0.6653825028900577, 0.769193049750063),
)


def compute_normal_cdf(
    x: Operand, exp: Callable[..., Operand], where: Callable[..., Operand]
) -> Operand:
    """Φ(x), for an array or for a compiler backend's number, given that type's functions."""
    u = 1 / (where(x < 0, -x, x) + 5)
    t, polynomial = 1 - 10 * u, _COEFFICIENTS[0]
    for coefficient in _COEFFICIENTS[1:]:
        polynomial = t * polynomial + coefficient
    tail = exp(x * x * -0.5) * u * polynomial
    return where(x < 0, tail, 1 - tail)
