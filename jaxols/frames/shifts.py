"""lag, lead and diff, which act on whole columns before the groups are split."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxols.frames.calendar import Calendar
from jaxols.frames.factors import Category, Operand, Value, missing


class Shifts:
    """For a table of n rows. Any further rows of the calendar are those of a fit, whose operands are given."""

    def __init__(self, calendar: Calendar, n: int, fitted: Mapping[Hashable, Operand] | None = None) -> None:
        self.operands: dict[Hashable, Operand] = {}
        self._earlier, self._fitted = functools.cache(functools.partial(calendar.earlier, n=n)), fitted

    def __call__(self, key: Hashable, name: str, k: int, operand: Operand) -> Operand:
        self.operands[key] = operand
        rows, value = self._earlier(-k if name == "lead" else k), operand.value
        old = None if self._fitted is None else self._fitted[key]
        moved: Any = _taken(value if old is None else _joined(value, old.value), rows)
        rests = _rests([operand] if old is None else [operand, old])
        if name != "diff":
            return Operand(moved, None if rests is None else rests[rows])
        if isinstance(value, Category) or isinstance(moved, Category):
            raise TypeError("diff needs numbers, not text or a category.")
        with np.errstate(invalid="ignore"):
            if isinstance(value, dict):
                return Operand({key: a - moved[key] for key, a in value.items()}, None)
            return Operand(
                value - moved if rests is None else (value - moved) + (rests[: len(rows)] - rests[rows]), None
            )


def _rests(operands: list[Operand]) -> np.ndarray | None:
    if all(rest is None for _, rest in operands):
        return None
    return np.concatenate([np.zeros(len(missing(value))) if rest is None else rest for value, rest in operands])


def _taken(value: Value, rows: np.ndarray) -> Value:
    if isinstance(value, Category):
        return value._replace(ids=np.where(rows < 0, -1, value.ids[rows]))
    if isinstance(value, dict):
        return {key: np.where(rows < 0, np.nan, a[rows]) for key, a in value.items()}
    return np.where(rows < 0, np.nan, value[rows])


def _joined(new: Any, old: Value) -> Value:
    """A new column that holds nothing may be of the other type."""
    if isinstance(old, Category):
        new = new if isinstance(new, Category) else Category(np.full(len(new), -1), [])
        levels = list(dict.fromkeys(old.levels + new.levels))
        return Category(np.r_[new.on(levels).ids, old.ids], levels, old.options)
    if isinstance(old, dict):
        return {key: np.r_[new[key] if isinstance(new, dict) else new, a] for key, a in old.items()}
    return np.r_[np.full(len(new.ids), np.nan) if isinstance(new, Category) else new, old]
