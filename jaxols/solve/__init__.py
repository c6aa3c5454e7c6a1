"""Moments to a Solution, as ordinary JAX on the small arrays of one fit."""
