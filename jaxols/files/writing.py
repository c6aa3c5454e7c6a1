"""Tables into files, which appear whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxols.summary import printable

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_SUFFIXES = (".csv", ".parquet", ".json")
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"  # all that a terminal obeys, but for tabs and line feeds


def check_target(option: str, path: Path, suffixes: tuple[str, ...], sources: list[Path]) -> None:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{option} {path} must end in one of {', '.join(suffixes)}.")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"{option} {path} must name a file in a folder that exists.")
    for source in sources:
        joins_input = path.suffix.lower() == ".parquet" and path.resolve().is_relative_to(source.resolve())
        if joins_input or (path.exists() and source.exists() and path.samefile(source)):
            raise ValueError(f"{option} {path} would change the input. Choose another name.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file, which takes the path's place only if nothing is raised."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxols-") as folder:
        yield (draft := Path(folder) / f"draft{path.suffix.lower()}")
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)


def write_table(table: pa.Table, path: Path) -> None:
    """Parquet keeps everything as it is. In CSV and JSON, NaN is an empty cell or null."""
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".csv":
        _write_csv(table, path)
    else:
        _write_json(table, path)


def _write_csv(table: pa.Table, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    def inert(cells: pa.Array) -> pa.Array:
        """A spreadsheet runs no cell that begins with an apostrophe, and a terminal no code that is spelt out."""
        cells = cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
        if pa.types.is_duration(cells.type):  # pyarrow would write a count without its unit
            return pa.array([None if span is None else str(span) for span in cells.to_pylist()], pa.string())
        if pa.types.is_floating(cells.type):
            return pc.if_else(pc.is_nan(cells), None, cells)
        if "string" not in str(cells.type) and "binary" not in str(cells.type):
            return cells
        cells = pc.replace_substring_regex(cells.cast(pa.large_string()), r"^(\s*[-=+@＝＋－＠]|[\t\r\n])", r"'\1")
        if not pc.match_substring_regex(cells, _CONTROL).true_count:
            return cells
        spelt = (cell and re.sub(_CONTROL, lambda match: printable(match[0]), cell) for cell in cells.to_pylist())
        return pa.array(spelt, cells.type)

    names = inert(pa.array(table.column_names)).to_pylist()
    pyarrow.csv.write_csv(pa.table([inert(column.combine_chunks()) for column in table.columns], names), path)


def _write_json(table: pa.Table, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc

    finite = [pc.if_else(pc.is_finite(a), a, None) if pa.types.is_floating(a.type) else a for a in table.columns]
    records = (
        record for batch in pa.table(finite, table.column_names).to_batches(2**14) for record in batch.to_pylist()
    )
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        for i, record in enumerate(records):
            text = json.dumps(record, ensure_ascii=False, default=str)  # which escapes only the codes below 0x20
            file.write(",\n" if i else "\n")
            file.write(re.sub(_CONTROL, lambda match: f"\\u{ord(match[0]):04x}", text))
        file.write("\n]\n")
