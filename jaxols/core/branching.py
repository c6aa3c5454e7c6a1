"""Conditions for `lax.cond` that stay single under `vmap`, which would otherwise run both branches."""

from typing import Any

import jax
from jax import Array
from jaxtyping import Bool


@jax.custom_batching.custom_vmap
def everywhere(conditions: Bool[Array, "*batch"]) -> Bool[Array, ""]:
    """Whether all hold, for all members of any `vmap` too. It suits a branch that is only quicker than the other."""
    return conditions.all()


@everywhere.def_vmap
def _everywhere_in_the_batch(size: int, is_mapped: Any, conditions: Array) -> tuple[Array, bool]:
    return everywhere(conditions), False
