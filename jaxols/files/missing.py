"""The marks and the codes that stand for a missing value."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files.reading import BadCell

_SPREADSHEET_ERRORS = "#n/a #na #div/0! #value! #ref! #name? #num! #null! #spill! #calc! #error! #nv #wert! #zahl!"
ANYWHERE = frozenset(["", "na", "n/a", "nan", "null", "<na>", "\\n", "nat", *_SPREADSHEET_ERRORS.split()])
AMONG_VALUES = ANYWHERE.union(
    ["none", "nil", "missing", "n.a.", "n.a", "…", ":"], (mark * n for mark in "-–—.?*" for n in range(1, 13))
)

_NINES = [float("9" * whole + "." + "9" * decimals) for whole in range(1, 10) for decimals in range(5)]
_CODES = [-code for code in _NINES if code > 9] + [code for code in _NINES if code >= 99]


def without_marks(cells: pa.Array, marks: Iterable[str]) -> pa.Array:
    """With nulls for these spellings, in any case."""
    spellings = pc.ascii_lower(pa.array(list(marks), cells.type))
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), spellings), None, cells)


def without_codes(values: pa.Array, codes: Sequence[str]) -> pa.Array:
    """With nulls for those of the codes that are numbers, however they are written."""
    return pc.if_else(pc.is_in(_floats(values), _as_stored(_numbers(codes))), None, values) if codes else values


def refuse_codes(values: pa.Array, real: Sequence[str]) -> None:
    """A number such as -999 is taken for a code where it stands apart from the column's other values."""
    values = _floats(values)
    low, high = pc.min_max(values).as_py().values()
    suspects = [code for code in _CODES if low is not None and low - 1 <= code <= high + 1]
    is_suspect = pc.is_in(values, _as_stored(suspects)) if suspects else pa.array([False])
    if not is_suspect.true_count:
        return
    others = values.filter(pc.and_(pc.invert(is_suspect), pc.is_finite(values))).to_numpy()
    for code in values.filter(is_suspect).unique().to_pylist():
        is_code, name = pc.equal(values, code), f"{round(code, 4):.13g}"
        if float(name) not in _numbers(real) and _stands_apart(code, is_code.true_count, others):
            raise BadCell(
                is_code,
                f"which seems to be a code for a missing value. Pass --na {name} if it is, and --real {name} if not.",
            )


def _stands_apart(code: float, count: int, others: np.ndarray) -> bool:
    if code > 0:  # prices end in nines too, so it must be far out
        return bool(len(others)) and code > 5 * abs(others).max()
    outnumbers_its_neighbours = count > (abs(others - code) < abs(code) / 10).sum()
    return outnumbers_its_neighbours and (count > 2 or not (others < code).any())


def _floats(values: pa.Array) -> pa.Array:
    return values.cast(pa.float64(), safe=False)


def _numbers(texts: Sequence[str]) -> list[float]:
    found = []
    for text in texts:
        with contextlib.suppress(ValueError):
            found.append(float(text.replace(",", ".").replace("−", "-")))
    return found


def _as_stored(codes: list[float]) -> pa.Array:
    """-99.99 is another number once it has been a float32, as -1e30 is."""
    rounded = [float(np.float32(code)) for code in codes if code % 1 or 2**53 < abs(code) < 3.4e38]
    return pa.array(codes + rounded, pa.float64())
