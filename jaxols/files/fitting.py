"""A formula on a file. A large one is streamed, unless the fit needs each group's rows in one place."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxols.files import headers, totals
from jaxols.files.columns import Typist
from jaxols.files.delimited import Delimited
from jaxols.files.reading import Dialect, ReadAgain, Role, Source, Use
from jaxols.frames import parts
from jaxols.frames import table as tables
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.results import Results
from jaxols.frames.windows import fit_table

PART_BYTES = 2**24


def fit_file(path: Path, text: str, options: Options, dialect: Dialect, report: Callable[[int], Any]) -> Results:
    """report gets the number of rows read so far, in each pass."""
    wanted = list(dict.fromkeys(Formula.of(text, None, None).columns() + options.columns))
    with contextlib.ExitStack() as files:
        source = _open(path, wanted, dialect, files)
        _require(wanted, source)
        formula = Formula.of(text, filter(None, source.names), None, options.columns)
        typist = Typist(source, _roles(formula, options), dialect)

        def each_part() -> Iterator[pa.Table]:
            typed = map(typist.typed, _read_ahead(_gathered(source, typist.uses, report)))
            return totals.checked(typed, typist.uses, dialect.real)

        while True:
            with contextlib.suppress(ReadAgain):
                return _fit(formula, options, each_part)


def _open(path: Path, wanted: Sequence[str], dialect: Dialect, files: contextlib.ExitStack) -> Source:
    """Each reader's library is imported only for its own files."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (".parquet", ".pq"):
        from jaxols.files.parquet import Parquet

        return Parquet(path, wanted)
    if suffix == ".dta":
        from jaxols.files.stata import Stata

        return Stata(path, wanted)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        from jaxols.files.workbook import Workbook

        return Workbook(path, wanted, dialect)
    return Delimited(path, wanted, dialect, files)


def _require(wanted: Sequence[str], source: Source) -> None:
    try:
        tables.require(wanted, filter(None, source.names))
    except ValueError as error:
        if source.has_types or "" not in source.names:
            raise
        raise ValueError(
            f"{error} The one without a name goes by {headers.by_position(source.names.index(''))}."
        ) from None


def _fit(formula: Formula, options: Options, each_part: Callable[[], Iterator[pa.Table]]) -> Results:
    rest = each_part()
    first = list(itertools.islice(rest, 2))
    if not first:
        raise ValueError("The file has a header but no rows.")
    if len(first) == 1 or parts.obstacle(formula, options):
        return fit_table(formula, tables.wrapped(pa.concat_tables([*first, *rest])), options)
    sample = first[0].take([0])
    del first, rest
    return parts.PartResults(
        formula, options, lambda function, combine: parts.in_pairs(map(function, each_part()), combine), sample
    )


def _roles(formula: Formula, options: Options) -> dict[str, Role]:
    """The response comes first."""
    uses: list[tuple[str, Use]] = []
    for factor in sorted(formula.factors.values(), key=lambda factor: factor.name not in formula.responses):
        own = Use.NUMBER if factor.name in formula.responses and factor.code is None else Use.ANY
        uses += [(name, Use.CATEGORY if alias == factor.category_of else own) for alias, name in factor.columns.items()]
    uses += [(name, Use.LABEL) for name in (*options.by, *options.entity, *options.clusters)]
    uses += [(name, Use.NUMBER) for name in (options.weights, options.time) if name is not None]
    typed = {factor.columns[alias] for factor in formula.factors.values() for alias in factor.typed}
    return {name: Role(frozenset(use for other, use in uses if other == name), name in typed) for name in dict(uses)}


def _gathered(source: Source, uses: dict[str, Use], report: Callable[[int], Any]) -> Iterator[pa.Table]:
    held, size, done = [], 0, 0
    for batch in filter(len, source.batches(uses)):
        report(done := done + len(batch))
        held.append(batch)
        if (size := size + batch.select(list(uses)).nbytes) >= PART_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _read_ahead(parts: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """The next part is read while this one is typed and summed."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = reader.submit(next, parts, None)
            yield part
