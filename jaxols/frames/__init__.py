"""Formulas on tables and gridded datasets. Their libraries are imported when `ols` is first called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxols.arrays.labels import is_from
from jaxols.inference.covariance import Covariance

if TYPE_CHECKING:
    from jaxols.frames.results import Results

Label = str | int


def ols(
    formula: str,
    data: Any,
    *,
    by: Label | Sequence[Label] | None = None,
    weights: Label | None = None,
    cov: Covariance = "classical",
    window: Any = None,
    entity: Label | Sequence[Label] | None = None,
    time: Label | None = None,
    dim: str | None = None,
    halflife: Any = None,
    min_obs: int | None = None,
    ridge: float = 0.0,
    full: bool = False,
    context: Mapping[str, Any] | None = None,
) -> Results:
    """Fit a formula to a table, to each of its groups or windows, or to each cell of a gridded dataset.

    Args:
        formula: As formulaic writes it, such as "y ~ x + C(month) + log(`unit price`)". "a + b ~ x" has two responses.
        data: A pandas, polars, pyarrow or Dask table, or an xarray Dataset.
        by: The column or columns whose values form the groups.
        weights: The column of weights.
        cov: As in `fit`, with clusters named by their column: `Cluster("firm")`; or `DriscollKraay(lags)`.
        window: A number of rows, a duration such as "90d" or "60mo", periods as in "60i", or "expanding". There is
            then a fit for each row.
        entity: The column or columns within whose values `lag`, `lead`, `diff` and `HAC` act. By default the groups.
        time: The column that gives each row's period, for those and for windows.
        dim: For a Dataset, the dimension along which each cell's rows lie.
        halflife: Rows fade by half in this number of rows, or in this duration.
        min_obs: A group or window with fewer usable rows is `TOO_FEW_ROWS`.
        ridge: As in `fit`.
        full: As in `fit_rolling`.
        context: Your own functions and constants that the formula uses.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"shop": list("aaabbb"), "x": [0, 1, 2] * 2, "y": [1, 3, 5, 0, 1, 2]})
        >>> ols("y ~ x", table, by="shop").coef
          shop  Intercept    x
        0    a        1.0  2.0
        1    b        0.0  1.0
    """
    from jaxols.frames.options import Options

    options = Options.of(by, weights, cov, window, time, halflife, min_obs, ridge, full, entity)
    if is_from("xarray", data, "Dataset", "DataArray"):
        from jaxols.frames.grid import GridResults

        return GridResults.of(formula, data, dim, options, context)
    if dim is not None:
        raise ValueError(
            "dim is for an xarray Dataset. For a table, name the groups with by= and the order with time=."
        )
    if is_from("dask.dataframe", data, "DataFrame"):
        from jaxols.frames.distributed import DaskResults

        return DaskResults.of_frame(formula, data, options, context)
    from jaxols.frames import table, windows
    from jaxols.frames.formula import Formula

    frame = table.wrapped(data)
    return windows.fit_table(Formula.of(formula, table.column_names(frame), context, options.columns), frame, options)
