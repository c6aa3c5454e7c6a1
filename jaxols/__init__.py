"""Least squares for thousands to millions of datasets at once, on JAX."""

from jaxols import plot
from jaxols.core.solution import Status
from jaxols.estimators.batched import fit, fit_line
from jaxols.result import Fit
from jaxols.verification import Verification, loss, verify

__version__ = "0.1.0"

__all__ = ["Fit", "Status", "Verification", "fit", "fit_line", "loss", "plot", "verify"]
