"""Keeps both the instant and the local time of dates that are written with an offset from UTC."""

import datetime
import functools
import re
import zoneinfo

import pyarrow as pa
import pyarrow.compute as pc

from jaxols.files.reading import ReadAgain, refuse


def _offset(text: str) -> datetime.timedelta:
    match = re.search(r"([-+])(\d\d??):?(\d\d)?$", text)
    sign, hours, minutes = match.groups("0") if match else ("+", "0", "0")
    return datetime.timedelta(hours=int(sign + hours), minutes=int(sign + minutes))


class Finder:
    """A column has one zone, and a file names none. Any zone that gives every date its offset will do."""

    def __init__(self, is_on_the_clock: bool) -> None:
        self._is_on_the_clock = is_on_the_clock
        self._zones = _all_zones()

    def located(self, clocks: pa.Array, offsets: pa.Array) -> pa.Array:
        """In UTC if no zone fits, as when the dates come from several places."""
        distinct = offsets.dictionary_encode()
        spans = pa.array(map(_offset, distinct.dictionary.to_pylist()), pa.duration("us")).take(distinct.indices)
        instants, before = pc.subtract(clocks, spans), self._zone
        while self._zones and (is_off := _misfits(self._zone, instants, clocks)).true_count:
            row = slice(first := pc.index(is_off, True).as_py(), first + 1)
            self._zones = [zone for zone in self._zones if not _misfits(zone, instants[row], clocks[row]).true_count]
            if not self._zones and self._is_on_the_clock:
                refuse(is_off, "which is in another time zone than other dates. Use one zone, or no offsets")
        if self._zone != before:
            raise ReadAgain
        return instants.cast(pa.timestamp("us", self._zone))

    @property
    def _zone(self) -> str:
        return self._zones[0] if self._zones else "UTC"


@functools.cache
def _all_zones() -> list[str]:
    """Those with a fixed offset first."""
    named = (name for name in zoneinfo.available_timezones() if "/" in name)
    return ["UTC", *sorted(named, key=lambda name: (not name.startswith("Etc/"), name))]


def _misfits(zone: str, instants: pa.Array, clocks: pa.Array) -> pa.BooleanArray:
    try:
        return pc.not_equal(pc.local_timestamp(instants.cast(pa.timestamp("us", zone))), clocks)
    except pa.ArrowInvalid:  # Python may know more zones than Arrow does
        return instants.is_valid()
