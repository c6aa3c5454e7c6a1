"""What the data determine when columns are collinear."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxols.core.matrices import dot, position, prepend
from jaxols.core.pair import Pair, rounded
from jaxols.core.rows import Plan
from jaxols.moments.double_word import BLOCK_ROWS, double_word_noise
from jaxols.solve import cholesky
from jaxols.solve.cholesky import Factor
from jaxols.solve.equations import Equations
from jaxols.solve.solution import unshifted


class NullSpace(NamedTuple):
    """The combinations of the columns that are zero."""

    vectors: Float[Array, "k k"]  # one in each column that was dropped, scaled as in `Solution`
    determined: Bool[Array, " k"]  # the coefficients that none of them involves
    is_certain: Any  # whether the arithmetic was fine enough to tell


def null_space(equations: Equations, factor: Factor, variance: Array, raw_variance: Array, plan: Plan) -> NullSpace:
    """variance is that of the shifted coefficients, and raw_variance that of those on [1, X]."""
    kept, x_origin, slack = factor.kept, equations.origin.x, equations.slack[equations.own]
    stored_slack = slack + 4 * float(jnp.finfo(plan.dtype).tiny)
    if isinstance(factor.V, Pair):
        if plan.working != plan.dtype:  # a vector is no sharper than the type that it is stored in
            stored_slack += double_word_noise(plan.dtype, BLOCK_ROWS) * equations.x_size[equations.own]
        vectors = jnp.where(kept, 0, factor.V.hi / jnp.sqrt(cholesky.tolerance(factor.V.hi, stored_slack)))
        involvement = abs(unshifted(vectors, x_origin)).sum(1)
        return NullSpace(vectors, kept & (4 * involvement**2 <= raw_variance), True)

    # Plain floats drop only columns of zeros, each of which is its own null vector. They cannot apply the rank rule,
    # so they bound how near to it the kept columns come.
    index = position(len(kept))
    vectors = jnp.where(index[:, None] == index, jnp.where(kept, 0, jnp.sqrt(1 / stored_slack)), 0)
    determined = jnp.where(index > 0, kept, (kept[1:] | (x_origin == 0)).all()) if plan.intercept else kept
    return NullSpace(vectors, determined, dot(variance, slack) * (4 * len(kept)) < 1)


def spans_constant(equations: Equations, factor: Factor) -> tuple[Bool[Array, ""], Float[Array, ""]]:
    """Whether the rank rule would drop a column of ones after those of X, and the amplification in that test."""
    combination, rest = map(rounded, cholesky.regress(factor, equations.zz[1:, 0], equations.zz[0, 0]))
    combination = prepend(1, combination)
    evident = ((equations.x.shifted == 0) & (equations.x.offset > 0)).any()
    amplification = dot(combination**2, equations.x_size) / jnp.maximum(rest, 0)
    return evident | (rest <= cholesky.tolerance(combination, equations.slack)), jnp.where(evident, 0, amplification)
