"""Fits on ranges of the rows of one long series: groups and windows, on a device."""
