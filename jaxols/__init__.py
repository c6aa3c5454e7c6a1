"""Least squares for thousands to millions of datasets at once, on JAX."""

from jaxols import plot
from jaxols.core.solution import Status
from jaxols.diagnostics import Diagnostics, diagnose
from jaxols.estimators.batched import fit, fit_line
from jaxols.estimators.fama_macbeth import FamaMacBeth, fama_macbeth
from jaxols.estimators.groups import fit_groups
from jaxols.estimators.rolling import fit_rolling
from jaxols.estimators.stream import Moments
from jaxols.frames import ols
from jaxols.inference.covariance import HAC, Cluster
from jaxols.inference.multiple import adjust_pvalues
from jaxols.result import Fit
from jaxols.verification import Verification, loss, verify

__version__ = "0.1.0"

__all__ = [
    "HAC",
    "Cluster",
    "Diagnostics",
    "FamaMacBeth",
    "Fit",
    "Moments",
    "Status",
    "Verification",
    "adjust_pvalues",
    "diagnose",
    "fama_macbeth",
    "fit",
    "fit_groups",
    "fit_line",
    "fit_rolling",
    "loss",
    "ols",
    "plot",
    "verify",
]
