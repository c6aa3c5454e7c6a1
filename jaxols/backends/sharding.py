"""Batches that lie on several devices. Each device solves its own fits, or sums its own rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxols.core.rows import Rows


class Layout(NamedTuple):
    mesh: Any
    spec: tuple  # the mesh axes of each batch axis, then of the rows

    @property
    def row_axes(self) -> tuple:
        return tuple(jax.tree.leaves(self.spec[-1]))

    def with_whole_rows(self) -> "Layout":
        return self._replace(spec=(*self.spec[:-1], None))

    def of(self, a: Array) -> PartitionSpec:
        return PartitionSpec(*(axes if size > 1 else None for axes, size in zip(self.spec, a.shape, strict=False)))


def layout(rows: Rows) -> Layout | None:
    """How the first sharded array lies, if there is one. During a trace, only explicit mesh axes can be seen."""
    for a in rows:
        if isinstance(a, jax.core.Tracer):
            sharding = jax.typeof(a).sharding
            is_spread = bool(sharding.mesh.explicit_axes)
        else:
            sharding = getattr(a, "sharding", None)
            is_spread = isinstance(sharding, NamedSharding) and sharding.mesh.size > 1
        if is_spread and any(sharding.spec):
            return Layout(sharding.mesh, (*sharding.spec, *[None] * rows.y.ndim)[: rows.y.ndim])
    return None


def is_split(a: Array) -> bool:
    """Whether it lies along explicit mesh axes, so that JAX would refuse to take one fit out of it."""
    return any(jax.typeof(a).sharding.spec)


def placed(arrays: Any, layout: Layout) -> Any:
    """All arrays laid out alike. Those that already are do not move."""

    def place(a: Array) -> Array:
        is_explicit = isinstance(layout.mesh, jax.sharding.AbstractMesh)
        return (jax.sharding.reshard if is_explicit else jax.device_put)(a, NamedSharding(layout.mesh, layout.of(a)))

    return jax.tree.map(place, arrays)


def on_each_device(function: Callable[[Any], Any], arrays: Any, layout: Layout) -> Any:
    """Apply function to each device's part. Its results have the batch in front."""
    inputs, outputs = (jax.tree.map(layout.of, arrays),), PartitionSpec(*layout.spec[:-1])
    return jax.shard_map(function, mesh=layout.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)(arrays)
