"""A sheet of a workbook."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from jaxols.files import headers
from jaxols.files.cells import Cells
from jaxols.files.headers import Row
from jaxols.files.reading import Dialect, Use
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

    def batches(self, uses: Mapping[str, Use]) -> Iterator[pa.RecordBatch]:
        """Beside text such as 70,82 the number 1.459 must keep its value, so it goes without a mark, as 1459e-3."""
        for position in (self.names.index(name) for name, use in uses.items() if use >= Use.ANY):
            for cells in self._sheet[self._header.last_line :]:
                if type(cell := cells[position]) is float and not cell.is_integer():
                    sign, digits, exponent = Decimal(repr(cell)).as_tuple()
                    cells[position] = f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
        return super().batches(uses)


def _rows(sheet: list[list]) -> Iterator[Row]:
    """Dates and times come out in forms that can be read in only one way."""
    for line, cells in enumerate(sheet, 1):
        yield Row(line, [str(cell).removesuffix(".0") if type(cell) is float else str(cell).strip() for cell in cells])
