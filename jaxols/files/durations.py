"""Durations and times of day as people write them."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files.reading import BadCell

_DAYS = r"^(-?\d+ days?,? \+?|-)?"


def recognises(cell: str) -> bool:
    return re.match(_DAYS + r"\d+:\d\d([:.,]\d+)*( ?[AaPp][Mm])?$", cell) is not None


def parse(cells: pa.Array) -> pa.Array:
    """The seconds must be there, since 12:30 may be a time of day or the result of a race."""
    import pandas as pd

    if (is_stray := pc.invert(pc.match_substring_regex(cells, _DAYS + r"\d+:\d\d:\d\d(\.\d+)?$"))).true_count:
        raise BadCell(is_stray, "which does not show hours, minutes and seconds. Write it as in 13:05:00")
    encoded = cells.dictionary_encode()
    return pa.array(pd.to_timedelta(encoded.dictionary.to_pylist()).as_unit("us")).take(encoded.indices)
