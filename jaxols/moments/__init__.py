"""Rows to Moments: the one mask and shift, and the sums in plain and in double-word arithmetic."""
