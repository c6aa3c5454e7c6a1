"""The solvers that jaxols is timed against. Each gets its design with the constant already in it.

Run as a script, this times torch in an interpreter that has no JAX: python peers.py A.npy y.npy
"""

import sys
import time

import numpy as np


def numpy_normal_equations(A, y):
    return np.linalg.solve(A.mT @ A, A.mT @ y[..., None])


def numpy_shared_design(A, y):
    """pinv, one matrix product, and the rss without forming residuals."""
    coef = y @ np.linalg.pinv(A).T
    return coef, np.einsum("bn,bn->b", y, y) - np.einsum("bk,bk->b", coef @ (A.T @ A), coef)


def torch_cholesky(A, y):
    import torch

    return torch.cholesky_solve(A.mT @ y[..., None], torch.linalg.cholesky_ex(A.mT @ A).L)


def statsmodels_fit(A, y):
    import statsmodels.api as sm

    result = sm.OLS(y, A).fit()
    return result.params, result.bse, result.rsquared


def jax_solvers():
    import jax
    import jax.numpy as jnp
    import lineax
    from jax.scipy.linalg import cho_factor, cho_solve

    def normal_equations(A, y):
        return jnp.matmul(A.T, A, precision="highest"), jnp.matmul(y, A, precision="highest")

    def cholesky(A, y):
        gram, cross = normal_equations(A, y)
        return cho_solve(cho_factor(gram), cross)

    def lineax_cholesky(A, y):
        gram, cross = normal_equations(A, y)
        operator = lineax.MatrixLinearOperator(gram, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, cross, lineax.Cholesky(), throw=False).value

    solvers = {"cho_solve": cholesky, "lineax": lineax_cholesky, "lstsq": lambda A, y: jnp.linalg.lstsq(A, y)[0]}
    return {name: jax.jit(jax.vmap(solver)) for name, solver in solvers.items()}


if __name__ == "__main__":
    import torch

    design, response = (torch.tensor(np.load(path)) for path in sys.argv[1:])
    times = []
    for _ in range(20):
        start = time.perf_counter()
        torch_cholesky(design, response)
        times.append(time.perf_counter() - start)
    print(min(times))
