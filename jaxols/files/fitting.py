"""A formula on a file. A large one is streamed, unless the fit needs each group's rows in one place."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from jaxols.files.columns import ReadAgain, Typist, Use
from jaxols.files.sources import Cells, open_source
from jaxols.frames import parts
from jaxols.frames import table as tables
from jaxols.frames.formula import Formula
from jaxols.frames.options import Options
from jaxols.frames.results import Results
from jaxols.frames.windows import fit_table

PART_BYTES = 2**24


class Dialect(NamedTuple):
    """What a file cannot always tell of itself."""

    encoding: str = "utf-8"
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None


def fit_file(path: Path, text: str, options: Options, dialect: Dialect, report: Callable[[int], Any]) -> Results:
    """report gets the number of rows read so far, in each pass."""
    wanted = list(dict.fromkeys(Formula.of(text, None, None).columns() + options.columns))
    source = open_source(path, wanted, dialect.encoding, dialect.sheet)
    names = list(filter(None, source.names))
    formula = Formula.of(text, names, None, options.columns)
    tables.require(options.columns, names)
    uses = _uses(formula, options)
    typist = Typist(source, uses, dialect.decimal, dialect.dates) if isinstance(source, Cells) else None

    def each_part() -> Iterator[pa.Table]:
        done = 0
        for part in _gathered(source.batches(list(uses))):
            report(done := done + len(part))
            yield part if typist is None else typist.typed(part)

    while True:
        try:
            return _fit(formula, options, each_part)
        except ReadAgain:
            continue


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


def _uses(formula: Formula, options: Options) -> dict[str, Use]:
    uses = [(name, Use.LABEL) for name in (*options.by, *options.clusters)]
    uses += [(name, Use.NUMBER) for name in (options.weights, options.time) if name is not None]
    for factor in formula.factors.values():
        own = Use.NUMBER if factor.name in formula.responses and factor.code is None else Use.ANY
        uses += [(name, Use.CATEGORY if alias == factor.category_of else own) for alias, name in factor.columns.items()]
    return dict(sorted(uses, key=lambda use: use[1].value))


def _gathered(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in filter(len, batches):
        held.append(batch)
        if (size := size + batch.nbytes) >= PART_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
