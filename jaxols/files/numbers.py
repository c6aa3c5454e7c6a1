"""Numbers as people write them."""

import contextlib
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files.reading import BadCell

_PLAIN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_DRESSINGS = (
    (r"^[−–]", "-"),
    (r"^\((.*)\)$", r"-\1"),
    (r"^([-+]?)\p{Sc}\pZ?|\pZ?\p{Sc}$", r"\1"),
    (r"(\d)[\pZ'’](\d\d\d)", r"\1\2"),
    (r"(\d)[\pZ'’](\d\d\d)", r"\1\2"),  # again, for the groups that overlapped
    (r"\pZ?%$", "e-2"),
)
_WITH_THOUSANDS = r"^[-+]?[1-9]\d{{0,2}}([{0}]\d{{2,3}})*[{0}]\d{{3}}([{1}]\d*)?(e-2)?$"
_OTHER = {".": ",", ",": "."}


def undressed(cells: pa.Array) -> pa.Array:
    """Without currency signs, spaces between the thousands and the like."""
    if pc.match_substring_regex(cells, r"[^-+.,\deE]").true_count:
        for pattern, replacement in _DRESSINGS:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def share(cells: pa.Array) -> float:
    """Of the cells that seem meant as numbers, even with a unit after them."""
    return pc.mean(
        pc.match_substring_regex(undressed(cells), r"^[-+]?([.,]?\d[\d.,]*([eE][-+]?\d+)?|\d+[.,]\d+\s*\pL+)$")
    ).as_py()


def decimal_mark(cells: pa.Array) -> str | None:
    """The mark that most cells prove."""
    point, comma = _is_read_by_each_mark(cells.filter(pc.match_substring_regex(cells, "[.,]")))
    return "." if point.true_count > comma.true_count else "," if comma.true_count > point.true_count else None


def is_ambiguous(cells: pa.Array) -> pa.BooleanArray:
    """Whether either mark would read the cell, each in its own way."""
    has_mark = pc.match_substring_regex(cells, "[.,]")
    return pc.and_(has_mark, pc.and_(*_is_read_by_each_mark(cells))) if has_mark.true_count else has_mark


def is_code(cell: str) -> bool:
    """Whether it has leading zeros, or more digits than a float."""
    return re.match(r"[-+]?(0\d|\d{16})", cell) is not None


def whole(cells: pa.Array) -> pa.Array:
    """Integers, if they would be written just as the cells are."""
    if (is_other := pc.invert(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$"))).true_count:
        raise BadCell(is_other, "which is not a whole number")
    return cells.cast(pa.int64())


def parse(cells: pa.Array, mark: str, known: Callable[[pa.Array], pa.Array] = lambda cells: cells) -> pa.Array:
    """known puts nulls for what is missing. Most columns do without it, which is quicker."""
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64())
    plain = _plain(undressed(known(cells)), mark)
    try:
        return plain.cast(pa.float64())
    except pa.ArrowInvalid:
        is_word = pc.invert(pc.match_substring_regex(plain, _PLAIN))
        raise BadCell(
            is_word, "which is not a number. Mend that cell, or pass it to --na if it means missing"
        ) from None


def _is_read_by_each_mark(cells: pa.Array) -> list[pa.BooleanArray]:
    cells = undressed(cells)
    return [pc.match_substring_regex(_plain(cells, mark), _PLAIN) for mark in ".,"]


def _plain(cells: pa.Array, mark: str) -> pa.Array:
    """With a decimal point, and a ? for any other mark that does not separate thousands."""
    other = _OTHER[mark]
    if pc.match_substring(cells, other).true_count:
        is_grouped = pc.match_substring_regex(cells, _WITH_THOUSANDS.format(re.escape(other), re.escape(mark)))
        cells = pc.if_else(is_grouped, pc.replace_substring(cells, other, ""), pc.replace_substring(cells, other, "?"))
    return pc.replace_substring(cells, ",", ".") if mark == "," else cells
