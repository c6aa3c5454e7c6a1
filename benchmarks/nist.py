"""Print the correct digits of jaxols and its peers on NIST's linear regression sets.

python benchmarks/nist.py FOLDER     The folder holds certified.json and a CSV file for each set.
"""

import json
import sys
from pathlib import Path

import numpy as np
import scipy.linalg

import jaxols


def digits(found, certified):
    """The fewest among the values, held between 0 and 15."""
    error = np.max(abs(found - np.array(certified)) / np.abs(certified))
    return f"{np.clip(-np.log10(max(error, 1e-15)), 0, 15):.1f}"


def by_qr(A, y):
    Q, R = np.linalg.qr(A)
    return scipy.linalg.solve_triangular(R, Q.T @ y)


folder = Path(sys.argv[1])
print(
    "| set | jaxols | its standard errors | Householder QR | `np.linalg.lstsq` | normal equations |\n"
    + "| --- " * 6
    + "|"
)
for name, known in json.loads((folder / "certified.json").read_text()).items():
    y, *columns = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1).T
    X = np.stack([columns[0] ** k for k in range(1, known["degree"] + 1)] if known["degree"] else columns, 1)
    A, fit = np.c_[np.ones((len(y), int(known["intercept"]))), X], jaxols.fit(X, y, intercept=known["intercept"])
    errors = digits(fit.stderr, known["coef_sd"]) if any(known["coef_sd"]) else f"{fit.stderr.max():.1g} for 0"
    peers = by_qr(A, y), np.linalg.lstsq(A, y)[0], np.linalg.solve(A.T @ A, A.T @ y)
    print(
        "|",
        " | ".join([name, digits(fit.coef, known["coef"]), errors, *(digits(c, known["coef"]) for c in peers)]),
        "|",
    )
