"""Refuses rows that sum up other rows. The label alone does not prove one: a firm may be called Total."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NoReturn

import pyarrow as pa

from jaxols.files import numbers
from jaxols.files.headers import Row, is_value
from jaxols.files.reading import BadCell, Use

_LABEL = re.compile(
    r"(?i)\b((sub)?total(s|e|t)?|totaal|(ins)?gesamt(summe|ergebnis)?)\b|^\W*(sum|summe|average|mean|overall)\W*$"
)
_ROUNDING = 0.01  # of a published sum, relative to the sum of its published terms


def refuse_last(rows: list[Row], used: Mapping[int, Use], real: Sequence[str]) -> None:
    """The last row with values: if it alone has such a label, or has another or none and holds exactly the sums."""
    rows = [row for row in rows if row.has_values]
    if not rows:
        return
    *above, last = rows
    if (label := _label(last, real)) and not any(label in row.cells for row in above):
        _refuse(last, label)
    summed = [at for at, use in used.items() if use >= Use.ANY and is_value(last.cells[at])]
    is_labelled = not is_value(last.cells[0]) and last.filled[0] not in real
    if is_labelled and len(above) > 2 and len(summed) > 1 and all(_is_sum(last, above, at, 1e-9) for at in summed):
        _refuse(last, last.filled[0])


def refuse_sums(rows: list[Row], used: Mapping[int, Use], real: Sequence[str]) -> None:
    """Elsewhere, a label whose rows mostly hold the sum of those above or below, unless it has a fit or a term."""
    labels = {i: label for i, row in enumerate(rows) if (label := _label(row, real))}
    responses = [position for position, use in used.items() if use == max(Use.ANY, *used.values())]
    edges = [-1, *labels, len(rows)]
    found: dict[str, list[tuple[Row, bool]]] = defaultdict(list)
    for before, i, after in zip(edges, edges[1:], edges[2:], strict=False):
        sides = rows[before + 1 : i], rows[i + 1 : after]
        found[labels[i]].append((rows[i], any(_is_sum(rows[i], terms, at) for terms in sides for at in responses)))
    for label, own in found.items():
        sums = [row for row, is_sum in own if is_sum]
        is_a_level = len(own) > 1 and own[0][0].cells.index(label) in used
        if 2 * len(sums) > len(own) and not is_a_level:
            _refuse(sums[0], label)


def _label(row: Row, real: Sequence[str]) -> str | None:
    """It may follow the row's number."""
    return next((cell for cell in row.filled[:2] if _LABEL.search(cell) and cell not in real), None)


def _is_sum(row: Row, terms: list[Row], position: int, tolerance: float = _ROUNDING) -> bool:
    cells = [other.cells[position] for other in terms if is_value(other.cells[position])]
    for mark in ".," if len(cells) > 1 else "":
        with contextlib.suppress(BadCell):
            total, *values = numbers.parse(pa.array([row.cells[position], *cells]), mark).to_pylist()
            if total and math.isclose(total, sum(values), rel_tol=tolerance):
                return True
    return False


def _refuse(row: Row, label: str) -> NoReturn:
    raise ValueError(
        f"Line {row.line} begins with {label!r}, so it seems to sum up other rows. "
        f"Remove it, or pass --real {label!r} if it is a row like the others."
    )
