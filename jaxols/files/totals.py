"""Refuses rows that sum up other rows. The label alone does not prove one: a firm may be called Total."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files.reading import HEADING, LINE, Use

_MEAN = "average|avg|mean|mittelwert|durchschnitt|moyenne"
_WORD = rf"(sub)?total[set]?|totaal|(ins)?gesamt\w*|sum|summe|overall|median|st(an)?d(ard)?\W*dev\w*|{_MEAN}"
_HAS_WORD = rf"(?i)\b({_WORD})\b"
_IS_WORD = rf"(?i)\W*((grand|weighted|overall) )?({_WORD})( (of |for |all |\().*|\W*)"
_ROUNDING = 0.01  # of a published sum, relative to the sum of its published terms
_MOST_LABELLED, _LAST_ROWS = 1000, 5


class _Row(NamedTuple):
    line: int
    label: str
    is_level: bool  # whether the label has a fit or a term of its own
    values: np.ndarray  # a 1, which counts the row, and then its numbers, with the response first
    above: np.ndarray  # the sum of the values above, without the rows that have a label such as Total


def checked(parts: Iterator[pa.Table], uses: Mapping[str, Use], real: Sequence[str]) -> Iterator[pa.Table]:
    """Passes the parts on, and raises after the last of them."""
    labelled, first, last = list[_Row](), list[_Row](), list[_Row]()
    sums: np.ndarray | int = 0
    for part in parts:
        yield part.select(list(uses))
        names = [name for name in uses if uses[name] >= Use.ANY and pa.types.is_floating(part[name].type)]
        if not names or HEADING not in part.column_names:
            continue
        values = np.array([np.ones(len(part)), *(part[name].to_numpy() for name in names)]).T
        is_known = np.isfinite(values)
        filled = np.flatnonzero(is_known[:, 1:].any(axis=1))
        values[~is_known] = 0
        has_label = pc.match_substring_regex(part[HEADING], _HAS_WORD).to_numpy()
        terms = np.where(has_label[:, None], 0, values)
        above = sums + terms.cumsum(axis=0) - terms
        labelled += _rows(part, np.flatnonzero(has_label)[: _MOST_LABELLED - len(labelled)], values, above)
        first = first or _rows(part, filled[:1], values, above)
        last = (last + _rows(part, filled[-_LAST_ROWS:], values, above))[-_LAST_ROWS:]
        sums = above[-1] + terms[-1]
    if not last:
        return
    found = list(_confirmed(labelled, np.asarray(sums)))
    found += [row for row in first if _holds_exactly(row, sums - row.values)]
    found += [row for row in last if _holds_exactly(row, row.above)]
    # A total of rates is no sum, so in the last row the bare word is enough.
    if re.fullmatch(_IS_WORD, last[-1].label) and sum(row.label == last[-1].label for row in labelled) <= 1:
        found.append(last[-1])
    for row in found:
        if row.label not in real:
            raise ValueError(
                f"Line {row.line} begins with {row.label!r}, so it seems to sum up other rows. "
                f"Remove it, or pass --real {row.label!r} if it is a row like the others."
            )


def _rows(part: pa.Table, indices: np.ndarray, values: np.ndarray, above: np.ndarray) -> list[_Row]:
    rows = []
    for row, own, before in zip(part.take(indices).to_pylist(), values[indices], above[indices], strict=True):
        cells = row.pop(HEADING).split("\t")
        label = next((cell for cell in cells if re.search(_HAS_WORD, cell)), cells[0] or cells[1])
        rows.append(_Row(row[LINE], label, label in row.values(), own, before))
    return rows


def _confirmed(labelled: list[_Row], sums: np.ndarray) -> Iterator[_Row]:
    """For each label, a row that sums up the response, if most of them do. A rank or a year may be a sum by chance."""
    edges = [0 * sums, *(row.above for row in labelled), sums]
    matches: dict[str, list[_Row]] = defaultdict(list)
    for before, row, after in zip(edges, labelled, edges[2:], strict=False):
        runs = [run[:2] for run in (row.above - before, after - row.above, row.above, sums) if run[0] > 1]
        is_mean = re.search(_MEAN, row.label.lower())
        expected = [total / count if is_mean else total for count, total in runs if total]
        if np.isclose(row.values[1], expected, rtol=_ROUNDING, atol=0).any():
            matches[row.label].append(row)
    counts = Counter(row.label for row in labelled)
    for label, rows in matches.items():
        if 2 * len(rows) > counts[label] and not (rows[0].is_level and len(rows) > 1):
            yield rows[0]


def _holds_exactly(row: _Row, sums: np.ndarray) -> bool:
    """That needs no label, unless it could be chance: with few rows, one column or small counts."""
    count, totals = sums[0], sums[1:]
    is_telling = count > 2 and len(totals) > 1 and totals.all() and abs(totals).max() > 9
    return bool(is_telling and np.allclose(row.values[1:], totals, rtol=1e-9, atol=0))
