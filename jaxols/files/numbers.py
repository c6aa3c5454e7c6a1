"""Numbers as people write them."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files.reading import BadCell, refuse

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


def _undressed(cells: pa.Array) -> pa.Array:
    """Without currency signs, spaces between the thousands and the like."""
    if pc.match_substring_regex(cells, r"[^-+.,\deE]").true_count:
        for pattern, replacement in _DRESSINGS:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def share(cells: pa.Array) -> float:
    """Of the cells that seem meant as numbers, even with a currency code or a unit."""
    bare = r"^[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$"
    with_affix = r"^([A-Z]{0,3}[^\pL\d]{1,2})?\d[\d.,]*[.,]\d+([^\pL\d]\D*)?$"
    return pc.mean(pc.match_substring_regex(_undressed(cells), f"{bare}|{with_affix}")).as_py() or 0


def decimal_mark(cells: pa.Array, others: Sequence[pa.Array], has_decimal_point: bool) -> str | None:
    """The one that the cells prove, or else the other columns, or else the separator. None if it does not matter."""
    if mark := _proven_mark(cells[:1000]) or _proven_mark(cells):
        return mark
    is_open = pc.match_substring_regex(cells, r"\d[.,]\d{3}(\D|$)")
    if not is_open.true_count:
        return None
    if len(marks := set(map(_proven_mark, others)) - {None}) == 1:
        return marks.pop()
    if has_decimal_point and not pc.match_substring(cells, ",").true_count:
        return "."
    raise BadCell(
        is_open, "whose mark may separate decimals or thousands. Say which with --decimal ',' or --decimal '.'"
    )


def parse(cells: pa.Array, mark: str) -> pa.Array:
    plain = _plain(_undressed(cells), mark)
    try:
        values = plain.cast(pa.float64())
    except pa.ArrowInvalid:
        is_word = pc.invert(pc.match_substring_regex(plain, _PLAIN))
        raise BadCell(
            is_word, "which is not a number. Mend that cell, or pass it to --na if it means missing"
        ) from None
    if (is_percent := pc.match_substring(cells, "%")).true_count:
        is_bare = pc.and_not(pc.greater(pc.abs(values), 1), is_percent)
        refuse(is_bare, "which lacks the % that other cells have. Write them alike")
    return values


def _proven_mark(cells: pa.Array) -> str | None:
    """The one that reads more of the cells."""
    cells = _undressed(cells.filter(pc.match_substring_regex(cells, "[.,]")))
    point, comma = (pc.match_substring_regex(_plain(cells, mark), _PLAIN).true_count for mark in ".,")
    return "." if point > comma else "," if comma > point else None


def _plain(cells: pa.Array, mark: str) -> pa.Array:
    """With a decimal point, and a ? for any other mark that does not separate thousands."""
    other = _OTHER[mark]
    if pc.match_substring(cells, other).true_count:
        is_grouped = pc.match_substring_regex(cells, _WITH_THOUSANDS.format(re.escape(other), re.escape(mark)))
        cells = pc.if_else(is_grouped, pc.replace_substring(cells, other, ""), pc.replace_substring(cells, other, "?"))
    return pc.replace_substring(cells, ",", ".") if mark == "," else cells
