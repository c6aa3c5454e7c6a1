"""Derivatives of fits that are solved from tallies.

Near a known solution, the solution is a short closed form in the change of the moments. That form stands in for the
solver whenever a derivative is taken. The change is zero, so the values stay the solver's, to the last digit.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxols.core import small
from jaxols.core.matrices import diagonal, nonzero, position, where
from jaxols.core.small import product, times, total
from jaxols.derivatives.shield import shielded
from jaxols.ranges import tally
from jaxols.ranges.tally import Tally
from jaxols.solve.cholesky import cholesky
from jaxols.solve.solution import Solution, batch_first, batch_last, has_estimates, refreshed, unshifted


def differentiated_as(function: Callable[[Any], Any], surrogate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """function, with the derivatives of a surrogate that has the same values."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(surrogate, primals, tangents))
    return wrapped


def change(x: Any) -> Any:
    """Zero, with the derivatives of x."""
    return where(jnp.isfinite(x), x - lax.stop_gradient(x), 0)


def following(solution: Solution, sums: Tally, ridge: Array | None) -> Solution:
    """A constant solution with one batch axis, as a function of its plain tally and of its penalty."""
    old = batch_last(solution)
    good, k = has_estimates(old.status), len(old.coef)
    sums = tally.only_if(good, tally.about(tally.only_if(good, sums), small.join(old.x_origin, old.y_origin)))
    own = np.s_[len(sums.gram) - 1 - k : -1]  # the rows of the Gram matrix that belong to coefficients
    identity = np.eye(k, dtype=old.coef.dtype)[..., None]
    penalty = 0.0 if ridge is None else where(good & (position(k)[:, None] >= k - len(old.x_origin)), ridge, 0)

    # In the basis of the old root the matrix to factor is near the identity, so plain floats are enough.
    d_gram, old_root = change(sums.gram), where(old.kept, old.root, 0)
    d_matrix = d_gram[own, own] + identity * change(penalty)
    near_identity = identity + product(old_root, product(d_matrix, old_root))
    turn = jax.vmap(lambda matrix: cholesky(matrix).root(), -1, -1)(near_identity)
    root = product(old_root.swapaxes(0, 1), turn)
    residual = jnp.zeros_like(d_gram[0]).at[own].set(-old.shifted_coef).at[-1].set(1)
    d_products = times(d_gram, residual)
    gradient = d_products[own] - change(penalty) * old.shifted_coef
    step = times(root, times(root, gradient, transposed=True))

    # The old residuals have the product penalty * coef with the columns.
    pull = lax.stop_gradient(penalty) * old.shifted_coef + d_products[own]
    d_rss = total(residual * d_products) + total(step * (times(sums.gram[own, own], step) - 2 * pull))
    explained = where(old.centred, sums.gram[0, -1] ** 2 / nonzero(sums.gram[0, 0]), 0)
    new: dict[str, Any] = {"root": where(old.kept, root, old.root), "shifted_coef": old.shifted_coef + step}
    if old.log_weight is not None:
        new["log_weight"] = sums.log_weight
    gain: Any = 1.0
    if old.meat is not None:
        hat = where(old.kept, identity, 0) - product(root, root * jnp.asarray(penalty * jnp.ones_like(step))[:, None])
        new["effective_df"] = total(total(hat * hat) - 2 * diagonal(hat))
        d_middle = change(sums.gram if sums.fading is None else sums.fading.gram)[own, own]
        new["meat"] = product(turn, product(old.meat + product(old_root, product(d_middle, old_root)), turn))
    if old.effective_nobs is not None and sums.fading is not None:
        per_row = sums.fading.count / nonzero(sums.fading.square)
        new["effective_nobs"] = sums.fading.count * per_row
        new["effective_df"] += new["effective_nobs"]
        if old.log_weight is not None:
            new["log_weight"] *= per_row
        gain = nonzero(per_row)
    for name, d_square in (("residual_norm", d_rss), ("total_norm", change(sums.gram[-1, -1] - explained))):
        norm = getattr(old, name)
        growth = gain / lax.stop_gradient(gain) + where(norm > 0, gain * d_square / nonzero(norm) / nonzero(norm), 0)
        new[name] = norm * jnp.sqrt(growth)

    moving = old._replace(**{name: getattr(old, name) + change(value) for name, value in new.items()})
    inference = refreshed(moving)
    moving = batch_first(
        moving._replace(
            coef=old.coef + where(jnp.isnan(old.coef), 0, unshifted(step[:, None], old.x_origin)[:, 0]),
            stderr=old.stderr + change(inference.stderr),
            r2=old.r2 + change(inference.r2),
        )
    )
    return solution._replace(
        **{name: shielded(getattr(moving, name), solution) for name in (*new, "coef", "stderr", "r2")}
    )
