"""Derivatives of a fit, from its normal equations."""
