"""Numbers as people write them."""

import contextlib
import re

import pyarrow as pa
import pyarrow.compute as pc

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


def decimal_mark(cells: pa.Array) -> tuple[str | None, str | None]:
    """The mark that most cells prove; and the first cell that either mark would read, each in its own way."""
    cells = undressed(cells.filter(pc.match_substring_regex(cells, "[.,]")))
    point, comma = (pc.match_substring_regex(_plain(cells, mark), _PLAIN) for mark in ".,")
    lead, either = point.true_count - comma.true_count, cells.filter(pc.and_(point, comma))
    return "." if lead > 0 else "," if lead < 0 else None, either[0].as_py() if len(either) else None


def parse(cells: pa.Array, mark: str) -> pa.Array | str:
    """The numbers, or else the first cell that is none."""
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64())
    plain = _plain(undressed(cells), mark)
    try:
        return plain.cast(pa.float64())
    except pa.ArrowInvalid:
        return cells.filter(pc.invert(pc.match_substring_regex(plain, _PLAIN)))[0].as_py()


def _plain(cells: pa.Array, mark: str) -> pa.Array:
    """With a decimal point, and a ? for any other mark that does not separate thousands."""
    other = _OTHER[mark]
    if pc.match_substring(cells, other).true_count:
        is_grouped = pc.match_substring_regex(cells, _WITH_THOUSANDS.format(re.escape(other), re.escape(mark)))
        cells = pc.if_else(is_grouped, pc.replace_substring(cells, other, ""), pc.replace_substring(cells, other, "?"))
    return pc.replace_substring(cells, ",", ".") if mark == "," else cells
