"""Fit: the result of a batch of regressions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxols.arrays import inputs
from jaxols.arrays.labels import in_the_order_of
from jaxols.backends import host
from jaxols.backends.host import Deferred
from jaxols.core.rows import Rows
from jaxols.inference import classical, hypotheses, prediction
from jaxols.inference.covariance import Kind
from jaxols.jobs import rowwise
from jaxols.solve.solution import Solution, Status, has_estimates
from jaxols.summary import Summary, status_counts, summarise

Array = Any  # a JAX array or a NumPy one


def _stored(name: str, doc: str) -> Any:
    return property(lambda self: _plain(self._field(name)), doc=doc)


def _plain(value: Array) -> Array:
    """Read-only, since other results are derived from it when they are read."""
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view[()]


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A batch of fitted regressions: a frozen pytree whose fields have the batch shape in front.

    `fit[i]` indexes the batch. Whatever can be derived is computed when it is read.
    """

    _solved: Solution | Deferred
    intercept: bool
    """Whether the first coefficient is an intercept that jaxols added."""
    _cov_name: str
    _is_line: bool = False
    _columns: tuple | None = None  # if X was a data frame

    @classmethod
    def of(
        cls, solution: Solution | Deferred, intercept: bool, kind: Kind | None, line: bool = False, X: Any = None
    ) -> Fit:
        columns = None if line else inputs.column_names(X)
        return cls(solution, intercept, "classical" if kind is None else kind.name, line, columns)

    def tree_flatten_with_keys(self) -> tuple[tuple, tuple]:
        static = self.intercept, self._cov_name, self._is_line, self._columns
        return ((jax.tree_util.GetAttrKey("_solution"), self._solution),), static

    @classmethod
    def tree_unflatten(cls, static: tuple, children: Sequence[Solution]) -> Fit:
        return cls(children[0], *static)

    @property
    def _solution(self) -> Solution:
        return host.whole(self._solved)

    coef = _stored("coef", "The coefficients, (..., k), with the intercept first. NaN where not determined.")
    stderr = _stored("stderr", "Their standard errors, (..., k).")
    r2 = _stored("r2", "R squared: about the mean if the columns span a constant, else about zero.")
    nobs = _stored("nobs", "The number of rows used.")
    rank = _stored("rank", "The number of independent columns; 0 for a fit without estimates.")
    cond = _stored("cond", "The condition number after centring and scaling, too low by at most a factor of k.")
    status = _stored("status", "A `Status` for each fit.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return self.status.shape

    @property
    def fitted(self) -> Float[Array, "*batch"]:
        """Of `fit_rolling`: each window's fitted value at its own last row."""
        return self._of_windows("fitted")

    @property
    def forecast(self) -> Float[Array, "*batch"]:
        """Of `fit_rolling`: the prediction of each row's y from its x and the window that ends just before it."""
        return self._of_windows("forecast")

    @property
    def df_resid(self) -> Array:
        """nobs - rank; under a ridge penalty or fading, the effective number, which is a float."""
        return self.nobs - self.rank if (df := self._field("effective_df")) is None else _plain(df)

    @property
    def df_test(self) -> Float[Array, "*batch"]:
        """The degrees of freedom of t: df_resid, or one less than the number of clusters."""
        return self._derive(classical.t_df)

    @property
    def rss(self) -> Float[Array, "*batch"]:
        """The weighted sum of squared residuals."""
        return self._derive(classical.rss)

    @property
    def sigma(self) -> Float[Array, "*batch"]:
        """The residual standard deviation, sqrt(rss / df_resid)."""
        return self._derive(classical.sigma)

    @property
    def adj_r2(self) -> Float[Array, "*batch"]:
        """R squared, adjusted for the degrees of freedom."""
        return self._derive(classical.adj_r2)

    @property
    def fstat(self) -> Float[Array, "*batch"]:
        """The F statistic of the hypothesis that only a constant matters; with robust errors, Wald's."""
        if self._cov_name != "classical":
            if self._solution.root is None:
                return self._derive(classical.unknown)
            return self._of_fits(hypotheses.robust_fstat)
        return self._derive(classical.fstat)

    @property
    def loglik(self) -> Float[Array, "*batch"]:
        """The Gaussian log likelihood."""
        return self._derive(classical.loglik)

    @property
    def aic(self) -> Float[Array, "*batch"]:
        """-2 loglik + 2 rank."""
        return self._derive(classical.aic)

    @property
    def bic(self) -> Float[Array, "*batch"]:
        """-2 loglik + log(nobs) rank."""
        return self._derive(classical.bic)

    @property
    def tvalue(self) -> Float[Array, "*batch k"]:
        """coef / stderr; NaN where both are zero up to rounding."""
        return self._derive(classical.tvalue)

    @property
    def pvalue(self) -> Float[Array, "*batch k"]:
        """Two-sided p-values from Student's t."""
        with self._scope():
            operands = self.tvalue, self.df_test[..., None]
        return rowwise.of_fits(classical.pvalue, operands, self.coef.ndim, self.coef.dtype)

    @property
    def cov(self) -> Float[Array, "*batch k k"]:
        """The covariance of the coefficients."""
        self._require_full("cov")
        return self._of_fits(classical.covariance)

    def conf_int(self, level: float = 0.95) -> Float[Array, "*batch k 2"]:
        """The lower and upper ends of each coefficient's confidence interval."""
        t = self._critical(level)
        if inputs.on_host(t):
            return classical.ends(self.coef, self.stderr, t, np)
        with self._scope(t):
            return _ends(self.coef, self.stderr, t)

    def predict(self, X: Any) -> Float[Array, "*batch m"]:
        """The fitted values at the rows X, (..., m, p), or x, (..., m), after `fit_line`.

        NaN where a row has one, or where collinear data cannot determine the value.
        """
        X = self._new_rows(X)
        return self._of_rows(prediction.predict, self._for_values(), X=X)

    def predict_interval(
        self, X: Any, level: float = 0.95, *, kind: str = "prediction", weights: Any = 1.0
    ) -> Float[Array, "*batch m 2"]:
        """The lower and upper ends of an interval at each of the rows X.

        With kind="confidence" it is for the mean. With "prediction" it is for a new observation of this weight.
        """
        if kind not in ("prediction", "confidence"):
            raise ValueError(f"kind must be 'prediction' or 'confidence', not {kind!r}.")
        self._require_full("predict_interval")
        X, t = self._new_rows(X), self._critical(level)
        weights = inputs.per_row("weights", weights, X.shape[-2]) if kind == "prediction" else None
        return self._of_rows(prediction.interval, self._solution, t, X=X, weights=self._in_own_type(weights))

    def residuals(self, X: Any, y: Any) -> Float[Array, "*batch n"]:
        """y less the fitted values, unweighted."""
        rows = self._own_rows(X, y, None)
        return self._of_rows(prediction.residuals, self._for_values(), X=rows.X, y=rows.y)

    def t_test(self, contrast: Any, value: Any = 0.0) -> hypotheses.TTest:
        """Test that contrast @ coef equals value. contrast is (..., k), and broadcasts against the batch."""
        contrast, value = self._contrasts("contrast", contrast, "(..., {k})", 1), inputs.as_array("value", value)
        return self._of_fits(hypotheses.t_test, contrast=(contrast, 1), value=(self._in_own_type(value), 0))

    def wald_test(self, contrasts: Any, values: Any = 0.0) -> hypotheses.WaldTest:
        """Test jointly that contrasts @ coef equals values. contrasts is (..., q, k), with independent rows."""
        contrasts = self._contrasts("contrasts", contrasts, "(..., q, {k})", 2)
        q = contrasts.shape[-2]
        if not inputs.is_traced(contrasts):
            rows = np.asarray(contrasts, float)
            if q == 0 or (np.linalg.matrix_rank(rows / np.fmax(abs(rows).max(-2, keepdims=True), 1e-300)) < q).any():
                raise ValueError("contrasts must have independent rows. Leave out those that follow from the others.")
        values = self._in_own_type(inputs.per_row("values", values, q))
        return self._of_fits(hypotheses.wald_test, contrasts=(contrasts, 2), values=(values, 1))

    def summary(self, names: Sequence[Any] | None = None, level: float = 0.95) -> Summary:
        """A table of one fit, or of the spread of a batch. names are those of X's columns."""
        _alpha(level)
        return summarise(self, names, level)

    def __reduce__(self) -> tuple:
        return inputs.pickled(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A single fit has no batch axis.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Fit:
        index = index if isinstance(index, tuple) else (index,)
        if not inputs.is_traced(index):
            np.broadcast_to(0, self.shape)[index]  # JAX would clamp an index that is out of range
        ndim = len(self.shape)
        with self._scope(index):
            return jax.tree.map(lambda a: a[(*index, *[slice(None)] * (a.ndim - ndim))], self)

    def __repr__(self) -> str:
        if inputs.is_traced(self.coef, self.status) or not isinstance(self.status, jax.Array | np.ndarray | np.generic):
            return f"Fit(coef={self.coef!r})"
        status = np.asarray(self.status)
        if self.shape:
            text = f"Fit(shape={self.shape}, k={self.coef.shape[-1]}, {status_counts(status)})"
        else:
            coef = np.array2string(np.asarray(self.coef), precision=4, threshold=8)
            text = f"Fit(coef={coef}, nobs={self.nobs}, {Status(int(status)).name})"
        return "\n".join([text, *self._hints()])

    def _field(self, name: str) -> Array:
        return self._solved.field(name) if isinstance(self._solved, Deferred) else getattr(self._solved, name)

    def _hints(self) -> list[str]:
        good = has_estimates(np.asarray(self.status))
        if not self.intercept or self._field("kept") is None or not good.any():
            return []
        origin, exponent, kept = (np.asarray(self._field(name))[good] for name in ("x_origin", "exponent", "kept"))
        is_flat = exponent[:, 1:] - exponent[:, :1] < np.frexp(origin)[1] - 52
        is_constant = (~kept[:, 1:] & (origin != 0) & is_flat).all(0)
        return ["X has a constant column of its own: pass intercept=False."] if is_constant.any() else []

    def _of_windows(self, name: str) -> Array:
        if (values := getattr(self._solution, name)) is None:
            raise AttributeError(f"Only the result of fit_rolling has {name}. Use predict(X).")
        return _plain(values)

    def _require_full(self, what: str) -> None:
        if self._solution.root is None:
            raise ValueError(f"{what} needs a matrix for each window, which is kept only if you pass full=True.")

    def _for_values(self) -> Solution:
        return prediction.for_values(self._solution, self.intercept)

    def _scope(self, *others: Any) -> inputs.Scope:
        return inputs.Scope(self.coef.dtype, traced=inputs.is_traced(self.coef, others))

    def _derive(self, formula: Callable[[Solution, Any], Array]) -> Array:
        """A cheap formula, in NumPy for a fit on the host."""
        with np.errstate(all="ignore"):
            if isinstance(self._solved, Deferred):
                return self._solved.placed(formula(self._solved.on_host, np))
            if inputs.on_host(self.coef):
                return formula(self._solved, np)[()]
        with self._scope(self._solution):
            return _in_jax(formula, self._solution)

    def _critical(self, level: Any) -> Array:
        """The critical value of t for each fit."""
        alpha, df = _alpha(level).astype(self.coef.dtype), self.df_test
        if not inputs.on_host(df, alpha):
            return rowwise.of_fits(classical.critical, (df, alpha.reshape((1,) * df.ndim)), df.ndim, df.dtype)
        distinct = np.unique(df)  # usually few, and a critical value costs as much as a whole fit
        critical = rowwise.of_fits(classical.critical, (distinct, alpha.reshape(1)), 1, df.dtype)
        return critical[np.searchsorted(distinct, df)]

    def _new_rows(self, X: Any) -> Array:
        p = self.coef.shape[-1] - self.intercept
        if (given := inputs.column_names(X)) != self._columns and set(given or ()) == set(self._columns or [None]):
            raise ValueError(
                f"X has its columns in another order than in the fit. Pass X[{list(self._columns or ())}]."
            )
        X = X if hasattr(X, "shape") else inputs.as_array("X", X)
        X = X.reshape(1) if X.shape == () else X
        has_column_axis = len(X.shape) > 1 and X.shape[-1] == 1 and X.shape[:-1] != self.shape
        X = inputs.as_design("X", X, line=self._is_line and (hasattr(X, "columns") or not has_column_axis))
        if X.shape[-1] != p:
            raise ValueError(f"X has the shape {X.shape}, but the fit has {p} columns. Pass X as (..., m, {p}).")
        return X

    def _own_rows(self, X: Any, y: Any, weights: Any) -> Rows:
        """The data, checked as they were when the fit was made."""
        y, weights = in_the_order_of(X, y), in_the_order_of(X, weights)
        inputs.check_labels(X=X, y=y, weights=weights)
        return inputs.as_rows(self._new_rows(X), y, weights)

    def _in_own_type(self, setting: Array) -> Array:
        """A setting, unlike data, does not change the type of a result."""
        with self._scope(setting):
            return None if setting is None else setting.astype(self.coef.dtype)

    def _contrasts(self, name: str, contrasts: Any, form: str, ndim: int) -> Array:
        self._require_full("A test")
        contrasts, k = inputs.as_array(name, contrasts), self.coef.shape[-1]
        if contrasts.shape[-1:] != (k,):
            order = ", with the intercept first" if self.intercept else ""
            raise ValueError(f"{name} has the shape {contrasts.shape}. Pass it as {form.format(k=k)}{order}.")
        return self._in_own_type(contrasts[None] if contrasts.ndim < ndim else contrasts)

    def _of_fits(self, function: Callable, **arrays: tuple[Array, int]) -> Array:
        """function((solution, *arrays)). Each array comes with the number of its own axes."""
        fits, others, ndim, dtype = self._beside((self._solution,), arrays)
        return rowwise.of_fits(function, (*fits, *others), ndim, dtype)

    def _of_rows(self, function: Callable, *own: Any, **rows: Array) -> Array:
        """function((*own, *rows)), where own have the fit's batch and the rows begin with X."""
        arrays = {name: (a, 2 if name == "X" else 1) for name, a in rows.items()}
        return rowwise.of_rows(function, *self._beside(own, arrays))

    def _beside(self, own: tuple, arrays: dict[str, tuple[Array, int]]) -> tuple[tuple, tuple, int, np.dtype]:
        """Both with equally many batch axes that broadcast; the number of those; and the type to compute in."""
        with self._scope(own, arrays):
            status, *aligned = inputs.aligned({"the fit": (self.status, 0), **arrays})
            own = jax.tree.map(lambda a: a.reshape(status.shape + a.shape[len(self.shape) :]), own)
        return own, tuple(aligned), status.ndim, inputs.working_type(self.coef, *aligned)


def _alpha(level: Any) -> Array:
    """1 - level."""
    if inputs.is_traced(level):
        return 1 - level
    if not isinstance(level, float | int | np.floating | jax.Array) or not 0 < level < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95, not {level!r}.")
    return 1 - np.float64(level)


_ends = jax.jit(classical.ends)


@functools.partial(jax.jit, static_argnums=0)
def _in_jax(formula: Callable[[Solution, Any], Array], solution: Solution) -> Array:
    return formula(solution, jnp)
