"""The t and F distributions, accurate in the far tails and for any degrees of freedom.

JAX's incomplete beta function loses digits at large degrees of freedom, and its loop is slow. These formulas
take a fixed number of steps, so they vectorise and have derivatives by the degrees of freedom too.
"""

import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc

_SHIFT, _TERMS, _NEWTON_STEPS = 9, 8, 5


def _series() -> list[float]:
    """The Taylor coefficients of (sinh(u/2) / (u/2)) ** -1/2 in u**2, by the recurrence for a power of a series."""
    sinh = [Fraction(1, 4**n * math.factorial(2 * n + 1)) for n in range(_TERMS)]
    power = [Fraction(1)]
    for n in range(1, _TERMS):
        power.append(sum((Fraction(j, 2) - n) * sinh[j] * power[n - j] for j in range(1, n + 1)) / Fraction(n))
    return [float(c) for c in power]


_SERIES = _series()


def t_two_sided(t: Array, df: Array) -> Array:
    """P(|T| > |t|). NaN where t is NaN or df is not positive; the gradient there, and at t = 0, is 0."""
    valid, info = (t == t) & (df > 0), jnp.finfo(t.dtype)
    df = jnp.where(df > 0, df, 1)
    ordinary = (abs(t) > info.eps / 16) & (abs(t) < jnp.inf)
    s = jnp.where(ordinary, abs(t), 1) / jnp.sqrt(df)
    huge = s > 1 / info.eps
    u = jnp.where(huge, 2 * jnp.log(s), jnp.log1p(jnp.where(huge, 1, s) ** 2))
    p = jnp.where(ordinary, jnp.minimum(_tail(jnp.sqrt(u), df / 2)[0], 1), jnp.where(abs(t) < 1, 1, 0))
    return jnp.where(valid, p, jnp.nan)


def t_critical(alpha: Array, df: Array) -> Array:
    """The t > 0 with P(|T| > t) = alpha; NaN where df is not positive."""
    a = jnp.where(df > 0, df, 1) / 2

    def newton(_: int, w: Array) -> Array:
        # The tail is log-concave in w, so these steps close in from one side.
        p, inverse_beta = _tail(w, a)
        slope = -2 * w * inverse_beta * jnp.exp(-a * w**2) * jnp.sqrt(-1 / jnp.expm1(-(w**2)))  # 1 / sqrt is slow
        return w - jnp.log(p / alpha) * p / slope

    # From the normal quantile, to three digits (Winitzki, 2008).
    log_rest = jnp.where(alpha < 0.5, jnp.log(alpha * (2 - alpha)), jnp.log1p(-((1 - alpha) ** 2)))
    half, ratio = 2 / (math.pi * 0.147) + log_rest / 2, -log_rest / 0.147
    root = jnp.sqrt(half**2 + ratio)
    normal = lax.stop_gradient(jnp.sqrt(jnp.where(half > 0, ratio / (root + abs(half)), root - half)))
    w = lax.fori_loop(0, _NEWTON_STEPS, newton, normal / jnp.sqrt(jnp.maximum(a - 0.25, a * 0.75)))
    return jnp.where(df > 0, jnp.sqrt(2 * a * jnp.expm1(w**2)), jnp.nan)


def f_tail(f: Array, df1: Array, df2: Array, most: int) -> Array:
    """P(F > f), where df1 is a whole number up to most. NaN where f is, or a df is not positive."""
    valid, ordinary = (f == f) & (df1 > 0) & (df2 > 0), (f > 1e-30) & (f < jnp.inf)
    a, is_odd = jnp.where(df2 > 0, df2, 1) / 2, df1 > 2 * jnp.floor(df1 / 2)
    odds = jnp.where(ordinary, f, 1) * jnp.maximum(df1, 1) / (2 * a)
    u, log_rest = jnp.log1p(odds), -jnp.log1p(1 / odds)
    # From I_x(a, 1/2) or I_x(a, 1), each step in b adds x**a (1-x)**b / (b B(a, b)).
    half, inverse_beta = _tail(jnp.sqrt(u), a)
    first = jnp.where(is_odd, 0.5, 1).astype(u.dtype)

    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (p, log_term), b = state, first + i.astype(first.dtype)
        return p + jnp.where(2 * b < df1, jnp.exp(log_term), 0), log_term + log_rest + jnp.log((a + b) / (b + 1))

    log_term = -a * u + first * log_rest + jnp.log(jnp.where(is_odd, inverse_beta, a) / first)
    p, _ = lax.fori_loop(
        np.int32(0), np.int32((most - 1) // 2), step, (jnp.where(is_odd, half, jnp.exp(-a * u)), log_term)
    )
    return jnp.where(valid, jnp.where(ordinary, jnp.minimum(p, 1), jnp.where(f < 1, 1, 0)), jnp.nan)


def _tail(w: Array, a: Array) -> tuple[Array, Array]:
    """The incomplete beta ratio I_x(a, 1/2) at x = exp(-w**2), and 1 / B(a, 1/2).

    The expansion of DiDonato and Morris (1992) for large a, reached through _SHIFT steps of the recurrence in a.
    """
    u, large = w**2, a + _SHIFT
    scale = large - 0.25
    step, x, x_to_a = 1 / scale, jnp.exp(-u), jnp.exp(-a * u)
    # Incomplete gamma functions of rising order at scale * u, and the complete ones that normalise them.
    incomplete, complete = erfc(jnp.sqrt(scale) * w), jnp.ones_like(a)
    boundary = jnp.exp(-scale * u) * w * jnp.sqrt(scale / math.pi)
    tail, whole = incomplete, complete
    for order in range(2 * _TERMS - 2):
        incomplete = ((order + 0.5) * incomplete + boundary) * step
        complete, boundary = (order + 0.5) * complete * step, boundary * u
        if order % 2:
            tail, whole = tail + _SERIES[order // 2 + 1] * incomplete, whole + _SERIES[order // 2 + 1] * complete

    # The recurrence adds x**(a+j) sqrt(1-x) / ((a+j) B(a+j, 1/2)) for each j.
    numerator, steps = jnp.ones_like(a), jnp.zeros_like(x)
    for j in reversed(range(_SHIFT)):
        numerator = numerator * ((a + j + 1) / (a + j + 0.5))
        steps = steps * x + numerator
    inverse_beta = jnp.sqrt(scale / math.pi) / large
    return (
        tail + inverse_beta * steps * x_to_a * jnp.sqrt(-jnp.expm1(-u))
    ) / whole, inverse_beta * numerator * a / whole
