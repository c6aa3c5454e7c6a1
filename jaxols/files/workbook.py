"""A sheet of a workbook."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from jaxols.files import headers
from jaxols.files.cells import Cells
from jaxols.files.headers import Row
from jaxols.files.reading import Dialect
from jaxols.frames.table import require


class Workbook(Cells):
    """The sheet that is named, or else the one that has the columns."""

    def __init__(self, path: Path, wanted: Sequence[str], dialect: Dialect) -> None:
        try:
            book = CalamineWorkbook.from_path(str(path))
        except CalamineError as error:
            raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
        names = [dialect.sheet] if dialect.sheet else book.sheet_names
        require(names, book.sheet_names, "sheet")
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(False) for name in names}
        matches = {
            name: max((headers.score(row, wanted)[0] for row in headers.top(_rows(sheet))), default=-1)
            for name, sheet in sheets.items()
        }
        if len(rivals := [name for name in names if matches[name] == len(wanted)]) > 1:
            raise ValueError(
                f"The sheets {', '.join(map(repr, rivals))} all have these columns. Choose one with --sheet."
            )
        self._sheet = sheets[max(names, key=matches.__getitem__)]
        super().__init__(wanted, dialect)

    def rows(self) -> Iterator[Row]:
        return _rows(self._sheet)

    def _column(self, rows: list[Row], position: int) -> pa.Array:
        """A column can mix numbers with text, so each cell has its text and, if it is one, its number."""
        cells = (self._sheet[row.line - 1][position] for row in rows)
        numbers = pa.array([cell if type(cell) in (int, float) else None for cell in cells], pa.float64())
        return pa.StructArray.from_arrays([super()._column(rows, position), numbers], ["text", "number"])


def _rows(sheet: list[list]) -> Iterator[Row]:
    """Dates and times come out in forms that can be read in only one way."""
    for line, cells in enumerate(sheet, 1):
        yield Row(line, [str(cell).removesuffix(".0") if type(cell) is float else str(cell).strip() for cell in cells])
