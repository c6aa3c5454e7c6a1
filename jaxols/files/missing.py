"""The marks and the codes that stand for a missing value."""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files.reading import BadCell
from jaxols.frames import storage

_SPREADSHEET_ERRORS = "#n/a #na #div/0! #value! #ref! #name? #num! #null! #spill! #calc! #error! #nv #wert! #zahl!"
ANYWHERE = frozenset(["", "na", "n/a", "nan", "null", "<na>", "\\n", "nat", *_SPREADSHEET_ERRORS.split()])
AMONG_VALUES = ANYWHERE.union(
    ["none", "nil", "missing", "n.a.", "n.a", "…", ":"], (mark * n for mark in "-–—.?*" for n in range(1, 13))
)

_NINES = [float("9" * whole + "." + "9" * decimals) for whole in range(1, 10) for decimals in range(5)]
_FILL_VALUES = [-777, -888, -7777, -8888, -999.25, -(2**15), -(2**31), 1e20, -1e20, 1e30, -1e30, 9.96921e36]
_CODES = [-code for code in _NINES if code > 9] + [code for code in _NINES if code >= 99] + _FILL_VALUES


def without_marks(cells: pa.Array, marks: Iterable[str]) -> pa.Array:
    """With nulls for these spellings, in any case."""
    spellings = pc.ascii_lower(pa.array(list(marks), cells.type))
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), spellings), None, cells)


def without_codes(values: pa.Array, codes: Sequence[str]) -> pa.Array:
    """With nulls for these labels, or for these numbers however they are written."""
    if codes and _is_numeric(values.type):
        return pc.if_else(_is_among(_floats(values), _numbers(codes)), None, values)
    if codes and "string" in str(values.type):
        return pc.if_else(pc.is_in(values, pa.array(codes)), None, values)
    return values


def refuse_codes(array: pa.Array, real: Sequence[str]) -> None:
    """A number such as -999 is taken for a code where it stands apart from the column's other values."""
    if not _is_numeric(array.type):
        return
    values = _floats(array)
    is_suspect = _is_among(values, _CODES)
    suspects = np.unique(values[is_suspect])
    for code in _CODES if len(suspects) else ():
        if code in _numbers(real) or not _is_among(suspects, [code]).any():
            continue
        is_code = _is_among(values, [code])
        is_as_far = is_suspect & (abs(values) >= abs(values[is_code]).min())
        if _stands_apart(code, is_code.sum(), values[np.isfinite(values) & ~is_as_far]):
            raise BadCell(
                pa.array(is_code),
                "which seems to be a code for a missing value. "
                f"Pass --na {code:.13g} if it is, and --real {code:.13g} if not",
            )


def _stands_apart(code: float, count: int, others: np.ndarray) -> bool:
    """Far beyond the others, or far more common than the nearest of them."""
    others, counts = np.unique(others, return_counts=True)
    if code > 0:  # counts have long tails and prices end in 9, so it takes more
        cents = np.round(100 * others[others > 0])
        are_prices = 2 * ((cents % 10 == 9) | (cents % 1000 == 900)).sum() > len(cents)
        return len(others) > 0 and code > (20 if count == 1 or are_prices else 2) * abs(others).max()
    place = np.searchsorted(others, code)
    is_spike = count > 2 * counts[max(place - 20, 0) : place + 20].max(initial=1)
    return bool(is_spike or code < (2 if count == 1 else 1.1) * others.min(initial=0))


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def _floats(values: pa.Array) -> np.ndarray:
    return storage.floats(pa.chunked_array([values]))


def _numbers(texts: Sequence[str]) -> list[float]:
    found = []
    for text in texts:
        with contextlib.suppress(ValueError):
            found.append(float(text.replace(",", ".").replace("−", "-")))
    return found


def _is_among(values: np.ndarray, codes: list[float]) -> np.ndarray:
    """-99.99 is another number once it has been a float32, as -1e30 is. But 9999999.9 would become an honest 1e7."""
    rounded = [float(np.float32(code)) for code in codes if abs(code) < 3.4e38]
    rounded = [code for code in rounded if code % 1 or abs(code) > 2**53]
    return pc.is_in(values, pa.array(codes + rounded, pa.float64())).to_numpy(zero_copy_only=False)
